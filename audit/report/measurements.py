"""Each model's figures, with its results by class and where it lost most. An average can hide a class's collapse."""

import statistics
from collections.abc import Sequence

import numpy as np

from ...perturb import Threat
from ...runtime.manifest import FP32
from ...runtime.verdict import ALPHA, Check
from ..attacks.budget import curve
from ..checks import CLASS_CHECKS
from ..checks.corruption import summarise
from ..checks.results import Results, drop_between
from ..models.lineup import Lineup
from ..models.model import ModelUnderTest, originals
from ..result import ClassAccuracy, CorruptionErrors, Judged, Measurement, WorstClass, WorstCorruption
from ..sampling import Chunk
from ..verdict.compare import Comparison

_LATENCY_ROUNDS = 50
_LATENCY_SECONDS = 2


def measurements(
    found: Comparison, lineup: Lineup, few: Chunk, threat: Threat | None
) -> tuple[Measurement, tuple[Judged, ...], float | None]:
    """Those of the reference and of the candidates, and the latency of a bundle's `fp32`. `threat` asks for curves."""
    (reference, *_), same = found.results, originals(list(found.results))
    latencies = _latencies([*dict.fromkeys(same.values()), *filter(None, [lineup.unaudited_fp32])], few)

    def measured(model: ModelUnderTest) -> Measurement:
        results, base = found.results[model], found.results[reference].corruption
        attack, cells = results.adversarial, results.corruption
        masked = attack is not None and attack.met_workaround.any()
        return Measurement(
            name=model.name,
            sha256=model.sha256,
            bytes=model.size,
            engine=model.engine.runs_on,
            latency_ms=latencies[model],
            clean=float(results.clean.scores.mean()),
            corrupted=results.mean("corruption"),
            robust=results.mean("adversarial"),
            after={k: v.mean() for k, v in attack.after.items() if masked or k != "workaround"} if attack else {},
            alone={name: scores.mean() for name, scores in attack.alone.items()} if attack else {},
            curve=curve(model, few, threat) if threat and model.twin and not masked else (),
            by_class=_by_class(results, lineup.classes),
            within_reach=int(attack.within_reach.sum()) if attack else 0,
            corruption_errors=summarise(cells.cells, base.cells) if cells and base else None,
            doubts=tuple(found.doubts[model]),
        )

    distinct = {model: measured(model) for model in dict.fromkeys(same.values())}
    candidates = tuple(
        Judged(
            **dict(distinct[same[model]].model_copy(update={"name": model.name})),
            verdict=judgement.verdict,
            drops=judgement.drops,
            reasons=judgement.reasons,
            worst_class=_worst_class(found.results[reference], found.results[model], lineup.classes),
            worst_corruption=_worst_corruption(
                *(distinct[same[each]].corruption_errors for each in (reference, model))
            ),
        )
        for model, judgement in found.judgements.items()
    )
    fp32 = lineup.unaudited_fp32 or next((same[model] for model in same if model.name == FP32), None)
    return distinct[reference], candidates, latencies[fp32] if fp32 else None


def _latencies(models: Sequence[ModelUnderTest], chunk: Chunk) -> dict[ModelUnderTest, float]:
    """In turns, so that a busy machine slows every model alike. A turn's first calls only warm the caches."""
    image, rounds, timed = chunk.images[:1].numpy(), [], [model.seeded([0]) for model in models]
    while len(rounds) < _LATENCY_ROUNDS and sum(map(sum, rounds[3:])) < 1000 * _LATENCY_SECONDS:
        rounds.append([min(m.engine.latency_ms(image, m.draw_path()) for _ in range(3)) for m in timed])
    return dict(zip(models, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _by_class(results: Results, classes: Sequence[str]) -> tuple[ClassAccuracy, ...]:
    labels, attack = results.labels, results.adversarial
    counts, clean = np.bincount(labels), np.bincount(labels, results.clean.scores)
    robust = np.bincount(labels, attack.scores) if attack else None
    return tuple(
        ClassAccuracy(
            name=classes[label],
            images=counts[label],
            clean=clean[label] / counts[label],
            robust=None if robust is None else robust[label] / counts[label],
        )
        for label in map(int, np.flatnonzero(counts))
    )


def _worst_class(reference: Results, candidate: Results, classes: Sequence[str]) -> WorstClass | None:
    """The largest drop for its number of images, if any. Its bounds allow for its being picked from many."""
    labels, counts = reference.labels, np.bincount(reference.labels)
    checks: list[Check] = [check for check in CLASS_CHECKS if reference.mean(check) is not None]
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


def _worst_corruption(reference: CorruptionErrors | None, candidate: CorruptionErrors | None) -> WorstCorruption | None:
    if reference is None or candidate is None:
        return None
    theirs, ours = reference.by_corruption, candidate.by_corruption
    name = max(ours, key=lambda name: ours[name] - theirs[name])
    if ours[name] <= theirs[name]:
        return None
    return WorstCorruption(name=name, reference=1 - theirs[name], candidate=1 - ours[name])
