import numpy as np
import pytest
from google.protobuf import text_format
from sketch import Sketch
from triton_backend import open_model

from edgeproof.export import export, lint_for_tensorrt
from edgeproof.graph import from_bytes
from edgeproof.runtime import InputError, InputShape
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.images import to_batch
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
