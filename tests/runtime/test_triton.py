import as_run
import numpy as np
import pytest
import torch
import zoo
from google.protobuf import json_format, text_format
from sketch import Sketch
from triton_backend import open_backend, open_model

from edgeproof.export import export, lint_for_tensorrt
from edgeproof.graph import from_bytes
from edgeproof.runtime import Bundle, InputError, InputShape, load
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.images import to_batch
from edgeproof.runtime.probes import TOLERANCE, logit_error
from edgeproof.runtime.triton import write_triton

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")


def config_of(model):
    return text_format.Parse((model / "config.pbtxt").read_text(), schema.ModelConfig())


@pytest.mark.parametrize(
    ("variant", "kinds", "mode"),
    [(None, [], None), ("int8-cpu", ["KIND_CPU"], None), ("fp16-tensorrt", ["KIND_GPU"], "FP16")],
)
def test_the_config_fits_tritons_schema_and_the_graph(bundles, sample, tmp_path, variant, kinds, mode):
    model = write_triton(bundles["apode"], out=tmp_path, variant=variant).model
    config = config_of(model)
    assert (config.name, config.max_batch_size, config.HasField("dynamic_batching")) == (model.name, 32, True)
    assert [(t.name, t.data_type, t.dims) for t in (*config.input, *config.output)] == [
        ("images", schema.TYPE_FP32, [1, 28, 28]),
        ("logits", schema.TYPE_FP32, [10]),
    ]
    assert [schema.ModelInstanceGroup.Kind.Name(group.kind) for group in config.instance_group] == kinds
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert [each.parameters["precision_mode"] for each in accelerators] == [mode] * bool(mode)
    assert (model / "1/model.onnx").read_bytes() == (bundles["apode"] / f"{variant or 'fp32'}.onnx").read_bytes()
    assert tuple((model / config.output[0].label_filename).read_text().splitlines()) == sample.classes


def backend_of(model, **changes):
    config = json_format.MessageToDict(config_of(model), preserving_proto_field_name=True)
    return open_backend(model / "1", config | changes)


@pytest.mark.parametrize("variant", ["int8-openvino", *as_run.BF16])
def test_tritons_openvino_backend_takes_any_batch(bundles, model_name, sample, tmp_path, variant):
    model = write_triton(bundles[model_name], out=tmp_path, variant=variant).model
    config = config_of(model)
    assert (config.backend, config.HasField("dynamic_batching")) == ("openvino", True)
    backend, ours = backend_of(model), load(bundles[model_name], variant=variant, backend="openvino")
    tolerance = TOLERANCE[Bundle.open(bundles[model_name]).variant(variant).precision] / 4
    for count in (1, 3, 32, 1):
        images = to_batch(sample.test.items[:count])
        assert logit_error(backend.run(images), ours.run(images)) < tolerance


def test_tritons_openvino_backend_answers_a_single_image_rightly_in_a_mobilenet(npz, tmp_path):
    module = zoo.exported("mobilenet", tmp_path / "model.onnx", opset=17)
    pixels = np.random.default_rng(0).integers(0, 256, (60, 16, 16, 3), np.uint8)
    data, image = npz(pixels, module(torch.from_numpy(to_batch(pixels))).argmax(1).numpy()), to_batch(pixels[:1])
    bundle = export(tmp_path / "model.onnx", out=tmp_path / "bundle", data=data, targets=["openvino"]).bundle
    backend = backend_of(write_triton(bundle, out=tmp_path / "repository", variant="int8-openvino").model)
    assert logit_error(backend.run(image), load(bundle, variant="int8-openvino").run(image)) < 0.02


def test_the_stand_in_for_openvino_takes_max_batch_size_as_the_only_size(bundles, sample, tmp_path):
    model = write_triton(bundles["dcc-ecnn"], out=tmp_path, variant="fp32").model
    backend = backend_of(model, backend="openvino", default_model_filename="model.onnx")
    assert backend.run(to_batch(sample.test.items[:32])).shape == (32, 10)
    with pytest.raises(ValueError, match="must hold 32 images"):
        backend.run(to_batch(sample.test.items[:31]))


