"""Re-checking a bundle where it runs: `verify`, and `audit --url`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from devices import ANOTHER_PROCESSOR
from servers import running

from edgeproof.audit import audit
from edgeproof.audit.models.remote import RemoteEngine
from edgeproof.datasets import SAMPLE
from edgeproof.export import export
from edgeproof.runtime import Bundle, EdgeproofError, InputError, load
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.records import read_records
from edgeproof.runtime.verify import verify

# Right on the probes, which come four at a time, and biased on everything else.
BIASED = """
import numpy
from edgeproof.runtime.engines import CpuEngine
run = CpuEngine.run
CpuEngine.run = lambda self, x, path=None: run(self, x, path) + (len(x) != 4) * 5 * numpy.eye(10)[6]
"""
OPTIONS = {"data": SAMPLE, "eps": 0.02, "samples": 80, "max_drop": 10, "checks": ["clean", "adversarial"]}


@pytest.fixture(scope="module")
def audited(bundles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    bundle = shutil.copytree(bundles["dcc-ecnn"], folder / "bundle")
    return audit(bundle, **OPTIONS, effort="quick", out=folder), folder / "evidence.npz"


def test_a_replay_needs_no_torch_repeats_the_audits_figures_and_never_says_pass(audited, copy_bundle):
    (result, evidence), bundle = audited, copy_bundle("dcc-ecnn")
    program = "import sys; sys.modules.update(torch=None, onnx=None); from edgeproof.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "verify", bundle, "--evidence", evidence]
    text, document = (
        subprocess.run([*command, *more], capture_output=True, text=True, check=True).stdout
        for more in ([], ["--json"])
    )
    assert (text.splitlines()[-1], "pass" in text.lower()) == ("Result: consistent", False)
    found = [(row["name"], row["clean"], row["replayed"]) for row in json.loads(document)["variants"]]
    assert found == [(c.name, c.clean, pytest.approx(c.robust + c.within_reach / 80)) for c in result.candidates]
    assert not read_records(Bundle.open(bundle))


def test_an_engine_that_answers_worse_fails_the_replay_and_the_bundle_remembers(audited, copy_bundle, cli, monkeypatch):
    bundle, run = copy_bundle("dcc-ecnn"), CpuEngine.run
    monkeypatch.setattr(
        CpuEngine, "run", lambda self, x, path=None: run(self, x, path) + (len(x) != 4) * 5 * np.eye(10)[6]
    )
    code, out, _ = cli("verify", bundle, "--evidence", audited[1], "--variant", "int8-cpu")
    assert (code, out.splitlines()[-1]) == (1, "Result: FAIL")
    assert [(r.variant, r.verdict, r.terms) for r in read_records(Bundle.open(bundle))] == [
        ("int8-cpu", "fail", audited[0].terms)
    ]


def test_a_variant_with_random_paths_that_fails_the_replay_is_recorded_too(checkpoints, tmp_path, monkeypatch):
    bundle = export(checkpoints["apode"], out=tmp_path / "bundle", paths="random", precisions=["fp32"]).bundle
    audit(bundle, data=SAMPLE, checks=["clean"], samples=60, out=tmp_path)
    run = CpuEngine.run
    monkeypatch.setattr(
        CpuEngine, "run", lambda self, x, path=None: run(self, x, path) + (len(x) != 4) * 50 * np.eye(10)[6]
    )
    assert verify(bundle, evidence=tmp_path / "evidence.npz").verdict == "fail"
    assert load(bundle).variant == "reference"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda arrays: arrays.pop("examples"), "damaged"),
        (lambda arrays: arrays.update(labels=arrays["labels"][:-1]), "labels"),
        (lambda arrays: arrays.update(audit=np.array([print], object)), "damaged"),
        (lambda arrays: arrays.update(robust=arrays["robust"] * np.nan), "from 0 to 1"),
        (lambda arrays: arrays.update(examples=arrays["examples"] * np.nan), "NaN"),
        (lambda arrays: arrays.update(audit=str(arrays["audit"]).replace('version":1', 'version":9')), "upgrade"),
    ],
)
def test_damaged_evidence_is_refused(audited, bundles, tmp_path, change, cause):
    with np.load(audited[1]) as file:
        change(arrays := dict(file))
    np.savez(tmp_path / "evidence.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        verify(bundles["dcc-ecnn"], evidence=tmp_path / "evidence.npz")


def test_another_models_evidence_is_refused(audited, bundles):
    with pytest.raises(InputError, match="another model"):
        verify(bundles["apode"], evidence=audited[1])


def test_an_audit_by_url_gives_a_verdict_for_that_engine_only(bundles, copy_bundle, tmp_path, monkeypatch):
    device, here = shutil.copytree(bundles["dcc-ecnn"], tmp_path / "device"), copy_bundle("dcc-ecnn")
    with running(device, "--variant", "int8-cpu", setup=ANOTHER_PROCESSOR, EDGEPROOF_API_KEY="secret") as server:
        with pytest.raises(EdgeproofError, match=r"401 \(set EDGEPROOF_API_KEY\)"):
            audit(here, url=server.url, **OPTIONS)
        monkeypatch.setenv("EDGEPROOF_API_KEY", "secret")
        result = audit(here, url=server.url, **OPTIONS | {"samples": 50})
        with pytest.raises(InputError, match="not the file in"):
            audit(bundles["apode"], url=server.url, **OPTIONS)
    assert (result.verdict, result.engine.processor, result.reference.engine) == (
        "pass",
        "a device",
        CpuEngine.identity(),
    )
    assert ("rounding" in result.candidates[0].after, load(here).variant) == (True, "fp32")
    monkeypatch.delenv("EDGEPROOF_API_KEY")
    shutil.copytree(here / "audits", device / "audits")
    with running(device, setup=ANOTHER_PROCESSOR) as server:
        assert json.loads(server.ask("/v2/models/device")[1])["parameters"]["variant"] == "int8-cpu"


def test_it_is_the_server_that_judges(copy_bundle):
    with running(bundle := copy_bundle("dcc-ecnn"), setup=BIASED) as server:
        result = audit(bundle, url=server.url, data=SAMPLE, checks=["clean"], samples=200)
    assert (result.verdict, result.candidates[0].name) == ("fail", "fp32")


def test_an_overflow_on_the_server_counts_against_that_image_only(bundles):
    setup = BIASED.replace(
        "(len(x) != 4) * 5 * numpy.eye(10)[6]", "numpy.where(x.min((1, 2, 3)) == 1, numpy.inf, 0)[:, None]"
    )
    with running(bundles["dcc-ecnn"], setup=setup) as server:
        logits = RemoteEngine(server.url, Bundle.open(bundles["dcc-ecnn"])).run(
            np.float32([0, 1, 0.5]).repeat(784).reshape(3, 1, 28, 28)
        )
    assert np.isfinite(logits).all(axis=1).tolist() == [True, False, True]


def test_a_server_that_is_swapped_or_gone_stops_the_audit(bundles):
    bundle, images = Bundle.open(bundles["dcc-ecnn"]), np.zeros((1, 1, 28, 28), np.float32)
    with running(bundle.folder) as first:
        engine = RemoteEngine(first.url, bundle)
    with (
        running(bundle.folder, "--port", first.port, "--variant", "int8-cpu"),
        pytest.raises(InputError, match="changed its model"),
    ):
        engine.run(images)
    with pytest.raises(EdgeproofError, match="cannot use"):
        engine.run(images)
