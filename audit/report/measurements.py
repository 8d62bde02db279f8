"""Each model's figures, with its results by class and where it lost most. An average can hide a class's collapse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...perturb import Threat
from ...runtime.manifest import FP32
from ...runtime.terms import ON_LABELS, wording
from ...runtime.timing import time_engines
from ...runtime.verdict import ALPHA
from ..attacks.budget import curve
from ..checks import Results, check_named
from ..checks.check import drop_between
from ..models.lineup import Lineup
from ..models.model import ModelUnderTest, first_alike
from ..result import ClassAccuracy, Judged, Measurement, WorstClass
from ..sampling import Chunk
from ..verdict.classes import class_checks
from ..verdict.compare import Comparison


def measurements(
    found: Comparison, lineup: Lineup, few: Chunk, threat: Threat | None
) -> tuple[Measurement, tuple[Judged, ...]]:
    """Gather the figures of the reference and of the candidates, and time them. `threat` asks for curves."""
    (reference, *_), same, classes = found.results, first_alike(list(found.results)), lineup.classes.names
    timed = [*dict.fromkeys(same.values()), *lineup.baselines]
    times = time_engines([(model.engine, model.paths, 1) for model in timed], lineup.shape, reported=bool(lineup.name))
    latencies = {model: each.median_ms for model, each in zip(timed, times, strict=True)}
    rivals = (model for model in (*same, *lineup.baselines) if model.name == FP32 and lineup.against_fp32)
    fp32 = {model.engine.runs_on: latencies[same.get(model, model)] for model in rivals}

    def measured(model: ModelUnderTest) -> dict[str, Any]:
        results = found.results[model]
        fields: dict[str, Any] = {wording(check).column: mean for check, mean in results.means.items()}
        for check in (check for check in results.checks if not check.endswith(ON_LABELS)):
            fields |= check_named(check).figures(results[check], found.results[reference][check])
        return fields | {
            "sha256": model.sha256,
            "bytes": model.size,
            "engine": model.engine.runs_on,
            "latency_ms": latencies[model],
            "scores": results.means,
            "curve": curve(model, few, threat) if threat and model.twin and "workaround" not in fields["after"] else (),
            "by_class": _by_class(results, classes),
            "doubts": found.doubts[model],
        }

    distinct = {model: measured(model) for model in dict.fromkeys(same.values())}
    candidates = tuple(
        Judged(
            **distinct[same[model]] | dict(judged),
            name=model.name,
            unchanged=same[model] is reference,
            fp32_latency_ms=fp32.get(model.engine.runs_on),
            worst_class=_worst_class(found.results[reference], found.results[model], classes),
        )
        for model, judged in found.judgements.items()
    )
    return Measurement(**distinct[reference], name=reference.name), candidates


def _by_class(results: Results, classes: Sequence[str]) -> tuple[ClassAccuracy, ...]:
    counts = np.bincount(results.labels)
    sums = {wording(c).column: np.bincount(results.labels, results[c].scores) for c in class_checks(results.checks)}
    return tuple(
        ClassAccuracy(name=classes[label], images=counts[label], **{c: sums[c][label] / counts[label] for c in sums})
        for label in map(int, np.flatnonzero(counts))
    )


def _worst_class(reference: Results, candidate: Results, classes: Sequence[str]) -> WorstClass | None:
    """Find the largest drop for its number of images, if any. Its bounds allow for its being picked from many."""
    labels, counts, checks = reference.labels, np.bincount(reference.labels), class_checks(reference.checks)
    losses = np.array([np.bincount(labels, reference[c].scores - candidate[c].scores) for c in checks])
    row, label = divmod(int((losses / np.sqrt(counts.clip(1))).argmax()), len(counts))
    if losses[row, label] <= 0:
        return None
    check, rows = checks[row], labels == label
    return WorstClass(
        name=classes[label],
        check=check,
        images=counts[label],
        reference=reference[check].scores[rows].mean(),
        candidate=candidate[check].scores[rows].mean(),
        drop=drop_between(reference[check], candidate[check], ALPHA / (len(checks) * np.count_nonzero(counts)), rows),
    )
