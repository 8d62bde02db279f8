"""The few calls of the CUDA driver that the GPU backends need, through cuda-bindings."""

import ctypes
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..errors import RequirementError, describe, missing_extra


class CudaError(RequirementError):
    """A call that the driver or TensorRT turned down."""


USE_CUDA_12 = "install the gpu-cuda12 extra in place of gpu, in a new environment"
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "the NVIDIA driver shows no GPU to this process: check CUDA_VISIBLE_DEVICES, Docker's "
    "--gpus, and on Jetson that this user is in the video group",
    "CUDA_ERROR_NOT_SUPPORTED": "on Jetson, this user must be in the host's video and render groups: add it with "
    "usermod, or with Docker's --group-add",
}
"""For a driver that is there but does not start."""


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    context: Any = None
    driver: tuple[int, int] = (0, 0)
    """The newest CUDA that its driver runs."""

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability[0]}{self.capability[1]})"

    def check_runs(self, library: str, cuda: int) -> None:
        """Refuse a library built for too new a CUDA, which would load and fail only at its first kernel."""
        if cuda >= 13 and self.capability < (7, 5):
            raise RequirementError(f"{library} is built for CUDA {cuda}, which does not support {self}: {USE_CUDA_12}")
        if cuda > self.driver[0]:  # Any driver of the same major version will do.
            raise RequirementError(
                f"{library} is built for CUDA {cuda}, but the NVIDIA driver supports only CUDA "
                f"{self.driver[0]}.{self.driver[1]}: update the driver, or {USE_CUDA_12}"
            )


@cache
def bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise missing_extra("cuda-bindings", "gpu") from error


def call(function: str, *arguments: object) -> Any:
    """Call a driver function, check its status and return any result. Every binding returns the two in that order."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status != bindings().CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function} gave {status.name}")
    return results[0] if results else None


@cache
def first_gpu() -> Gpu:
    """Return the first GPU. Call this before touching TensorRT, whose runtime crashes the process with no driver."""
    attributes = bindings().CUdevice_attribute
    try:
        call("cuInit", 0)
    except CudaError as error:
        remedy = _REMEDIES.get(str(error).split()[-1], "the NVIDIA driver does not start")
        raise RequirementError(f"{error}; {remedy}") from error
    except RuntimeError as error:
        raise RequirementError(f"no NVIDIA driver for CUDA 12 or later was found ({describe(error)})") from error
    device = call("cuDeviceGet", 0)
    major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    driver = divmod(call("cuDriverGetVersion") // 10, 100)
    return Gpu(name, (major, minor), call("cuDevicePrimaryCtxRetain", device), driver)


@cache
def installed_for(package: str) -> dict[int, str]:
    """Return the version of an NVIDIA pip package for each major CUDA version, which `{}` in `package` stands for."""
    return {cuda: found.version for cuda in range(12, 16) for found in distributions(name=package.format(cuda))}


def release(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of `version`."""
    return tuple(map(int, version.split(".")[:2]))


class Stream:
    """A stream, with the memory and the graphs that are used on it. `close` frees them all."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.enter()
        self.handle = call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._owned = [("cuStreamDestroy", self.handle)]

    def enter(self) -> None:
        """Make the GPU's context current. That holds for one thread only, and a server calls from another."""
        call("cuCtxSetCurrent", self._gpu.context)

    def device_memory(self, size: int) -> int:
        return int(self._own("cuMemFree", call("cuMemAlloc", max(1, size))))

    def pinned_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = int(self._own("cuMemFreeHost", call("cuMemAllocHost", size)))
        return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(address)).view(dtype).reshape(shape)

    def upload(self, host: NDArray[Any], device: int) -> None:
        call("cuMemcpyHtoDAsync", device, host.ctypes.data, host.nbytes, self.handle)

    def download(self, host: NDArray[Any], device: int) -> None:
        call("cuMemcpyDtoHAsync", host.ctypes.data, device, host.nbytes, self.handle)

    def spoil(self, device: int, size: int) -> None:
        """Fill a buffer with NaNs."""
        call("cuMemsetD8Async", device, 0xFF, size, self.handle)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Return a function that does the work of `enqueue` in one launch. Raise `CudaError` if capture fails."""
        call("cuStreamBeginCapture", self.handle, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:  # A stream that is left capturing runs nothing.
            graph = self._own("cuGraphDestroy", call("cuStreamEndCapture", self.handle))
        executable = self._own("cuGraphExecDestroy", call("cuGraphInstantiate", graph, 0))
        return lambda: call("cuGraphLaunch", executable, self.handle)

    def close(self) -> None:
        self.enter()
        while self._owned:
            call(*self._owned.pop())

    def _own(self, release: str, resource: Any) -> Any:
        self._owned.append((release, resource))
        return resource
