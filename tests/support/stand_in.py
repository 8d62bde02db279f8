"""A CUDA driver and a TensorRT runtime that compute on the CPU, with the real ones' names and signatures.

They keep the rules that a mistake would break: work happens only when the stream is synchronised, a graph replays the
addresses and the shape that it captured, a context is current for one thread, and copies stay inside their buffers.
"""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx
from cuda.bindings import driver

from edgeproof.runtime import engines
from edgeproof.runtime.engines.tensorrt import build, engine

OK, CUresult = driver.CUresult.CUDA_SUCCESS, driver.CUresult


class Driver:
    CUresult, CUdevice_attribute = driver.CUresult, driver.CUdevice_attribute
    CUstream_flags, CUstreamCaptureMode = driver.CUstream_flags, driver.CUstreamCaptureMode

    def __init__(self):
        self.memory, self.pinned, self.graphs, self.streams = {}, {}, {}, set()
        self.pending, self.captured, self.thread = [], None, threading.local()
        self.launches, self.can_capture, self.replays_work = 0, True, True

    def enqueue(self, work):
        assert self.thread.current
        (self.pending if self.captured is None else self.captured).append(work)
        return (OK,)

    def allocate(self, pool, size):
        assert self.thread.current
        block = ctypes.create_string_buffer(b"\xff" * size, size)
        pool[ctypes.addressof(block)] = block
        return OK, ctypes.addressof(block)

    def cuInit(self, Flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, 13000

    def cuDeviceGet(self, ordinal):
        return OK, 0

    def cuDeviceGetName(self, length, dev):
        return OK, b"Stand-in\0".ljust(length)

    def cuDeviceGetAttribute(self, attrib, dev):
        return OK, 8 if attrib == self.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR else 9

    def cuDevicePrimaryCtxRetain(self, dev):
        return OK, "context"

    def cuCtxSetCurrent(self, ctx):
        self.thread.current = ctx
        return (OK,)

    def cuStreamCreate(self, Flags):
        self.streams.add(handle := len(self.streams) + 1)
        return OK, handle

    def cuStreamDestroy(self, hStream):
        self.streams.remove(hStream)
        return (OK,)

    def cuMemAlloc(self, bytesize):
        return self.allocate(self.memory, bytesize)

    def cuMemAllocHost(self, bytesize):
        return self.allocate(self.pinned, bytesize)

    def cuMemFree(self, dptr):
        del self.memory[dptr]
        return (OK,)

    def cuMemFreeHost(self, p):
        del self.pinned[p]
        return (OK,)

    def cuMemcpyHtoDAsync(self, dstDevice, srcHost, ByteCount, hStream):
        assert ByteCount <= min(len(self.memory[dstDevice]), len(self.pinned[srcHost]))
        return self.enqueue(lambda: ctypes.memmove(dstDevice, srcHost, ByteCount))

    def cuMemcpyDtoHAsync(self, dstHost, srcDevice, ByteCount, hStream):
        assert ByteCount <= min(len(self.memory[srcDevice]), len(self.pinned[dstHost]))
        return self.enqueue(lambda: ctypes.memmove(dstHost, srcDevice, ByteCount))

    def cuMemsetD8Async(self, dstDevice, uc, N, hStream):
        assert len(self.memory[dstDevice]) >= N
        return self.enqueue(lambda: ctypes.memset(dstDevice, uc, N))

    def cuStreamSynchronize(self, hStream):
        if self.captured is not None:
            return (CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,)
        while self.pending:
            self.pending.pop(0)()
        return (OK,)

    def cuStreamBeginCapture(self, hStream, mode):
        self.captured = []
        return (OK,)

    def cuStreamEndCapture(self, hStream):
        work, self.captured = self.captured, None
        if not self.can_capture:
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        self.graphs[graph := object()] = work
        return OK, graph

    def cuGraphInstantiate(self, hGraph, flags):
        self.graphs[executable := object()] = self.graphs[hGraph]
        return OK, executable

    def cuGraphLaunch(self, hGraphExec, hStream):
        self.launches += 1
        self.pending += self.graphs[hGraphExec]
        return (OK,)

    def cuGraphDestroy(self, hGraph):
        del self.graphs[hGraph]
        return (OK,)

    def cuGraphExecDestroy(self, hGraphExec):
        return self.cuGraphDestroy(hGraphExec)


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy == tensorrt_rtx.ExecutionContextAllocationStrategy.USER_MANAGED


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses, self._shape, self._scratch, self._has_run = engine, {}, None, None, False

    def set_device_memory(self, memory, size):
        assert len(self._engine._driver.memory[memory]) >= size >= self._engine.device_memory_size_v2
        self._scratch = memory

    def set_input_shape(self, name, shape):
        self._shape = shape
        batch, *rest = self._engine.get_tensor_shape(name)
        return list(shape[1:]) == rest and (1 <= shape[0] <= 32 if batch < 0 else shape[0] == batch)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        engine, shape, gpu = self._engine, self._shape, self._engine._driver
        blocks = {name: gpu.memory[self._addresses[name]] for name in engine._shapes}
        if not self._scratch or engine._broken or (gpu.captured is not None and not self._has_run):
            return False

        def work():
            feeds = {"images": np.frombuffer(blocks["images"], np.float32, np.prod(shape)).reshape(shape)}
            feeds |= {"path": np.frombuffer(blocks["path"], np.int64)} if "path" in blocks else {}
            logits = engine._session.run(None, feeds)[0]
            np.frombuffer(blocks["logits"], np.float32, logits.size)[:] = logits.ravel()

        self._has_run = True
        if gpu.captured is None or gpu.replays_work:
            gpu.enqueue(work)
        return True


class ICudaEngine:
    device_memory_size_v2 = 1024
    num_io_tensors = 0

    def __init__(self, gpu, model):
        self._driver, self._session, self._broken = gpu, onnxruntime.InferenceSession(model), False
        values = (*self._session.get_inputs(), *self._session.get_outputs())
        self._shapes = {v.name: [size if isinstance(size, int) else -1 for size in v.shape] for v in values}
        self.num_io_tensors = len(values)

    def get_tensor_name(self, index):
        return list(self._shapes)[index]

    def get_tensor_shape(self, name):
        return tensorrt_rtx.Dims(self._shapes[name])

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, strategy):
        return IExecutionContext(self)


class Runtime:
    """Its plans are the ONNX graphs themselves."""

    def __init__(self, gpu):
        self._driver = gpu

    def deserialize_cuda_engine(self, serialized_engine):
        return None if serialized_engine.startswith(b"stale") else ICudaEngine(self._driver, serialized_engine)


def tensorrt(gpu):
    class Module(SimpleNamespace):
        __hash__ = object.__hash__

    real = (
        "__name__",
        "__version__",
        "ILogger",
        "ComputeCapability",
        "ExecutionContextAllocationStrategy",
        "DynamicShapesKernelSpecializationStrategy",
    )
    return Module(Runtime=lambda logger: Runtime(gpu), **{name: getattr(tensorrt_rtx, name) for name in real})


def install(set_attribute):
    """Put the stand-ins under the real backend, and return the driver. `set_attribute` may be `setattr`."""
    module = tensorrt(gpu := Driver())
    set_attribute(engines.driver, "bindings", lambda: gpu)
    set_attribute(engine, "first_gpu", engines.driver.first_gpu.__wrapped__)
    set_attribute(engine, "import_tensorrt", lambda: module)
    set_attribute(build, "_build", lambda trt, gpu, model, timings: model)
    return gpu
