"""Attention, as it is respelled for TensorRT."""

import numpy as np
import pytest
from sketch import Sketch

from edgeproof.graph import constant, made_by, project_by_token, scale_queries_only, to_bytes, without_idle_masks
from edgeproof.runtime import InputShape
from edgeproof.runtime.engines import CpuEngine

f32 = np.float32
IMAGES = f32(np.random.default_rng(1).random((3, 1, 6, 24)))


def attention(*, key_factor=0.5, factors=True, perm=(0, 2, 1, 3), joined=(-1, 6, 8), batch=None, shown=None):
    """Six tokens and two heads of four channels, before a layer that reads them rounded."""
    rng, graph = np.random.default_rng(0), Sketch(InputShape(channels=1, height=6, width=24), 48, batch=batch)
    packed = graph.add("Reshape", graph.images, np.array([-1, 6, 3, 2, 4]))
    queries, keys, values = (
        graph.add("Transpose", graph.add("Gather", packed, np.int64(part), axis=2), perm=order)
        for part, order in enumerate([(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)])
    )
    scores = graph.add("MatMul", graph.add("Mul", queries, f32(8)), graph.add("Mul", keys, f32(key_factor)))
    if shown is not None:
        spread = graph.add("Expand", np.array(shown), np.array([1, 1, 6, 6]))
        scores = graph.add("Add", scores, graph.add("Where", spread, f32(0), f32(-np.inf)))
    shares = graph.add("Softmax", scores, axis=-1)
    shares = shares if shown is None else graph.add("Where", graph.add("IsNaN", shares), f32(0), shares)
    x = graph.add("MatMul", shares, values)
    x = graph.add("Reshape", graph.add("Transpose", x, perm=perm), np.array(joined))
    x = graph.add("Mul", x, f32(2.0 ** rng.integers(-2, 2, joined[-1]))) if factors else x
    grid = f32(0.02), np.int8(0)
    x = graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, *grid), *grid)
    graph.output = graph.add("Flatten", graph.add("MatMul", x, f32(rng.normal(size=(joined[-1],) * 2))))
    return graph.model


def run(model):
    return CpuEngine(to_bytes(model), simulated=True).run(IMAGES)


@pytest.mark.parametrize("options", [{}, {"factors": False}, {"batch": 3}], ids=str)
def test_the_answers_stay_and_nothing_is_left_to_do_beside_the_fused_kernel(options):
    respelled = project_by_token(scale_queries_only(model := attention(**options)))
    np.testing.assert_allclose(run(respelled), run(model), atol=1e-5)
    scores, _, layer = (node for node in respelled.graph if node.op_type == "MatMul")
    assert constant(made_by(scores.inputs[0], "Mul").inputs[1]) == 4 and not made_by(scores.inputs[1], "Mul")
    for operator in ("DequantizeLinear", "QuantizeLinear", "Reshape", "Transpose"):
        layer = made_by(layer.inputs[0], operator)
    assert tuple(layer.attributes.get_ints("perm")) == (1, 0, 2)


@pytest.mark.parametrize("options", [{"perm": (0, 2, 3, 1)}, {"joined": (-1, 3, 16)}, {"joined": (-1, 48)}], ids=str)
def test_heads_that_are_joined_in_another_way_are_left_alone(options):
    model = attention(**options)
    assert [node.name for node in project_by_token(model).graph] == [node.name for node in model.graph]


@pytest.mark.parametrize(
    ("shown", "left"),
    [([True] * 6, set()), ([True] * 5 + [False], {"Add"}), ([[True]] * 5 + [[False]], {"Add", "IsNaN"})],
    ids=["nothing hidden", "a key hidden", "a row hidden"],
)
def test_a_mask_and_its_guard_go_only_if_they_change_nothing(shown, left):
    respelled = without_idle_masks(model := attention(shown=shown))
    np.testing.assert_array_equal(run(respelled), run(model))
    assert {node.op_type for node in respelled.graph} & {"Add", "IsNaN"} == left


def test_a_factor_for_each_key_stays_on_the_keys():
    model = attention(key_factor=np.arange(6))
    assert scale_queries_only(model) is model
