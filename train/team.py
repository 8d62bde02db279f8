"""The processes that train together: one, or those that `torchrun` started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from ..runtime.errors import RequirementError

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)
"""The others wait while one process is still decoding images, or while the leader validates."""


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone writes files."""
        return self.rank == 0

    def share(self, rows: Tensor) -> Tensor:
        """This process's part of a batch. Every process must take a step, even on a batch too small to divide."""
        return rows[self.rank % len(rows) :: self.size]

    def synchronised(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        # A path may leave one of APODE's functions out.
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def mean(self, value: Tensor) -> float:
        if self.size > 1:
            distributed.all_reduce(value := value.detach().clone())
        return value.item() / self.size

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does the work, and all get its result."""
        results: list[Any] = [work() if self.leads else None]
        if self.size > 1:
            distributed.broadcast_object_list(results)
        return results[0]


@contextmanager
def assemble(device_name: str | None) -> Iterator[Team]:
    if device_name == "cuda" and not torch.cuda.is_available():
        raise RequirementError("CUDA was asked for, but this PyTorch finds no GPU")
    device = torch.device(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not distributed.is_torchelastic_launched():
        yield Team(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Team(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
