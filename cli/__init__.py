"""The `edgeproof` command."""

from .exits import main

__all__ = ["main"]
