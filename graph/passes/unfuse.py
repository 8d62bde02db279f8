"""The fused operators that optimizers and quantizers write, spelled out in standard ones."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ..build import Builder, Operand
from ..walk import attributes, constant, operator

_Spelling = Callable[..., ir.Value | Sequence[ir.Value]]
"""Takes a builder, the node's inputs by position and its attributes by keyword."""

f32 = np.float32


def unfuse(new: Builder, node: ir.Node) -> ir.Value | Sequence[ir.Value] | None:
    """Spell a fused node in standard operators. A form with no spelling stays, for whatever fails on it to name."""
    if (spelling := SPELLINGS.get(operator(node))) is None:
        return None
    try:
        return spelling(new, *node.inputs, **attributes(node))
    except (TypeError, NotImplementedError):
        return None


def _on_integers(
    op: str, count: int, new: Builder, *inputs: Operand, channels_last: int = 0, **given: object
) -> ir.Value:
    """Each of `count` operands is three inputs: its integers, their scale and their zero point."""
    if channels_last:
        raise NotImplementedError
    given.pop("opset", None)
    real = [new.add("DequantizeLinear", *inputs[at : at + 3], axis=-1) for at in range(0, 3 * count, 3)]
    return new.add("QuantizeLinear", new.add(op, *real, **given), *inputs[3 * count :])


