"""Engines whose arithmetic may differ have different identities, and no others do."""

import json
import os
import subprocess
import sys
from functools import cache

import as_run
import pytest
from numpy._core._multiarray_umath import __cpu_features__

from edgeproof.runtime.engines import processor

PROGRAM = """
import json, os, sys
from edgeproof.runtime import Bundle, load
from edgeproof.runtime.engines import CpuEngine, OpenVinoEngine
bundle = Bundle.open(sys.argv[1])
load(bundle.folder, backend="openvino")
os.environ["ONEDNN_MAX_CPU_ISA"] = "SSE41"  # It comes too late to change anything.
for name in bundle.manifest.variants:
    load(bundle.folder, variant=name, backend="openvino")
found = {each.name: each.identity().processor for each in (CpuEngine, OpenVinoEngine)}
print(json.dumps(found | {"bf16": "bf16-openvino" in bundle.deployed_by(OpenVinoEngine)}))
"""
processor_name = processor.processor_name.__wrapped__


def test_on_linux_the_name_is_the_one_that_stored_verdicts_hold(monkeypatch, tmp_path):
    monkeypatch.setattr(processor, "_CPUINFO", cpuinfo := tmp_path / "cpuinfo")
    cpuinfo.write_text("model name\t: Intel(R) Xeon(R)\nflags\t\t: fpu avx512_vnni sse2 avx2 amx_int8 avx\n")
    assert processor_name() == "Intel(R) Xeon(R) (ec68fe8b)"


@pytest.fixture
def without_cpuinfo(monkeypatch, tmp_path):
    """Names the processor on another system, from what Python and `sysctl` say there."""

    def name(system, machine, described, sysctl="raise SystemExit(1)"):
        monkeypatch.setattr(processor, "_CPUINFO", tmp_path / "absent")
        monkeypatch.setattr(processor, "_MAC_CHIP_COMMAND", (sys.executable, "-c", sysctl))
        for function, answer in {"system": system, "machine": machine, "processor": described}.items():
            monkeypatch.setattr(f"platform.{function}", answer.strip)
        return processor_name()

    return name


def test_apples_chips_are_told_apart(without_cpuinfo):
    for chip in ("Apple M1", "Apple M4"):
        assert without_cpuinfo("Darwin", "arm64", "arm", f"print({chip!r})").startswith(f"arm64 {chip} (")
    assert without_cpuinfo("Darwin", "arm64", "arm").startswith("arm64 arm (")


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_processors_of_one_name_are_told_apart_by_their_features(without_cpuinfo, monkeypatch, system):
    names = set()
    for present in (False, True):
        monkeypatch.setitem(__cpu_features__, "AVX512VNNI", present)
        names.add(without_cpuinfo(system, "AMD64", "Intel64 Family 6 Model 85"))
    assert len(names) == 2


@cache
def engines_under(bundle, settings):
    """Loads every variant on OpenVINO, in a new process since the variables are read once."""
    others = {name: value for name, value in os.environ.items() if not name.startswith(("ONEDNN_", "DNNL_", "OV_"))}
    environment = others | dict(each.split("=") for each in settings.split())
    done = subprocess.run([sys.executable, "-c", PROGRAM, bundle], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("settings", "named", "keeps_bf16"),
    [
        ("ONEDNN_MAX_CPU_ISA=AVX2", "ONEDNN_MAX_CPU_ISA=AVX2", False),
        ("ONEDNN_MAX_CPU_ISA= DNNL_MAX_CPU_ISA=avx2", "ONEDNN_MAX_CPU_ISA=AVX2", False),
        ("ONEDNN_MAX_CPU_ISA=AVX512_CORE_VNNI", "ONEDNN_MAX_CPU_ISA=AVX512_CORE_VNNI", False),
        ("ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16", "ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16", True),
        ("OV_CPU_MAX_ISA=AVX2 DNNL_MAX_CPU_ISA=AVX2", "ONEDNN_MAX_CPU_ISA=AVX2 OV_CPU_MAX_ISA=AVX2", False),
        ("ONEDNN_DEFAULT_FPMATH_MODE=BF16", "ONEDNN_DEFAULT_FPMATH_MODE=BF16", True),
        ("ONEDNN_MAX_CPU_ISA=all DNNL_MAX_CPU_ISA=AVX2", "", True),
    ],
)
def test_a_variable_that_chooses_kernels_changes_openvinos_identity_alone(bundles, settings, named, keeps_bf16):
    plain, found = (engines_under(bundles["dcc-ecnn"], each) for each in ("", settings))
    assert plain["openvino"] == plain["cpu"] == found["cpu"] == processor_name()
    assert found["openvino"] == processor_name(named) and (found["openvino"] != plain["openvino"]) == bool(named)
    assert found["bf16"] == bool(keeps_bf16 and as_run.BF16)
