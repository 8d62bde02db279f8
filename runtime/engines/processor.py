"""What the backends that run on the processor need to know of it."""

import hashlib
import platform
from functools import cache
from pathlib import Path

# Bounds the memory that one call takes. Larger batches are no faster on a CPU.
_MAX_BATCH = 64
_BATCH_PIXELS = 8 * 224 * 224


def largest_batch(height: int, width: int) -> int:
    return max(1, min(_MAX_BATCH, _BATCH_PIXELS // (height * width)))


@cache
def processor_name() -> str:
    """Return the processor's name with a digest of its instruction sets: virtual machines share names like "Xeon"."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return f"{platform.machine()} {platform.processor()}".strip()
    lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    features = fields.get("flags", fields.get("Features", "")).split()
    vector = sorted(name for name in features if name.startswith(("avx", "amx", "asimd", "sve", "i8mm", "sme")))
    digest = hashlib.sha256(" ".join(vector).encode()).hexdigest()[:8]
    return f"{fields.get('model name', platform.machine())} ({digest})"
