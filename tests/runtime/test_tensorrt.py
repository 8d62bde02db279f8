"""The tensorrt backend: its build and cache code on NVIDIA's real builder, and its execution on a stand-in."""

import gc
import inspect
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

trt = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx is installed on x86-64 Linux only")

import stand_in  # noqa: E402
from cuda.bindings import driver as real_driver  # noqa: E402
from sketch import Sketch  # noqa: E402

from edgeproof.runtime import Bundle, InputError, InputShape, RequirementError, load  # noqa: E402
from edgeproof.runtime.doctor import _tiny_graph  # noqa: E402
from edgeproof.runtime.engines import CpuEngine, TensorRtEngine, driver  # noqa: E402
from edgeproof.runtime.engines.tensorrt import build, engine  # noqa: E402
from edgeproof.runtime.images import to_batch  # noqa: E402

ADA = driver.Gpu("An Ada GPU", (8, 9))


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """A list that grows with each real build, into an empty cache."""
    monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "cache"))
    made, real = [], build._build
    monkeypatch.setattr(build, "_build", lambda *arguments: made.append(real(*arguments)) or made[-1])
    return made


def test_a_real_engine_is_built_once_and_then_read_from_the_cache(builds, bundles, tmp_path):
    model = Bundle.open(bundles["apode"]).read_graph("reference")
    assert build.plan_for(trt, ADA, model) == build.plan_for(trt, ADA, model) == builds[0]
    assert (len(builds), builds[0][1:4]) == (1, b"trt")
    assert sorted(file.suffix for file in (tmp_path / "cache/tensorrt").iterdir()) == [".plan", ".timings"]


def test_other_weights_gpus_versions_and_profiles_are_built_anew(builds, monkeypatch):
    build.plan_for(trt, ADA, _tiny_graph())
    build.plan_for(trt, ADA, _tiny_graph().replace(b"\x12\x01g", b"\x12\x01h"))
    build.plan_for(trt, replace(ADA, name="Another Ada GPU"), _tiny_graph())
    build.plan_for(trt, replace(ADA, capability=(8, 6)), _tiny_graph())
    for owner, name, value in [(trt, "__version__", "99.0"), (build, "BATCH_PROFILE", (1, 2, 4))]:
        monkeypatch.setattr(owner, name, value)
        build.plan_for(trt, ADA, _tiny_graph())
    assert len(builds) == 6


def test_a_truncated_or_misplaced_cache_file_is_rebuilt(builds, tmp_path):
    build.plan_for(trt, ADA, _tiny_graph())
    ours = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    build.plan_for(trt, replace(ADA, capability=(8, 6)), _tiny_graph())
    (foreign,) = set(tmp_path.rglob("*.plan")) - set(ours)
    for damage in (lambda content: content[:-10], lambda content: b"", lambda content: foreign.read_bytes()):
        for file, content in ours.items():
            file.write_bytes(damage(content))
        before = len(builds)
        assert build.plan_for(trt, ADA, _tiny_graph()) == builds[before]


def test_a_cache_that_cannot_be_written_costs_only_time(builds, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert build.plan_for(trt, ADA, _tiny_graph()) == builds[0]


def test_an_operator_that_tensorrt_lacks_is_named(builds):
    graph = Sketch(InputShape(channels=1, height=2, width=2), 1)
    graph.output = graph.add("Det", graph.images)
    with pytest.raises(InputError, match="the Det node node_Det_0"):
        build.plan_for(trt, ADA, graph.content)


def test_the_stand_ins_have_the_real_names_and_signatures():
    calls = {name: function for name, function in vars(stand_in.Driver).items() if name.startswith("cu")}
    assert set(calls) == set(re.findall(r'"(cu[A-Z]\w+)"', inspect.getsource(driver)))
    for name, function in calls.items():
        assert list(inspect.signature(function).parameters)[1:] == list(
            inspect.signature(getattr(real_driver, name)).parameters
        )
    for kind in (stand_in.Runtime, stand_in.IRuntimeConfig, stand_in.ICudaEngine, stand_in.IExecutionContext):
        for name, member in vars(kind).items():
            real = None if name.startswith("_") else getattr(getattr(trt, kind.__name__), name)
            if real and callable(member):
                overloads = [
                    re.findall(r"(?:^|, )(\w+): ", line) for line in re.findall(rf"{name}\((.*)\) ->", real.__doc__)
                ]
                assert list(inspect.signature(member).parameters) in overloads


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "cache"))
    yield stand_in.install(monkeypatch.setattr)
    gc.collect()


@pytest.fixture
def images(sample):
    return to_batch(sample.test.items[:75])


