"""Small ONNX files that tell which colour of an image is brightest, and images for them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIDE = 8


def images(count=600, seed=0, lead=120):
    """Three classes, each with its colour brighter by `lead`."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    noise = rng.integers(0, 60, (count, SIDE, SIDE, 3)) + rng.integers(0, 60, (count, 1, 1, 3))
    return np.uint8(noise + lead * np.eye(3)[labels][:, None, None]), labels


def write(file, weight=None, bias=(0, 0, 0), after=(), metadata=None):
    """Each colour's mean, times `weight`, plus `bias`. `after` has more steps, as operators with their constants."""
    weight = 10 * np.eye(3) if weight is None else weight
    stem = np.eye(3, dtype=np.float32)[:, :, None, None]
    steps = [
        ("Conv", stem),
        ("GlobalAveragePool",),
        ("Flatten",),
        ("Gemm", np.float32(weight), np.float32(bias)),
        *after,
    ]
    nodes, constants = [], []
    for number, (operator, *own) in enumerate(steps):
        names = [f"c{number}-{index}" for index in range(len(own))]
        constants += [numpy_helper.from_array(np.asarray(x), name) for x, name in zip(own, names, strict=True)]
        nodes.append(helper.make_node(operator, [f"v{number}", *names], [f"v{number + 1}"]))
    kind = TensorProto.INT8 if steps[-1][0] == "QuantizeLinear" else TensorProto.FLOAT
    ends = (
        helper.make_tensor_value_info("v0", TensorProto.FLOAT, ["n", 3, SIDE, SIDE]),
        helper.make_tensor_value_info(f"v{len(steps)}", kind, ["n", len(bias)]),
    )
    graph = helper.make_graph(nodes, "hues", ends[:1], ends[1:], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, file)
    return file
