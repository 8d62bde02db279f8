"""`ship` and `audit` with a device."""

import json
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from devices import ANOTHER_PROCESSOR, JETSON, STEADY_CLOCK, before_each, device
from PIL import Image

from edgeproof.audit import audit
from edgeproof.datasets import SAMPLE
from edgeproof.export import ship
from edgeproof.export.shipping import data as search_data
from edgeproof.export.shipping import stages
from edgeproof.runtime import Bundle, InputError, LinkError, RequirementError, load
from edgeproof.runtime.device import link
from edgeproof.runtime.engines import CpuEngine

LOOSE = {"data": SAMPLE, "eps": 2 / 255, "max_drop": 10, "samples": 80}
QUICK = LOOSE | {"checks": ["clean"], "samples": 60}
PI = ANOTHER_PROCESSOR, STEADY_CLOCK
IS_INT8 = "b'QuantizeLinear' in bytes(arrays.get('sent', b''))"


@pytest.fixture(autouse=True)
def small_search(monkeypatch, tmp_path):
    monkeypatch.setattr(search_data, "calibration_count", lambda shape: 32)
    monkeypatch.setattr(search_data, "_FEWEST_SCREENED", 60)
    monkeypatch.setattr(stages.Stages, "_shrunk", lambda self: [])
    monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def requests(monkeypatch):
    kinds, ask = Counter(), link.Link.ask
    monkeypatch.setattr(link.Link, "ask", lambda *given: kinds.update([given[2]["request"]]) or ask(*given))
    return kinds


def served_by(on, bundle):
    """What `predict` says that it uses on the device, to which the bundle has been copied."""
    Image.new("L", (28, 28)).save("photo.png")
    command = [*shlex.split(on), "edgeproof", "predict", bundle, "photo.png"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.partition(":")[0]


def figures(result):
    return [(row.verdict, row.scores, row.after, row.drops) for row in result.candidates]


def test_ship_times_and_judges_on_the_device_which_then_serves_the_variant(cli, checkpoints):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (QUICK | {"checks": "clean"}).items()]
    code, out, _ = cli("ship", checkpoints["dcc-ecnn"], "--out", "bundle", "--on", device(*PI), *options, "--json")
    result = json.loads(out)
    (audited,) = result["audit"]["candidates"]
    assert (code, result["variant"], audited["engine"]["processor"]) == (0, "int8-cpu", "a device")
    assert (result["search"]["winner"]["latency_ms"], audited["latency_ms"], audited["fp32_latency_ms"]) == (3, 3, 7)
    assert result["audit"]["reference"]["engine"] == CpuEngine.identity().model_dump()
    assert (served_by(device(*PI), "bundle"), load("bundle").variant) == ("Using int8-cpu on cpu", "fp32")


def test_an_audit_on_a_device_has_a_local_ones_figures_and_few_round_trips(bundles, requests):
    options = LOOSE | {"samples": 30, "eps": 0.02, "variants": ["int8-cpu"], "dry_run": True}
    far, near = (audit(bundles["dcc-ecnn"], **options, on=on) for on in (device(), None))
    assert figures(far) == figures(near)
    assert "rounding" in far.candidates[0].after
    assert requests["search"] >= 2 and requests["run"] < 100  # Square alone makes 150 queries.


@pytest.mark.parametrize(
    "options", [{"norm": "l2", "eps": 0.3}, {"pixels": "uint8"}, {"norm": "l2", "eps": 0.3, "pixels": "uint8"}], ids=str
)
def test_a_third_party_file_is_fed_alike_on_a_device(bundles, options):
    files = {"model": bundles["dcc-ecnn"] / "int8-cpu.onnx", "reference": bundles["dcc-ecnn"] / "fp32.onnx"}
    far, near = (
        audit(**files, **LOOSE | {"samples": 12, "effort": "quick"} | options, on=on)
        for on in (device(ANOTHER_PROCESSOR), None)
    )
    assert (figures(far), far.engine.processor) == (figures(near), "a device")


@pytest.mark.parametrize("opset", [10, 13])
def test_a_file_that_takes_bytes_is_fed_alike_on_a_device(sample, opset):
    means = [sample.train.items[sample.train.labels == label].mean(axis=0).ravel() for label in range(10)]
    weights = {"weights": 2 * np.float32(means).T, "bias": -np.square(means, dtype=np.float32).sum(axis=1)}
    text = """nearest (uint8[n, 28, 28, 1] pixels) => (float[n, 10] scores) {
        floats = Cast<to = 1>(pixels) rows = Flatten(floats) scores = Gemm(rows, weights, bias) }"""
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, "bytes.onnx")
    far, near = (audit("bytes.onnx", data=SAMPLE, checks=["corruption"], samples=60, on=on) for on in (device(), None))
    assert far.reference.scores == near.reference.scores
    assert far.reference.clean > 0.5


