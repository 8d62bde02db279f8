"""A model with a sigmoid for each class is judged on each label's decision, and those are kept through compression."""

import hues
import numpy as np
import pytest
from scipy.special import expit

from edgeproof.audit import audit
from edgeproof.compress import FEWER_STEPS, Samples, Teacher, distil
from edgeproof.compress.samples import traces
from edgeproof.export import export, ship
from edgeproof.graph import from_bytes, to_bytes
from edgeproof.perturb import Threat
from edgeproof.runtime import Bundle, load
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.images import to_batch
from edgeproof.runtime.verdict import scores_of
from edgeproof.runtime.verify import verify

PIXELS, LABELS = hues.images()
BIAS = np.full(3, -4.7)
"""An image's own label is on, by a logit of at least 1.1, and the others are off by as much."""
SIGMOID = [("Sigmoid",)]
ENDINGS = {
    "a sigmoid": SIGMOID,
    "an integer sigmoid": [*SIGMOID, ("QuantizeLinear", np.float32(1 / 256), np.int8(-128))],
    "a sigmoid spelled out": [("Neg",), ("Exp",), ("Add", np.float32(1)), ("Reciprocal",)],
    "logits": [],
}


@pytest.fixture
def data(npz):
    return npz(PIXELS, LABELS)


@pytest.fixture
def reference(tmp_path):
    return hues.write(tmp_path / "reference.onnx", bias=BIAS, after=SIGMOID)


def test_the_score_is_the_f1_of_the_labels_that_are_on():
    wanted = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 0], [0, 0, 0], [1, 0, 0]], bool)
    logits = np.float32([[1, 1, -1], [1, -1, -1], [-1, -1, -1], [1, -1, -1], [1, np.nan, -1]])
    np.testing.assert_allclose(scores_of(logits, wanted), [1, 2 / 3, 1, 0, 0])


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("shift", "verdict"), [(0.01, "pass"), (-4.5, "fail"), (3.5, "fail")])
def test_a_shift_of_every_logit_fails_though_the_top_class_is_kept(reference, data, tmp_path, ending, shift, verdict):
    candidate = hues.write(tmp_path / "candidate.onnx", bias=BIAS + shift, after=ENDINGS[ending])
    result = audit(candidate, reference=reference, data=data, checks=["clean"])
    assert (result.verdict, result.candidates[0].clean, "each label's decision" in result.covers) == (verdict, 1, True)
    assert all("label" in reason for reason in result.candidates[0].reasons)


def test_the_labels_are_judged_whichever_checks_were_asked_for(reference, data, tmp_path):
    candidate = hues.write(tmp_path / "candidate.onnx", bias=BIAS - 9, after=SIGMOID)
    result = audit(candidate, reference=reference, data=data, checks=["corruption"], samples=200, out=tmp_path / "out")
    assert (result.verdict, list(result.candidates[0].drops)) == (
        "fail",
        ["corruption", "clean-labels", "corruption-labels"],
    )
    assert "Labels of clean images" in (tmp_path / "out/report.html").read_text()


def test_a_rare_label_that_is_never_on_fails_by_name(data, tmp_path):
    """The fourth is on for the brightest red images, and is never the top class."""
    weight, red = np.column_stack([10 * np.eye(3), [1, 0, 0]]), PIXELS[..., 0].mean(axis=(1, 2)) / 255
    files = [
        hues.write(tmp_path / f"{name}.onnx", weight, [*BIAS, -level], SIGMOID)
        for name, level in (("reference", np.quantile(red, 0.97)), ("candidate", 2))
    ]
    options = {"checks": ["clean"], "samples": 600, "allow_missing_classes": True}
    (candidate,) = audit(files[1], reference=files[0], data=data, **options).candidates
    assert (candidate.verdict, candidate.drops["clean-labels"].upper < 0.02) == ("fail", True)
    assert "has the label 3 on, it has it off 100.0% of the time on 18 images" in candidate.reasons[0]


@pytest.mark.parametrize("after", [SIGMOID, [("Sub", np.float32(3)), *SIGMOID]], ids=["in the bias", "by itself"])
def test_the_attack_aims_at_the_labels_too(reference, data, tmp_path, after):
    """A linear model's worst case is known: each logit moves by ten times eps. The top class has room to spare."""
    bias, eps = BIAS + 1 + 3 * (len(after) - 1), 0.05
    candidate = hues.write(tmp_path / "candidate.onnx", bias=bias, after=after)
    options = {"checks": ["adversarial"], "eps": eps, "samples": 600, "out": tmp_path / "out"}
    result = audit(candidate, reference=reference, data=data, **options)
    logits = 10 * PIXELS.mean(axis=(1, 2)) / 255 + BIAS + 1
    expected = (np.where(np.eye(3)[LABELS], logits, -logits).min(axis=1) > 10 * eps).mean()
    scores = result.candidates[0].scores
    assert (scores["adversarial"], scores["clean-labels"] > 0.99, result.verdict) == (1, True, "fail")
    assert scores["adversarial-labels"] == pytest.approx(expected, abs=0.005)
    assert np.load(tmp_path / "out/evidence.npz")["label_robust"][:, 1].mean() == scores["adversarial-labels"]


