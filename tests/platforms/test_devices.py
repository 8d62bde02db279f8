"""Emulated processors and earlier engines as devices: shipping to them, and carrying a PASS to them."""

import json
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest
from devices import STEADY_CLOCK
from machines import CPUINFO, ROOT, Machine

from edgeproof.audit import audit
from edgeproof.compress import int8
from edgeproof.export import export, ship
from edgeproof.runtime import Bundle, load
from edgeproof.runtime.engines import OpenVinoEngine
from edgeproof.runtime.records import read_records
from edgeproof.runtime.verify import verify

MODELS = {"apode": ("apode-mnist-robust", "mnist", 3), "dcc-ecnn": ("dcc-ecnn-cifar10-robust", "cifar10", None)}


@pytest.fixture(scope="module")
def passed(test_data, tmp_path_factory):
    """Exports one of the published checkpoints, and audits a variant of it here."""

    @cache
    def passed(model, precision, target, full_range=False):
        (name, data, steps), folder = MODELS[model], tmp_path_factory.mktemp(model)
        with pytest.MonkeyPatch.context() as patch:
            real = int8.round_weights
            patch.setattr(
                int8, "round_weights", lambda *given, **how: real(*given, **how | {"in_pairs": not full_range})
            )
            choice = {"targets": [target], "precisions": [precision], "steps": steps, "data": test_data / data}
            variant = (
                export(ROOT / f"checkpoints/{name}.safetensors", out=folder / "bundle", **choice).variants[-1].name
            )
        terms = {"checks": ["clean", "adversarial"], "samples": 200, "max_drop": 20, "backend": target}
        assert (
            audit(folder / "bundle", data=test_data / data, variants=[variant], out=folder, **terms).verdict == "pass"
        )
        return folder, variant, target

    return passed


@pytest.fixture
def carries(tmp_path, record_property):
    def carries(audited, machine):
        (folder, variant, target), bundle = audited, shutil.copytree(audited[0] / "bundle", tmp_path / "bundle")
        result = verify(
            bundle, evidence=folder / "evidence.npz", variants=[variant], backend=target, on=machine.as_device()
        )
        record_property("differences", f"{result.engine}: {result.variants[0].differences}")
        assert (result.verdict, result.engine != read_records(Bundle.open(folder / "bundle"))[0].engine) == (
            "consistent", True,
        )  # fmt: skip
        return any(
            record.carried_from and record.engine == result.engine for record in read_records(Bundle.open(bundle))
        )

    return carries


@pytest.mark.parametrize("processor", CPUINFO)
def test_an_int8_pass_carries_to_each_processor(passed, carries, emulate, model_name, processor):
    assert carries(passed(model_name, "int8", "cpu"), emulate(processor))


@pytest.mark.parametrize("target", ["cpu", "openvino"])
def test_an_int8_pass_carries_between_two_releases_of_an_engine(passed, carries, tools, model_name, target):
    assert carries(passed(model_name, "int8", target), Machine((sys.executable,), str(tools / "earlier")))


@pytest.mark.parametrize("target", ["cpu", "openvino"])
def test_the_pass_of_full_range_weights_never_carries_to_where_they_saturate(
    passed, carries, emulate, model_name, target
):
    if "vnni" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("they saturate on this processor too")
    assert not carries(passed(model_name, "int8", target, full_range=True), emulate("Haswell"))


@pytest.mark.skipif(not OpenVinoEngine.deploys("openvino", "bf16"), reason="this processor has no bf16")
@pytest.mark.parametrize("other", ["processor", "release"])
def test_a_bf16_pass_never_carries_to_other_rounding(passed, carries, emulate, tools, other):
    machine = emulate("Haswell") if other == "processor" else Machine((sys.executable,), str(tools / "earlier"))
    assert not carries(passed("apode", "bf16", "openvino"), machine)


def test_ship_to_an_arm_device_that_has_only_the_cpu_extra(emulate, test_data, tmp_path):
    """An emulator's speed says nothing, so the device's clock is replaced."""
    arm, checkpoint = emulate("cortex-a76"), ROOT / "checkpoints/dcc-ecnn-cifar10.safetensors"
    on = arm.as_device("sys.modules['openvino'] = None", STEADY_CLOCK)
    options = {"checks": ["clean"], "samples": 300, "max_drop": 5, "minutes": 1, "report": tmp_path / "report"}
    result = ship(checkpoint, data=test_data / "cifar10", out=(bundle := tmp_path / "bundle"), on=on, **options)
    assert (result.verdict, result.variant, load(bundle).variant) == ("pass", "int8-cpu", "fp32")
    program = f"import json, edgeproof.runtime as r; print(json.dumps(r.load({json.dumps(str(bundle))}).variant))"
    assert arm.run("-c", program) == "int8-cpu"
