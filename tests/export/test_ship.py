import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sawtooth
import toys
from PIL import Image

from edgeproof.audit import Sampler, Screen, audit, check_options
from edgeproof.audit.run import Audit
from edgeproof.audit.screen import Screening
from edgeproof.compress import distillation, pruning
from edgeproof.datasets import SAMPLE, Fingerprints
from edgeproof.export import ship
from edgeproof.export.shipping import candidates, stages, workbench
from edgeproof.export.shipping import data as search_data
from edgeproof.export.shipping import run as shipping
from edgeproof.graph import ModelFile, constant, rewrite
from edgeproof.runtime import Bundle, InputError, InputShape, load
from edgeproof.runtime.engines import Engine
from edgeproof.runtime.records import read_records, write_record

LOOSE = {"data": SAMPLE, "eps": 2 / 255, "max_drop": 10, "samples": 80}
QUICK = LOOSE | {"checks": ["clean"], "samples": 60}
SHRUNK, OPEN = stages.Stages._shrunk, ModelFile.open


def clock_by(monkeypatch, milliseconds):
    """Each call of a search's engine takes the time that `milliseconds` gives its name, backend and batch size."""

    def opened(file, backend):
        engine = OPEN(file, backend)
        engine.latency_ms = lambda images, path=None: milliseconds(file.name, backend.name, len(images))
        return engine

    monkeypatch.setattr(ModelFile, "open", opened)


def by_the_work(name, backend, batch):
    sizes = {"s": 4, "w": 100} | {letter: int(size) for letter, size in re.findall(r"-([sw])(\d+)", name)}
    share = sizes["s"] / 4 * sizes["w"] / 100 * {"int8": 0.6, "bf16": 0.8}.get(name[:4], 1)
    return batch * share * (0.9 if "openvino" in name else 1)


@pytest.fixture(autouse=True)
def small_search_and_a_steady_clock(monkeypatch, tmp_path):
    """Only the clock is replaced, so the real ratios choose the winner, and no test depends on the machine's load."""
    clock_by(monkeypatch, by_the_work)
    monkeypatch.setattr(Engine, "latency_ms", lambda self, images, path=None: 1.0)
    monkeypatch.setattr(search_data, "calibration_count", lambda shape: 32)
    monkeypatch.setattr(search_data, "_FEWEST_SCREENED", 60)
    monkeypatch.setattr(distillation, "MOST_UPDATES", 3)
    monkeypatch.setattr(stages.Stages, "_shrunk", lambda self: [])
    monkeypatch.chdir(tmp_path)


def screen_by(monkeypatch, keeps):
    """The screen's own figures, with the outcome that `keeps` gives a variant's name."""
    real = Screen.__call__

    def rigged(self, subject, **options):
        found = real(self, subject, **options)
        return replace(found, kept=keeps(subject.name))

    monkeypatch.setattr(Screen, "__call__", rigged)


def shuffled(new, node):
    if node.op_type == "Gemm":
        return new.copy(node, node.inputs[0], np.roll(constant(node.inputs[1]), 1, 0), node.inputs[2])
    return None


def test_it_ships_a_faster_variant_that_then_is_served(cli, checkpoints, tmp_path, sample):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in LOOSE.items()]
    code, out, _ = cli("ship", checkpoints["apode"], "--out", "bundle", "--report", "report", *options, "--json")
    result = json.loads(out)
    assert (code, result["verdict"]) == (0, "pass")
    assert load("bundle").variant == result["variant"] != "fp32"
    assert list(Bundle.open("bundle").manifest.variants) == ["reference", "fp32", result["variant"]]
    assert [row["name"] for row in result["audit"]["candidates"]] == [result["variant"]]
    kept = [row["speedup"] for row in result["search"]["attempts"] if row["outcome"] == "kept"]
    assert result["search"]["winner"]["speedup"] == max(kept)
    assert json.loads((tmp_path / "report/ship.json").read_text()) == result
    assert Image.open(tmp_path / "report/search.png").width > 500
    assert not Fingerprints(Bundle.open("bundle").read_fingerprints()).contains(sample.test.items).any()
    with pytest.raises(InputError, match="another run's report"):
        ship(checkpoints["apode"], out="other", report="report", **LOOSE)


