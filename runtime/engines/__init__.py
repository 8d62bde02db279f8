"""Backends by name. One that was asked for runs or raises: none stands in for another."""

import os

from ..errors import RequirementError
from .base import Backend, Engine, EngineIdentity, Logits
from .cpu import CpuEngine, import_onnxruntime, open_session
from .cuda import CudaEngine
from .openvino import OpenVinoEngine
from .processor import largest_batch
from .tensorrt import TensorRtEngine

__all__ = [
    "BACKENDS", "TARGET_NAMES", "Backend", "CpuEngine", "CudaEngine", "Engine", "EngineIdentity", "Logits",
    "OpenVinoEngine", "TensorRtEngine", "find_backend", "import_onnxruntime", "largest_batch", "named_backend",
    "open_session",
]  # fmt: skip

BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (TensorRtEngine, CudaEngine, CpuEngine, OpenVinoEngine)
}
"""In the order of preference, where nothing has been measured."""
TARGET_NAMES = tuple(name for name, backend in BACKENDS.items() if backend.is_target)


def named_backend(name: str | None) -> type[Backend] | None:
    """Find the backend of that name, or of `$EDGEPROOF_BACKEND`."""
    if not (name := name or os.environ.get("EDGEPROOF_BACKEND")):
        return None
    if name not in BACKENDS:
        raise RequirementError(f"there is no backend {name!r}; choose from: {', '.join(BACKENDS)}")
    if cause := BACKENDS[name].obstacle():
        raise RequirementError(f"the {name} backend cannot run here: {cause}")
    return BACKENDS[name]


def find_backend(name: str | None) -> type[Backend]:
    """Find the named backend, or else the first that runs here."""
    if found := named_backend(name) or next((each for each in BACKENDS.values() if not each.obstacle()), None):
        return found
    causes = (f"{each}: {BACKENDS[each].obstacle()}" for each in sorted(BACKENDS))
    raise RequirementError(f"no backend can run here. {'. '.join(causes)}")
