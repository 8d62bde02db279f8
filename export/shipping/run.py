"""From a checkpoint or an ONNX file to a bundle with one audited, faster variant."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...audit import AuditResult, audit
from ...audit.budget import FRAGILE, chosen_eps
from ...audit.classes import ClassList
from ...audit.doubts import LEAST_TO_LOSE, about_the_eps, is_smallest, too_little
from ...audit.files import Preprocessing
from ...audit.files.classes import Classes
from ...audit.files.interface import Layout
from ...audit.options import ALL_CHECKS, check_options
from ...audit.outputs import AUDIT_FILES, check_outside, unused_folder
from ...audit.twin import UnsupportedError
from ...datasets import load_dataset
from ...runtime import Bundle
from ...runtime.atomic import check_writable, write_file
from ...runtime.engines import Backend, CpuEngine, TensorRtEngine, find_backend
from ...runtime.errors import InputError, RequirementError, check_choices
from ...runtime.manifest import FP32, REFERENCE, Target, Tuning
from ...runtime.progress import Progress, Remark, silent, unheard
from ...runtime.records import choose_variant
from ...runtime.verdict import Check, Effort, Norm
from ..destination import check_destination
from ..serialize import to_onnx
from ..sources import PathChoice, open_source
from ..variants import ALWAYS, Plan
from ..writer import check_for_tensorrt, check_graph, write_bundle
from .material import Material
from .notes import device_commands, outcome_notes
from .plot import search_plot
from .result import ShipResult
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
    allow_missing_classes: bool = False,
    samples: int = SAMPLES,
    effort: Effort = "standard",
    checks: Sequence[Check] = ALL_CHECKS,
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
    given: dict[str, Any] = {"norm": norm, "effort": effort, "checks": checks, "max_drop": max_drop, "samples": samples}
    given["allow_missing_classes"] = allow_missing_classes
    asked = check_options(eps=eps, **given)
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
    labels = dataset.audit_split(source.classes).labels
    unsplit, dataset, simulated = dataset.test is None, source.split(dataset), backend.name != target
    source.only_for_tensorrt = target == "tensorrt"
    if source.only_for_tensorrt:
        check_for_tensorrt(model.name, to_onnx(source.graph(Plan())))
    if not (audited := min(samples, len(dataset.audit_split(source.classes)))):
        raise InputError(f"{dataset.name} has too few images to hold any out for the audit")
    if gap := ClassList(source.classes, labels, min(samples, len(labels)), allow_missing_classes).gap_in_data:
        raise InputError(f"no variant could pass, since {gap}")

    sparing = unsplit and source.training is None  # Nothing is fine-tuned, so the audit gets the spare images too.
    material = Material(source, dataset, audited, sparing=sparing)
    if sparing:
        audited = min(samples, audited + len(material.spare))
    graphs = [check_graph(source, plan, source.graph(plan), material.clean) for plan in ALWAYS]
    bench = Workbench(source, backend, material.clean, simulated=simulated)
    try:
        reference = bench.subject(Option(source, ALWAYS[0], Tuning(), source.graph(ALWAYS[0])), twin=asked.attacked)
        progress("searching", 0, 1, f"screening {REFERENCE}")
        options = material.settle(reference, asked, source.adversarial_eps)
        screen, terms = Screen(reference, material.held_out, options, audited), options.terms
    except UnsupportedError as error:
        raise InputError(f"{error}; so it cannot be attacked, but --checks clean,corruption can ship it") from error
    search, notes = Search(material, bench, screen, progress), [*(dataset.notes if simulated else ()), *source.notes]
    if not simulated and usual is not backend:
        notes.append(f"this machine's default backend is {usual.name}: serve the bundle with --backend {target}")
    values, robust = math.prod(source.shape.chw), screen.reference.get("adversarial", 1)
    if terms.eps and not eps and not (source.adversarial_eps and norm == "linf"):
        notes.append(f"on the search's images, {chosen_eps(robust)}")
    # At the smallest eps, the audit finds for itself whether the test images leave anything to lose.
    open_question = asked.attack_is_optional and is_smallest(options.threat, values)
    hopeless = list(about_the_eps(options.threat, values)) if options.attacked else []
    hopeless += [too_little(robust)] * (robust < LEAST_TO_LOSE and not open_question)
    if hopeless:
        notes.append(f"there was no search, since nothing could pass: {hopeless[0]}")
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
        commands = device_commands(out, data, variant, options, random=paths == "random")
        notes += [FRAGILE] * (terms.unattacked == "fragile")
    else:
        given["eps"], identical = None if open_question else terms.eps, graphs[0].content == graphs[1].content
        run = partial(audit, out, data=data, **given, backend=backend.name, progress=progress, remark=remark)
        final, turned_down = _audit_winner(
            run, variant, folder, spare_fp32=identical and not hopeless and len(terms.checks) > 1
        )
        served = choose_variant(Bundle.open(out), final.engine).variant
        variant = served if turned_down or variant == FP32 else variant
        verdict = "fail" if variant == REFERENCE else (final if variant == FP32 else turned_down or final).verdict
    result = ShipResult(
        verdict=verdict or "inconclusive",
        variant=variant,
        simulated=simulated,
        bundle=out,
        report=folder,
        terms=final.terms if final else terms,
        search=found,
        audit=final,
        turned_down=turned_down,
        commands=commands,
        notes=(*notes, *search.notes, *outcome_notes(found, variant, final, turned_down)),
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
    run: partial[AuditResult], winner: str, folder: Path, *, spare_fp32: bool
) -> tuple[AuditResult, AuditResult | None]:
    """No runner-up gets an audit: trying one after another would find a pass by chance.

    `spare_fp32` leaves out the attack on it, which a copy of the reference does not need.
    """
    first = None if winner == FP32 else run(variants=[winner], out=folder)
    if first and first.verdict == "pass" and not first.slower_than_fp32 and not first.warnings:
        return first, None
    if first:
        (aside := folder / TURNED_DOWN_FOLDER).mkdir(exist_ok=True)
        for name in AUDIT_FILES:
            (folder / name).replace(aside / name)
    checks = [check for check in run.keywords["checks"] if not (spare_fp32 and check == "adversarial")]
    return run(variants=[FP32], checks=checks, out=folder), first