def test_a_winner_that_the_audit_turns_down_is_not_shipped(checkpoints, tmp_path, monkeypatch):
    def ruined(graph, *_, **__):
        monkeypatch.setattr(Screen, "__call__", lambda *_, **__: Screening(0, {}, {}, True))
        return rewrite(graph, shuffled)

    screen_by(monkeypatch, lambda name: name == "fp32")
    monkeypatch.setattr(workbench, "distil", ruined)
    monkeypatch.setattr(stages, "_STEPS", ())
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **LOOSE)
    assert (result.search.winner.tuning.fine_tuned, result.turned_down.verdict) == (True, "fail")
    assert (result.variant, result.verdict, load("bundle").variant) == ("fp32", "pass", "fp32")
    assert any("the audit turned it down" in note for note in result.notes)
    assert (result.audit.terms.unattacked, result.audit.reference.robust) == ("identical", None)
    assert (result.report / "turned-down/report.html").exists()


def test_a_fail_outlives_the_bundle_if_the_same_file_is_made_again(checkpoints, monkeypatch):
    screen_by(monkeypatch, lambda name: True)
    options = LOOSE | {"out": "bundle", "force": True, "samples": 60, "checks": ["clean"]}
    assert ship(checkpoints["dcc-ecnn"], **options).variant == "int8-cpu"
    bundle = Bundle.open("bundle")
    write_record(bundle, read_records(bundle)[0].model_copy(update={"verdict": "fail"}))
    again = ship(checkpoints["dcc-ecnn"], **options)
    assert (again.turned_down.verdict, again.variant, load("bundle").variant) == ("pass", "fp32", "fp32")


def test_it_goes_on_to_float_layers_and_fine_tuning_before_it_settles_for_fp32(checkpoints, monkeypatch):
    screen_by(monkeypatch, lambda name: name == "fp32")
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **LOOSE | {"samples": 40}, effort="quick")
    tunings = [row.tuning for row in result.search.attempts if row.outcome == "rejected"]
    assert any(tuning.float_blocks for tuning in tunings)
    assert any(tuning.fine_tuned for tuning in tunings)
    assert (result.variant, result.turned_down) == ("fp32", None)
    assert any("the search rejected every faster variant" in note for note in result.notes)
    assert list(Bundle.open("bundle").manifest.variants) == ["reference", "fp32"]


def test_int8_that_is_slower_is_named_and_not_shipped(checkpoints, monkeypatch):
    """It wins by far on a batch, but the runtime chooses by the time for one image."""
    clock_by(monkeypatch, lambda name, backend, batch: 2 if "int8" in name else batch)
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **LOOSE | {"samples": 40}, effort="quick")
    assert result.variant == "fp32"
    assert result.notes == ("slower than fp32 here for one image, or no faster: int8-cpu",)


@pytest.mark.parametrize(
    ("alone", "batched", "winner"),
    [(0.5, 0.5, "int8-cpu"), (0.5, 0.2, "int8-openvino"), (0.9, 0.2, "int8-cpu"), (0.97, 0.01, "int8-cpu")],
)
def test_the_winner_has_the_best_geometric_mean_over_the_fastest_fp32(checkpoints, monkeypatch, alone, batched, winner):
    """`fp32` takes 1 ms an image on OpenVINO and 2 on the other engine, and `int8-cpu` takes 0.4."""

    def milliseconds(name, backend, batch):
        costs = {"int8-openvino": alone if batch == 1 else batched, "int8-cpu": 0.4}
        return batch * costs.get(name, 1 if backend == "openvino" else 2)

    monkeypatch.delenv("EDGEPROOF_BACKEND")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    clock_by(monkeypatch, milliseconds)
    screen_by(monkeypatch, lambda name: True)
    found = ship(checkpoints["dcc-ecnn"], out="bundle", **QUICK).search
    rows = {row.name: row for row in found.attempts}
    assert (found.winner.name, rows["fp32"].backend, rows["int8-cpu"].speedup) == (
        winner,
        "openvino",
        pytest.approx(2.5),
    )
    assert (rows["int8-openvino"].latency_ms, rows["int8-openvino"].speedup) == pytest.approx(
        (alone, (alone * batched) ** -0.5)
    )


def test_with_no_target_it_tries_each_engine_and_the_bundle_then_serves_on_the_fastest(checkpoints, monkeypatch):
    monkeypatch.delenv("EDGEPROOF_BACKEND")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    screen_by(monkeypatch, lambda name: True)
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **QUICK)
    assert {row.backend for row in result.search.attempts} == {"cpu", "openvino"}
    assert (result.variant, result.verdict, result.audit.engine.backend) == ("int8-openvino", "pass", "openvino")
    assert (load("bundle").variant, load("bundle").engine.runs_on.backend) == ("int8-openvino", "openvino")


