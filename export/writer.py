"""Checking each graph, and writing them as a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ..graph import ModelFile, as_branches, sweep
from ..runtime.atomic import write_folder
from ..runtime.bundle import FINGERPRINTS_FILE, MANIFEST_FILE, Bundle, sha256
from ..runtime.engines import Backend, CpuEngine, Engine
from ..runtime.errors import REFUSALS, ExportError, describe
from ..runtime.images import Batch
from ..runtime.manifest import Manifest, Provenance, Tuning, Variant
from ..runtime.probes import probe_images
from ..runtime.records import read_records
from ..runtime.schema import DataUse
from ..runtime.terms import BundleTerms
from .destination import check_destination
from .sources import Source
from .targets import CPU, Target
from .variants import ALWAYS, TOLERANCE, VariantPlan

_PARITY_IMAGES = 16


@dataclass(frozen=True)
class CheckedGraph:
    file: ModelFile
    variant: Variant
    error: float | None
    """The largest difference from the original's answers. Only FP32 graphs are held to it."""


def check_for_target(name: str, model: ir.Model, target: Target) -> None:
    if problems := target.problems(model):
        raise ExportError(f"{target.title} cannot run {name}: {problems[0]} (--target {CPU.name} leaves it out)")


def check_graph(
    source: Source, plan: VariantPlan, model: ir.Model, images: Batch, tuning: Tuning | None = None
) -> CheckedGraph:
    check_for_target(plan.name, as_branches(model), plan.target or CPU)
    file, error = source.file(plan, model), None
    sweep(len(file.content))
    try:
        onnx.checker.check_model(file.content, full_check=True)
    except Exception as cause:  # Its errors share no base class of their own.
        raise ExportError(f"the {plan.name} graph does not load: {describe(cause)}") from cause
    engine = file.open(CpuEngine)
    if plan.precision == "fp32" and not (tuning and tuning.fine_tuned):
        error = source.error(plan, engine, images[:_PARITY_IMAGES])
        if not error <= TOLERANCE:
            raise ExportError(
                f"the {plan.name} graph differs from the original by {error:.2g}, and the limit is {TOLERANCE:g}"
            )
    if (target := plan.target) and target.records_probes and target.backend.deploys(target.name, plan.precision):
        engine, _ = own_or_simulated(file, target.backend)  # Trying it later reports any fault.
    logits = engine.run(probe_images(source.shape), file.paths.first if file.paths else None)
    if not np.isfinite(logits).all():
        raise ExportError(f"the {plan.name} graph gives NaN or infinite logits")
    variant = Variant(
        sha256=file.sha256,
        precision=plan.precision,
        target=file.target,
        takes_path=file.paths is not None,
        steps=plan.steps,
        side=plan.side,
        width=plan.width,
        tuning=tuning,
        probe_logits=tuple(map(tuple, logits.tolist())),
    )
    return CheckedGraph(file, variant, error)


def own_or_simulated(file: ModelFile, backend: type[Backend]) -> tuple[Engine, str | None]:
    """Open a file on a backend, or else on the CPU and with the fault. A later release of the engine may take it."""
    try:
        return file.open(backend), None
    except REFUSALS as error:
        return file.open(CpuEngine), str(error)


def check_originals(source: Source, images: Batch) -> list[CheckedGraph]:
    """Check `reference` and `fp32`. The source keeps only its graph afterwards."""
    (reference, graph), (fp32, other) = ((plan, source.graph(plan)) for plan in ALWAYS)
    first = check_graph(source, reference, graph, images)
    copy = replace(first, file=replace(first.file, name=fp32.name))
    second = copy if other is graph else check_graph(source, fp32, other, images)
    source.release_original()
    sweep(len(first.file.content))
    return [first, second]


def write_bundle(
    out: Path,
    source: Source,
    graphs: Sequence[CheckedGraph],
    calibration: DataUse | None,
    terms: BundleTerms | None,
    *,
    force: bool,
    fp32_is_last_resort: bool = False,
) -> None:
    files = {f"{graph.file.name}.{graph.file.format}": graph.file.content for graph in graphs}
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
        terms=terms,
        fp32_is_last_resort=fp32_is_last_resort,
        variants={graph.file.name: graph.variant for graph in graphs},
    )
    files[MANIFEST_FILE] = manifest.model_dump_json(indent=2).encode()
    files |= _failures(out, manifest)
    check_destination(out, force=force)  # Again: something may have been put there in the meantime.
    write_folder(out, files)


def _failures(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """Carry over the FAILs of a bundle that is being replaced, for the files that come out the same."""
    records = read_records(Bundle(folder, manifest), skip_damaged=True)  # Replacing is the way to be rid of those.
    changes = {"sets_terms": False}  # The terms of a `ship` are those of its bundle.
    return dict(record.model_copy(update=changes).as_file() for record in records if record.verdict == "fail")
