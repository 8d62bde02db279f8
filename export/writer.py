"""Checking each graph, and writing them as a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ..datasets import Classes
from ..graph import as_branches, described, sweep, to_bytes
from ..runtime.atomic import write_folder
from ..runtime.bundle import FINGERPRINTS_FILE, MANIFEST_FILE, Bundle, sha256
from ..runtime.engines import Backend, CpuEngine, Engine
from ..runtime.errors import EdgeproofError, ExportError, describe
from ..runtime.images import Batch
from ..runtime.manifest import Manifest, Provenance, Tuning, Variant
from ..runtime.probes import probe_images
from ..runtime.records import read_records
from ..runtime.schema import DataUse
from .destination import check_destination
from .sources import Source
from .targets import CPU, Target
from .variants import ALWAYS, TOLERANCE, VariantPlan

_PARITY_IMAGES = 16


@dataclass(frozen=True)
class Checked:
    name: str
    content: bytes
    variant: Variant
    error: float | None
    """The largest difference from the original's answers. Only FP32 graphs are held to it."""


def check_for_target(name: str, model: ir.Model, target: Target) -> None:
    if problems := target.problems(model):
        raise ExportError(f"{target.title} cannot run {name}: {problems[0]} (--target {CPU.name} leaves it out)")


def open_on_target(name: str, content: bytes, backend: type[Backend]) -> Engine:
    try:
        return backend(content)
    except EdgeproofError:
        raise
    except Exception as cause:  # The engines' errors share no base class of their own.
        raise ExportError(f"the {backend.name} backend cannot run {name}: {describe(cause)}") from cause


def check_graph(
    source: Source, plan: VariantPlan, model: ir.Model, images: Batch, tuning: Tuning | None = None
) -> Checked:
    model = described(as_branches(model), Classes(source.classes, source.class_ids), source.shape, source.activation)
    content, paths, error = to_bytes(model), source.path_input(plan), None
    check_for_target(plan.name, model, plan.target or CPU)
    sweep(len(content))
    try:
        onnx.checker.check_model(content, full_check=True)
        engine = CpuEngine(content, simulated=plan.target not in (None, CPU))
    except EdgeproofError:
        raise
    except Exception as cause:  # Neither library's errors share a base class of their own.
        raise ExportError(f"the {plan.name} graph does not load: {describe(cause)}") from cause
    if plan.precision == "fp32" and not (tuning and tuning.fine_tuned):
        error = source.error(plan, engine, images[:_PARITY_IMAGES])
        if not error <= TOLERANCE:
            raise ExportError(
                f"the {plan.name} graph differs from the original by {error:.2g}, and the limit is {TOLERANCE:g}"
            )
    if (target := plan.target) and target.records_probes and target.backend.deploys(target.name, plan.precision):
        engine, _ = own_or_simulated(plan.name, content, target.backend)  # Trying it later reports any fault.
    logits = engine.run(probe_images(source.shape), paths.first if paths else None)
    if not np.isfinite(logits).all():
        raise ExportError(f"the {plan.name} graph gives NaN or infinite logits")
    variant = Variant(
        sha256=sha256(content),
        precision=plan.precision,
        target=plan.target and plan.target.name,
        takes_path=paths is not None,
        steps=plan.steps,
        side=plan.side,
        width=plan.width,
        tuning=tuning,
        probe_logits=tuple(map(tuple, logits.tolist())),
    )
    return Checked(plan.name, content, variant, error)


def own_or_simulated(name: str, content: bytes, backend: type[Backend] | None) -> tuple[Engine, str | None]:
    """With the fault, if that backend does not take it. The file is kept, since a later release of the engine may."""
    try:
        return (open_on_target(name, content, backend) if backend else CpuEngine(content, simulated=True)), None
    except EdgeproofError as error:
        return CpuEngine(content, simulated=True), str(error)


def check_originals(source: Source, images: Batch) -> list[Checked]:
    """`reference` and `fp32`. The source keeps only its graph afterwards."""
    (reference, graph), (fp32, other) = ((plan, source.graph(plan)) for plan in ALWAYS)
    first = check_graph(source, reference, graph, images)
    second = replace(first, name=fp32.name) if other is graph else check_graph(source, fp32, other, images)
    source.release_original()
    sweep(len(first.content))
    return [first, second]


def write_bundle(
    out: Path, source: Source, graphs: Sequence[Checked], calibration: DataUse | None, *, force: bool
) -> None:
    files = {f"{graph.name}.onnx": graph.content for graph in graphs}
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
        class_ids=source.class_ids,
        activation=source.activation,
        paths=source.paths,
        provenance=provenance,
        variants={graph.name: graph.variant for graph in graphs},
    )
    files[MANIFEST_FILE] = manifest.model_dump_json(indent=2).encode()
    files |= _failures(out, manifest)
    check_destination(out, force=force)  # Again: something may have been put there in the meantime.
    write_folder(out, files)


def _failures(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """The FAILs in a bundle that is being replaced, for the files that come out the same: they fail still."""
    records = read_records(Bundle(folder, manifest), skip_damaged=True)  # Replacing is the way to be rid of those.
    return dict(record.as_file() for record in records if record.verdict == "fail")