@pytest.mark.parametrize(
    ("limit", "variant", "code"),
    [(1, "fp32", 0), (0.7, "int8-cpu", 0), (0.46, "int8-cpu-s3", 0), (0.1, "int8-cpu-s3", 3)],
)
def test_a_latency_limit_takes_the_least_changed_variant_within_it(cli, checkpoints, monkeypatch, limit, variant, code):
    screen_by(monkeypatch, lambda name: not name.endswith("s1"))
    monkeypatch.setattr(stages, "_STEPS", (1, 3))
    options = "--data", SAMPLE, "--samples", 100, "--max-drop", 20, "--checks", "clean", "--max-latency", limit
    found, out, _ = cli("ship", checkpoints["apode"], "--out", "bundle", *options)
    assert (found, load("bundle").variant, "no variant that passes answers within" in out) == (code, variant, code == 3)


@pytest.fixture
def shrinks(monkeypatch):
    monkeypatch.setattr(stages.Stages, "_shrunk", SHRUNK)
    monkeypatch.setattr(candidates, "_WORK", (0.8, 0.6, 0.4))
    monkeypatch.setattr(pruning, "_STEP", 4)
    # A few updates would not repair it, so the copy keeps its name and the original's channels.
    monkeypatch.setattr(pruning.Pruner, "prune", lambda self, work: self._model)


def test_it_shrinks_as_far_as_the_screen_allows_and_leaves_the_original_alone(
    checkpoints, bundles, shrinks, monkeypatch
):
    screen_by(monkeypatch, lambda name: "w40" not in name)
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **QUICK | {"max_drop": 20})
    screened = [(row.label, row.outcome) for row in result.search.attempts if row.drops and row.precision == "int8"]
    assert screened == [("int8-cpu", "kept"), ("int8-cpu-w60, tuned", "kept"), ("int8-cpu-w40, tuned", "rejected")]
    assert len({row.label for row in result.search.attempts}) == len(result.search.attempts)
    bundle = Bundle.open("bundle")
    assert (result.variant, bundle.variant(result.variant).width) == ("int8-cpu-w60", 60)
    assert (
        bundle.read_graph("fp32") == bundle.read_graph("reference") == (bundles["dcc-ecnn"] / "fp32.onnx").read_bytes()
    )


def test_a_precision_that_the_original_cannot_bear_is_not_tried_on_its_copies(checkpoints, shrinks, monkeypatch):
    screen_by(monkeypatch, lambda name: "int8" not in name)
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **QUICK | {"max_drop": 20})
    assert [row.name for row in result.search.attempts if "-w" in row.name] == ["fp32-w60", "fp32-w40"]


@pytest.mark.parametrize(("ruined", "shipped"), [("int8-cpu-w40", "int8-cpu-w60"), ("int8-cpu", "fp32")])
def test_the_audits_go_from_the_largest_variant_down_and_stop_at_the_first_that_does_not_pass(
    checkpoints, shrinks, monkeypatch, ruined, shipped
):
    def check_graph(source, plan, graph, *others):
        return real(source, plan, rewrite(graph, shuffled) if plan.name == ruined else graph, *others)

    real = shipping.check_graph
    monkeypatch.setattr(shipping, "check_graph", check_graph)
    screen_by(monkeypatch, lambda name: True)
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **QUICK | {"max_drop": 20})
    assert (result.search.winner.name, result.turned_down.candidates[0].name) == ("int8-cpu-w40", ruined)
    assert (result.variant, result.verdict, result.audit.candidates[0].name) == (shipped, "pass", shipped)
    verdicts = {record.variant: record.verdict for record in read_records(Bundle.open("bundle"))}
    assert verdicts == {"int8-cpu": "pass", shipped: "pass", ruined: "fail"}
    assert shipped in (result.report / "report.html").read_text()
    assert ruined in (result.report / "turned-down/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "cause"), [({"minutes": 0.001}, "too little time"), ({"max_drop": 2.9}, "too few to show")]
)
def test_a_hopeless_model_is_not_trained_and_gets_the_best_precision(checkpoints, shrinks, monkeypatch, options, cause):
    screen_by(monkeypatch, lambda name: True)
    monkeypatch.setattr(workbench, "distil", None)
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **QUICK | options)
    assert (result.search.winner.name, any(cause in note for note in result.notes)) == ("int8-cpu", True)


def test_too_few_images_to_train_on_are_named(checkpoints, shrinks, npz, sample, monkeypatch):
    screen_by(monkeypatch, lambda name: True)
    data = npz(sample.test.items[:400], sample.test.labels[:400])
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **QUICK | {"data": data})
    assert (result.variant, any("takes 1,000 images to train on" in note for note in result.notes)) == (
        "int8-cpu",
        True,
    )


