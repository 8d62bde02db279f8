"""Precision and memory layout: whichever trains this model fastest on this machine."""

import copy
import platform
import time
from itertools import product
from typing import Literal

import torch
from torch import Tensor, nn

from ..graph import has_bfloat16
from ..runtime.cache import CacheEntry
from ..runtime.schema import Record

_ROUNDS = 3
_WORTH_MEASURING = 300
"""A run of fewer steps cannot win back the time."""
_MARGIN = 1.1
"""How much faster bfloat16 must be to be worth its rounding."""


class Arithmetic(Record):
    precision: Literal["fp32", "bf16"] = "fp32"
    channels_last: bool = True

    def __str__(self) -> str:
        return f"{self.precision}, channels {'last' if self.channels_last else 'first'}"

    def arrange(self, model: nn.Module) -> None:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        model.to(memory_format=layout)  # pyright: ignore[reportCallIssue]

    def autocast(self, device: torch.device) -> torch.autocast:
        # Older PyTorch would reuse a cast that TRADES made without gradients, and the weights would not learn.
        return torch.autocast(device.type, torch.bfloat16, enabled=self.precision == "bf16", cache_enabled=False)


def fastest(
    model: nn.Module, images: Tensor, *, steps: int, precision: str | None, channels_last: bool | None
) -> Arithmetic:
    """Return the fastest arithmetic. It is measured once and remembered, so that a seed still repeats a run."""
    precisions = [precision] if precision else ["fp32", "bf16"][: 1 + has_bfloat16(images.device)]
    layouts = [True, False] if channels_last is None else [channels_last]
    choices = [Arithmetic.model_validate({"precision": p, "channels_last": c}) for p, c in product(precisions, layouts)]
    if len(choices) == 1 or steps < _WORTH_MEASURING:
        return choices[0]
    machine = torch.cuda.get_device_name(images.device) if images.is_cuda else platform.node()
    key = {
        "model": repr([model, images.shape, choices]),
        "machine": [machine, torch.__version__, torch.get_num_threads()],
    }
    entry = CacheEntry("training", "arithmetic", key)
    if known := entry.read():
        return Arithmetic.model_validate_json(known)
    trial = copy.deepcopy(model).train()
    rounds = [[_seconds(trial, images, choice) for choice in choices] for _ in range(_ROUNDS)]
    best = {choice: min(times) for choice, *times in zip(choices, *rounds, strict=True)}
    chosen = min(choices, key=lambda choice: best[choice] * (1 if choice.precision == "fp32" else _MARGIN))
    entry.write(chosen.model_dump_json().encode())
    return chosen


def _seconds(model: nn.Module, images: Tensor, choice: Arithmetic) -> float:
    choice.arrange(model)
    start = time.perf_counter()
    with choice.autocast(images.device):
        total = model(images).sum()
    total.backward()
    total.item()  # Waits for the device.
    return time.perf_counter() - start
