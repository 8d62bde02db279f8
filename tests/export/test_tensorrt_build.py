"""NVIDIA's own builder on every graph meant for TensorRT. It builds engines without a GPU, but cannot run them."""

import platform
import re
from collections import Counter

import onnx
import pytest

from edgeproof.export import export
from edgeproof.runtime import Bundle, InputShape
from edgeproof.train.recipes import PRESETS

if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
    pytest.skip("tensorrt-rtx is installed on x86-64 Linux only", allow_module_level=True)

import tensorrt_rtx as trt

SHAPES = {"apode": InputShape(channels=1, height=28, width=28), "dcc-ecnn": InputShape(channels=3, height=32, width=32)}


class Log(trt.ILogger):
    def __init__(self):
        super().__init__()
        self.lines = []

    def log(self, severity, message):
        self.lines += message.splitlines()


LOG = Log()  # TensorRT keeps the first logger for the life of the process.


def convolution_types(file, shape):
    """Build an engine, and count its convolutions by the types of their activations and weights."""
    LOG.lines.clear()
    builder = trt.Builder(LOG)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOG)
    assert parser.parse_from_file(str(file)), [str(parser.get_error(i)) for i in range(parser.num_errors)]
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("images", (1, *shape.chw), (8, *shape.chw), (32, *shape.chw))
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    assert builder.build_serialized_network(network, config) is not None, LOG.lines[-5:]
    layers = [line for line in LOG.lines if "LayerType: correlation" in line]
    return Counter(tuple(re.findall(r"Datatype: (\w+)", line)[:2]) for line in layers)


def test_every_tensorrt_variant_builds_and_keeps_its_precision(model_name, untrained, npz, sample, tmp_path):
    checkpoint = untrained(PRESETS[model_name]["paper"].config, SHAPES[model_name])
    result = export(checkpoint, out=tmp_path / "bundle", data=npz(sample.train.items[:40]), targets=["tensorrt"])
    bundle = Bundle.open(result.bundle)
    total = sum(node.op_type == "Conv" for node in onnx.load(bundle.graph_file("fp32")).graph.node)
    built = {name: convolution_types(bundle.graph_file(name), SHAPES[model_name]) for name in bundle.manifest.variants}
    assert built == {
        "reference": {("Float", "Float"): total},
        "fp32": {("Float", "Float"): total},
        "fp16-tensorrt": {("Half", "Half"): total},
        "int8-tensorrt": {("Int8", "Int8"): total - 1, ("Float", "Float"): 1},
    }
