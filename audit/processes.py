"""The processes that share an audit: one, or those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..train import ProcessGroup, assemble, under_torchrun

ALONE = ProcessGroup(torch.device("cpu"))


@contextmanager
def torchrun_processes() -> Iterator[ProcessGroup]:
    """Join the processes, and hide all GPUs but this one's. Enter it before anything uses CUDA."""
    if under_torchrun() and (count := torch.cuda.device_count()) > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(os.environ["LOCAL_RANK"]) % count]
    with assemble("cpu") as group:  # They exchange only arrays that are on the CPU.
        yield group
