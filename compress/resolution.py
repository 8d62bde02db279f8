"""A lower working resolution. The graph keeps its input, and scales it down itself."""

import numpy as np
import onnx_ir as ir

from ..graph import Builder, rewrite, to_bytes, with_shapes
from ..runtime.engines import open_session
from .channels import width

SIDE_STEP = 16
"""Sides are multiples of this, so that each stride of a usual backbone divides them."""


def at_resolution(model: ir.Model, side: int) -> ir.Model | None:
    """Return a copy working at the shorter side `side`, or None if the model's size is fixed, like a transformer's."""
    model = with_shapes(model)
    whole = {n.name for n in model.graph if n.op_type == "AveragePool" and _is_one_pixel(n) and not _is_padded(n)}
    model = rewrite(model, lambda new, n: new.add("GlobalAveragePool", n.inputs[0]) if n.name in whole else None)
    images = model.graph.inputs[0]
    batch, channels, *sides = (size if isinstance(size, int) else 0 for size in list(images.shape or ()))
    old = np.array(sides)
    # Engines take the floor of a side times its scale, so the scale errs upwards.
    scales = np.nextafter((np.rint(old * side / old.min()) / old).astype(np.float32), np.float32(1))
    readers, new = list(images.uses()), Builder(model.graph, model.graph[0])
    smaller = new.add("Resize", images, None, np.array([1, 1, *scales], np.float32), mode="linear")
    for node, index in readers:
        node.replace_input_with(index, smaller)
    model, count = rewrite(model, lambda new, node: None), batch or 2
    try:
        (logits,) = open_session(to_bytes(model)).run(None, {"images": np.zeros((count, channels, *sides), np.float32)})
    except Exception:  # ONNX Runtime's errors share no base class of their own.
        return None
    return model if logits.shape == (count, width(model.graph.outputs[0])) else None


def _is_one_pixel(pool: ir.Node) -> bool:
    x = pool.inputs[0]
    return x is not None and list(x.shape or ())[2:] == list(pool.attributes["kernel_shape"].value)


def _is_padded(pool: ir.Node) -> bool:
    return any(pool.attributes.get_ints("pads", ())) or pool.attributes.get_string("auto_pad", "").startswith("SAME")
