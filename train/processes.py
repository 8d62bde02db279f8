"""The processes that work together: one, or those that `torchrun` started."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn

from ..runtime.errors import RequirementError

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)
"""The others wait while one process is still decoding images, or while the leader validates."""


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process is the leader, which alone writes files."""
        return self.rank == 0

    def share(self, rows: Tensor) -> Tensor:
        """Return this process's part of a batch. Every process must take a step, even on a batch too small to split."""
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

    def gathered(self, work: Callable[[], T]) -> list[T]:
        """Run `work` in each process, and give all of them every result, or else the first error."""
        if self.size == 1:
            return [work()]
        try:
            own = work()
        except Exception as error:  # The others must not be left waiting.
            own = error
        distributed.all_gather_object(results := cast(list[Any], [None] * self.size), own)
        results[self.rank] = own  # An error keeps its traceback.
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]
        return results

    def each(self, work: Callable[[], T]) -> T:
        """Run `work` in each process and return that process's result, but stop all of them at an error in any."""
        own: list[T] = []
        self.gathered(lambda: own.append(work()))
        return own[0]

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` in the leader only, and give every process the leader's result or error."""
        return cast(T, self.gathered(work if self.leads else lambda: None)[0])

    def leader_first(self, work: Callable[[], T]) -> T:
        """Run `work` in the leader and then in the other processes, which find whatever the leader has cached."""
        own: list[T] = []
        self.from_leader(lambda: own.append(work()))
        return self.each(lambda: own[0] if own else work())


def under_torchrun() -> bool:
    """Return whether torchrun started this process. Some PyTorch builds, like Jetson's, lack `distributed` to ask."""
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextmanager
def assemble(device_name: str | None) -> Iterator[ProcessGroup]:
    if device_name == "cuda" and not torch.cuda.is_available():
        raise RequirementError("CUDA was asked for, but this PyTorch finds no GPU")
    device = torch.device(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not under_torchrun():
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        if (wanted := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
            raise RequirementError(f"{wanted} processes need a GPU each, and there are {torch.cuda.device_count()}")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
    gc.collect()  # A dead wrapper could keep the group's threads running while Python exits, which can abort it.
    # Not after an error: it could wait for the others, whom torchrun stops once this process has ended.
    distributed.destroy_process_group()
