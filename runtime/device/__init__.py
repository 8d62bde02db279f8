"""A device whose backends run in `edgeproof worker`, behind a command such as `ssh jetson`."""

from .backends import connected
from .worker import work

__all__ = ["connected", "work"]
