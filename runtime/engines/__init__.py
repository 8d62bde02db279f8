"""Backends by name. One that was asked for runs or raises: none stands in for another."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import RequirementError
from .base import Backend, Engine, EngineIdentity, Logits
from .cpu import CpuEngine, import_onnxruntime, open_session
from .cuda import CudaEngine
from .openvino import OpenVinoEngine
from .processor import largest_batch
from .tensorrt import TensorRtEngine

__all__ = [
    "BACKENDS", "HERE", "TARGET_NAMES", "Backend", "CpuEngine", "CudaEngine", "Engine", "EngineIdentity", "Logits",
    "Machine", "OpenVinoEngine", "TensorRtEngine", "find_backend", "import_onnxruntime", "largest_batch",
    "named_backend", "nearest_here", "open_session",
]  # fmt: skip

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (TensorRtEngine, CudaEngine, CpuEngine, OpenVinoEngine)
}
"""In the order of preference, where nothing has been measured."""
TARGET_NAMES = tuple(name for name, backend in BACKENDS.items() if backend.is_target)


@dataclass(frozen=True)
class Machine:
    """Where engines run: this machine, or a device."""

    backends: Mapping[str, type[Backend]]
    environment: Mapping[str, str]
    is_device: bool = False

    @property
    def usual(self) -> str | None:
        """The name of the backend that its user has chosen for every command."""
        return self.environment.get("EDGEPROOF_BACKEND") or None

    @property
    def place(self) -> str:
        return "on the device" if self.is_device else "here"


HERE = Machine(BACKENDS, os.environ)


def named_backend(name: str | None, machine: Machine = HERE) -> type[Backend] | None:
    """Find the backend of that name, or of the machine's `$EDGEPROOF_BACKEND`."""
    if not (name := name or machine.usual):
        return None
    if name not in machine.backends:
        raise RequirementError(f"there is no backend {name!r}; choose from: {', '.join(machine.backends)}")
    if cause := machine.backends[name].obstacle():
        raise RequirementError(f"the {name} backend cannot run {machine.place}: {cause}")
    return machine.backends[name]


def find_backend(name: str | None, machine: Machine = HERE) -> type[Backend]:
    """Find the named backend, or else the first that runs on the machine."""
    able = (each for each in machine.backends.values() if not each.obstacle())
    if found := named_backend(name, machine) or next(able, None):
        return found
    causes = (f"{each}: {machine.backends[each].obstacle()}" for each in sorted(machine.backends))
    raise RequirementError(f"no backend can run {machine.place}. {'. '.join(causes)}")


def nearest_here(backend: type[Backend]) -> type[Backend]:
    """Find this machine's backend of the same name as a device's, or else the first that runs."""
    own = BACKENDS[backend.name]
    return find_backend(None, Machine(BACKENDS, {})) if own.obstacle() else own
