import pytest
from google.protobuf import text_format

from edgeproof.runtime import InputError
from edgeproof.runtime.triton import write_triton

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")


@pytest.mark.parametrize(
    ("variant", "kinds", "mode"),
    [(None, [], None), ("int8-cpu", ["KIND_CPU"], None), ("fp16-tensorrt", ["KIND_GPU"], "FP16")],
)
def test_the_config_fits_tritons_schema_and_the_graph(bundles, sample, tmp_path, variant, kinds, mode):
    model = write_triton(bundles["apode"], out=tmp_path, variant=variant).model
    config = text_format.Parse((model / "config.pbtxt").read_text(), schema.ModelConfig())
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
