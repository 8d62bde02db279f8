"""From a checkpoint or a third-party model to a bundle."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Unpack

from ..datasets import load_dataset
from ..graph import GivenModel, Preprocessing, stated, sweep
from ..runtime.errors import InputError
from ..runtime.images import Batch, to_batch
from ..runtime.probes import probe_images
from ..runtime.progress import Progress, silent
from ..runtime.schema import Precision
from .calibrate import sparing_calibration_images
from .destination import check_destination, claimed
from .preview import ExportedVariant, held_out_images, preview, warnings
from .sources import PathChoice, Source, open_source
from .targets import find_targets
from .variants import ALWAYS, Rounder, VariantPlan, plan_variants
from .writer import CheckedGraph, check_graph, check_originals, write_bundle


@dataclass(frozen=True)
class ExportResult:
    bundle: Path
    variants: tuple[ExportedVariant, ...]
    calibration_images: int
    notes: tuple[str, ...]
    held_out_images: int
    warnings: tuple[str, ...]
    """Which variants are slower than `fp32`, or much changed."""


def export(
    model: GivenModel,
    *,
    out: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    targets: Sequence[str] = (),
    precisions: Sequence[Precision] = (),
    paths: PathChoice = "fixed",
    path_seed: int = 0,
    steps: int | None = None,
    force: bool = False,
    progress: Progress = silent,
    **preprocessing: Unpack[Preprocessing],
) -> ExportResult:
    """Write the bundle of a checkpoint, an FP32 `.onnx` file, a module, `timm:NAME` or `hf:NAME`, whole or not at all.

    Without `data` it has no INT8 variants.
    `paths` to `steps` are for APODE, and `preprocessing` describes a third-party model.
    """
    out, given = Path(out), stated(preprocessing)
    engines = find_targets(targets)
    plan_variants(engines, precisions, has_data=data is not None)  # Refuses them before any data is loaded.
    with claimed(out, model):
        check_destination(out, force=force)
        dataset = None if data is None else load_dataset(data, progress=progress)
        source = open_source(model, given, dataset, engines, paths, path_seed)
        if dataset and set(dataset.classes) == set(source.classes):  # Otherwise its labels may mean nothing.
            source.check_feeding(dataset)
        plans = [*ALWAYS, *plan_variants(engines, precisions, has_data=bool(dataset), steps=_coarser(source, steps))]

        images, calibration, held_out = probe_images(source.shape), None, None
        if dataset and any(plan.precision != "fp32" for plan in plans):
            dataset = source.split(dataset)
            pixels = sparing_calibration_images(dataset, source.shape, source.fingerprints)
            source.fingerprints.add(pixels)
            images, calibration, held_out = to_batch(pixels), dataset.use(len(pixels)), held_out_images(dataset, source)

        graphs = _graphs(source, plans, images, progress)
        sweep(len(graphs[0].file.content))
        summary, count = preview(graphs, held_out, progress), 0 if held_out is None else len(held_out)
        write_bundle(out, source, graphs, calibration, None, force=force)
    hint = ["there are no INT8 variants: they need --data to calibrate on"] * (data is None and not precisions)
    notes = (*(dataset.notes if dataset else ()), *source.notes, *hint)
    return ExportResult(
        out, summary, calibration.images if calibration else 0, notes, count, tuple(warnings(summary, count))
    )


def _graphs(source: Source, plans: Sequence[VariantPlan], images: Batch, progress: Progress) -> list[CheckedGraph]:
    progress("exporting", 0, len(plans), plans[0].name)
    rounders, graphs = dict[object, Rounder](), check_originals(source, images)
    for plan in plans[len(graphs) :]:
        progress("exporting", len(graphs), len(plans), plan.name)
        if (form := source.form(plan)) not in rounders:
            rounders[form] = Rounder(source.graph(plan), source.samples(plan, images))
        graphs.append(check_graph(source, plan, rounders[form].make(plan), images))
        sweep(len(graphs[0].file.content))
    progress("exporting", len(plans), len(plans))
    return graphs


def _coarser(source: Source, steps: int | None) -> int | None:
    if steps is None or steps == source.steps:
        return None
    if source.steps is None:
        raise InputError("--steps is for a checkpoint of an ODE model, and this is not one")
    if not 1 <= steps <= source.steps:
        raise InputError(f"--steps is from 1 to {source.steps}, which the model was trained with, not {steps}")
    return steps
