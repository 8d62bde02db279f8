"""One audit, from its models and its data to its result: a trial, then chunks until there is a verdict."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from typing_extensions import Unpack

from ..datasets import CifarC, Dataset, Fingerprints, load_dataset, renamed_classes
from ..graph import (
    GivenModel,
    Preprocessing,
    UnsupportedError,
    as_path,
    exact_arithmetic,
    is_third_party,
    stated,
    twin_batch,
)
from ..perturb.corruptions import CORRUPTIONS
from ..runtime import Bundle, InputError
from ..runtime.atomic import exclusive
from ..runtime.device import connected
from ..runtime.engines import Backend, CpuEngine, Machine, find_backend, named_backend
from ..runtime.progress import Progress, Remark, resumable, silent, unheard
from ..runtime.records import COPY_AUDITS, METHOD, Verdicts, read_records
from ..runtime.terms import CheckName, Effort, Norm, PixelGrid
from ..runtime.verdict import ALPHA, overall
from ..runtime.words import printable
from ..train import ProcessGroup
from .attacks import budget
from .attacks.signs import signs_shown
from .checks import Results, measure, seconds_an_image
from .checks.check import Job
from .forecast import Forecast
from .journal import Journal
from .labelling import model_labelled
from .models.feeding import check_feeding
from .models.lineup import Lineup, bundle_lineup, file_lineup
from .models.model import ModelUnderTest, first_alike
from .models.twin_doubts import about_the_twin
from .options import ALL_CHECKS, NamedAttack, Options, check_options
from .processes import ALONE
from .report.measurements import measurements
from .report.outputs import check_outside, check_replaceable, write_outputs
from .result import AuditResult
from .sampling import PLANNED_SIZES, Chunk, Sampler, chunk_size, planned_sizes, trial_size
from .verdict.classes import ClassList
from .verdict.compare import Comparison, compare
from .verdict.enough import too_few_for_a_pass
from .verdict.keeping import keep_verdicts, summarise_data, will_it_count

_CURVE_IMAGES = 100
_DRY_RUN = "This is a dry run, so the bundle will keep nothing of it."
_SETS_TERMS = "This audit's terms become the bundle's, and earlier verdicts on other terms will no longer count."


def audit(
    model: GivenModel,
    *,
    data: str | os.PathLike[str],
    reference: GivenModel | None = None,
    variants: Sequence[str] = (),
    eps: float | None = None,
    norm: Norm = "linf",
    pixels: PixelGrid = "float",
    samples: int | None = None,
    effort: Effort = "standard",
    attacks: Sequence[NamedAttack] = (),
    checks: Sequence[CheckName] = ALL_CHECKS,
    cifar10_c: str | os.PathLike[str] | None = None,
    max_drop: float = 2.0,
    allow_missing_classes: bool = False,
    backend: str | None = None,
    on: str | Machine | None = None,
    url: str | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    dry_run: bool = False,
    set_terms: bool = False,
    processes: ProcessGroup = ALONE,
    progress: Progress = silent,
    remark: Remark = unheard,
    **preprocessing: Unpack[Preprocessing],
) -> AuditResult:
    """Compare a bundle's variants with its reference, or an ONNX file with `reference`; or measure one file.

    By default it takes every variant that runs here, each on its engine, on a sample that grows until each has a
    verdict. `eps` is then that of the bundle's terms or of the model's adversarial training, or else one that halves
    the reference's accuracy. If the reference has no robustness to lose, the other checks decide.
    `max_drop` is in points. `preprocessing` describes ONNX files, for which a module or a hub name may stand too.
    With `on`, such as "ssh jetson", the engines of the device behind that command judge.
    With `url`, a running `edgeproof serve` judges the variant that it serves.
    A bundle keeps the verdicts that are on its terms, unless this is a `dry_run`. `set_terms` makes these its terms.
    The folder `out` gets the report and the evidence, and lets an audit resume.
    The `processes` of `torchrun_processes()` share the work if each makes this call. Only the first writes anything.
    """
    asked = check_options(eps, norm, pixels, effort, attacks, checks, max_drop, samples, seed, allow_missing_classes)
    folder, given = None if out is None else Path(out), stated(preprocessing)
    if not processes.leads:
        folder, progress, remark = None, silent, unheard
    bundle = processes.each(lambda: _checked_bundle(model, reference, variants, url, given))
    if set_terms and (dry_run or not bundle):
        raise InputError("--set-terms changes a bundle, so it goes with neither --dry-run nor an ONNX file")
    processes.from_leader(lambda: folder and check_replaceable(folder, force=force))
    processes.from_leader(lambda: folder and bundle and check_outside(folder, bundle.folder, "--out"))
    if url and on:
        raise InputError("--on and --url each name the device: give only one")

    def prepare(machine: Machine, judge: type[Backend], dataset: Dataset) -> Audit:
        if bundle is None:
            lineup = file_lineup([model] if reference is None else [reference, model], given, dataset, judge)
            return Audit(lineup, dataset, asked, cifar10_c, folder, processes, progress, remark)
        verdicts = Verdicts(bundle, read_records(bundle, skip_damaged=True))
        lineup = bundle_lineup(bundle, variants, backend, url, machine)
        if isinstance(on, str) and not dry_run:
            lineup = replace(lineup, notes=(*lineup.notes, COPY_AUDITS))
        if (names := given.get("classes")) is not None:
            lineup = replace(lineup, classes=renamed_classes(lineup.classes, names))
        if (own := verdicts.terms) and not set_terms:
            fewest = max(verdicts.fewest_images(each.name, each.engine.runs_on) for each in lineup.models)
            lineup = replace(lineup, bundle_terms=own.terms, fewest_images=fewest)
        ready = Audit(lineup, dataset, asked, cifar10_c, folder, processes, progress, remark)
        counts = will_it_count(verdicts, ready.options.terms, ready.data_summary, ready.sizes[-1], lineup.fewest_images)
        remark(printable(_DRY_RUN if dry_run else _SETS_TERMS if set_terms else counts))
        return ready

    def keep(prepared: Audit, result: AuditResult) -> AuditResult:
        if bundle and not dry_run:
            warnings = tuple(keep_verdicts(bundle, result, set_terms=set_terms))
            result = result.model_copy(update={"warnings": warnings})
        try:
            if folder and prepared.journal:
                write_outputs(folder, result, prepared.results, prepared.journal, prepared.lineup)
        except OSError:  # The disk that could not keep a FAIL may have no room to say so.
            for warning in result.warnings:
                remark(printable(f"Warning: {warning}."))
            raise
        return result

    with ExitStack() as held:
        machine = processes.each(lambda: held.enter_context(connected(on, remark)))
        judge = processes.each(lambda: _judge(backend, machine, of_a_bundle=bool(bundle)))
        dataset = processes.leader_first(lambda: load_dataset(data, progress=progress))
        prepared = processes.each(partial(prepare, machine, judge, dataset))
        if folder:
            waiting = partial(remark, printable(f"Another command is writing to {folder}: waiting for it to end."))
            held.enter_context(exclusive(folder, waiting))
            held.enter_context(resumable(remark))
        result = processes.from_leader(partial(keep, prepared, prepared.run()))
    return result


def _judge(name: str | None, machine: Machine, *, of_a_bundle: bool) -> type[Backend]:
    """Find the backend for a third-party file: by default the CPU, which a device such as a Jetson may lack."""
    usual = (
        None if of_a_bundle or (machine.is_device and machine.backends[CpuEngine.name].obstacle()) else CpuEngine.name
    )
    return named_backend(name, machine) or find_backend(usual, machine)


def _checked_bundle(
    model: GivenModel, reference: GivenModel | None, variants: Sequence[str], url: str | None, given: Preprocessing
) -> Bundle | None:
    """Open a bundle, or give None for a third-party model. Each kind refuses the options of the other."""
    if is_third_party(model):
        if variants or url:
            raise InputError("an ONNX file has no variants, and cannot be served: export it to get a bundle")
        return None
    bundle = Bundle.open(as_path(model))
    if reference is not None or given.keys() - {"classes"}:
        raise InputError(f"{bundle.folder} is a bundle, which holds its own reference and preprocessing")
    return bundle


class Audit:
    """An audit of some models on a data set. Making one does all that can refuse the input, and writes nothing."""

    @exact_arithmetic()
    def __init__(
        self,
        lineup: Lineup,
        dataset: Dataset,
        asked: Options,
        cifar10_c: str | os.PathLike[str] | None = None,
        out: Path | None = None,
        processes: ProcessGroup = ALONE,
        progress: Progress = silent,
        remark: Remark = unheard,
    ) -> None:
        self.lineup, self._out, self._processes, self._progress, self._remark = lineup, out, processes, progress, remark
        self._dataset = dataset = self._labelled(replace(dataset, model_ids=lineup.classes.ids), asked.samples)
        self._asked = asked.with_terms(model_labelled=dataset.labelling == "model", multi_label=lineup.multi_label)
        self._cifar10_c = None if cifar10_c is None else CifarC(Path(cifar10_c), CORRUPTIONS, dataset)
        split, compared = dataset.audit_split(lineup.classes.names), len(lineup.models) > 1
        self.sizes, in_data = planned_sizes(len(split), asked.samples, lineup.fewest_images), np.unique(split.labels)
        self._classes = ClassList(lineup.classes.names, in_data, self.sizes[-1], asked.terms.allow_missing_classes)
        if compared and (gap := self._classes.gap_in_data):
            remark(printable(f"This audit cannot end in a PASS, since {gap}."))
        self._untried = [model.seeded([asked.seed, number]) for number, model in enumerate(lineup.models)]

        # The trial has an order of its own, so that choosing eps is not fitted to the first images audited.
        sampler, start = Sampler(split, lineup.shape, lineup.seen, asked.seed + 1), time.perf_counter()
        trial, self._share_new = sampler.take(trial_size(lineup.shape)), sampler.share_new
        if trial is None:
            self._untried[0] = self._untried[0].doubted("every image in this data was used in training or calibration")
            sampler = Sampler(split, lineup.shape, Fingerprints(), asked.seed + 1)
            trial = sampler.first(trial_size(lineup.shape))
        seconds_to_draw, expected = (time.perf_counter() - start) / len(trial), round(self._share_new * len(split))
        self._images, reference = sampler.again(asked.seed), self._untried[0]
        if lineup.third_party and dataset.labelling == "given":
            labelled = trial.pixels, trial.labels.numpy(), lineup.classes.names
            check_feeding(reference.name, reference.engine, *labelled, lineup.undo_options)
        self.data_summary = summarise_data(dataset, split, reference, trial)
        self._models, self.options = self._untried, self._asked
        self._settle_the_attack(sampler, trial)

        busy = min(processes.size, math.ceil(min(self.sizes[0], expected) / chunk_size(lineup.shape)))
        self._forecast = Forecast(self.sizes if compared else self.sizes[:1], expected, busy, remark)
        distinct = list(dict.fromkeys(first_alike(self._models).values()))
        timed = Job(distinct, trial[: min(32, 2 * twin_batch(lineup.shape))], self.options)
        self._forecast.estimate(seconds_to_draw + seconds_an_image(timed))
        if self.options.attacked:
            self._try_the_twins(trial)
        few = too_few_for_a_pass(min(expected, self.sizes[-1]), asked.terms.max_drop, ALPHA / len(self.sizes))
        if compared and few:
            remark(f"Warning: {few}.")

    @exact_arithmetic()
    def run(self) -> AuditResult:
        """Measure the models until each has a verdict. `results` then has each image's scores."""
        found = self._compare()
        # The whole attack, on more images, may show what the trial could not.
        if self._asked.attack_is_optional and self.options.attacked and found.judgements:
            smallest = budget.is_smallest(self.options.threat, math.prod(self.lineup.shape.chw))
            if smallest and budget.has_nothing_to_lose(self.results[0]["adversarial"].at_best):
                if self.journal:
                    self.journal.discard()
                self._models, self.options = self._untried, self.options.unattacked("fragile")
                found = self._compare()
        return self._processes.from_leader(partial(self._result, found))

    def _labelled(self, dataset: Dataset, samples: int | None) -> Dataset:
        """Label as many unlabelled images as the audit may take, with some to spare for those that are left out."""
        lineup, reference = self.lineup, self.lineup.models[0]
        most = (samples or PLANNED_SIZES[-1]) * 5 // 4 + 100 + len(lineup.seen)
        if dataset.labelling == "none" and dataset.test:
            dataset = replace(dataset, train=dataset.train[:0])
        return model_labelled(dataset, reference.engine, reference.paths, lineup.shape, most, self._progress)

    def _settle_the_attack(self, sampler: Sampler, trial: Chunk) -> None:
        """Find whether the adversarial check applies, and take any eps that is known."""
        lineup, options, compared = self.lineup, self.options, len(self._models) > 1
        # A copy of the reference cannot lose, so an attack is only for a user who wants the figure at a known eps.
        unwanted = lineup.in_vain or not options.attacked or (options.attack_is_optional and not lineup.trained_eps)
        only_copies = compared and len(set(first_alike(self._models).values())) == 1
        if only_copies and unwanted and options.terms.checks != ("adversarial",):
            options = options.unattacked("identical")
        if options.attacked:
            self._models = [_with_working_twin(model, trial[:2]) for model in self._models]
        options = options.with_terms(pixels="uint8") if lineup.input_step else options
        known, _ = lineup.known_eps(options.terms.norm)
        self.options = budget.with_known_eps(options, self._models[0] if compared else None, sampler, known)
        if self.options.attacked and self.options.terms.eps is None and not any(m.twin for m in self._models):
            raise InputError(f"{self._models[0].without_twin}: give --eps to run them")

    def _try_the_twins(self, trial: Chunk) -> None:
        """Find the doubts about each twin, and choose eps if it is still open."""
        same, step = first_alike(self._models), self.lineup.input_step
        few = trial[: min(32, max(8, self.sizes[0] // 10))]
        doubts = {model: list(about_the_twin(model, few)) for model in dict.fromkeys(same.values())}
        for model in (model for model in doubts if model.twin is None):
            self._remark(f"{model.without_twin}.")
        self._models = [
            replace(model, masked=bool(doubts[first])).doubted(*doubts[first], *filter(None, [first.without_twin]))
            for model, first in same.items()
        ]
        if self.options.terms.eps is None:
            self._progress("choosing eps", 0, 1)
            guide, some = next(m for m in self._models if m.twin), trial[: max(len(few), chunk_size(trial.shape) // 2)]
            eps = budget.halving_eps(guide, some, self.options, least=step or 0)
            self.options = self.options.with_terms(eps=eps)
            self._progress("choosing eps", 1, 1)
        more = list(budget.about_the_eps(self.options.threat, trial.pixels[0].size)) if len(same) > 1 else []
        if step and budget.INPUT_STEP * 0.99 <= self.options.threat.radius < 0.99 * step:
            more.append(f"eps is below {255 * step:.3g}/255, the step of the model's integer input")
        self._models[0] = self._models[0].doubted(*more)

    def _compare(self) -> Comparison:
        models, options, self._images, self.results = self._models, self.options, self._images.again(), list[Results]()
        files = [(model.identity, model.engine.runs_on, model.twin is None, model.masked) for model in models]
        method = version("edgeproof"), METHOD, options.terms, options.attacks, options.seed
        identity, cifar10_c = json.dumps([files, method], default=str), self._cifar10_c and self._cifar10_c.folder
        judging = self.sizes, [model.doubts for model in models], bool(cifar10_c)
        self._agree(f"{identity} {judging}", "files, engines and options")
        self.journal = self._out and Journal(self._out, f"{identity} {cifar10_c}", len(models))
        classes = replace(self._classes, copies=self._images.copies)
        return compare(models, self._grow, options.terms, self.sizes, classes)

    @property
    def _done(self) -> int:
        return len(self.results[0].labels) if self.results else 0

    def _grow(self, size: int) -> Sequence[Results]:
        """Measure up to `size` images. Each process takes a chunk at a time, and all get every result."""
        images, processes, waiting = self._images, self._processes, list[Chunk]()

        def fill() -> list[str]:
            while len(waiting) < processes.size and (
                chunk := images.take(min(chunk_size(images.shape), size - images.taken))
            ):
                waiting.append(chunk)
            return [chunk.digest for chunk in waiting]

        self._forecast.begin(self._done, size)
        while self._agree(processes.each(fill), "images"):
            done = self._done
            if recalled := processes.from_leader(lambda: self.journal and self.journal.recall(waiting[0])):
                self._add(recalled)
            del waiting[: 1 if recalled else self._measure(waiting, size)]
            self._forecast.advance(self._done, 0 if recalled else self._done - done)
            self._announce(size)
        return self.results

    def _measure(self, chunks: Sequence[Chunk], size: int) -> int:
        """Add the results of these chunks, and count them. Those after one that makes a model suspect are left out."""
        suspects, announce, rank = self._suspects(), partial(self._announce, size), self._processes.rank
        models = [replace(model, masked=True) if model in suspects else model for model in self._models]
        jobs = [Job(models, chunk, self.options, 0, self._cifar10_c, announce) for chunk in chunks[rank : rank + 1]]
        found = self._processes.gathered(lambda: list(map(measure, jobs)))
        for count, (chunk, (results,)) in enumerate(zip(chunks, found, strict=False)):
            if self._suspects() != suspects:
                return count
            self._processes.from_leader(partial(self.journal.keep, chunk, results) if self.journal else lambda: None)
            self._add(results)
        return len(chunks)

    def _add(self, more: Sequence[Results]) -> None:
        self.results = list(map(Results.joined, zip(*filter(None, (self.results, more)), strict=True)))

    def _suspects(self) -> set[ModelUnderTest]:
        """Find the models whose attack shows signs of failing so far. They meet the slower attacks from now on."""
        found = ((m, rows) for m, own in zip(self._models, self.results, strict=False) for rows in own.checks.values())
        return {model for model, rows in found if any(signs_shown(model.name, rows.signs))}

    def _agree(self, own: Sequence[str], what: str) -> Sequence[str]:
        if any(other != own for other in self._processes.gathered(lambda: own)):
            raise InputError(f"the processes do not all have the same {what}, so they cannot share one audit")
        return own

    def _announce(self, size: int, model: ModelUnderTest | None = None, stage: str = "") -> None:
        detail = f"{model.name}: {stage}" if model else ""
        self._progress("auditing", self._done, min(size, self._images.expected(self._share_new)), detail)

    def _result(self, found: Comparison) -> AuditResult:
        lineup, options, terms = self.lineup, self.options, self.options.terms
        few = self._images.first(min(self._images.taken, _CURVE_IMAGES, chunk_size(lineup.shape)))
        threat = options.threat if self.journal and options.attacked else None
        reference, candidates = measurements(found, lineup, few, threat)
        result = AuditResult(
            format_version=2 if terms.model_labelled else 1,  # A reader of version 1 would take agreement for accuracy.
            model=lineup.name or reference.name,
            created=date.today(),
            verdict=overall(candidate.verdict for candidate in candidates),
            samples=self._images.taken,
            curve_images=len(few),
            eps=terms.eps,
            terms=terms,
            missing_classes=self._classes.missing(self.results[0].labels),
            alpha=found.alpha,
            seed=options.seed,
            data=self.data_summary.name,
            data_summary=self.data_summary,
            corruptions=("CIFAR-10-C" if self._cifar10_c else "re-created") if "corruption" in terms.checks else None,
            engine=self._models[-1].engine.runs_on,
            twin_device=min((str(m.device) for m in self._models if m.twin and options.attacked), default=None),
            reference=reference,
            candidates=candidates,
            fp32_latency_ms=candidates[-1].fp32_latency_ms if candidates else None,
            not_audited=lineup.not_audited,
            notes=(),
        )
        return result.model_copy(update={"notes": (*self._dataset.notes, *lineup.notes, *self._notes(result))})

    def _notes(self, result: AuditResult) -> Iterator[str]:
        """Say what the audit chose or left out on the user's behalf."""
        lineup, asked, terms, sample = self.lineup, self._asked, result.terms, self._images
        if terms.unattacked == "fragile":
            yield budget.FRAGILE
        elif result.eps is not None and asked.terms.eps is None:
            known, origin = lineup.known_eps(terms.norm)
            yield f"eps is {origin}; --eps sets another" if known else budget.chosen_eps(result.reference.robust or 0)
        if terms.eps is not None and terms.pixels != asked.terms.pixels:
            yield "a model takes integers, so every example was kept on the 8-bit grid"
        if lineup.third_party and terms.model_labelled:
            yield "with no labels, nothing shows that the model is fed as its makers meant: check a few of its answers"
        if lineup.third_party:
            yield "edgeproof did not train this model, so it is for you to keep its training images out of the data"
        if sample.seen:
            yield f"images left out because training or calibration used them: {sample.seen:,}"
        if sample.copies:
            yield f"images left out as copies or near copies of others: {sample.copies.total():,}"
        if asked.samples is not None and sample.taken < asked.samples:
            yield f"the data has only {sample.taken:,} images to audit, where --samples would take {asked.samples:,}"
        if self.journal and self.journal.resumed:
            yield f"resumed: an interrupted run had measured {self.journal.resumed:,} of the images"
        for model in result.models:
            if "workaround" in model.after:
                yield f"the attack on {model.name} showed signs of failing, so slower attacks were added"
            if count := model.within_reach:
                yield f"images counted as lost, since the attack on {model.name} was still closing in: {count:,}"
        for model in result.slower_than_fp32:
            times = f"{model.latency_ms:.2f} ms against {model.fp32_latency_ms:.2f} for one image"
            yield f"{model.name} is slower than fp32 here ({times}), so it is not served in its place"


def _with_working_twin(model: ModelUnderTest, chunk: Chunk) -> ModelUnderTest:
    try:
        saturation = model.twin.check_gradients(chunk.images, model.draw_path()) if model.twin else (None, None)
        return replace(model, saturation=saturation)
    except UnsupportedError as error:
        return model.lacking_twin(error)
