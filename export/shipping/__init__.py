"""The fastest variant that keeps its robustness: export, search, audit and report."""

from .result import ShipResult
from .run import ship

__all__ = ["ShipResult", "ship"]
