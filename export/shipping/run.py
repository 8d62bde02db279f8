"""From a checkpoint or an ONNX file to a bundle with one audited, faster variant."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ...audit import (
    ALL_CHECKS,
    AUDIT_FILES,
    audit,
    check_options,
    check_outside,
    unused_folder,
)
from ...datasets import load_dataset
from ...graph import GivenModel, Preprocessing, stated, sweep
from ...runtime import Bundle
from ...runtime.atomic import check_writable, write_file
from ...runtime.engines import BACKENDS, find_backend, named_backend
from ...runtime.errors import InputError
from ...runtime.manifest import FP32, REFERENCE
from ...runtime.progress import Progress, Remark, silent, unheard
from ...runtime.records import choose_variant
from ...runtime.verdict import Check, Effort, Norm
from ..destination import check_destination
from ..sources import PathChoice
from ..targets import CPU, TARGETS, Target, find_targets
from .choosing import ShipRequest, choose
from .final import TURNED_DOWN_FOLDER, audit_ladder
from .journal import has_unfinished_search
from .notes import device_commands, outcome_notes
from .plot import search_plot
from .result import ShipResult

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
    target: str | None = None,
    minutes: float = MINUTES,
    max_latency: float | None = None,
    eps: float | None = None,
    norm: Norm = "linf",
    max_drop: float = 2.0,
    allow_missing_classes: bool = False,
    samples: int = SAMPLES,
    effort: Effort = "standard",
    checks: Sequence[Check] = ALL_CHECKS,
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
    Without a `target`, it tries each engine that runs here.
    The search takes about `minutes` at most, and the same call resumes one that was interrupted.
    With `max_latency`, in milliseconds, it takes the least changed variant that is so fast for one image.
    The other options are those of `export` and `audit`. The folder `report` gets the report, the evidence and the plot.
    """
    given: dict[str, Any] = {"norm": norm, "effort": effort, "checks": checks, "max_drop": max_drop, "samples": samples}
    given["allow_missing_classes"] = allow_missing_classes
    asked = check_options(eps=eps, **given)
    if eps == 0:
        raise InputError("a search needs an eps above 0")
    if not 0 < minutes <= _MOST_MINUTES or not 0 < (1 if max_latency is None else max_latency) < math.inf:
        raise InputError(f"--minutes is above 0 and at most {_MOST_MINUTES:,}, and --max-latency is above 0")
    out, described = Path(out), stated(preprocessing)
    folder = unused_folder(out, f"ship {out.resolve()}", [RESULT_FILE]) if report is None else Path(report)
    check_outside(folder, out, "--report")
    (targets, simulated), unfinished = _targets(target, random=paths == "random"), has_unfinished_search(folder)
    if simulated and max_latency:
        raise InputError(f"--max-latency needs the target to run here, and {targets[0].title} does not")
    check_destination(out, force=force or unfinished, source=model)
    check_writable(folder / RESULT_FILE)
    if (earlier := [folder / name for name in _WRITTEN if (folder / name).exists()]) and not (force or unfinished):
        raise InputError(f"{folder} holds another run's report: choose another --report, or replace it with --force")
    request = ShipRequest(
        model=model,
        preprocessing=described,
        options=asked,
        targets=targets,
        simulated=simulated,
        minutes=minutes,
        max_latency=max_latency,
        paths=paths,
        path_seed=path_seed,
        out=out,
        report=folder,
        force=force,
    )
    chosen = choose(request, load_dataset(data, progress=progress), progress, remark)
    found, terms, notes = chosen.search, chosen.options.terms, list(chosen.notes)
    sweep(found.attempts[0].bytes)
    for file in earlier:
        file.unlink()
    write_file(folder / PLOT_FILE, search_plot(found, terms.max_drop))
    remark(f"The search chose {found.winner.label}.")

    variant, verdict, final, turned_down, commands = found.winner.name, None, None, None, ()
    if simulated:
        commands = device_commands(out, data, variant, targets[0].name, chosen.options, random=paths == "random")
    else:
        given |= {"eps": chosen.eps_for_audit, "backend": chosen.backend}
        run = partial(audit, out, data=data, **given, progress=progress, remark=remark)
        final, turned_down = audit_ladder(run, chosen, folder)
        audited = final.candidates[0].name
        variant = choose_variant(Bundle.open(out), final.engine).variant if audited == FP32 else audited
        verdict = "fail" if variant == REFERENCE else (final if variant == audited else turned_down or final).verdict
        if (usual := named_backend(None)) and usual.name != (judge := final.engine.backend):
            notes.append(f"$EDGEPROOF_BACKEND is {usual.name}: serve the bundle with --backend {judge}")
    latency = next((attempt for attempt in chosen.ladder if attempt.name == variant), found.attempts[0]).latency_ms
    if too_slow := bool(max_latency and latency and latency > max_latency):
        notes.append(f"no variant that passes answers within {max_latency:g} ms: {variant} takes {latency:.3g} ms")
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
        notes=(*notes, *outcome_notes(found, variant, final, turned_down)),
        too_slow=too_slow,
    )
    write_file(folder / RESULT_FILE, result.model_dump_json(indent=2).encode())
    chosen.journal.discard()
    return result


def _targets(name: str | None, *, random: bool) -> tuple[list[Target], bool]:
    """Those to search on, and whether the CPU has to stand in. It is needed either way, to check the graphs."""
    find_backend(CPU.name)
    if name:
        return (targets := find_targets([name])), bool(targets[0].backend.obstacle())
    if named := named_backend(None):
        return [TARGETS.get(named.name, CPU)], False
    here = [TARGETS[each] for each, backend in BACKENDS.items() if backend.is_target and not backend.obstacle()]
    # All the graphs of a search take a random path in one way.
    return [each for each in here if not random or each.gathers_weights == here[0].gathers_weights], False
