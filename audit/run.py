"""From a bundle or an ONNX file, and a data set, to an audit's result and its files."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from typing_extensions import Unpack

from ..datasets import Classes, Dataset, load_dataset, renamed_classes
from ..graph import GivenModel, Preprocessing, as_path, is_third_party, stated
from ..runtime import Bundle, InputError
from ..runtime.atomic import exclusive
from ..runtime.engines import Backend, CpuEngine, find_backend, named_backend
from ..runtime.progress import Progress, Remark, resumable, silent, unheard
from ..runtime.verdict import Check, Effort, Norm, PixelGrid
from ..runtime.words import printable
from ..train import ProcessGroup
from .labelling import model_labelled
from .models.lineup import Lineup, bundle_lineup, file_lineup
from .options import ALL_CHECKS, NamedAttack, check_options
from .processes import ALONE
from .report.outputs import check_outside, check_replaceable, write_outputs
from .result import AuditResult
from .sampling import PLANNED_SIZES
from .session import Audited, Session
from .trial import Trial
from .verdict.keeping import keep_verdicts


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
    checks: Sequence[Check] = ALL_CHECKS,
    cifar10_c: str | os.PathLike[str] | None = None,
    max_drop: float = 2.0,
    allow_missing_classes: bool = False,
    backend: str | None = None,
    url: str | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    processes: ProcessGroup = ALONE,
    progress: Progress = silent,
    remark: Remark = unheard,
    **preprocessing: Unpack[Preprocessing],
) -> AuditResult:
    """Compare a bundle's variants with its reference, or an ONNX file with `reference`; or measure one file.

    By default: every variant that runs here as deployed, on a sample that grows until each has a verdict, at the `eps`
    of the model's adversarial training, or else at one that halves the reference's accuracy. If it has no
    robustness to lose, the other checks decide.
    `max_drop` is in points. `preprocessing` describes ONNX files, for which a module or a hub name may stand too.
    With `url`, a running `edgeproof serve` judges the variant that it serves.
    A bundle keeps the verdicts. The folder `out` gets the report and the evidence, and lets an audit resume.
    The `processes` of `torchrun_processes()` share the work if each makes this call. Only the first writes anything.
    """
    options = check_options(
        eps=eps,
        norm=norm,
        pixels=pixels,
        effort=effort,
        attacks=attacks,
        checks=checks,
        max_drop=max_drop,
        samples=samples,
        seed=seed,
        allow_missing_classes=allow_missing_classes,
    )
    folder, given = None if out is None else Path(out), stated(preprocessing)
    if not processes.leads:
        folder, progress, remark = None, silent, unheard
    bundle = processes.each(lambda: _checked_bundle(model, reference, variants, url, given))
    processes.from_leader(lambda: _check_folder(folder, bundle, force=force))
    judge = processes.each(lambda: bundle.backend_for(variants, backend) if bundle else _file_backend(backend))
    dataset = processes.leader_first(lambda: load_dataset(data, progress=progress))

    def open_session() -> tuple[Session, Trial]:
        if bundle:
            lineup = _renamed(bundle_lineup(bundle, variants, judge, url), given)
        else:
            lineup = file_lineup([model] if reference is None else [reference, model], given, dataset, judge)
        labelled = _labelled(replace(dataset, model_ids=lineup.class_ids), lineup, samples, progress)
        asked = options.with_terms(model_labelled=labelled.labelling == "model")
        published = None if cifar10_c is None else Path(cifar10_c)
        session = Session(lineup, labelled, asked, published, folder, progress, remark, processes)
        return session, session.prepare()

    session, trial = processes.each(open_session)
    waiting = partial(remark, printable(f"Another audit is writing to {folder}: waiting for it to end."))
    with exclusive(folder, waiting) if folder else nullcontext(), resumable(remark if folder else unheard):
        return processes.from_leader(partial(_kept, session.run(trial), session, bundle))


def _checked_bundle(
    model: GivenModel, reference: GivenModel | None, variants: Sequence[str], url: str | None, given: Preprocessing
) -> Bundle | None:
    """None for a third-party model. Each kind refuses the options of the other."""
    if is_third_party(model):
        if variants or url:
            raise InputError("an ONNX file has no variants, and cannot be served: export it to get a bundle")
        return None
    bundle = Bundle.open(as_path(model))
    if reference is not None or given.keys() - {"classes"}:
        raise InputError(f"{bundle.folder} is a bundle, which holds its own reference and preprocessing")
    return bundle


def _check_folder(folder: Path | None, bundle: Bundle | None, *, force: bool) -> None:
    if folder:
        check_replaceable(folder, force=force)
    if folder and bundle:
        check_outside(folder, bundle.folder, "--out")


def _file_backend(name: str | None) -> type[Backend]:
    cpu = find_backend(CpuEngine.name)  # It finds out how to feed a file, whichever backend judges it.
    return named_backend(name) or cpu


def _renamed(lineup: Lineup, given: Preprocessing) -> Lineup:
    if (names := given.get("classes")) is None:
        return lineup
    classes = renamed_classes(Classes(tuple(lineup.classes), lineup.class_ids), names)
    return replace(lineup, classes=classes.names, class_ids=classes.ids)


def _kept(audited: Audited, session: Session, bundle: Bundle | None) -> AuditResult:
    """The verdicts go into the bundle, and the files into the audit's folder."""
    result = audited.result
    if bundle:
        result = result.model_copy(update={"warnings": keep_verdicts(bundle, result)})
    if session.out and audited.journal:
        try:
            write_outputs(session.out, result, audited.results, audited.journal, session.lineup.classes)
        except OSError:  # The disk that could not keep a FAIL may have no room to say so.
            for warning in result.warnings:
                session.remark(printable(f"Warning: {warning}."))
            raise
    return result


def _labelled(dataset: Dataset, lineup: Lineup, samples: int | None, progress: Progress) -> Dataset:
    """Only the images that the audit may reach, with some to spare for those that are left out as seen or as copies."""
    reference, most = lineup.models[0], (samples or PLANNED_SIZES[-1]) * 5 // 4 + 100 + len(lineup.seen)
    if dataset.labelling == "none" and dataset.test:
        dataset = replace(dataset, train=dataset.train[:0])
    return model_labelled(dataset, reference.engine, reference.paths, lineup.shape, most, progress)
