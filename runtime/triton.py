"""One of a bundle's variants as a model in a Triton repository."""

import os
from dataclasses import dataclass
from pathlib import Path

from .atomic import recover, write_folder
from .bundle import Bundle
from .engines import BACKENDS, CpuEngine
from .errors import InputError
from .manifest import Manifest, Variant
from .records import choose_variant
from .words import printable

__all__ = ["write_triton"]

_MAX_BATCH = 32


@dataclass(frozen=True)
class TritonResult:
    model: Path
    variant: str


def write_triton(
    bundle: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    name: str | None = None,
    variant: str | None = None,
    force: bool = False,
) -> TritonResult:
    """Add a variant to a Triton repository as `out/name`, and leave the repository's other models alone.

    No audit was made on Triton's engines, so the default variant is the one that needs none.
    """
    opened = Bundle.open(bundle)
    name, variant = opened.model_name(name), variant or choose_variant(opened, None).variant
    if opened.paths_of(variant):
        raise InputError(
            f"{variant} needs a secret random path for each call, which Triton cannot draw: pick a --variant"
        )
    files = {
        "config.pbtxt": _config(name, opened.manifest, opened.variant(variant)).encode(),
        "labels.txt": "".join(f"{printable(label)}\n" for label in opened.manifest.classes).encode(),
        "1/model.onnx": opened.read_graph(variant),
    }
    folder = Path(out) / name
    recover(folder)
    if folder.exists():
        held = {entry.relative_to(folder).as_posix() for entry in folder.rglob("*")}
        if not folder.is_dir() or held - {*files, "1"}:
            raise InputError(f"{folder} holds files that edgeproof did not write: choose another --name or --out")
        if not force:
            raise InputError(f"{folder} exists: choose another --name, or replace it with --force")
    write_folder(folder, files)
    return TritonResult(folder, variant)


def _config(name: str, manifest: Manifest, variant: Variant) -> str:
    batch = [manifest.batch] if manifest.batch else []
    lines = [
        f'name: "{name}"',
        f'backend: "{BACKENDS[variant.target or CpuEngine.name].triton_backend}"',
        f"max_batch_size: {0 if batch else _MAX_BATCH}",
        f'input {{ name: "images" data_type: TYPE_FP32 dims: {[*batch, *manifest.input.chw]} }}',
        f'output {{ name: "logits" data_type: TYPE_FP32 dims: {[*batch, len(manifest.classes)]} '
        f'label_filename: "labels.txt" }}',
    ]
    if not batch:
        lines.append("dynamic_batching { }")
    if variant.target:
        largest = None if batch else (_MAX_BATCH, *manifest.input.chw)
        lines += BACKENDS[variant.target].triton_settings(variant.precision, largest)
    return "\n".join(lines) + "\n"