def test_it_is_the_device_that_judges(copy_bundle):
    biased = """
import numpy
run = cpu.CpuEngine.run
cpu.CpuEngine.run = lambda self, x, path=None: run(self, x, path) + (len(x) != 4) * 5 * numpy.eye(10, dtype='f')[6]
"""
    result = audit(copy_bundle("dcc-ecnn"), **QUICK, variants=["int8-cpu"], on=device(ANOTHER_PROCESSOR, biased))
    assert result.verdict == "fail"


def test_after_a_dropped_link_the_same_call_resumes(checkpoints, tmp_path):
    drop = f"os.path.exists('bundle') and os.path.exists({str(tmp_path / 'flaky')!r}) and os.kill(os.getppid(), 1)"
    (tmp_path / "flaky").touch()
    options = QUICK | {"out": "bundle", "report": "report", "on": device(*PI, before_each("run", drop, after=1))}
    with pytest.raises(LinkError, match=r"(?s)the link dropped; the same command goes on from here$"):
        ship(checkpoints["dcc-ecnn"], **options)
    (tmp_path / "flaky").unlink()
    result = ship(checkpoints["dcc-ecnn"], **options, remark=(lines := []).append)
    assert (result.variant, result.verdict, lines[0]) == (
        "int8-cpu",
        "pass",
        "Resuming the search that was interrupted.",
    )


def test_a_link_that_drops_at_a_candidate_is_not_taken_for_its_fault(checkpoints):
    drop = before_each("load", f"{IS_INT8} and os.kill(os.getppid(), signal.SIGHUP)")
    with pytest.raises(LinkError):
        ship(checkpoints["dcc-ecnn"], **QUICK, out="bundle", on=device(drop))
    assert not Path("bundle").exists()


def test_a_candidate_that_the_device_has_no_memory_for_is_left_out(checkpoints):
    killed = before_each("load", f"{IS_INT8} and os.kill(os.getpid(), signal.SIGKILL)")
    result = ship(checkpoints["dcc-ecnn"], **QUICK, out="bundle", on=device(*PI, killed))
    assert (result.variant, result.verdict) == ("fp32", "pass")
    assert any("int8-cpu was left out" in note and "out of memory" in note for note in result.notes)


def test_what_the_device_lacks_is_refused_and_never_simulated(checkpoints, bundles):
    with pytest.raises(RequirementError, match="the tensorrt backend cannot run on the device"):
        ship(checkpoints["dcc-ecnn"], **QUICK, out="bundle", target="tensorrt", on=device())
    with pytest.raises(InputError, match="only one"):
        audit(bundles["dcc-ecnn"], **QUICK, on=device(), url="http://127.0.0.1:1")


@pytest.fixture
def jetson():
    pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx is installed on x86-64 Linux only")
    # As with MobileNetV3, INT8 is not the faster.
    cost = "COST = lambda model: 5.0 if b'QuantizeLinear' in model else 2.0 if b'Cast' in model else 7.0"
    return device(JETSON, STEADY_CLOCK, cost)


def test_ship_on_a_jetson_lets_its_clock_choose_between_fp16_and_int8(checkpoints, jetson):
    result = ship(checkpoints["dcc-ecnn"], **QUICK, out="bundle", on=jetson)
    assert {row.name: row.latency_ms for row in result.search.attempts} == {
        "fp32": 7, "fp16-tensorrt": 2, "int8-tensorrt": pytest.approx(5),
    }  # fmt: skip
    assert (result.verdict, served_by(jetson, "bundle")) == ("pass", "Using fp16-tensorrt on tensorrt")


def test_without_a_gpu_ship_keeps_both_precisions_and_its_command_finishes_the_job(
    cli, checkpoints, jetson, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = ["--data", SAMPLE, "--checks", "clean", "--max-drop", "10", "--samples", "150", "--target", "tensorrt"]
    code, out, _ = cli("ship", checkpoints["apode"], "--out", "my bundle", *options)
    assert (code, "simulated on the CPU" in out, "PASS" in out) == (3, True, False)
    kept = list(Bundle.open("my bundle").manifest.variants.values())[2:]
    assert (sorted(each.precision for each in kept), load("my bundle").variant) == (["fp16", "int8"], "fp32")
    (command,) = (shlex.split(line) for line in out.splitlines() if line.startswith("  edgeproof audit"))
    assert (command[-2:], cli(*command[1:-1], jetson)[0]) == (["--on", "ssh DEVICE"], 0)
    assert served_by(jetson, "my bundle").startswith("Using fp16-tensorrt")