def _concat(new: Builder, scale: Operand, zero: Operand, *parts: Operand, axis: int) -> ir.Value:
    return _on_integers("Concat", len(parts) // 3, new, *parts, scale, zero, axis=axis)


def _layer(op: str, new: Builder, operands: Sequence[Operand], bias: Operand, axis: int, **given: object) -> ir.Value:
    real = [new.add("DequantizeLinear", *operands[:3]), new.add("DequantizeLinear", *operands[3:], axis=axis)]
    if bias is not None:
        real.append(new.add("DequantizeLinear", bias, new.add("Mul", operands[1], operands[4]), axis=-1))
    return new.add(op, *real, **given)


def _conv(new: Builder, *inputs: Operand, **given: object) -> ir.Value:
    return new.add("QuantizeLinear", _layer("Conv", new, inputs[:6], (*inputs, None)[8], 0, **given), *inputs[6:8])


def _gemm(new: Builder, *inputs: Operand, alpha: float = 1.0, transB: int = 0, transA: int = 0) -> ir.Value:
    bias, options = (*inputs, None)[6], {"alpha": alpha, "beta": alpha, "transA": transA, "transB": transB}
    real = _layer("Gemm", new, inputs[:6], bias, 1 - transB, **options)
    return new.add("QuantizeLinear", real, *inputs[7:]) if inputs[7:] and inputs[7] is not None else real


def _biased(new: Builder, x: Operand, bias: Operand = None) -> ir.Value:
    return new.add("Identity", x) if bias is None else new.add("Add", x, bias)


def _integer_product(
    new: Builder, a: Operand, b: Operand, a_scale: Operand, b_scale: Operand, *rest: Operand
) -> ir.Value:
    product = new.add("Cast", new.add("MatMulInteger", a, b, *rest[:2]), to=ir.DataType.FLOAT)
    return _biased(new, new.add("Mul", product, new.add("Mul", a_scale, b_scale)), *rest[2:])


def _dynamic_product(new: Builder, a: Operand, b: Operand, b_scale: Operand, *rest: Operand) -> ir.Value:
    a, a_scale, a_zero = new.copy(ir.node("DynamicQuantizeLinear", [], num_outputs=3), a)
    return _integer_product(new, a, b, a_scale, b_scale, a_zero, *rest)


def _packed_product(
    new: Builder, a: Operand, *rest: ir.Value | None, K: int, N: int, block_size: int, bits: int = 4, **_: int
) -> ir.Value:
    """Weights of 2, 4 or 8 bits, the lowest bits first, with a scale for each block of a column."""

    def unpacked(values: np.ndarray) -> np.ndarray:
        return (values.reshape(N, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1).reshape(N, -1)

    packed, scales, zeros, order, bias = map(constant, (*rest, None, None, None)[:5])
    if packed is None or scales is None or order is not None or (zeros is not None and zeros.dtype != np.uint8):
        raise NotImplementedError
    scales = scales.reshape(N, -1, 1)
    zeros = 2 ** (bits - 1) if zeros is None else unpacked(zeros)[:, : scales.shape[1], None]
    weight = (unpacked(packed).reshape(N, -1, block_size).astype(scales.dtype) - zeros) * scales
    return _biased(new, new.add("MatMul", a, weight.reshape(N, -1)[:, :K].T.copy()), bias)


def _activated(new: Builder, x: ir.Value, activation: str, parameters: Sequence[float]) -> ir.Value:
    if activation == "Clip":
        return new.add("Clip", x, *map(f32, parameters))
    return new.add(activation, x, **dict(zip(("alpha", "beta"), parameters, strict=False)))


def _fused_conv(
    new: Builder, *inputs: Operand, activation: str, activation_params: Sequence[float] = (), **given: object
) -> ir.Value:
    return _activated(
        new, _biased(new, new.add("Conv", *inputs[:3], **given), *inputs[3:]), activation, activation_params
    )


def _fused_gemm(new: Builder, *inputs: Operand, activation: str, **given: float) -> ir.Value:
    parameters = [given.pop(key) for key in ("activation_alpha", "activation_beta") if key in given]
    return _activated(new, new.add("Gemm", *inputs, **given), activation, parameters)


def _fused_product(new: Builder, a: Operand, b: Operand, *, alpha: float = 1.0, **flips: int) -> ir.Value:
    if flips.get("transBatchA") or flips.get("transBatchB"):
        raise NotImplementedError
    left, right = ("...ki" if flips.get("transA") else "...ik"), ("...jk" if flips.get("transB") else "...kj")
    flipped = any(flips.values())
    product = new.add("Einsum", a, b, equation=f"{left},{right}->...ij") if flipped else new.add("MatMul", a, b)
    return new.add("Mul", product, f32(alpha))


def _gelu(new: Builder, x: Operand, bias: Operand = None, *, fast: bool = False) -> ir.Value:
    x = _biased(new, x, bias)
    if fast:
        cubic = new.add("Add", x, new.add("Mul", new.add("Pow", x, f32(3)), f32(0.044715)))
        gate = new.add("Tanh", new.add("Mul", cubic, f32((2 / np.pi) ** 0.5)))
    else:
        gate = new.add("Erf", new.add("Div", x, f32(2**0.5)))
    return new.add("Mul", new.add("Mul", x, new.add("Add", gate, f32(1))), f32(0.5))


def _skip_norm(new: Builder, x: Operand, skip: Operand, *rest: Operand, epsilon: float = 1e-12) -> Sequence[ir.Value]:
    """Its second and third outputs are for training, and its fourth is the sum."""
    total = _biased(new, new.add("Add", x, skip), *rest[2:])
    unused = (new.add("Identity", total) for _ in range(2))
    return new.add("LayerNormalization", total, *rest[:2], epsilon=epsilon), *unused, total


def _attention(
    new: Builder,
    x: Operand,
    weight: ir.Value,
    bias: Operand = None,
    *,
    num_heads: int,
    scale: float = 0,
    **rest: object,
) -> ir.Value:
    """Self-attention with no mask, as in a vision transformer."""
    packed, widths = constant(weight), np.unique(rest.get("qkv_hidden_sizes", 0))  # type: ignore[arg-type]
    if packed is None or len(widths) > 1 or rest.get("unidirectional") or rest.get("do_rotary"):
        raise NotImplementedError
    width = packed.shape[1] // 3 // num_heads
    heads = new.add("Reshape", _biased(new, new.add("MatMul", x, weight), bias), np.array([0, 0, 3, num_heads, width]))
    query, key, value = (
        new.add("Transpose", new.add("Gather", heads, np.int64(part), axis=2), perm=order)
        for part, order in enumerate([(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)])
    )
    shares = new.add("Softmax", new.add("Mul", new.add("MatMul", query, key), f32(scale or width**-0.5)), axis=-1)
    mixed = new.add("Transpose", new.add("MatMul", shares, value), perm=(0, 2, 1, 3))
    return new.add("Reshape", mixed, np.array([0, 0, -1]))


def _standard(op: str) -> _Spelling:
    return lambda new, *inputs, **given: new.add(op, *inputs, **given)


_MICROSOFT: dict[str, _Spelling] = {
    **{f"QLinear{op}": partial(_on_integers, op, 2) for op in ("Add", "Mul")},
    **{
        f"QLinear{op}": partial(_on_integers, op, 1)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
    "Attention": _attention,
    "BiasGelu": _gelu,
    "DequantizeLinear": _standard("DequantizeLinear"),
    "DynamicQuantizeMatMul": _dynamic_product,
    "FastGelu": partial(_gelu, fast=True),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_product,
    "Gelu": _gelu,
    "MatMulIntegerToFloat": _integer_product,
    "MatMulNBits": _packed_product,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QuantizeLinear": _standard("QuantizeLinear"),
    "QuickGelu": lambda new, x, *, alpha=1.702: new.add("Mul", x, new.add("Sigmoid", new.add("Mul", x, f32(alpha)))),
    "SkipLayerNormalization": _skip_norm,
}
SPELLINGS: dict[str, _Spelling] = {
    "QLinearConv": _conv,
    "QLinearMatMul": partial(_on_integers, "MatMul", 2),
    **{f"com.microsoft.{op}": spelling for op, spelling in _MICROSOFT.items()},
}
