"""The spellings that OpenVINO runs best."""

import onnx_ir as ir

from ...compress import attention_scores, to_bf16
from ...graph import clip_hard_sigmoids, group_norms_as_pools, resizes_as_products, with_shapes


def for_openvino(model: ir.Model) -> ir.Model:
    """Respell a graph for OpenVINO. Attention leaves INT8 much to do in float, so then float weights ask for bf16."""
    model = resizes_as_products(clip_hard_sigmoids(model))
    if attention_scores(with_shapes(model).graph):
        return to_bf16(model)
    return group_norms_as_pools(model) if any(node.op_type == "QuantizeLinear" for node in model.graph) else model
