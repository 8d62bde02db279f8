"""One audit of some models on a data set: a trial, then chunks until there is a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np

from ..datasets import CifarC, Dataset, Fingerprints
from ..graph import exact_arithmetic
from ..perturb.corruptions import CORRUPTIONS
from ..runtime.progress import Progress, Remark, silent, unheard
from ..runtime.verdict import ALPHA, overall
from ..runtime.words import printable
from ..train import ProcessGroup
from .attacks.budget import LEAST_TO_LOSE, is_smallest
from .checks import Results
from .forecast import Forecast
from .journal import Journal
from .measuring import MeasuredImages
from .models.lineup import Lineup
from .options import Options
from .processes import ALONE
from .report.measurements import measurements
from .report.notes import notes_on
from .result import AuditResult
from .sampling import Sampler, chunk_size, planned_sizes
from .trial import Trial, try_out
from .verdict.classes import ClassList
from .verdict.compare import Comparison
from .verdict.enough import too_few_for_a_pass

_CURVE_IMAGES = 100
_PROBED_IMAGES = 64


@dataclass(frozen=True)
class Audited:
    result: AuditResult
    results: Sequence[Results]
    """Each image's scores, for each model."""
    journal: Journal | None


@dataclass(frozen=True)
class Session:
    lineup: Lineup
    dataset: Dataset
    asked: Options
    cifar10_c: Path | None = None
    out: Path | None = None
    progress: Progress = silent
    remark: Remark = unheard
    processes: ProcessGroup = ALONE

    @exact_arithmetic()
    def prepare(self) -> Trial:
        """All that can refuse the input, and nothing that writes."""
        lineup, asked, split = self.lineup, self.asked, self.dataset.audit_split(self.lineup.classes)
        published = CifarC(self.cifar10_c, CORRUPTIONS, self.dataset) if self.cifar10_c else None
        sizes = planned_sizes(len(split), asked.samples)
        classes = ClassList(lineup.classes, np.unique(split.labels), sizes[-1], asked.allow_missing_classes)
        if lineup.models[1:] and (gap := classes.gap_in_data):
            self.remark(printable(f"This audit cannot end in a PASS, since {gap}."))
        models = [model.seeded([asked.seed, number]) for number, model in enumerate(lineup.models)]
        # Not in the audit's order, which begins with the very images that the same seed held out.
        (probe := Sampler(split, lineup.shape, lineup.seen, asked.seed + 1)).take(_PROBED_IMAGES)
        share_new = probe.share_new
        expected = round(share_new * len(split))
        if not probe.taken:
            models[0] = models[0].doubted("every image in this data was used in training or calibration")
            probe = Sampler(split, lineup.shape, Fingerprints(), asked.seed)
        # The trial draws in an order of its own, so that choosing eps is not fitted to the first images audited.
        others, lineup = probe.again(asked.seed + 1), replace(lineup, models=models)
        busy = min(self.processes.size, math.ceil(min(sizes[0], expected) / chunk_size(lineup.shape)))
        forecast = Forecast(sizes if models[1:] else sizes[:1], expected, busy, self.remark)
        tried, options = try_out(lineup, others, asked, sizes[0], forecast, self.progress, self.remark)
        few = too_few_for_a_pass(min(expected, sizes[-1]), asked.terms.max_drop, ALPHA / len(sizes))
        if models[1:] and few:
            self.remark(f"Warning: {few}.")
        return Trial(models, tried, options, probe.again(asked.seed), sizes, share_new, classes, published, forecast)

    @exact_arithmetic()
    def run(self, trial: Trial | None = None) -> Audited:
        trial = trial or self.prepare()
        found = (sample := self._sample(trial)).compare()
        if self._proved_fragile(found, trial.options):
            if sample.journal:
                sample.journal.discard()
            trial = replace(trial, models=trial.untried, options=trial.options.unattacked("fragile"))
            found = (sample := self._sample(trial)).compare()
        result = self.processes.from_leader(partial(self._result, found, sample, trial.classes))
        return Audited(result, list(found.results.values()), sample.journal)

    def _sample(self, trial: Trial) -> MeasuredImages:
        return MeasuredImages(trial, self.lineup.feeding, self.out, self.processes, self.progress)

    def _proved_fragile(self, found: Comparison, options: Options) -> bool:
        """Whether the whole attack, on more images, has shown what the trial could not."""
        robust = next(iter(found.results.values())).mean("adversarial")
        if robust is None or not (self.asked.attack_is_optional and found.judgements):
            return False
        return robust < LEAST_TO_LOSE and is_smallest(options.threat, math.prod(self.lineup.shape.chw))

    def _result(self, found: Comparison, sample: MeasuredImages, classes: ClassList) -> AuditResult:
        lineup, models, options, terms = self.lineup, list(found.results), sample.options, sample.options.terms
        few = sample.images.first(min(sample.images.taken, _CURVE_IMAGES, chunk_size(lineup.shape)))
        threat = options.threat if sample.journal and options.attacked else None
        reference, candidates, fp32_latency_ms = measurements(found, lineup, few, threat)
        resumed = sample.journal.resumed if sample.journal else 0
        result = AuditResult(
            format_version=terms.format_version,
            model=lineup.name or reference.name,
            created=date.today(),
            verdict=overall(candidate.verdict for candidate in candidates),
            samples=sample.images.taken,
            curve_images=len(few),
            eps=terms.eps,
            terms=terms,
            missing_classes=classes.missing(found.results[models[0]].labels),
            alpha=found.alpha,
            seed=options.seed,
            data=printable(self.dataset.name),
            corruptions=("CIFAR-10-C" if self.cifar10_c else "re-created") if "corruption" in terms.checks else None,
            engine=models[-1].engine.runs_on,
            twin_device=min((str(model.device) for model in models if model.twin and options.attacked), default=None),
            reference=reference,
            candidates=candidates,
            fp32_latency_ms=fp32_latency_ms,
            not_audited=lineup.not_audited,
            notes=self.dataset.notes,
        )
        notes = notes_on(result, lineup, self.asked, sample.images, resumed)
        return result.model_copy(update={"notes": (*result.notes, *notes)})