def test_the_same_command_resumes_and_still_keeps_what_it_trained_on_from_audits(checkpoints, shrinks, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    screen_by(monkeypatch, lambda name: "w40" not in name)
    options, said = QUICK | {"out": "bundle", "max_drop": 20}, []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Audit, "run", interrupt)
        ship(checkpoints["dcc-ecnn"], remark=said.append, **options)
    assert said[-1] == "Interrupted. The same command goes on from here."
    before = Bundle.open("bundle").manifest
    with pytest.raises(InputError, match="exists"):
        ship(checkpoints["dcc-ecnn"], **options | {"max_drop": 19})
    for place, name in [(workbench, "distil"), (Screen, "__call__"), (workbench, "time_engines")]:
        monkeypatch.setattr(place, name, None)
    result = ship(checkpoints["dcc-ecnn"], **options)
    assert (result.variant, Bundle.open("bundle").manifest) == ("int8-cpu-w60", before)
    assert not list(result.report.glob("unfinished*"))


def test_the_screen_rejects_a_file_that_only_an_attack_on_its_rounding_breaks():
    sample = Sampler(sawtooth.images(300), InputShape(channels=1, height=12, width=12), Fingerprints(), 0)
    reference, bad, good = (
        toys.subject(sawtooth.sawtooth(*given)) for given in [(), ["quantized"], ["quantized", 0.03]]
    )
    options = check_options(eps=0.05, checks=["clean", "adversarial"])
    screen = Screen(reference, sample, "ab", options, None, 2000)
    rejected, kept = screen(bad), screen(good)
    assert (rejected.kept, rejected.images, rejected.accuracies) == (False, 250, {"clean": 1, "adversarial": 0})
    assert (kept.kept, kept.images, kept.accuracies) == (True, 300, {"clean": 1, "adversarial": 1})


@pytest.mark.parametrize(("lead", "kept"), [(1, True), (60, False)])
def test_a_retrained_copy_is_forgiven_only_the_images_that_the_reference_barely_gets_right(lead, kept):
    data = toys.make_data(600)
    pixels, signs = data.items.reshape(600, -1)[::13], 2 * data.labels[::13] - 1
    pixels[:, toys.STRONG], pixels[:, toys.FAINT] = 127.5 + signs * (lead - 0.5), 127.5 - signs * 4.5
    reference, copy = (toys.subject(toys.reader(x)) for x in (toys.STRONG, toys.FAINT))
    sample = Sampler(data, toys.SHAPE, Fingerprints(), 0)
    screen = Screen(reference, sample, "ab", check_options(eps=None, checks=["clean"]), None, 2000)
    assert (screen(copy).kept, screen(copy, retrained=True).kept) == (False, kept)


def test_a_model_with_no_robustness_ships_in_int8_on_the_other_checks(cli, test_data):
    model, data = test_data.parent / "models/resnet8-float.onnx", test_data / "cifar10"
    options = "--std", "1/255", "--data", data, "--samples", 200, "--max-drop", 8
    code, out, _ = cli("ship", model, "--out", "bundle", *options)
    assert (code, load("bundle").variant) == (0, "int8-cpu")
    assert all("no adversarial robustness to lose" in " ".join(text.split()) for text in (out, load("bundle").reason))


def test_it_takes_the_checks_that_the_user_chose(cli, checkpoints):
    options = "--data", SAMPLE, "--samples", 100, "--max-drop", 10, "--checks", "clean"
    code, out, _ = cli("ship", checkpoints["dcc-ecnn"], "--out", "bundle", *options)
    assert (code, load("bundle").variant, "covers clean images, but not" in out) == (0, "int8-cpu", True)


@pytest.mark.parametrize(
    ("options", "verdict"), [({"checks": ["adversarial"]}, "pass"), ({"eps": 1e-4}, "inconclusive")]
)
def test_fp32_is_judged_at_the_users_eps_where_the_verdict_depends_on_it(checkpoints, monkeypatch, options, verdict):
    monkeypatch.setattr(stages.Stages, "in_order", [])
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **LOOSE | options | {"samples": 60}, effort="quick")
    assert (result.verdict, result.audit.eps) == (verdict, (LOOSE | options)["eps"])


def test_an_eps_that_leaves_nothing_is_inconclusive_and_says_that_nothing_was_tried(checkpoints):
    result = ship(checkpoints["dcc-ecnn"], out="bundle", **LOOSE | {"eps": 0.4}, effort="quick")
    assert (result.variant, result.verdict, len(result.search.attempts)) == ("fp32", "inconclusive", 1)
    assert [note.partition(":")[0] for note in result.notes] == ["there was no search, since nothing could pass"]


