"""An HTTP server for one bundle: the Open Inference Protocol, and a plain endpoint for image files."""

from .run import serve

__all__ = ["serve"]
