"""From a checkpoint or an ONNX file to a bundle with one audited, faster variant."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...audit import AuditResult, audit
from ...audit.doubts import too_little_to_lose
from ...audit.files import Preprocessing
from ...audit.files.classes import Classes
from ...audit.files.interface import Layout
from ...audit.options import check_options
from ...audit.run import AUDIT_FILES, check_outside, unused_folder
from ...audit.twin import UnsupportedError
from ...datasets import load_dataset
from ...runtime import Bundle
from ...runtime.atomic import check_writable, write_file
from ...runtime.engines import Backend, CpuEngine, TensorRtEngine, find_backend
from ...runtime.errors import InputError, RequirementError, check_choices
from ...runtime.manifest import FP32, REFERENCE, Target, Tuning
from ...runtime.progress import Progress, Remark, silent, unheard
from ...runtime.records import choose_variant, contradicted, read_records
from ...runtime.verdict import Effort, Norm, Terms
from ..destination import check_destination
from ..serialize import to_onnx
from ..sources import PathChoice, open_source
from ..variants import ALWAYS, Plan
from ..writer import check_for_tensorrt, check_graph, write_bundle
from .material import Material
from .plot import search_plot
from .result import SearchResult, ShipResult
from .screen import Screen
from .search import Search
from .workbench import Option, Workbench

RESULT_FILE = "ship.json"
PLOT_FILE = "search.png"
TURNED_DOWN_FOLDER = "turned-down"
SAMPLES = 2000

_WRITTEN = (RESULT_FILE, PLOT_FILE, *AUDIT_FILES, *(f"{TURNED_DOWN_FOLDER}/{name}" for name in AUDIT_FILES))


def ship(
    model: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    target: Target | None = None,
    eps: float | None = None,
    norm: Norm = "linf",
    max_drop: float = 2.0,
    samples: int = SAMPLES,
    effort: Effort = "standard",
    paths: PathChoice = "fixed",
    path_seed: int = 0,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    layout: Layout | None = None,
    classes: Classes = None,
    report: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: Progress = silent,
    remark: Remark = unheard,
) -> ShipResult:
    """Search the training split for the fastest variant that keeps its robustness, and audit it on the test split.

    If it does not pass, `fp32` is audited and shipped. `target` is TensorRT where that runs, else the CPU.
    The other options are those of `export` and `audit`. The folder `report` gets the report, the evidence and the plot.
    """
    options = check_options(eps=eps, norm=norm, effort=effort, max_drop=max_drop, samples=samples)
    if eps == 0:
        raise InputError("a search needs an eps above 0")
    model, out = Path(model), Path(out)
    folder = unused_folder(out, "ship", _WRITTEN) if report is None else Path(report)
    check_outside(folder, out, "--report")
    (target, backend), usual = _target_and_backend(target), find_backend(None)
    check_destination(out, force=force, source=model)
    check_writable(folder / RESULT_FILE)
    if (earlier := [folder / name for name in _WRITTEN if (folder / name).exists()]) and not force:
        raise InputError(f"{folder} holds another run's report: choose another --report, or replace it with --force")
    dataset = load_dataset(data, progress=progress)
    source = open_source(model, Preprocessing(mean, std, resize, crop, layout), classes, dataset, paths, path_seed)
    unsplit, dataset, simulated = dataset.test is None, source.split(dataset), backend.name != target
    source.only_for_tensorrt = target == "tensorrt"
    if source.only_for_tensorrt:
        check_for_tensorrt(model.name, to_onnx(source.graph(Plan())))
    if not (audited := min(samples, len(dataset.audit_split(source.classes)))):
        raise InputError(f"{dataset.name} has too few images to hold any out for the audit")

    known_eps = eps or (source.adversarial_eps if norm == "linf" else None)
    material = Material(source, dataset, replace(options.threat, eps=known_eps or 0), audited)
    if unsplit and source.training is None:  # Nothing is fine-tuned, so the audit gets the spare images too.
        audited = min(samples, audited + len(material.spare))
    graphs = [check_graph(source, plan, source.graph(plan), material.clean) for plan in ALWAYS]
    bench = Workbench(source, backend, material.clean, simulated=simulated)
    try:
        reference = bench.subject(Option(source, ALWAYS[0], Tuning(), source.graph(ALWAYS[0])))
        progress("searching", 0, 1, f"attacking {REFERENCE}")
        material.attack_with(reference)
        terms = options.with_terms(eps=material.threat.eps).terms
        screen = Screen(reference, material.held_out, material.threat, terms.max_drop, audited)
    except UnsupportedError as error:
        raise InputError(f"{error}; so no variant could pass, but `edgeproof export` can still make them") from error
    search, notes = Search(material, bench, screen, progress), list(source.notes)
    if not simulated and usual is not backend:
        notes.append(f"this machine's default backend is {usual.name}: serve the bundle with --backend {target}")
    if known_eps is None:
        notes.append("eps was chosen to leave the reference about half of its accuracy; --eps sets it")
    if too_little_to_lose(screen.reference["adversarial"], terms):
        notes.append("there was no search: at this eps the reference has too little robustness for anything to pass")
    else:
        search.run(target)
    found, winner = search.result(), search.winner
    if winner.plan.name != FP32:
        graphs.append(check_graph(winner.source, winner.plan, winner.graph, material.clean, winner.tuning))
    write_bundle(out, source, graphs, dataset.use(len(material.clean)), force=force)
    for file in earlier:
        file.unlink()
    write_file(folder / PLOT_FILE, search_plot(found, terms.max_drop))
    remark(f"The search chose {found.winner.name}.")

    variant, verdict, final, turned_down, commands = found.winner.name, None, None, None, ()
    if simulated:
        commands = _device_commands(out, data, variant, terms, samples, random=paths == "random")
    else:
        asked = {"eps": terms.eps, "norm": norm, "max_drop": max_drop, "samples": samples, "effort": effort}
        run = partial(audit, out, data=data, **asked, backend=backend.name, progress=progress, remark=remark)
        final, turned_down = _audit_winner(run, variant, out, folder)
        served = choose_variant(Bundle.open(out), final.engine).variant
        variant = served if turned_down or variant == FP32 else variant
        verdict = "fail" if variant == REFERENCE else (final if variant == FP32 else turned_down or final).verdict
    result = ShipResult(
        verdict=verdict or "inconclusive",
        variant=variant,
        simulated=simulated,
        bundle=out,
        report=folder,
        terms=terms,
        search=found,
        audit=final,
        turned_down=turned_down,
        commands=commands,
        notes=(*notes, *search.notes, *_notes(found, variant, final, turned_down)),
    )
    write_file(folder / RESULT_FILE, result.model_dump_json(indent=2).encode())
    return result


def _target_and_backend(target: Target | None) -> tuple[Target, type[Backend]]:
    """The CPU is needed either way, to check the graphs."""
    check_choices("target", [target] if target else [], Target)
    cpu = find_backend(CpuEngine.name)
    if target is None:
        return ("tensorrt", TensorRtEngine) if find_backend(None) is TensorRtEngine else ("cpu", cpu)
    try:
        return target, find_backend(target)
    except RequirementError:
        return target, cpu


def _audit_winner(
    run: partial[AuditResult], winner: str, bundle: Path, folder: Path
) -> tuple[AuditResult, AuditResult | None]:
    """No runner-up gets an audit: trying one after another would find a pass by chance."""
    first, aside = run(variants=[winner], out=folder), folder / TURNED_DOWN_FOLDER

    records = read_records(Bundle.open(bundle))
    newest = max((record for record in records if record.variant == winner), key=lambda record: record.created)
    if winner == FP32 or (first.verdict == "pass" and not first.slower_than_fp32 and not contradicted(newest, records)):
        return first, None
    aside.mkdir(exist_ok=True)
    for name in AUDIT_FILES:
        (folder / name).replace(aside / name)
    return run(variants=[FP32], out=folder), first


def _device_commands(
    bundle: Path, data: str | os.PathLike[str], variant: str, terms: Terms, samples: int, *, random: bool
) -> tuple[str, ...]:
    asked = f"--eps {terms.eps!r} --norm {terms.norm} --max-drop {100 * terms.max_drop:g} --effort {terms.effort}"
    where, engine = shlex.quote(str(bundle)), f"--backend tensorrt --variant {variant}"
    check = f"edgeproof audit {where} --data {shlex.quote(str(data))} {asked} --samples {samples}"
    timing = f"edgeproof bench {where} --backend tensorrt  # on the device: is {variant} faster than {FP32}?"
    if random:  # A server never takes a path, so the audit itself has to run there.
        return (f"{check} {engine}  # on the device",)
    return (
        *[timing] * (variant != FP32),
        f"EDGEPROOF_API_KEY=KEY edgeproof serve {where} {engine} --host 0.0.0.0  # on the device",
        f"EDGEPROOF_API_KEY=KEY {check} --url http://DEVICE:8000  # here",
    )


def _notes(
    search: SearchResult, shipped: str, final: AuditResult | None, turned_down: AuditResult | None
) -> Iterator[str]:
    if slower := [a.name for a in search.attempts if a.outcome == "slower" and not a.changes]:
        yield f"slower than {FP32} here for one image, or no faster: {', '.join(slower)}"
    if turned_down and shipped != search.winner.name:
        other = f"it is slower than {FP32}" if turned_down.slower_than_fp32 else "it failed an earlier audit"
        reasons = "; ".join(turned_down.candidates[0].reasons) or other
        yield f"{search.winner.name} won the search, but the audit turned it down: {reasons}"
    if final and shipped in (FP32, REFERENCE):
        yield f"nothing faster than {FP32} passed"
    if shipped == REFERENCE:
        yield f"{FP32} failed an audit too, so the bundle serves {REFERENCE}"
    if final and final.terms.effort == "quick":
        yield "a quick audit does not make a variant the default one: name it with --variant, or audit it again"
