"""Building a serialized engine from an ONNX graph. TensorRT-RTX does this without a GPU."""

import hashlib
import importlib
import platform
from collections import deque
from functools import cache
from typing import Any

from ...cache import CacheEntry
from ...errors import InputError, RequirementError, describe, missing_extra
from ..driver import Gpu, installed_for, release

BATCH_PROFILE = (1, 8, 32)
"""The smallest batch, the one that kernels are tuned for, and the largest."""

_FLAGS = ("strongly typed", "no TF32", "capturable")
_OLDEST = (10, 3)
_NO_DLA_COMPILER = (
    "it needs libnvdla_compiler.so. On JetPack 6, install nvidia-l4t-dla-compiler with apt, on the host if this is a "
    "container. JetPack 7 has no such package, and needs its own TensorRT"
)


@cache
def import_tensorrt() -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            trt = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) == name:
                continue
            cause = _NO_DLA_COMPILER if "libnvdla_compiler" in str(error) else describe(error)
            raise RequirementError(f"{name} is installed, but does not load: {cause}") from error
        if name == "tensorrt" and release(trt.__version__) < _OLDEST:
            raise RequirementError(f"TensorRT is {trt.__version__}, and the oldest that works is 10.3 (JetPack 6.1)")
        return trt
    raise missing_extra("tensorrt", "gpu")


def check_supports(trt: Any, gpu: Gpu) -> None:
    """Refuse a GPU that TensorRT cannot use. TensorRT would notice only at a build or load, after being chosen."""
    name = f"{trt.__name__} {trt.__version__}"
    if trt.__name__ == "tensorrt_rtx":
        if not hasattr(trt.ComputeCapability, _architecture(gpu)):
            raise RequirementError(f"{name} does not support {gpu}: the gpu extra has the full TensorRT")
    elif gpu.capability < (oldest := (7, 0) if release(trt.__version__) < (10, 5) else (7, 5)):
        raise RequirementError(f"{name} needs sm_{oldest[0]}{oldest[1]} or later, and the GPU is {gpu}")
    for cuda in installed_for(trt.__name__ + "_cu{}_bindings"):  # One from the system comes with its own CUDA.
        gpu.check_runs(name, cuda)


def _architecture(gpu: Gpu) -> str:
    return "SM{}{}".format(*gpu.capability)


@cache
def logger(trt: Any) -> Any:
    """Return a logger that keeps errors for our messages. TensorRT keeps its first one for the life of the process."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=3)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(" ".join(message.split())[:300])

    return Logger()


def plan_for(trt: Any, gpu: Gpu, model: bytes, *, rebuild: bool = False) -> bytes:
    """Return the cached serialized engine for the graph, or build a new one."""
    machine = {
        "tensorrt": [trt.__name__, trt.__version__],
        "platform": [platform.system(), platform.machine()],
        "gpu": [gpu.name, gpu.capability],
        "flags": _FLAGS,
    }
    entry = CacheEntry(
        "tensorrt", "plan", machine | {"onnx": hashlib.sha256(model).hexdigest(), "profile": BATCH_PROFILE}
    )
    plan = None if rebuild else entry.read()
    if plan is None:
        entry.write(plan := _build(trt, gpu, model, CacheEntry("tensorrt", "timings", machine)))
    return plan


def _build(trt: Any, gpu: Gpu, model: bytes, timings: CacheEntry) -> bytes:
    log = logger(trt)
    log.errors.clear()
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(model):
        error = parser.get_error(0)  # For an unknown operator, its description is only "false".
        raise InputError(f"TensorRT cannot read the {error.node_operator()} node {error.node_name()}: {error.desc()}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    inputs = {(tensor := network.get_input(index)).name: tuple(tensor.shape) for index in range(network.num_inputs)}
    if inputs["images"][0] < 0:
        profile = builder.create_optimization_profile()
        profile.set_shape("images", *((batch, *inputs["images"][1:]) for batch in BATCH_PROFILE))
        config.add_optimization_profile(profile)
    if trt.__name__ == "tensorrt_rtx":  # It would otherwise build for every recent GPU but not for older ones.
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, _architecture(gpu)), 0)
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Without it, RTX cannot be captured in a graph.

    for known in (timings.read() or b"", b""):
        measured = config.create_timing_cache(known)
        if measured is not None and config.set_timing_cache(measured, False):
            break
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RequirementError(f"TensorRT could not build an engine: {'; '.join(log.errors)}")
    if measured is not None:
        timings.write(bytes(measured.serialize()))
    return bytes(plan)