@pytest.mark.parametrize(("can_capture", "replays_work"), [(True, True), (False, True), (True, False)])
def test_any_batch_and_any_path_gets_its_own_answers_with_or_without_graphs(
    gpu, bundles, images, can_capture, replays_work
):
    gpu.can_capture, gpu.replays_work = can_capture, replays_work
    model, rng = Bundle.open(bundles["apode"]).read_graph("reference"), np.random.default_rng(0)
    tested, expected = TensorRtEngine(model), CpuEngine(model)
    cases = [(images[rng.permutation(75)[:count]], rng.integers(0, 2, 4)) for count in (1, 3, 32, 0, 4, 75, 1, 17)]
    for found, case in zip([tested.run(*case) for case in cases], cases, strict=True):
        np.testing.assert_allclose(found, expected.run(*case), atol=1e-5)
    assert sorted(tested._launchers) == [1, 4, 16, 32]
    assert gpu.launches == {(True, True): 4 + 9, (False, True): 0, (True, False): 4}[can_capture, replays_work]


def test_threads_can_share_it_and_its_memory_is_freed(gpu, bundles, sample):
    classifier = load(bundles["dcc-ecnn"], variant="fp16-tensorrt", backend="tensorrt")
    assert str(classifier.engine.runs_on).endswith("(RTX) on Stand-in (sm_89)")
    assert sorted(classifier.engine._launchers) == [1, 2, 4, 8, 16, 32], "each was probed on loading"
    with ThreadPoolExecutor(4) as threads:
        found = np.concatenate(list(threads.map(classifier.logits, sample.test.items[:40])))
    np.testing.assert_allclose(found, load(bundles["dcc-ecnn"]).logits(sample.test.items[:40]), atol=0.05)
    del classifier
    gc.collect()
    assert not (gpu.memory or gpu.pinned or gpu.graphs or gpu.streams)


def test_a_fixed_batch_is_padded_on_tensorrt_proper(gpu, bundles, images):
    engine.import_tensorrt().__name__ = "tensorrt"
    model = onnx.load(bundles["dcc-ecnn"] / "fp32.onnx")
    expected = CpuEngine(model.SerializeToString()).run(images[:7])
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = 3
    np.testing.assert_allclose(TensorRtEngine(model.SerializeToString()).run(images[:7]), expected, atol=1e-5)


def test_a_cached_engine_that_does_not_load_is_rebuilt(gpu, monkeypatch):
    plans = iter([b"stale", _tiny_graph()])
    monkeypatch.setattr(build, "_build", lambda *_: next(plans))
    assert TensorRtEngine(_tiny_graph()).classes == TensorRtEngine(_tiny_graph()).classes == 2


def test_a_failed_run_raises_and_a_wrong_engine_is_refused(gpu, bundles, images, monkeypatch):
    bundle = Bundle.open(bundles["dcc-ecnn"])
    tested = TensorRtEngine(bundle.read_graph("fp32"))
    tested._engine._broken = True
    with pytest.raises(RequirementError, match="could not run the engine"):
        tested.run(images)
    monkeypatch.setattr(build, "_build", lambda *_: Bundle.open(bundles["apode"]).read_graph("fp32"))
    with pytest.raises(InputError, match="wrong answers on the tensorrt backend"):
        load(bundle.folder, variant="int8-tensorrt", backend="tensorrt")
    with pytest.raises(InputError, match="made for cpu"):
        load(bundle.folder, variant="int8-cpu", backend="tensorrt")


def test_it_is_the_default_backend_where_it_works(gpu, bundles, monkeypatch):
    monkeypatch.delenv("EDGEPROOF_BACKEND")
    assert load(bundles["apode"]).engine.runs_on.backend == "tensorrt"


def test_two_processes_share_one_cache(builds, tmp_path):
    program = """
import sys, tensorrt_rtx
from edgeproof.runtime.doctor import _tiny_graph
from edgeproof.runtime.engines.driver import Gpu
from edgeproof.runtime.engines.tensorrt.build import plan_for
print(flush=True), input()
for turn in range(6):
    assert plan_for(tensorrt_rtx, Gpu("An Ada GPU", (8, 9)), _tiny_graph(), rebuild=turn % 2 == 0)[1:4] == b"trt"
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    both = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(2)]
    for process in both:
        process.stdout.readline()
    for process in both:
        print(file=process.stdin, flush=True)
    for process in both:
        process.communicate()
    assert [process.returncode for process in both] == [0, 0]
    build.plan_for(trt, ADA, _tiny_graph())
    assert not builds
    assert sorted(file.suffix for file in (tmp_path / "cache/tensorrt").iterdir()) == [".plan", ".timings"]
