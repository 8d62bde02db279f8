"""From a checkpoint or an ONNX file to a bundle."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from ..audit.files import Preprocessing
from ..audit.files.classes import Classes
from ..audit.files.interface import Layout
from ..datasets import load_dataset
from ..runtime.atomic import write_folder
from ..runtime.bundle import FINGERPRINTS_FILE, MANIFEST_FILE, sha256
from ..runtime.engines import CpuEngine
from ..runtime.errors import EdgeproofError, InputError, describe
from ..runtime.images import Batch, to_batch
from ..runtime.manifest import REFERENCE, Manifest, Precision, Provenance, Target, Variant
from ..runtime.probes import probe_images
from ..runtime.progress import Progress, silent
from .calibrate import calibration_images
from .destination import check_destination
from .lint import lint_for_tensorrt
from .parity import ExportError
from .sources import CheckpointSource, FileSource, Source
from .variants import Plan, make_variant, plan_variants

_PARITY_IMAGES = 16


@dataclass(frozen=True)
class ExportedVariant:
    name: str
    bytes: int
    error: float | None
    """The largest difference from the original's answers. Only FP32 graphs are held to it."""


@dataclass(frozen=True)
class ExportResult:
    bundle: Path
    variants: tuple[ExportedVariant, ...]
    calibration_images: int
    notes: tuple[str, ...]


def export(
    model: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    targets: Sequence[Target] = (),
    precisions: Sequence[Precision] = (),
    path_seed: int = 0,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    layout: Layout | None = None,
    classes: Classes = None,
    force: bool = False,
    progress: Progress = silent,
) -> ExportResult:
    """Write the bundle of a checkpoint or of an FP32 `.onnx` file, whole or not at all.

    Without `data` it has no INT8 variants. `mean` to `classes` describe an ONNX file.
    """
    model, out, given = Path(model), Path(out), Preprocessing(mean, std, resize, crop, layout)
    plans = [Plan(REFERENCE, "fp32", None), *plan_variants(targets, precisions, has_data=data is not None)]
    if path_seed < 0:
        raise InputError(f"the path seed must not be negative, and is {path_seed}")
    check_destination(out, force=force)
    if model.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{model} is inside {out}, which would be replaced: choose another folder")
    dataset = None if data is None else load_dataset(data, progress=progress)
    source: Source
    if model.suffix.lower() == ".onnx":
        source = FileSource(model, given, classes, dataset)
    elif given != Preprocessing() or classes is not None:
        raise InputError(f"{model} is a checkpoint, which holds its own preprocessing and class names")
    else:
        source = CheckpointSource(model, path_seed)

    images, calibration = probe_images(source.shape), None
    if dataset:
        # The split that training used, so that its held-out images stay unseen.
        dataset = dataset.with_test_split((source.training and source.training.split_seed) or 0)
        pixels = calibration_images(dataset, source.shape)
        source.fingerprints.add(pixels)
        images, calibration = to_batch(pixels), dataset.use(len(pixels))

    files, variants, summary = {}, {}, []
    for done, plan in enumerate(plans):
        progress("exporting", done, len(plans), plan.name)
        content, variants[plan.name], error = _build(source, plan, images)
        files[f"{plan.name}.onnx"] = content
        summary.append(ExportedVariant(plan.name, len(content), error))
    progress("exporting", len(plans), len(plans))

    files[FINGERPRINTS_FILE] = source.fingerprints.packed()
    provenance = Provenance(
        edgeproof=version("edgeproof"),
        model=source.name,
        source_sha256=source.sha256,
        training=source.training,
        adversarial_eps=source.adversarial_eps,
        calibration=calibration,
        fingerprints_sha256=sha256(files[FINGERPRINTS_FILE]),
    )
    manifest = Manifest(
        input=source.shape,
        batch=source.batch,
        classes=source.classes,
        paths=source.paths,
        provenance=provenance,
        variants=variants,
    )
    files[MANIFEST_FILE] = manifest.model_dump_json(indent=2).encode()
    check_destination(out, force=force)  # Again: something may have been put there in the meantime.
    write_folder(out, files)
    return ExportResult(out, tuple(summary), calibration.images if calibration else 0, source.notes)


def _build(source: Source, plan: Plan, images: Batch) -> tuple[bytes, Variant, float | None]:
    """One checked graph, its entry in the manifest, and its distance from the original."""
    path = np.array(source.paths.masks[0], np.int64) if source.paths and plan.name == REFERENCE else None
    proto = make_variant(source.graph(takes_path=path is not None), plan, images).to_onnx()
    if plan.target == "tensorrt" and (problems := lint_for_tensorrt(proto)):
        raise ExportError(f"TensorRT cannot run {plan.name}: {problems[0]} (--target cpu leaves it out)")
    content = proto.SerializeToString()
    try:
        onnx.checker.check_model(content, full_check=True)
        engine, error = CpuEngine(content), None
    except EdgeproofError:
        raise
    except Exception as cause:  # Neither library's errors share a base class of their own.
        raise ExportError(f"the {plan.name} graph does not load: {describe(cause)}") from cause
    if plan.precision == "fp32":
        error = source.check(plan.name, engine, images[:_PARITY_IMAGES], takes_path=path is not None)
    logits = engine.run(probe_images(source.shape), path)
    if not np.isfinite(logits).all():
        raise ExportError(f"the {plan.name} graph gives NaN or infinite logits")
    variant = Variant(
        sha256=sha256(content),
        precision=plan.precision,
        target=plan.target,
        takes_path=path is not None,
        probe_logits=tuple(map(tuple, logits.tolist())),
    )
    return content, variant, error
