"""Attention, respelled so that TensorRT fuses it, and needs no extra pass over memory on either side."""

import numpy as np
import onnx_ir as ir

from ..build import Builder, rewrite, with_shapes
from ..walk import attributes, constant, made_by


def scale_queries_only(model: ir.Model) -> ir.Model:
    """Move a factor on attention's keys to its queries. PyTorch gives each the root of the scale."""

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        if not _scales_keys(node):
            return None
        (queries, first), (keys, second) = map(_without_factor, node.inputs)
        return new.copy(node, new.add("Mul", queries, first * second), keys)[0]

    return rewrite(model, rule) if any(map(_scales_keys, model.graph)) else model


def without_idle_masks(model: ir.Model) -> ir.Model:
    """Remove PyTorch's guard for a row that a mask hides whole, if it hides none, and the mask if it hides nothing.

    TensorRT fails to build FP16 attention with that guard in it.
    """

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        if not (found := _behind_idle_guard(node)):
            return None
        softmax, scores = found
        return new.add("Softmax", scores, **attributes(softmax))

    return rewrite(model, rule) if any(map(_behind_idle_guard, model.graph)) else model


def project_by_token(model: ir.Model) -> ir.Model:
    """Give the INT8 layer behind attention its rows by token and then by image, as the fused kernel writes them.

    The kernel can then round its own output. A factor on that output's channels would be in the way, and so moves
    to the values, of which the output is a weighted mean.
    """

    def rule(new: Builder, node: ir.Node) -> ir.Value | None:
        if node.name not in sizes or not (found := _behind_attention(node)):
            return None
        (mix, factors, quantize, dequantize), (heads, tokens, depth, outputs) = found, sizes[node.name]
        weights, values = mix.inputs
        if (factors != 1).any():
            values = new.add("Mul", values, np.broadcast_to(factors.ravel(), heads * depth).reshape(heads, 1, depth))
        by_head = new.add("Reshape", new.copy(mix, weights, values)[0], np.array([-1, tokens, depth]))
        rows = new.add("Reshape", new.add("Transpose", by_head, perm=(1, 0, 2)), np.array([-1, heads * depth]))
        for rounding in (quantize, dequantize):
            (rows,) = new.copy(rounding, rows, *rounding.inputs[1:])
        by_token = new.add("Reshape", new.copy(node, rows, node.inputs[1])[0], np.array([tokens, -1, outputs]))
        return new.add("Transpose", by_token, perm=(1, 0, 2))

    if not any(map(_behind_attention, model.graph)):
        return model
    model = with_shapes(model)
    sizes = {node.name: known for node in model.graph if (known := _sizes(node))}
    return rewrite(model, rule)


def _without_factor(value: ir.Value | None) -> tuple[ir.Value | None, np.ndarray]:
    """What a Mul by a constant was applied to, and that constant. Any other value is itself times 1."""
    if (product := made_by(value, "Mul")) and (factor := constant(product.inputs[1])) is not None:
        return product.inputs[0], factor
    return value, np.ones((), np.float32)


def _scales_keys(node: ir.Node) -> bool:
    if node.op_type != "MatMul" or not all(made_by(value, "Mul") for value in node.inputs):
        return False
    splits = zip(node.inputs, map(_without_factor, node.inputs), strict=True)
    return all(rest is not value and factor.size == 1 and factor.ndim < 2 for value, (rest, factor) in splits)


def _behind_idle_guard(guard: ir.Node) -> tuple[ir.Node, ir.Value | None] | None:
    """For a Where that replaces NaNs which a masked Softmax never gives: that Softmax, and the scores that it needs."""
    if guard.op_type != "Where" or not (test := made_by(guard.inputs[0], "IsNaN")):
        return None
    softmax = made_by(guard.inputs[2], "Softmax")
    if not softmax or test.inputs[0] is not guard.inputs[2] or not (masked := made_by(softmax.inputs[0], "Add")):
        return None
    scores, mask = masked.inputs[0], _known(masked.inputs[1])
    if mask is None or not made_by(scores, "MatMul") or softmax.attributes.get_int("axis", -1) != -1:
        return None
    every_row_shows = np.isfinite(np.atleast_1d(mask)).any(axis=-1).all()
    return (softmax, softmax.inputs[0] if mask.any() else scores) if every_row_shows else None


def _known(mask: ir.Value | None) -> np.ndarray | None:
    """The values of a mask that follows from constants, short of being repeated for each image."""
    if spread := made_by(mask, "Expand"):
        return _known(spread.inputs[0])
    if choice := made_by(mask, "Where"):
        shown, first, second = map(_known, choice.inputs)
        return None if shown is None or first is None or second is None else np.where(shown, first, second)
    return constant(mask)


def _behind_attention(layer: ir.Node) -> tuple[ir.Node, np.ndarray, ir.Node, ir.Node] | None:
    """For a layer that reads attention's heads, joined and rounded: the product, any factors, and the Q/DQ pair."""
    if layer.op_type != "MatMul" or not (dequantize := made_by(layer.inputs[0], "DequantizeLinear")):
        return None
    if not (quantize := made_by(dequantize.inputs[0], "QuantizeLinear")):
        return None
    joined, factors = _without_factor(quantize.inputs[0])
    if not (reshape := made_by(joined, "Reshape")) or not (transpose := made_by(reshape.inputs[0], "Transpose")):
        return None
    mix = made_by(transpose.inputs[0], "MatMul")
    if not mix or not made_by(mix.inputs[0], "Softmax") or factors.ndim > 1:
        return None
    swaps_heads_and_tokens = tuple(transpose.attributes.get_ints("perm", ())) == (0, 2, 1, 3)
    unshared = all(len(node.outputs[0].uses()) == 1 for node in (mix, transpose, reshape, quantize, dequantize))
    return (mix, factors, quantize, dequantize) if swaps_heads_and_tokens and unshared else None


def _sizes(layer: ir.Node) -> list[int] | None:
    """The heads, tokens, channels of a head and outputs of such a layer, if they are known and its rows are tokens."""
    if not (found := _behind_attention(layer)):
        return None
    mixed, rows, result = (
        list((v and v.shape) or ())[1:] for v in (*found[0].outputs, layer.inputs[0], *layer.outputs)
    )
    sizes = [size for size in (*mixed, *result[1:]) if isinstance(size, int)]
    return sizes if len(mixed) == 3 and len(sizes) == 4 and rows == [sizes[1], sizes[0] * sizes[2]] else None