def test_the_attack_on_the_labels_gets_an_eps_that_leaves_something_to_lose(reference, data, tmp_path):
    candidate = hues.write(tmp_path / "candidate.onnx", bias=BIAS + 0.001, after=SIGMOID)
    options = {"reference": reference, "data": data, "checks": ["adversarial"], "samples": 200, "max_drop": 5}
    chosen, large = audit(candidate, **options), audit(candidate, eps=0.25, **options)
    assert (chosen.verdict, chosen.reference.scores["adversarial-labels"] > 0.2) == ("pass", True)
    assert (large.verdict, "keeps its labels on only" in large.candidates[0].reasons[0]) == ("inconclusive", True)


def test_a_softmax_is_not_held_to_its_logits_level(data, tmp_path):
    files = [hues.write(tmp_path / f"{shift}.onnx", bias=BIAS + shift, after=[("Softmax",)]) for shift in (0, -9)]
    result = audit(files[1], reference=files[0], data=data, checks=["clean"])
    assert (result.verdict, result.terms.multi_label) == ("pass", False)


def test_a_sigmoid_that_is_spelled_out_is_served_as_one(tmp_path):
    file = hues.write(tmp_path / "model.onnx", bias=BIAS, after=ENDINGS["a sigmoid spelled out"])
    predictions = load(export(file, out=tmp_path / "bundle", precisions=["fp32"]).bundle).predict(PIXELS[:9])
    expected = expit(10 * PIXELS[:9].mean(axis=(1, 2)) / 255 + BIAS)
    np.testing.assert_allclose([each.probabilities for each in predictions], expected, atol=1e-5)


def test_ship_judges_the_labels_and_verify_replays_them(reference, data, tmp_path, monkeypatch):
    options = {"checks": ["clean"], "samples": 200, "minutes": 0.1}
    result = ship(reference, data=data, out=tmp_path / "bundle", report=tmp_path / "report", **options)
    assert (result.verdict, list(result.search.reference)) == ("pass", ["clean", "clean-labels"])
    evidence, run = tmp_path / "report/evidence.npz", CpuEngine.run
    assert verify(result.bundle, evidence=evidence).verdict == "consistent"
    monkeypatch.setattr(CpuEngine, "run", lambda self, x, path=None: run(self, x, path) - 9 * (len(x) != 4))
    assert (verify(result.bundle, evidence=evidence).verdict, load(result.bundle).variant) == ("fail", "reference")


def graph_of(file):
    return from_bytes(
        Bundle.open(export(file, out=file.with_suffix(""), precisions=["fp32"]).bundle).read_graph("fp32")
    )


def test_the_quantizer_sees_a_channel_that_moves_every_logit_alike(tmp_path):
    graph = graph_of(hues.write(tmp_path / "model.onnx", [[5, 5, 5], [1, -1, 0], [0, 1, -1]], BIAS, SIGMOID))
    name = next(node for node in graph.graph if node.op_type == "Conv").outputs[0].name

    def response_of_red(activation):
        samples = Samples(to_batch(PIXELS[:32]), activation=activation)
        return float(next(traces(graph, samples, [name]))[1][name][1][:, 0].abs().sum())

    assert response_of_red("softmax") < 1e-4 < 1 < response_of_red("sigmoid")


@pytest.mark.parametrize(("activation", "restored"), [("sigmoid", True), ("softmax", False)])
def test_training_brings_back_the_labels_of_a_copy_whose_logits_have_sunk(reference, tmp_path, activation, restored):
    teacher = CpuEngine(to_bytes(graph_of(reference)))
    student = graph_of(hues.write(tmp_path / "sunk.onnx", bias=BIAS - [3, 3.01, 3.02], after=SIGMOID))
    lessons = Teacher(teacher.run, lambda rows: (PIXELS[rows], LABELS[rows]), len(PIXELS), Threat(0), activation)
    tuned, images = CpuEngine(to_bytes(distil(student, lessons, FEWER_STEPS))), to_batch(PIXELS)
    assert (scores_of(tuned.run(images), teacher.run(images) > 0).mean() > 0.99) == restored
