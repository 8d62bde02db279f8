"""What the backends that run on the processor need to know of it."""

import hashlib
import platform
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

# Bounds the memory that one call takes. Larger batches are no faster on a CPU.
_MAX_BATCH = 64
_BATCH_PIXELS = 8 * 224 * 224
_CPUINFO = Path("/proc/cpuinfo")
_MAC_CHIP_COMMAND = ("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")


def largest_batch(height: int, width: int) -> int:
    return max(1, min(_MAX_BATCH, _BATCH_PIXELS // (height * width)))


@cache
def processor_name(settings: str = "") -> str:
    """Return the processor's name with a digest of its instruction sets: virtual machines share names like "Xeon".

    `settings` names anything that changes which of them an engine uses.
    """
    name, features = _from_cpuinfo() if _CPUINFO.exists() else (_model_name(), _features_from_numpy())
    vector = sorted(each for each in features if each.startswith(("avx", "amx", "asimd", "sve", "i8mm", "sme")))
    digest = hashlib.sha256(" ".join(vector).encode()).hexdigest()[:8]
    return f"{name} with {settings} ({digest})" if settings else f"{name} ({digest})"


def _from_cpuinfo() -> tuple[str, list[str]]:
    """Read the processor's name and features on Linux, which lists more of them than NumPy does."""
    lines = (line.partition(":") for line in _CPUINFO.read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    return fields.get("model name", platform.machine()), fields.get("flags", fields.get("Features", "")).split()


def _model_name() -> str:
    """Name the processor on other systems. Python calls each of Apple's chips "arm", and NumPy sees them all alike."""
    model = platform.processor()
    if platform.system() == "Darwin":
        with suppress(OSError, subprocess.CalledProcessError):
            model = subprocess.run(_MAC_CHIP_COMMAND, capture_output=True, text=True, check=True).stdout
    return f"{platform.machine()} {model}".strip()


def _features_from_numpy() -> list[str]:
    """List the processor's features. NumPy's public report has only the groups that its own kernels are built for."""
    from numpy._core._multiarray_umath import __cpu_features__  # pyright: ignore[reportMissingImports]

    return [name.lower() for name, present in __cpu_features__.items() if present]
