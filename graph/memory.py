"""What glibc's allocator needs to be told about large models and about gradients."""

import ctypes
import gc
import platform

_LARGE = 2**24
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def sweep(model_bytes: int) -> None:
    """Free a large model's memory. Graphs are cyclic, so weights outlive them, and glibc keeps the holes they leave."""
    if model_bytes > _LARGE:
        gc.collect()
        if _GLIBC:
            _GLIBC.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Make glibc keep the activations that each gradient frees. Getting them back can take as long as the sums."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**25)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**28)
