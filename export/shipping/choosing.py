"""The first half of `ship`: open the model, search, and write the bundle. No graph outlives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...audit import (
    Options,
    Screen,
)
from ...datasets import Dataset
from ...graph import GivenModel, Preprocessing, UnsupportedError, as_branches, to_bytes
from ...runtime.bundle import sha256
from ...runtime.engines import BACKENDS
from ...runtime.errors import EdgeproofError, InputError
from ...runtime.manifest import REFERENCE, Tuning
from ...runtime.progress import Progress, Remark, resumable
from ..destination import check_destination
from ..sources import PathChoice, Source, open_source
from ..targets import CPU, Target
from ..variants import ALWAYS
from ..writer import check_for_target, check_graph, check_originals, open_on_target, write_bundle
from .candidates import Candidate
from .data import SearchData, divide
from .journal import SearchJournal
from .result import Attempt, SearchResult
from .search import Search
from .timing import Timer, fastest_in_float
from .trials import Trials


@dataclass(frozen=True, kw_only=True)
class ShipRequest:
    """What the user asked for."""

    model: GivenModel
    preprocessing: Preprocessing
    options: Options
    targets: Sequence[Target]
    simulated: bool
    """Whether the CPU has to stand in for the target."""
    minutes: float
    max_latency: float | None
    paths: PathChoice
    path_seed: int
    out: Path
    report: Path
    force: bool


@dataclass(frozen=True)
class Chosen:
    search: SearchResult
    ladder: Sequence[Attempt]
    """The variants that were written, in the order in which they are to be audited."""
    options: Options
    """As the search settled them."""
    eps_for_audit: float | None
    backend: str
    """The fastest for `fp32`."""
    fp32_needs_no_attack: bool
    """Whether `fp32` can be judged without an attack, as a copy of the reference."""
    journal: SearchJournal
    notes: tuple[str, ...]


def choose(request: ShipRequest, dataset: Dataset, progress: Progress, remark: Remark) -> Chosen:
    simulated = request.simulated
    source = open_source(
        request.model, request.preprocessing, dataset, request.targets, request.paths, request.path_seed
    )
    targets, notes = _able_to_run(source, request.targets)
    dataset, images = divide(source, dataset, request.options, progress, remark)
    asked = request.options.with_terms(model_labelled=dataset.labelling == "model")
    graphs = check_originals(source, images.clean)
    backends = [CPU.backend] if simulated else [each.backend for each in targets]
    engines, seen = [backend.identity() for backend in backends], sha256(source.fingerprints.packed())
    identity = [graphs[1].variant.sha256, request.paths, seen, asked, engines, request.minutes, request.max_latency]
    journal = SearchJournal(request.report, repr(identity))
    force = request.force or journal.wrote(request.out)
    check_destination(request.out, force=force)
    if journal.resumes:
        remark("Resuming the search that was interrupted.")

    with resumable(remark):
        fastest = journal.recall_or("engine", str, lambda: fastest_in_float(source, backends, images.clean).name)
        timer = Timer(source, BACKENDS[fastest], images.clean, simulated=simulated)
        progress("searching", 0, round(60 * request.minutes), f"screening {REFERENCE}")
        screen = _screen(timer, source, images, asked)
        notes += [*(dataset.notes if simulated else ()), *source.notes, *screen.notes(audit_follows=not simulated)]
        trials = Trials(source, images, timer, screen, journal, 60 * request.minutes, progress)
        found = (search := Search(trials, request.max_latency, remark)).run([] if screen.obstacle else targets)
        ladder = search.ladder[-1:] if simulated else search.ladder
        graphs += [check_graph(source, each.plan, each.graph, images.clean, each.tuning) for each, _ in ladder]
        write_bundle(request.out, source, graphs, dataset.use(len(images.clean)), force=force)
        journal.note_bundle(request.out)
    return Chosen(
        search=found,
        ladder=[attempt for _, attempt in ladder],
        options=screen.options,
        eps_for_audit=screen.eps_for_audit,
        backend=fastest,
        fp32_needs_no_attack=graphs[0].content == graphs[1].content
        and not screen.obstacle
        and len(screen.options.terms.checks) > 1,
        journal=journal,
        notes=(*notes, *search.notes),
    )


def _able_to_run(source: Source, targets: Sequence[Target]) -> tuple[list[Target], list[str]]:
    """Those whose engine takes the model, and a note on each of the others."""
    able, faults, model = [], [], source.graph(ALWAYS[1])
    for target in targets:
        try:
            check_for_target(source.name, model, target)
            if len(targets) > 1:
                open_on_target(source.name, to_bytes(as_branches(model)), target.backend)
            able.append(target)
        except EdgeproofError as error:
            faults.append(error)
    if not able:
        raise faults[0]
    return able, list(map(str, faults))


def _screen(timer: Timer, source: Source, images: SearchData, asked: Options) -> Screen:
    try:
        reference = timer.load(Candidate(ALWAYS[0], Tuning(), source.graph(ALWAYS[0])), twin=asked.attacked)
        audited = min(asked.samples or images.audited, images.audited)
        return Screen.of(reference, images.held_out, asked, source.adversarial_eps, audited)
    except UnsupportedError as error:
        raise InputError(f"{error}; so it cannot be attacked, but --checks clean,corruption can ship it") from error
