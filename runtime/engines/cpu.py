"""The `cpu` backend: ONNX Runtime's CPU provider."""

import hashlib
import platform
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import missing_extra
from ..images import Batch
from ..manifest import EulerPath
from .base import Engine, EngineIdentity, Logits

# Bounds the memory that one call takes. Larger batches are no faster on a CPU.
_MAX_BATCH = 64


class CpuEngine(Engine):
    target = "cpu"

    def __init__(self, model: bytes, *, threads: int | None = None) -> None:
        self._session = open_session(model, threads=threads)
        batch = self._session.get_inputs()[0].shape[0]
        self.min_batch, self.max_batch = (batch, batch) if isinstance(batch, int) else (1, _MAX_BATCH)
        self.classes = self._session.get_outputs()[0].shape[-1]

    @classmethod
    def identity(cls) -> EngineIdentity:
        return EngineIdentity(backend="cpu", version=import_onnxruntime().__version__, processor=_processor())

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        feeds = {"images": images} if path is None else {"images": images, "path": path}
        return self._session.run(["logits"], feeds)[0]


def open_session(model: bytes, *, threads: int | None = None) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # Errors are raised too, and need not be printed twice.
    # Between calls, spinning workers would take the cores from other sessions and from the caller.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise missing_extra("onnxruntime", "cpu") from error
    return onnxruntime


@cache
def _processor() -> str:
    """The CPU's name, with a digest of its instruction sets: virtual machines share names like "Xeon"."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return f"{platform.machine()} {platform.processor()}".strip()
    lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    features = fields.get("flags", fields.get("Features", "")).split()
    vector = sorted(name for name in features if name.startswith(("avx", "amx", "asimd", "sve", "i8mm", "sme")))
    digest = hashlib.sha256(" ".join(vector).encode()).hexdigest()[:8]
    return f"{fields.get('model name', platform.machine())} ({digest})"
