"""The `openvino` backend: OpenVINO's CPU device."""

import importlib
import os
import sys
import threading
from functools import cache
from typing import Any

import numpy as np

from ..errors import RequirementError, describe, missing_extra
from ..images import Batch
from ..paths import EulerPath
from ..schema import Precision
from .base import Backend, EngineIdentity, Logits
from .processor import largest_batch, processor_name

_CONVERTER = "openvino.tools.ovc"
_LARGEST_PIECE = 16
_ONEDNN_CAP = "ONEDNN_MAX_CPU_ISA"
_KERNEL_VARIABLES = {
    _ONEDNN_CAP: ("ALL", "DEFAULT"),
    "ONEDNN_CPU_ISA_HINTS": ("NO_HINTS",),
    "ONEDNN_DEFAULT_FPMATH_MODE": ("STRICT",),
    "OV_CPU_MAX_ISA": ("ALL", "DEFAULT"),
}
"""The environment variables that choose its kernels, each with the values that change nothing."""
_CAPS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")


class OpenVinoEngine(Backend):
    """An OpenVINO engine. It is fastest compiled for one batch size, so runs single images and one larger size."""

    name = "openvino"
    triton_backend = "openvino"

    def __init__(
        self, model: bytes, *, threads: int | None = None, save_memory: bool = False, simulated: bool = False
    ) -> None:
        self._graph = _core().read_model(model)
        stores_bf16 = any(node.get_output_element_type(0).get_type_name() == "bf16" for node in self._graph.get_ops())
        self._settings = {
            # Left to itself, it computes in bf16 or FP16 wherever the processor can.
            "INFERENCE_PRECISION_HINT": "bf16" if stores_bf16 and _has_bf16() and not simulated else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # It would otherwise round inputs that the graph leaves in float.
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads or 0,
            "ENABLE_CPU_PINNING": False,  # Two processes would pin their threads to the same cores.
        }
        if simulated:  # Without VNNI, its integer kernels would saturate on another target's full-range weights.
            self._settings["LP_TRANSFORMS_MODE"] = False
        batch, *sides = self._graph.input("images").partial_shape
        self._sides = [side.get_length() for side in sides]
        if batch.is_static:
            self.min_batch = self.max_batch = self._piece = batch.get_length()
        else:
            self.min_batch, self.max_batch = 1, largest_batch(*self._sides[1:])
            self._piece = min(_LARGEST_PIECE, max(1, self.max_batch // 2))
        self._requests: dict[int, _Request] = {}
        self._lock = threading.Lock()
        self.classes = self._request(self.min_batch).logits.shape[-1]

    @classmethod
    def identity(cls) -> EngineIdentity:
        _core()
        version = import_openvino().__version__.partition("-")[0]
        settings = " ".join(f"{name}={value}" for name, value in _kernel_settings().items())
        return EngineIdentity(backend=cls.name, version=version, processor=processor_name(settings))

    @classmethod
    def deploys(cls, target: str | None, precision: Precision) -> bool:
        return super().deploys(target, precision) and (precision != "bf16" or _has_bf16())

    @classmethod
    def triton_settings(cls, precision: Precision, largest: tuple[int, ...] | None) -> list[str]:
        # Triton's backend takes `max_batch_size` as the only size, unless it pads. A free batch dimension would cost
        # less, but compiled for one, OpenVINO gives wrong INT8 answers to a single image in a MobileNet.
        switches = {"ENABLE_BATCH_PADDING": largest is not None, "HINT_BF16": precision == "bf16"}
        lines = [f'parameters {{ key: "{key}" value {{ string_value: "YES" }} }}' for key, on in switches.items() if on]
        return ['default_model_filename: "model.onnx"', *super().triton_settings(precision, largest), *lines]

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        with self._lock:
            if len(images) == self.min_batch:
                return self._request(len(images)).run(images, path).copy()
            logits, start = np.empty((len(images), self.classes), np.float32), 0
            while left := len(images) - start:
                size = self._piece if 2 * left > self._piece else 1
                part = slice(start, start := start + min(size, left))
                logits[part] = self._request(size).run(images[part], path)
            return logits

    def _request(self, size: int) -> "_Request":
        if size not in self._requests:
            (fixed := self._graph.clone()).reshape({"images": [size, *self._sides]})
            self._requests[size] = _Request(_core().compile_model(fixed, "CPU", self._settings))
        return self._requests[size]


class _Request:
    """A compiled graph, with arrays that are its own input and output."""

    def __init__(self, compiled: Any) -> None:
        self._request = request = compiled.create_infer_request()
        self._inputs = {name: request.get_tensor(port).data for port in compiled.inputs for name in port.names}
        for array in self._inputs.values():
            array.fill(0)
        request.infer()  # The shape of an output that follows an If is known only then.
        self.logits = request.get_tensor("logits").data

    def run(self, images: Batch, path: EulerPath | None) -> Logits:
        """Return logits that last until the next call. Rows beyond `images` keep old values, and affect no other."""
        self._inputs["images"][: len(images)] = images
        if path is not None:
            self._inputs["path"][:] = path
        return self._request.infer(share_outputs=True)[0][: len(images)]


@cache
def import_openvino() -> Any:
    """Import OpenVINO without its model converter, which reports to Intel that it was imported."""
    blocked = sys.modules.setdefault(_CONVERTER, None) is None  # pyright: ignore[reportArgumentType]
    try:
        return importlib.import_module("openvino")
    except (ImportError, OSError) as error:
        if getattr(error, "name", None) == "openvino":
            raise missing_extra("openvino", "openvino") from error
        raise RequirementError(f"openvino is installed, but does not load: {describe(error)}") from error
    finally:
        if blocked:
            del sys.modules[_CONVERTER]


@cache
def _core() -> Any:
    _kernel_settings()  # OpenVINO reads them once, so a later change to the environment must not count.
    return import_openvino().Core()


@cache
def _kernel_settings() -> dict[str, str]:
    """Read the variables that change its kernels. oneDNN ignores a value's case, and takes `DNNL_` as a prefix too."""
    values = {
        name: (os.environ.get(name) or os.environ.get(name.replace("ONEDNN_", "DNNL_"), "")).upper()
        for name in _KERNEL_VARIABLES
    }
    return {name: value for name, value in values.items() if value and value not in _KERNEL_VARIABLES[name]}


@cache
def _has_bf16() -> bool:
    """Tell whether it computes in bf16 here. It lists the processor's bf16 even when oneDNN may not use that."""
    try:
        listed = "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    except RequirementError:
        return False
    return listed and _kernel_settings().get(_ONEDNN_CAP) not in _CAPS_WITHOUT_BF16
