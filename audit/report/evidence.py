"""`evidence.npz`: the audited images, each one's strongest example for each model, and what repeats the run."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ...runtime.atomic import replacing
from ...runtime.evidence import as_batches, logits_name, rows_at_once
from ...runtime.images import Batch
from ...runtime.manifest import FP32
from ...runtime.sameness import responses
from ...runtime.schema import InputShape
from ...runtime.terms import ON_LABELS
from ..checks import Results
from ..journal import Journal
from ..models.lineup import Lineup
from ..result import AuditResult

EVIDENCE_FILE = "evidence.npz"


def write_evidence(
    path: Path, result: AuditResult, results: Sequence[Results], journal: Journal, lineup: Lineup
) -> None:
    """Write the evidence. Images are written a chunk at a time, so that memory does not grow with the sample."""
    facts = {
        "format_version": result.format_version,
        "audit": result.model_dump_json(),
        "seed": result.seed,
        "models": [model.name for model in result.models],
        "indices": journal.indices(),
        "labels": results[0].labels,
        "clean": np.stack([own["clean"].scores for own in results], axis=1),
    }
    rows: dict[str, Iterable[NDArray[Any]]] = {"images": journal.images()}
    for check, prefix in {"adversarial": "", f"adversarial{ON_LABELS}": "label_"}.items():
        if check in results[0].checks:
            facts[f"{prefix}robust"] = np.stack([own[check].scores for own in results], axis=1)
            facts[f"{prefix}found_by"] = np.stack([own[check].found_by for own in results], axis=1)
            rows[f"{prefix}examples"] = journal.examples(check)
    for column, row in enumerate(result.candidates, 1):
        if lineup.name and row.verdict == "pass" and row.name != FP32:  # A bundle serves `fp32` without one.
            model = lineup.models[column]
            pieces = _pieces(journal, lineup.shape, column if "examples" in rows else None)
            rows[logits_name(row.name)] = responses(model.engine, model.paths, lineup.shape, pieces)
    if result.terms.multi_label:
        facts["decisions"] = results[0][f"clean{ON_LABELS}"].answers.astype(np.uint8)
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, fact in facts.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.array(fact))
        for name, parts in rows.items():
            _write_rows(archive, name, result.samples, parts)


def _pieces(journal: Journal, shape: InputShape, column: int | None) -> Iterator[list[Batch]]:
    """Read the images with one model's examples, in the very batches in which a replay will."""
    examples = () if column is None else [(part[:, [column]] for part in journal.examples("adversarial"))]
    rows = zip(*map(chain.from_iterable, (journal.images(), *examples)), strict=True)
    while piece := list(islice(rows, rows_at_once(shape))):
        yield as_batches(shape, *map(np.stack, zip(*piece, strict=True)))


def _write_rows(archive: zipfile.ZipFile, name: str, count: int, parts: Iterable[NDArray[Any]]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        for number, part in enumerate(parts):
            if not number:
                header = {"descr": npy.dtype_to_descr(part.dtype), "fortran_order": False}
                npy.write_array_header_1_0(member, header | {"shape": (count, *part.shape[1:])})
            member.write(part.tobytes())
