"""From a checkpoint to a bundle."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from ..datasets import load_dataset
from ..runtime.atomic import write_folder
from ..runtime.bundle import FINGERPRINTS_FILE, MANIFEST_FILE, sha256
from ..runtime.engines import CpuEngine
from ..runtime.errors import InputError
from ..runtime.images import Batch, to_batch
from ..runtime.manifest import (
    REFERENCE,
    EulerPath,
    Manifest,
    Paths,
    Precision,
    Provenance,
    Target,
    Variant,
    draw_path,
)
from ..runtime.probes import probe_images
from ..runtime.progress import Progress, silent
from ..train import Checkpoint, load_checkpoint
from ..train.models import Apode, Model
from .calibrate import calibration_images
from .destination import check_destination
from .parity import ExportError, check_parity
from .variants import Plan, make_variant, model_graph, plan_variants

_PARITY_IMAGES = 16


@dataclass(frozen=True)
class ExportedVariant:
    name: str
    bytes: int
    pytorch_error: float | None
    """The largest difference from PyTorch in any logit. Only FP32 graphs are held to it."""


@dataclass(frozen=True)
class ExportResult:
    bundle: Path
    variants: tuple[ExportedVariant, ...]
    calibration_images: int


def export(
    checkpoint: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    targets: Sequence[Target] = (),
    precisions: Sequence[Precision] = (),
    path_seed: int = 0,
    force: bool = False,
    progress: Progress = silent,
) -> ExportResult:
    """Write a checkpoint's bundle, whole or not at all. Without `data` it has no INT8 variants."""
    out = Path(out)
    plans = [Plan(REFERENCE, "fp32", None), *plan_variants(targets, precisions, has_data=data is not None)]
    if path_seed < 0:
        raise InputError(f"the path seed must not be negative, and is {path_seed}")
    check_destination(out, force=force)
    source = load_checkpoint(checkpoint)
    info, paths = source.info, _draw_paths(source.model, path_seed)

    images, calibration = probe_images(info.input), None
    if data is not None:
        # The split that training used, so that its held-out images stay unseen.
        dataset = load_dataset(data).with_test_split(info.training.split_seed or 0)
        pixels = calibration_images(dataset, info.input)
        source.fingerprints.add(pixels)
        images, calibration = to_batch(pixels), dataset.use(len(pixels))

    files, variants, summary = {}, {}, []
    for done, plan in enumerate(plans):
        progress("exporting", done, len(plans), plan.name)
        content, variants[plan.name], error = _build(source, plan, paths, images)
        files[f"{plan.name}.onnx"] = content
        summary.append(ExportedVariant(plan.name, len(content), error))
    progress("exporting", len(plans), len(plans))

    files[FINGERPRINTS_FILE] = source.fingerprints.packed()
    provenance = Provenance(
        edgeproof=version("edgeproof"),
        model=info.model.name,
        checkpoint_sha256=sha256(Path(checkpoint).read_bytes()),
        training=info.training,
        calibration=calibration,
        fingerprints_sha256=sha256(files[FINGERPRINTS_FILE]),
    )
    manifest = Manifest(input=info.input, classes=info.classes, paths=paths, provenance=provenance, variants=variants)
    files[MANIFEST_FILE] = manifest.model_dump_json(indent=2).encode()
    check_destination(out, force=force)  # Again: something may have been put there in the meantime.
    write_folder(out, files)
    return ExportResult(out, tuple(summary), calibration.images if calibration else 0)


def _draw_paths(model: Model, seed: int) -> Paths | None:
    if not isinstance(model, Apode):
        return None
    steps, probabilities = model.config.steps, model.config.probabilities
    mask = draw_path(probabilities, steps, np.random.default_rng(seed))
    return Paths(steps=steps, probabilities=probabilities, seed=seed, masks=(tuple(mask.tolist()),))


def _build(source: Checkpoint, plan: Plan, paths: Paths | None, images: Batch) -> tuple[bytes, Variant, float | None]:
    """One checked graph, its entry in the manifest, and its distance from PyTorch."""
    info = source.info
    takes_path = paths is not None and plan.name == REFERENCE
    mask = paths.masks[0] if paths else None
    graph = model_graph(source.model, info.input, len(info.classes), None if takes_path else mask)
    proto = make_variant(graph, plan, images).to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    content = proto.SerializeToString()
    engine = CpuEngine(content)

    path = None if mask is None else np.array(mask, np.int64)
    error = None
    if plan.precision == "fp32":
        # A path and its opposite use both functions at every step.
        checked: list[EulerPath | None] = [path, 1 - path] if takes_path and path is not None else [path]
        error = check_parity(plan.name, engine, source.model, images[:_PARITY_IMAGES], checked, takes_path=takes_path)
    logits = engine.run(probe_images(info.input), path if takes_path else None)
    if not np.isfinite(logits).all():
        raise ExportError(f"the {plan.name} graph gives NaN or infinite logits")
    variant = Variant(
        sha256=sha256(content),
        precision=plan.precision,
        target=plan.target,
        takes_path=takes_path,
        probe_logits=tuple(map(tuple, logits.tolist())),
    )
    return content, variant, error