@pytest.fixture
def for_tensorrt(tmp_path, npz, sample):
    """Writes a repository's model from convolutions with biases. Export needs labels that it gets right."""

    def write(batch=None, dead=0):
        rng, graph = np.random.default_rng(0), Sketch(InputShape(channels=1, height=28, width=20), 10, batch=batch)
        x = graph.images
        for shape in [(16, 1, 3, 3), (16, 16, 3, 3), (10, 16, 3, 3)]:
            weight, bias = (np.float32(rng.normal(0, 0.2, size)) for size in (shape, shape[0]))
            weight[:dead] = 0
            x = graph.add("Relu", graph.add("Conv", x, weight, bias))
        graph.output = graph.add("Flatten", graph.add("GlobalAveragePool", x))
        if batch:  # A constant with a row for each image keeps export from freeing the batch size.
            graph.output = graph.add("Add", graph.output, np.full((batch, 10), 0.5, np.float32))
        (tmp_path / "float.onnx").write_bytes(graph.content)
        pixels = sample.train.items[:60, :, 4:24]
        data = npz(pixels, CpuEngine(graph.content).run(to_batch(pixels)).argmax(axis=1))
        bundle = export(tmp_path / "float.onnx", out=tmp_path / "bundle", data=data, targets=["tensorrt"]).bundle
        return write_triton(bundle, out=tmp_path / "repository", variant="int8-tensorrt").model

    return write


@pytest.mark.parametrize("batch", [None, 4])
def test_tensorrt_gets_a_profile_for_every_batch_that_triton_can_gather(for_tensorrt, batch):
    config = config_of(for_tensorrt(batch))
    (accelerator,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    sizes = {} if batch else {"min": 1, "opt": 8, "max": config.max_batch_size}
    profile = {f"trt_profile_{bound}_shapes": f"images:{size}x1x28x20" for bound, size in sizes.items()}
    assert dict(accelerator.parameters) == {"precision_mode": "INT8", **profile}


def test_tritons_onnx_runtime_hands_tensorrt_a_graph_that_it_accepts(for_tensorrt, tmp_path):
    model = for_tensorrt(dead=1)  # A dead channel keeps its layer FP32, and those are the layers at risk.

    def problems(level):
        open_model(model / "1/model.onnx", level, optimized=tmp_path / "optimized.onnx")
        return lint_for_tensorrt(from_bytes((tmp_path / "optimized.onnx").read_bytes()))

    assert "int32" in " ".join(problems(-1)).lower(), "its basic passes no longer harm this graph"
    assert problems(config_of(model).optimization.graph.level) == []


def test_tritons_onnx_runtime_hands_tensorrt_the_fp16_layers_as_they_are(for_tensorrt, tmp_path):
    def operators(file):
        """Without casts, which the CPU provider adds only after TensorRT would have taken the graph."""
        return sorted(node.op_type for node in from_bytes(file.read_bytes()).graph if node.op_type != "Cast")

    model = for_tensorrt()
    open_model(model / "1/model.onnx", config_of(model).optimization.graph.level, optimized=tmp_path / "optimized.onnx")
    assert operators(tmp_path / "optimized.onnx") == operators(model / "1/model.onnx")


def test_it_replaces_only_its_own_files_and_only_when_forced(bundles, tmp_path):
    write_triton(bundles["dcc-ecnn"], out=tmp_path)
    model = write_triton(bundles["apode"], out=tmp_path).model
    with pytest.raises(InputError, match="--force"):
        write_triton(bundles["apode"], out=tmp_path)
    write_triton(bundles["apode"], out=tmp_path, force=True)
    (model / "2").mkdir()
    with pytest.raises(InputError, match="did not write"):
        write_triton(bundles["apode"], out=tmp_path, force=True)
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["apode", "dcc-ecnn"]


@pytest.mark.parametrize(
    ("options", "cause"), [({"variant": "reference"}, "random path"), ({"name": '../"x'}, "letters")]
)
def test_a_random_path_and_an_unsafe_name_are_refused(bundles, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        write_triton(bundles["apode"], out=tmp_path, **options)
