"""From a checkpoint or an ONNX file to a bundle with one audited, faster variant."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from typing_extensions import Unpack

from ...audit import (
    ALL_CHECKS,
    AUDIT_FILES,
    AuditResult,
    Options,
    audit,
    check_options,
    check_outside,
    unused_folder,
)
from ...datasets import load_dataset
from ...graph import GivenModel, Preprocessing, stated, sweep
from ...runtime import Bundle
from ...runtime.atomic import check_writable, exclusive, write_file
from ...runtime.bundle import MANIFEST_FILE, sha256
from ...runtime.device import connected
from ...runtime.engines import Machine, find_backend, named_backend
from ...runtime.errors import REFUSALS, InputError, check_choices
from ...runtime.manifest import FP32, REFERENCE
from ...runtime.progress import Progress, Remark, resumable, silent, unheard
from ...runtime.records import METHOD, choose_variant
from ...runtime.schema import Precision
from ...runtime.terms import BundleTerms, CheckName, Effort, Norm
from ..destination import check_destination, claimed, refuse_as_busy
from ..sources import PathChoice, Source, open_source
from ..targets import CPU, TARGETS, Target, find_targets
from ..variants import ALWAYS
from ..writer import check_for_target, check_graph, check_originals, write_bundle
from .data import divide
from .journal import SearchJournal, left_by_a_search
from .limits import Limits
from .notes import TURNED_DOWN_FOLDER, audit_command, outcome_notes
from .plot import search_plot
from .result import ShipResult
from .search import Search
from .stages import Stages
from .workbench import Workbench

RESULT_FILE = "ship.json"
PLOT_FILE = "search.png"
SAMPLES = 2000
MINUTES = 15

_MOST_MINUTES = 7 * 24 * 60
_WRITTEN = (RESULT_FILE, PLOT_FILE, *AUDIT_FILES, *(f"{TURNED_DOWN_FOLDER}/{name}" for name in AUDIT_FILES))


def ship(
    model: GivenModel,
    *,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    on: str | None = None,
    target: str | None = None,
    minutes: float = MINUTES,
    max_latency: float | None = None,
    max_size: float | None = None,
    precisions: Sequence[Precision] = (),
    eps: float | None = None,
    norm: Norm = "linf",
    max_drop: float = 2.0,
    allow_missing_classes: bool = False,
    samples: int = SAMPLES,
    effort: Effort = "standard",
    checks: Sequence[CheckName] = ALL_CHECKS,
    paths: PathChoice = "fixed",
    path_seed: int = 0,
    report: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress = silent,
    remark: Remark = unheard,
    **preprocessing: Unpack[Preprocessing],
) -> ShipResult:
    """Search the training split for the fastest variant that keeps its robustness, and audit it on the test split.

    If it does not pass, a less shrunk variant that passed before it is shipped, or else `fp32`.
    With `on`, such as "ssh jetson", the device behind that command builds, times and judges each variant.
    Without a `target`, it tries each engine that runs there, or here.
    `max_size`, in megabytes, and `precisions` rule other variants out.
    The search takes about `minutes` at most, and the same call resumes one that was interrupted.
    With `max_latency`, in milliseconds, it takes the least changed variant that is so fast for one image.
    The other options are those of `export` and `audit`. The folder `report` gets the report, the evidence and the plot.
    """
    asked = check_options(eps, norm, "float", effort, (), checks, max_drop, samples, 0, allow_missing_classes)
    if eps == 0:
        raise InputError("a search needs an eps above 0")
    if not 0 < minutes <= _MOST_MINUTES:
        raise InputError(f"--minutes is above 0 and at most {_MOST_MINUTES:,}")
    check_choices("precision", precisions, Precision)
    limits = Limits(max_latency, max_size, tuple(dict.fromkeys(precisions)))
    out, described = Path(out), stated(preprocessing)
    folder = unused_folder(out, f"ship {out.resolve()}", [RESULT_FILE]) if report is None else Path(report)
    check_outside(folder, out, "--report")
    check_writable(folder / RESULT_FILE)
    with connected(on, remark) as machine, claimed(out, model), exclusive(folder, partial(refuse_as_busy, folder)):
        targets, simulated = _targets(target, machine, limits, random=paths == "random")
        job = _Ship(data, out, folder, asked, machine, targets, simulated, minutes, limits, force, progress, remark)
        job.check_overwriting(partial(left_by_a_search, folder))
        job.search(partial(open_source, model, described, targets=targets, paths=paths, path_seed=path_seed))
        sweep(job.found.attempts[0].bytes)  # No graph outlives the search, so the audits have its memory.
        if simulated:
            return job.finish(None, None, [audit_command(out, data, targets[0].name, job.options)])
        with resumable(unheard):  # An audit itself says that it can be interrupted.
            return job.finish(*job.audit_finalists(), ())


@dataclass
class _Ship:
    """The steps of one `ship`, in their order."""

    data: str | os.PathLike[str]
    out: Path
    report: Path
    asked: Options
    machine: Machine
    targets: Sequence[Target]
    simulated: bool
    """Whether the CPU has to stand in for the target."""
    minutes: float
    limits: Limits
    force: bool
    progress: Progress
    remark: Remark

    def check_overwriting(self, is_own: Callable[[Path], bool]) -> None:
        """Refuse to replace, unless forced, any file that an interrupted run of this `ship` did not write."""
        check_destination(self.out, force=self.force or is_own(self.out / MANIFEST_FILE))
        if not self.force and any((file := self.report / name).exists() and not is_own(file) for name in _WRITTEN):
            raise InputError(
                f"{self.report} holds another run's report: choose another --report, or replace it with --force"
            )

    def search(self, open_model: Callable[..., Source]) -> None:
        """Open the model, search, and write the bundle with its terms and the finalists."""
        source = open_model(dataset := load_dataset(self.data, progress=self.progress))
        digests = [dataset.classes, *(split.digest() for split in (dataset.train, dataset.test) if split)]
        targets, self.notes = _able_to_run(source, self.targets)
        dataset, images = divide(source, dataset, self.asked, self.progress, self.remark)
        facts = {"model_labelled": dataset.labelling == "model", "multi_label": source.activation == "sigmoid"}
        asked, graphs = self.asked.with_terms(**facts), check_originals(source, images.clean)
        backends = [target.backend for target in ([CPU] if self.simulated else targets)]
        files = [each.file.identity for each in graphs], source.adversarial_eps, sha256(source.fingerprints.packed())
        settings = asked, [t.name for t in targets], [b.identity() for b in backends], self.minutes, self.limits
        identity = repr([version("edgeproof"), METHOD, files, digests, settings])
        self.journal = journal = SearchJournal(self.report, self.out, identity)
        self.check_overwriting(self.journal.wrote)
        if self.journal.resumes:
            self.remark("Resuming the search that was interrupted.")

        with resumable(self.remark):
            setting = backends, self.simulated, self.limits, journal, self.minutes, self.progress
            bench = Workbench(source, images, asked, *setting)
            search, screen = Search(bench, self.remark), bench.screen
            needless = screen.obstacle or search.is_fast_enough(search.best)
            self.found = search.run([] if needless else Stages(search, targets).in_order)
            finalists = search.for_the_device if self.simulated else search.finalists
            graphs += [check_graph(source, each.plan, each.graph, images.clean, each.tuning) for each, _ in finalists]
            self.options = asked.with_terms(eps=screen.eps_for_audit)
            terms = BundleTerms(terms=self.options.terms, data=images.test_summary(screen.reference))
            force = self.force or journal.wrote(self.out / MANIFEST_FILE)
            used, spared = dataset.use(len(images.clean)), not bench.fp32_is_allowed
            write_bundle(self.out, source, graphs, used, terms, force=force, fp32_is_last_resort=spared)
            self.journal.note_written(self.out / MANIFEST_FILE)
        for name in _WRITTEN:
            (self.report / name).unlink(missing_ok=True)
        write_file(self.report / PLOT_FILE, search_plot(self.found, asked.terms.max_drop))
        self.journal.note_written(self.report / PLOT_FILE)
        chosen = [attempt for _, attempt in finalists] if self.simulated and finalists else [self.found.winner]
        self.remark(f"The search chose {' and '.join(attempt.label for attempt in chosen)}.")
        self.notes += [*(dataset.notes if self.simulated else ()), *source.notes]
        self.notes += [*screen.notes(audit_follows=not self.simulated), *search.notes]
        self.finalists, self.backend = [attempt for _, attempt in finalists], bench.backend.name
        # As a copy of the reference, `fp32` can be judged without an attack.
        reference, fp32 = (each.file for each in graphs[:2])
        self.fp32_is_a_copy = reference.identity == fp32.identity and not (fp32.paths or screen.obstacle)

    def audit_finalists(self) -> tuple[AuditResult, AuditResult | None]:
        """Audit the finalists from the largest down, and give the audits of what is shipped and of what is turned down.

        It stops at the first that does not pass. With the order fixed beforehand, a false PASS is then no likelier than
        in a single audit, while going on to a runner-up would find a pass by chance.
        """
        passed, turned_down, checks = None, None, self.options.terms.checks
        for finalist in self.finalists:
            found = self._audit(finalist.name, finalist.backend, checks)
            if found.verdict != "pass" or found.slower_than_fp32 or found.warnings:
                self._publish(turned_down := found, self.report / TURNED_DOWN_FOLDER)
                self.remark(f"The audit turned {finalist.name} down.")
                break
            self._publish(passed := found, self.report)
        if passed is None:
            unattacked = [check for check in checks if check != "adversarial" and self.fp32_is_a_copy]
            self._publish(passed := self._audit(FP32, self.backend, unattacked or checks), self.report)
        return passed, turned_down

    def finish(self, final: AuditResult | None, turned_down: AuditResult | None, commands: Sequence[str]) -> ShipResult:
        variant, verdict = self.found.winner.name, None
        if final:
            audited = final.candidates[0].name
            variant = choose_variant(Bundle.open(self.out), final.engine).variant if audited == FP32 else audited
            decisive = final if variant == audited else turned_down or final
            verdict = "fail" if variant == REFERENCE else decisive.verdict
            if (usual := named_backend(None, self.machine)) and usual.name != (judge := final.engine.backend):
                self.notes.append(f"$EDGEPROOF_BACKEND is {usual.name}: serve the bundle with --backend {judge}")
        shipped = next((each for each in self.finalists if each.name == variant), self.found.attempts[0])
        if too_slow := bool((limit := self.limits.max_latency) and (latency := shipped.latency_ms) and latency > limit):
            self.notes.append(
                f"no variant that passes answers within {limit:g} ms: {variant} takes {shipped.latency_ms:.3g} ms"
            )
        self.notes += (missed := list(self.limits.missed_by(shipped)))
        result = ShipResult(
            verdict=verdict or "inconclusive",
            variant=variant,
            simulated=self.simulated,
            on_device=self.machine.is_device,
            kept=tuple(each.name for each in self.finalists),
            bundle=self.out,
            report=self.report,
            terms=(final or self.options).terms,
            search=self.found,
            audit=final,
            turned_down=turned_down,
            commands=tuple(commands),
            notes=(*self.notes, *outcome_notes(self.found, variant, final, turned_down, self.machine.place)),
            too_slow=too_slow,
            ruled_out=bool(missed),
        )
        write_file(self.report / RESULT_FILE, result.model_dump_json(indent=2).encode())
        self.journal.discard()
        return result

    def _audit(self, name: str, backend: str | None, checks: Sequence[CheckName]) -> AuditResult:
        terms = self.options.terms
        given = terms.model_dump(include={"eps", "norm", "effort", "allow_missing_classes"})
        given |= {"checks": checks, "max_drop": 100 * terms.max_drop, "samples": self.asked.samples}
        run = partial(audit, self.out, data=self.data, progress=self.progress, remark=self.remark, **given)
        return run(variants=[name], backend=backend, on=self.machine, out=self.journal.folder / name)

    def _publish(self, result: AuditResult, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name in AUDIT_FILES:
            self.journal.note_written(file := self.journal.folder / result.candidates[0].name / name)
            file.replace(folder / name)


def _able_to_run(source: Source, targets: Sequence[Target]) -> tuple[list[Target], list[str]]:
    """List the targets whose engine takes the model, and give a note on each of the others."""
    able, faults, graph = [], [], source.graph(ALWAYS[1])
    for target in targets:
        try:
            check_for_target(source.name, graph, target)
            if len(targets) > 1:
                source.file(ALWAYS[1], graph).open(target.backend)
            able.append(target)
        except REFUSALS as error:
            faults.append(error)
    if not able:
        raise faults[0]
    return able, list(map(str, faults))


def _targets(name: str | None, machine: Machine, limits: Limits, *, random: bool) -> tuple[list[Target], bool]:
    """List the targets to search on, each with the machine's backend, and tell whether the CPU has to stand in."""
    find_backend(CPU.name)  # It is needed here either way, to check the graphs.
    named = None if name else named_backend(None, machine)
    wanted = find_targets([name]) if name else [TARGETS.get(named.name, CPU)] if named else TARGETS.values()
    placed = {target.name: replace(target, backend=machine.backends[target.name]) for target in wanted}
    able = [placed[each] for each in machine.backends if each in placed and not placed[each].backend.obstacle()]
    if simulated := not able:
        if machine.is_device:
            find_backend(name, machine)  # It raises, with the cause.
        able = list(placed.values())
        if limits.max_latency:
            raise InputError(f"--max-latency needs a device that runs {able[0].title}: name one with --on")
    # All the graphs of a search take a random path in one way.
    targets = [each for each in able if not random or each.gathers_weights == able[0].gathers_weights]
    if not (limits.forms(targets, assumed=simulated) or limits.float_forms):
        engines = " or ".join(target.title for target in targets)
        raise InputError(f"{engines} has no {' or '.join(limits.precisions)} {machine.place}: give another --precision")
    return targets, simulated
