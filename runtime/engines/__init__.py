"""Backends by name. One that was asked for runs or raises: none stands in for another."""

from ..errors import RequirementError
from .base import Engine, EngineIdentity, Logits
from .cpu import CpuEngine

__all__ = ["CpuEngine", "Engine", "EngineIdentity", "Logits", "find_backend"]

_BACKENDS: dict[str, type[Engine]] = {"cpu": CpuEngine}


def find_backend(name: str | None) -> type[Engine]:
    """The backend of that name, or the default one."""
    if name is None:
        return CpuEngine
    if name not in _BACKENDS:
        raise RequirementError(f"this edgeproof has no backend {name!r}; it has: {', '.join(_BACKENDS)}")
    return _BACKENDS[name]
