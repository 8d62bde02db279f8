"""The FP16 part of an INT8 graph for TensorRT."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import zoo
from sketch import Sketch

from edgeproof.compress import ROUNDING, Samples, Teacher, distil, layer_blocks
from edgeproof.export import lint_for_tensorrt
from edgeproof.export.targets import TENSORRT
from edgeproof.export.variants import Rounder, VariantPlan
from edgeproof.graph import Twin, constant, made_by, to_bytes, with_shapes
from edgeproof.perturb import Threat
from edgeproof.runtime import InputShape
from edgeproof.runtime.engines import CpuEngine, OpenVinoEngine
from edgeproof.runtime.manifest import Tuning
from edgeproof.runtime.paths import Paths

SHAPE, INT8 = InputShape(channels=3, height=16, width=16), VariantPlan("int8", TENSORRT)
HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def chain(*gains, dense=False, activation="Abs"):
    """Three layers and a head. Each gain scales one's weights, and the head undoes them all.

    Equalising passes through a Relu, and would undo the gains itself.
    """
    rng, graph, gains = np.random.default_rng(0), Sketch(SHAPE, 5), (*gains, 1, 1, 1)[:3]
    x = graph.add("Sub", graph.images, np.float32(0.5))
    x = graph.add("Transpose", x, perm=(0, 2, 3, 1)) if dense else x
    for gain, width in zip(gains, (3, 16, 16), strict=True):
        weight = np.float32(gain * rng.normal(0, 0.4, (width, 16) if dense else (16, width, 1, 1)))
        x = graph.add(activation, graph.add("MatMul" if dense else "Conv", x, weight))
    pooled = graph.add("ReduceMean", x, np.array([1, 2] if dense else [2, 3]), keepdims=0)
    graph.output = graph.add("Gemm", pooled, np.float32(rng.normal(size=(16, 5)) / np.prod(gains)))
    return graph.model


def layers(model):
    return [node for node in with_shapes(model).graph if node.op_type in ("Conv", "Gemm", "MatMul")]


def types(model):
    """Each layer's float type, and whether it still reads both operands straight from a DequantizeLinear."""
    return [(n.outputs[0].dtype, all(made_by(v, "DequantizeLinear") for v in n.inputs[:2])) for n in layers(model)]


def run(model, images, path=None):
    return CpuEngine(to_bytes(model), simulated=True).run(images, path)


def apart(found, expected):
    return np.abs(found - expected).mean() / expected.std()


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_the_float_part_is_fp16_and_the_weights_are_the_quantizers(name, float_graph, photos):
    def weights(model):
        stored = (node for node in model.graph if node.op_type == "DequantizeLinear" and not node.inputs[0].producer())
        return {node.name: [constant(value).tolist() for value in node.inputs] for node in stored}

    rounder = Rounder(float_graph(name), Samples(photos[:32]))
    halved, chosen = rounder.make(INT8), rounder.quantizer.quantize(TENSORRT.scheme, Tuning())
    assert weights(halved) == weights(chosen) != {}
    assert types(halved)[0] == (HALF, False) and (HALF, True) in types(halved) and types(halved)[-1][0] == FLOAT
    assert sum(rounded for _, rounded in types(halved)) == len(weights(chosen))
    sums = ("GlobalAveragePool", "LayerNormalization", "ReduceMean", "Softmax")
    assert {node.outputs[0].dtype for node in with_shapes(halved).graph if node.op_type in sums} == {FLOAT}
    assert not lint_for_tensorrt(halved)

    content, images = to_bytes(halved), photos[32:48]
    expected = run(chosen, images)
    assert apart(run(halved, images), expected) < 0.01
    assert apart(onnxruntime.InferenceSession(content).run(None, {"images": images})[0], expected) < 0.01
    assert apart(OpenVinoEngine(content, simulated=True).run(images), expected) < 0.01


@pytest.mark.parametrize(
    ("gains", "dense", "expected"),
    [
        ((), False, [HALF, HALF, HALF]),
        ((), True, [HALF, HALF, HALF]),
        ((1e3, 1e-3, 1), False, [HALF, FLOAT, HALF]),
        ((1e-3, 100, 1), False, [HALF, FLOAT, HALF]),
        ((30, 30, 1e3), False, [HALF, HALF, FLOAT]),
        ((0.3, 0.1, 100), False, [HALF, HALF, HALF]),
        ((0.3, 0.1, 100), True, [HALF, FLOAT, HALF]),
    ],
    ids=["convs", "dense", "small weights", "small inputs", "large sums", "a conv's product", "a dense product"],
)
def test_only_the_layer_that_fp16_cannot_hold_stays_fp32_and_it_stays_int8(gains, dense, expected, photos):
    model = chain(*gains, dense=dense)
    halved = Rounder(model, Samples(photos[:32])).make(INT8)
    assert types(halved)[:3] == list(zip(expected, (False, True, True), strict=True))
    assert not lint_for_tensorrt(halved)
    assert apart(run(halved, photos[32:64]), run(model, photos[32:64])) < 0.01