def test_a_size_limit_ships_a_file_that_fits_even_if_it_is_slower(checkpoints, monkeypatch):
    clock_by(monkeypatch, lambda name, backend, batch: 2 if "int8" in name else 1)
    roomy = ship(checkpoints["dcc-ecnn"], out="roomy", **QUICK, max_size=100)
    fp32, int8 = (row.bytes for row in roomy.search.attempts)
    tight = ship(checkpoints["dcc-ecnn"], out="tight", **QUICK, max_size=int8 / 1e6)
    assert (roomy.variant, tight.variant, tight.ruled_out, int8 < fp32) == ("fp32", "int8-cpu", False, True)
    assert audit("tight", **QUICK).verdict == "pass"  # Now fp32 has a PASS too, and is the faster.
    Path("tight/fp32.onnx").unlink(), Path("tight/reference.onnx").unlink()
    assert load("tight").variant == "int8-cpu"


def test_a_size_that_nothing_has_is_said_and_exits_with_3(cli, checkpoints):
    options = ["--data", SAMPLE, "--checks", "clean", "--samples", "60", "--max-drop", "10", "--max-size", "0.001"]
    code, out, _ = cli("ship", checkpoints["dcc-ecnn"], "--out", "bundle", *options)
    assert (code, "too large" in out, "no variant that passes is within 0.001 MB" in out) == (3, True, True)


@pytest.mark.parametrize(("precision", "variant"), [("fp32", "fp32-s"), ("fp16", "fp16-cpu"), ("int8", "int8-cpu")])
def test_only_the_precisions_that_are_named_are_shipped(checkpoints, monkeypatch, precision, variant):
    screen_by(monkeypatch, lambda name: "-s1" not in name or name == "fp32-s1")
    monkeypatch.setattr(stages.Stages, "trained_copies", lambda self: iter(()))
    result = ship(checkpoints["apode"], out="bundle", **QUICK | {"max_drop": 20}, precisions=[precision])
    assert (result.variant.startswith(variant), load("bundle").variant) == (True, result.variant)


def test_a_precision_that_the_target_lacks_is_refused(checkpoints):
    with pytest.raises(InputError, match="ONNX Runtime has no bf16 here"):
        ship(checkpoints["apode"], out="bundle", **QUICK, precisions=["bf16"])


def test_an_onnx_file_is_audited_on_images_that_the_search_never_saw(bundles, npz, sample):
    data = npz(sample.test.items[:400], sample.test.labels[:400])
    result = ship(bundles["dcc-ecnn"] / "fp32.onnx", out="bundle", **LOOSE | {"data": data}, effort="quick")
    seen = Fingerprints(Bundle.open("bundle").read_fingerprints())
    assert len(seen) == 32 + result.search.images < 200
    assert not seen.contains(np.load(result.report / "evidence.npz")["images"]).any()
    assert not any(row.tuning.fine_tuned for row in result.search.attempts)


def test_anyones_onnx_file_is_fine_tuned_when_its_rounding_costs_too_much(bundles, monkeypatch):
    screen_by(monkeypatch, lambda name: name == "fp32")
    result = ship(bundles["dcc-ecnn"] / "fp32.onnx", out="bundle", **LOOSE | {"samples": 40}, effort="quick")
    assert any(row.tuning.fine_tuned for row in result.search.attempts)
    assert len(Fingerprints(Bundle.open("bundle").read_fingerprints())) > 32 + result.search.images + 100


def test_bad_input_is_refused_before_anything_is_written(checkpoints, npz, sample, tmp_path):
    few = npz(sample.train.items[:30], sample.train.labels[:30])
    for changes, cause in [
        ({"data": few}, "at least 32 training images"),
        ({"data": npz(sample.train.items[:20], name="two.npz")}, "too few images"),
        ({"report": "bundle/report"}, "inside the bundle"),
        (
            {"data": npz(*(x[sample.test.labels < 8] for x in vars(sample.test).values()), name="8.npz")},
            "no image of 2",
        ),
        ({"eps": 8}, "8/255"),
        ({"target": "gpu"}, "no target"),
        ({"minutes": 0}, "--minutes is above 0"),
        ({"max_latency": float("nan")}, "--max-latency is above 0"),
    ]:
        with pytest.raises(InputError, match=cause):
            ship(checkpoints["apode"], out="bundle", **LOOSE | changes)
    assert {entry.suffix for entry in tmp_path.iterdir()} == {".npz"}
