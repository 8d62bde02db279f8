"""The `cuda` backend: ONNX Runtime's CUDA provider, with inputs and outputs bound to buffers on the GPU."""

import sys
import threading
from contextlib import redirect_stdout
from typing import Any, ClassVar

import numpy as np

from ..errors import RequirementError
from ..images import Batch
from ..paths import EulerPath
from ..schema import Precision
from .base import EngineIdentity, Logits
from .cpu import CpuEngine, import_onnxruntime
from .driver import USE_CUDA_12, Gpu, first_gpu, installed_for, release


class CudaEngine(CpuEngine):
    name, is_target = "cuda", False
    few_sizes = True  # cuDNN picks its kernels anew for each shape.
    device: ClassVar[str] = "cuda"
    provider: ClassVar[tuple[str, dict[str, str]]] = ("CUDAExecutionProvider", {"use_tf32": "0"})

    def __init__(
        self, model: bytes, *, threads: int | None = None, save_memory: bool = False, simulated: bool = False
    ) -> None:
        self.identity()
        if preload := getattr(import_onnxruntime(), "preload_dlls", None):  # Finds CUDA and cuDNN in pip's packages.
            with redirect_stdout(sys.stderr):
                preload()
        super().__init__(model, threads=threads, save_memory=save_memory, simulated=simulated)
        if self._session.get_providers()[0] != self.provider[0]:
            raise RequirementError("ONNX Runtime could not start its CUDA provider: check its CUDA and cuDNN libraries")
        self._session.disable_fallback()
        self._bound: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._lock = threading.Lock()

    @classmethod
    def identity(cls) -> EngineIdentity:
        gpu, onnxruntime = first_gpu(), import_onnxruntime("gpu")
        if cls.provider[0] not in onnxruntime.get_available_providers():
            raise RequirementError(
                "this ONNX Runtime has no CUDA provider: uninstall onnxruntime and onnxruntime-gpu, which overwrite "
                "each other, and install the gpu extra"
            )
        if built_for := getattr(onnxruntime, "cuda_version", None):
            gpu.check_runs("ONNX Runtime", release(built_for)[0])
        _check_cudnn(gpu)
        return EngineIdentity(backend=cls.name, version=onnxruntime.__version__, processor=str(gpu))

    @classmethod
    def deploys(cls, target: str | None, precision: Precision) -> bool:
        """Accept only FP32 and FP16: the provider has no fast INT8 convolution, and would compute bf16 in FP32."""
        return precision in ("fp32", "fp16")

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        feeds = {"images": images} if path is None else {"images": images, "path": path}
        with self._lock:
            if len(images) not in self._bound:
                self._bound[len(images)] = self._bind(feeds)
            binding, buffers = self._bound[len(images)]
            for name, values in feeds.items():
                buffers[name].update_inplace(values)
                # Bound anew each time: an input that a CPU node reads is copied when it is bound.
                binding.bind_ortvalue_input(name, buffers[name])
            binding.synchronize_inputs()
            self._session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return np.array(buffers["logits"].numpy())

    def _bind(self, feeds: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        arrays = {**feeds, "logits": np.empty((len(feeds["images"]), self.classes), np.float32)}
        allocate = import_onnxruntime().OrtValue.ortvalue_from_shape_and_type
        buffers = {name: allocate(array.shape, array.dtype.type, self.device, 0) for name, array in arrays.items()}
        binding = self._session.io_binding()
        binding.bind_ortvalue_output("logits", buffers["logits"])
        return binding, buffers


def _check_cudnn(gpu: Gpu) -> None:
    """ONNX Runtime lists its CUDA provider whatever state cuDNN is in."""
    installed = installed_for("nvidia-cudnn-cu{}")
    if len(installed) > 1:
        raise RequirementError(
            f"cuDNN is installed for both CUDA {min(installed)} and {max(installed)}, which overwrite each other: in a "
            "new environment, install a torch and an onnxruntime-gpu that are built for the same CUDA"
        )
    for version in installed.values():
        if release(version) >= (9, 11) and gpu.capability < (7, 5):
            raise RequirementError(f"cuDNN {version} does not support {gpu}: {USE_CUDA_12}")