def test_harder_samples_decide_what_stays_fp32(photos):
    mild, model = Samples(0.5 + (photos[:32] - 0.5) / 100), chain(2e3, 0.1)
    first = [
        types(Rounder(model, mild, harder).make(INT8))[0][0] for harder in (None, lambda: Samples(8 * photos[:32]))
    ]
    assert first == [HALF, FLOAT]


def test_a_block_left_in_float_is_fp16(photos):
    model = chain()
    assert len(layer_blocks(with_shapes(model))) == 2
    halved = Rounder(model, Samples(photos[:32])).make(INT8, Tuning(float_blocks=(0,)))
    assert types(halved)[:3] == [(HALF, False), (HALF, False), (HALF, True)]


@pytest.mark.parametrize(("gain", "expected"), [(1, HALF), (1e-4, FLOAT)])
def test_weights_that_a_path_picks_keep_their_levels(gain, expected, photos):
    rng, graph = np.random.default_rng(0), Sketch(SHAPE, 5, path_steps=1)
    options = np.float32(gain * rng.normal(size=(2, 16, 16, 3, 3)))
    x = graph.add("Relu", graph.add("Conv", graph.images, np.float32(rng.normal(size=(16, 3, 3, 3)))))
    x = graph.add("Conv", x, graph.add("Gather", options, graph.add("Gather", graph.path, np.int64(0))))
    pooled = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    graph.output = graph.add("Gemm", pooled, np.float32(rng.normal(size=(16, 5))))

    def levels(model):
        quantize = layers(model)[1].inputs[1].producer().inputs[0].producer()
        stored = constant(made_by(quantize.inputs[0], "Gather").inputs[0])
        return np.rint(np.float32(stored) / np.float32(constant(quantize.inputs[1]))[:, None, None, None])

    rounder = Rounder(
        graph.model, Samples(photos[:16], Paths(steps=1, probabilities=(0.5, 0.5), seed=0, masks=((0,), (1,))))
    )
    halved = rounder.make(INT8)
    assert types(halved)[1] == (expected, True) and not lint_for_tensorrt(halved)
    np.testing.assert_array_equal(levels(halved), levels(rounder.quantizer.quantize(TENSORRT.scheme, Tuning())))


def test_the_twin_rounds_where_the_engine_does(photos):
    model, images = chain(activation="Relu"), photos[32:96]
    halved = Rounder(model, Samples(photos[:32])).make(INT8)
    twin, found = Twin(to_bytes(halved), device="cpu"), run(halved, images)
    assert twin.has_grid
    assert apart(twin.output(torch.from_numpy(images)), found) < 0.02 * apart(run(model, images), found)


def test_training_changes_the_fp16_constants_and_leaves_a_valid_graph(photos):
    pixels, other = np.uint8(255 * photos.transpose(0, 2, 3, 1)), CpuEngine(to_bytes(chain()))
    student = Rounder(chain(), Samples(photos[:32])).make(INT8)

    def answers(images):
        return 1.1 * other.run(images)

    labels = answers(photos).argmax(axis=1)
    tuned = distil(student, Teacher(answers, lambda rows: (pixels[rows], labels[rows]), 192, Threat(0)), ROUNDING)
    assert types(tuned) == types(student) and not lint_for_tensorrt(tuned)
    first, last = (np.var(run(model, photos) - answers(photos), axis=1).mean() for model in (student, tuned))
    assert last < 0.5 * first
    for operator in ("Conv", "QuantizeLinear"):
        before, after = (next(n for n in model.graph if n.op_type == operator) for model in (student, tuned))
        assert constant(after.inputs[1]).dtype == np.float16
        assert (constant(after.inputs[1]) != constant(before.inputs[1])).any()


def test_training_cannot_take_an_fp16_scale_out_of_range(photos):
    twin = Twin(Rounder(chain(), Samples(photos[:32])).make(INT8), trainable=True, device="cpu")
    for change in (-30, 30):
        for parameter in twin.parameters():
            parameter.data.fill_(change)
        scales = [constant(n.inputs[1]) for n in twin.written_back().graph if n.op_type == "DequantizeLinear"]
        assert all(((each >= 2**-14) & np.isfinite(each)).all() for each in scales)
