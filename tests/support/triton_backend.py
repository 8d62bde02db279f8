"""Triton's ONNX Runtime and OpenVINO backends on the CPU, in Python, since the server that pip installs has neither."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

LEVELS = {-1: "ORT_ENABLE_BASIC", 0: "ORT_ENABLE_ALL", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
"""What the real backend makes of `optimization { graph { level } }`."""


def open_model(file, level, optimized=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, LEVELS[level])
    options.optimized_model_filepath, options.intra_op_num_threads = str(optimized), 1
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


class OnnxRuntimeBackend:
    def __init__(self, folder, config):
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        self._session = open_model(folder / "model.onnx", level)

    def run(self, images):
        return self._session.run(["logits"], {"images": images})[0]


class OpenVinoBackend:
    """It has the real backend's rules for names, shapes and batches, but not its option to reshape."""

    def __init__(self, folder, config):
        sys.modules.setdefault("openvino.tools.ovc", None)  # Its converter would report the import to Intel.
        import openvino

        core, self._batch = openvino.Core(), config.get("max_batch_size", 0)
        model = core.read_model(folder / (config.get("default_model_filename") or "model.xml"))
        ports = {port.get_any_name(): port for port in (*model.inputs, *model.outputs)}
        for tensor in (*config["input"], *config["output"]):
            stated, shape = [self._batch] * bool(self._batch) + tensor["dims"], ports[tensor["name"]].partial_shape
            if any(side.is_static and side.get_length() != int(n) for side, n in zip(shape, stated, strict=True)):
                raise ValueError(f"{tensor['name']} has the shape {shape}, and the configuration says {stated}")
        if self._batch:
            model.reshape([self._batch, *map(int, config["input"][0]["dims"])])
        switches = {key for key, value in config.get("parameters", {}).items() if value["string_value"] == "YES"}
        hints = {"INFERENCE_PRECISION_HINT": "bf16"} if "HINT_BF16" in switches else {}
        self._compiled = core.compile_model(model, "CPU", hints | {"INFERENCE_NUM_THREADS": 1})
        self._pads = "ENABLE_BATCH_PADDING" in switches

    def run(self, images):
        missing = self._batch - len(images) if self._batch else 0
        if missing and not self._pads:
            raise ValueError(f"a request must hold {self._batch} images, and this one holds {len(images)}")
        return self._compiled(np.pad(images, [(0, missing), (0, 0), (0, 0), (0, 0)]))["logits"][: len(images)]


def open_backend(folder, config):
    """Load one version of a repository's model. `config` is its `config.pbtxt` in the form of JSON."""
    return {"onnxruntime": OnnxRuntimeBackend, "openvino": OpenVinoBackend}[config["backend"]](folder, config)


class TritonPythonModel:
    def initialize(self, args):
        folder = Path(args["model_repository"], args["model_version"])
        self._backend = open_backend(folder, json.loads(args["model_config"]))

    def execute(self, requests):
        import triton_python_backend_utils as triton  # It exists only inside the server.

        batches = (triton.get_input_tensor_by_name(request, "images").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("logits", self._backend.run(each))]) for each in batches]
