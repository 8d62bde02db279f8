"""The `cpu` backend: ONNX Runtime's CPU provider."""

import math
import os
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from ..errors import missing_extra
from ..images import Batch
from ..paths import EulerPath
from ..threads import cores, pool
from .base import Backend, EngineIdentity, Logits
from .processor import largest_batch, processor_name

_FEWEST_TO_SHARE = 4
_PIECE = 8
_LARGEST_SHARED_MODEL = 2**25
"""A larger model's layers keep every thread busy as they are, and a second copy of it would take much memory."""
_PROVIDER = ("CPUExecutionProvider", {})


class CpuEngine(Backend):
    name = "cpu"
    provider: ClassVar[tuple[str, dict[str, str]]] = _PROVIDER

    def __init__(
        self, model: bytes, *, threads: int | None = None, save_memory: bool = False, simulated: bool = False
    ) -> None:
        self._open = partial(open_session, save_memory=save_memory, simulated=simulated, provider=self.provider)
        self._session = self._open(model, threads=threads)
        batch, _, height, width = self._session.get_inputs()[0].shape
        self.min_batch, self.max_batch = (batch, batch) if isinstance(batch, int) else (1, largest_batch(height, width))
        self.classes = self._session.get_outputs()[0].shape[-1]
        self._threads = threads or cores()
        shares = not (save_memory or isinstance(batch, int)) and self._threads > 1
        self._model = model if shares and len(model) <= _LARGEST_SHARED_MODEL else None

    @classmethod
    def identity(cls) -> EngineIdentity:
        return EngineIdentity(backend=cls.name, version=import_onnxruntime().__version__, processor=processor_name())

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        """ONNX Runtime runs norms and other small operators on one thread, so threads do better to share the images."""
        feeds = {} if path is None else {"path": path}
        if self._model is None or len(images) < max(_FEWEST_TO_SHARE, self._threads):
            return self._session.run(["logits"], feeds | {"images": images})[0]
        session, others = self._one_thread_session, pool(self._threads - 1)

        size = min(_PIECE, math.ceil(len(images) / self._threads))
        starts, logits = iter(range(0, len(images), size)), np.empty((len(images), self.classes), np.float32)

        def work() -> None:
            for start in starts:
                piece = slice(start, start + size)
                logits[piece] = session.run(["logits"], feeds | {"images": images[piece]})[0]

        helpers = [others.submit(work) for _ in range(self._threads - 1)]
        work()
        for helper in helpers:
            helper.result()
        return logits

    @cached_property
    def _one_thread_session(self) -> Any:
        assert self._model is not None
        return self._open(self._model, threads=1)


def open_session(
    model: bytes,
    *,
    threads: int | None = None,
    save_memory: bool = False,
    simulated: bool = False,
    provider: tuple[str, dict[str, str]] = _PROVIDER,
) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.enable_mem_pattern = not save_memory  # It speeds up small batches, and keeps a block for each size.
    options.log_severity_level = 4  # Errors are raised too, and need not be printed twice.
    # Between calls, spinning workers would take the cores from other sessions and from the caller.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A graph given as bytes could otherwise name any file under the working folder as its weights.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    if simulated:  # It would round a float bias to int32, which overflows on a channel whose weights are near zero.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    start = partial(onnxruntime.InferenceSession, model, options, providers=[provider], enable_fallback=False)
    unsafe = {"MatmulTransposeFusion"}  # It crashes the process on some FP16 attention, and gains nothing on FP32.
    try:
        return start(disabled_optimizers=unsafe)
    except Exception as error:  # On Arm it moves FP16 pools to channels last, and then has no kernel for them.
        if "com.ms.internal.nhwc" not in str(error):
            raise
        return start(disabled_optimizers={*unsafe, "NhwcTransformer"})


def import_onnxruntime(extra: str = "cpu") -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise missing_extra("onnxruntime", extra) from error
    return onnxruntime
