"""Checking each graph, and writing them as a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from ..runtime.atomic import write_folder
from ..runtime.bundle import FINGERPRINTS_FILE, MANIFEST_FILE, Bundle, sha256
from ..runtime.engines import CpuEngine
from ..runtime.errors import EdgeproofError, describe
from ..runtime.images import Batch
from ..runtime.manifest import Manifest, Provenance, Tuning, Variant
from ..runtime.probes import probe_images
from ..runtime.records import read_records
from ..runtime.schema import DataUse
from .destination import check_destination
from .graph import Graph
from .lint import lint_for_tensorrt
from .parity import ExportError
from .serialize import to_onnx
from .sources import Source
from .variants import Plan

_PARITY_IMAGES = 16


@dataclass(frozen=True)
class Checked:
    name: str
    content: bytes
    variant: Variant
    error: float | None
    """The largest difference from the original's answers. Only FP32 graphs are held to it."""


def check_for_tensorrt(name: str, proto: onnx.ModelProto) -> None:
    if problems := lint_for_tensorrt(proto):
        raise ExportError(f"TensorRT cannot run {name}: {problems[0]} (--target cpu leaves it out)")


def check_graph(source: Source, plan: Plan, graph: Graph, images: Batch, tuning: Tuning | None = None) -> Checked:
    proto = to_onnx(graph)
    if plan.target == "tensorrt":
        check_for_tensorrt(plan.name, proto)
    content = proto.SerializeToString()
    try:
        onnx.checker.check_model(content, full_check=True)
        engine = CpuEngine(content)
    except EdgeproofError:
        raise
    except Exception as cause:  # Neither library's errors share a base class of their own.
        raise ExportError(f"the {plan.name} graph does not load: {describe(cause)}") from cause
    error = source.check(plan, engine, images[:_PARITY_IMAGES]) if plan.precision == "fp32" else None
    logits = engine.run(probe_images(source.shape), graph.paths.first if graph.paths else None)
    if not np.isfinite(logits).all():
        raise ExportError(f"the {plan.name} graph gives NaN or infinite logits")
    variant = Variant(
        sha256=sha256(content),
        precision=plan.precision,
        target=plan.target,
        takes_path=graph.paths is not None,
        steps=plan.steps,
        tuning=tuning,
        probe_logits=tuple(map(tuple, logits.tolist())),
    )
    return Checked(plan.name, content, variant, error)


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
