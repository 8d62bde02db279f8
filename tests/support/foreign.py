"""ONNX files as other tools write them, and images for them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from scipy import ndimage

from edgeproof.graph import ModelFile, read_original
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.images import to_batch

PIXELS = np.uint8(255 * ndimage.zoom(np.random.default_rng(0).random((40, 2, 2, 3)), (1, 8, 8, 1), order=1))
IMAGES = to_batch(PIXELS)


def opened(path, **given):
    file = ModelFile.third_party(read_original(path, given, None), None)
    return file.open(CpuEngine), file.twin()


def linear(path, dims, *, dtype=TensorProto.FLOAT, before=(), after=(), constants=(), outputs=("y",)):
    """Whatever it is fed, flattened, times a fixed matrix. Returns that matrix."""
    weight = np.random.default_rng(1).normal(size=(768, 4)).astype(np.float32)
    steps = [*before, ("Cast", [], {"to": 1}), ("Reshape", ["rows"], {}), ("MatMul", ["weight"], {}), *after]
    names = ["x", *(f"v{index}" for index in range(len(steps) - 1)), "y"]
    nodes = [helper.make_node(op, [names[i], *more], [names[i + 1]], **kw) for i, (op, more, kw) in enumerate(steps)]
    values = {"weight": weight, "rows": np.array([-1, 768]), **dict(constants)}
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", dtype, dims)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in values.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return weight
