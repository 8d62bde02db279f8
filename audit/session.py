"""One audit of a line-up on a data set: a trial, then chunks until there is a verdict."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..datasets import Dataset, Fingerprints
from ..datasets.cifar_c import CifarC
from ..perturb.corruptions import CORRUPTIONS
from ..runtime.progress import Progress, Remark, silent, unheard
from ..runtime.records import METHOD
from ..runtime.verdict import overall
from ..runtime.words import printable
from .breakdown import by_class, worst_class, worst_corruption
from .budget import curve
from .classes import ClassList
from .compare import Comparison, compare
from .corruption import summarise
from .doubts import LEAST_TO_LOSE, is_smallest
from .efforts import WORKAROUND
from .journal import Journal
from .lineup import Lineup
from .measure import chunk_size, measure, twin_batch
from .notes import notes_on
from .options import Options
from .result import AuditResult, Candidate, Measurement
from .sampling import Chunk, Sampler, planned_sizes
from .subject import Subject, originals
from .tally import AFTER, ALONE, WITHIN_REACH, Tally, Values
from .trial import try_out

_LATENCY_ROUNDS = 50
_LATENCY_SECONDS = 2
_CURVE_IMAGES = 100
_PROBED_IMAGES = 32


class Session:
    def __init__(
        self,
        lineup: Lineup,
        dataset: Dataset,
        options: Options,
        *,
        cifar10_c: Path | None,
        out: Path | None,
        progress: Progress = silent,
        remark: Remark = unheard,
    ) -> None:
        self.tallies: dict[Subject, Tally] = {}
        """Each image's scores, once it has run."""
        self._lineup, self._subjects, self._asked, self._progress = lineup, lineup.subjects, options, progress
        self._data, self._split, self._seen = dataset.name, dataset.audit_split(lineup.classes), lineup.seen
        self._data_notes = dataset.notes
        self._published = CifarC(cifar10_c, CORRUPTIONS, dataset) if cifar10_c else None
        self._sizes = planned_sizes(len(self._split), options.samples)
        in_data = np.unique(self._split.labels)
        self._classes = ClassList(lineup.classes, in_data, self._sizes[-1], options.allow_missing_classes)
        if lineup.subjects[1:] and (gap := self._classes.gap_in_data):
            remark(printable(f"This audit cannot end in a PASS, since {gap}."))
        probe = self._sampler(options.seed)
        probe.take(_PROBED_IMAGES)
        self._expected = round(len(self._split) * probe.taken / (probe.taken + probe.seen)) or len(self._split)
        """Roughly how many of the images the model has not seen. Only for telling the user how far there is to go."""
        if not probe.taken:
            self._subjects[0].doubts.append("every image in this data was used in training or calibration")
            self._seen = Fingerprints()
        for number, subject in enumerate(self._subjects):
            subject.rng = np.random.default_rng([options.seed, number])
        self._doubts_without_attack = {subject: list(subject.doubts) for subject in self._subjects}
        # The trial draws in an order of its own, so that choosing eps is not fitted to the first images audited.
        self._options = try_out(
            lineup, partial(self._sampler, options.seed + 1), options, self._sizes, self._expected, progress, remark
        )
        self._out, self._cifar10_c = out, cifar10_c

    def run(self) -> AuditResult:
        reference, found = self._subjects[0], self._compare()
        if self._proved_fragile(found):
            if self.journal:
                self.journal.discard()
            self._options = self._options.unattacked("fragile")
            for subject, doubts in self._doubts_without_attack.items():
                subject.doubts = doubts
            found = self._compare()
        terms = self._options.terms
        self.tallies = found.tallies
        size = min(self._sample.taken, _CURVE_IMAGES, chunk_size(self._lineup.shape))
        few = next(self._sampler(self._options.seed).chunks(size))
        latencies, same = self._latencies(few), originals(self._subjects)
        distinct = {s: self._measurement(s, found, few, latencies[s]) for s in dict.fromkeys(same.values())}
        measured = {s: distinct[original].model_copy(update={"name": s.name}) for s, original in same.items()}
        candidates = (
            Candidate(
                **dict(measured[subject]),
                verdict=judgement.verdict,
                drops=judgement.drops,
                reasons=judgement.reasons,
                worst_class=worst_class(found.tallies[reference], found.tallies[subject], self._lineup.classes),
                worst_corruption=worst_corruption(*(measured[s].corruption_errors for s in (reference, subject))),
            )
            for subject, judgement in found.judgements.items()
        )
        corruptions = "CIFAR-10-C" if self._published else "re-created"
        devices = [str(subject.device) for subject in self._subjects if subject.twin and self._options.attacked]
        baseline = self._lineup.baseline
        resumed = self.journal.resumed if self.journal else 0
        notes = notes_on(self._lineup, self._asked, terms, self._sample, found.tallies, resumed)
        result = AuditResult(
            verdict=overall(judgement.verdict for judgement in found.judgements.values()),
            samples=self._sample.taken,
            curve_images=len(few),
            eps=terms.eps,
            terms=terms,
            missing_classes=self._classes.missing(found.tallies[reference]["label"]),
            alpha=found.alpha,
            seed=self._options.seed,
            data=printable(self._data),
            corruptions=corruptions if "corruption" in terms.checks else None,
            engine=self._subjects[-1].engine.runs_on,
            twin_device=min(devices, default=None),
            reference=measured[reference],
            candidates=tuple(candidates),
            fp32_latency_ms=latencies[same.get(baseline, baseline)] if baseline else None,
            not_audited=self._lineup.not_audited,
            notes=(*self._data_notes, *notes),
        )
        slower = (
            f"{row.name} is slower than fp32 here ({row.latency_ms:.2f} ms against {result.fp32_latency_ms:.2f} for "
            f"one image), so it is not served in its place"
            for row in result.slower_than_fp32
        )
        return result.model_copy(update={"notes": (*result.notes, *slower)})

    def _compare(self) -> Comparison:
        self._sample = self._sampler(self._options.seed)
        self.journal = Journal(self._out, self._identity(), len(self._subjects)) if self._out else None
        classes = replace(self._classes, copies=self._sample.copies)
        return compare(self._subjects, self._grow, self._options.terms, self._sizes, classes)

    def _proved_fragile(self, found: Comparison) -> bool:
        """Whether the whole attack, on more images, has shown what the trial could not."""
        if not (self._asked.attack_is_optional and self._options.attacked and found.judgements):
            return False
        robust = found.tallies[self._subjects[0]]["adversarial"].mean()
        return robust < LEAST_TO_LOSE and is_smallest(self._options.threat, math.prod(self._lineup.shape.chw))

    def _sampler(self, seed: int) -> Sampler:
        return Sampler(self._split, self._lineup.shape, self._seen, seed)

    def _identity(self) -> str:
        models = [[(subject.sha256, subject.engine.runs_on) for subject in self._subjects], self._lineup.feeding]
        method = [
            version("edgeproof"),
            METHOD,
            self._options.terms,
            self._options.attacks,
            self._options.seed,
            self._cifar10_c,
        ]
        return json.dumps([models, method], default=str)

    def _grow(self, size: int) -> Iterator[Sequence[Values]]:
        while chunk := self._sample.take(min(chunk_size(self._lineup.shape), size - self._sample.taken)):
            announce = partial(self._announce, self._sample.taken - len(chunk), size)
            work = partial(measure, self._subjects, chunk, self._options, self._published, announce)
            yield self.journal.recall_or(chunk, work) if self.journal else work()
            self._announce(self._sample.taken, size)

    def _announce(self, done: int, size: int, subject: Subject | None = None, stage: str = "") -> None:
        total = max(done, min(size, self._expected))
        self._progress("auditing", done, total, f"{subject.name}: {stage}" if subject else "")

    def _latencies(self, chunk: Chunk) -> dict[Subject, float]:
        """In turns, so that a busy machine slows every model alike. A turn's first calls only warm the caches."""
        image, rounds = chunk.images[:1].numpy(), []
        timed = list(dict.fromkeys(filter(None, [*self._subjects, self._lineup.baseline])))
        while len(rounds) < _LATENCY_ROUNDS and sum(map(sum, rounds[3:])) < 1000 * _LATENCY_SECONDS:
            rounds.append([min(s.engine.latency_ms(image, s.draw_paths(1)[0]) for _ in range(3)) for s in timed])
        return dict(zip(timed, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    def _measurement(self, subject: Subject, found: Comparison, few: Chunk, latency_ms: float) -> Measurement:
        tally, reference = found.tallies[subject], found.tallies[self._subjects[0]]
        after = {attack: scores.mean() for attack, scores in tally.under(AFTER).items()}
        if not (worked_round := tally.mean("worked round")):
            after.pop(WORKAROUND.name, None)
        drawn = self.journal and self._options.attacked and subject.twin and not worked_round
        return Measurement(
            name=subject.name,
            sha256=subject.sha256,
            bytes=subject.size,
            engine=subject.engine.runs_on,
            latency_ms=latency_ms,
            clean=float(tally["clean"].mean()),
            corrupted=tally.mean("corruption"),
            robust=tally.mean("adversarial"),
            after=after,
            alone={attack: scores.mean() for attack, scores in tally.under(ALONE).items()},
            curve=curve(subject, few, self._options.threat, twin_batch(self._lineup.shape)) if drawn else (),
            by_class=by_class(tally, self._lineup.classes),
            within_reach=tally[WITHIN_REACH].sum() if WITHIN_REACH in tally else 0,
            corruption_errors=summarise(tally["cells"], reference["cells"]) if "cells" in tally else None,
            doubts=tuple(found.doubts[subject]),
        )
