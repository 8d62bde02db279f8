"""The fastest variant that keeps its robustness: export, search, audit and report."""

from .result import Attempt, ShipResult
from .run import ship

__all__ = ["Attempt", "ShipResult", "ship"]
