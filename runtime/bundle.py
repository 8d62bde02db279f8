"""Reading a bundle: every file is checked against the manifest before it is used."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .engines import Engine
from .errors import InputError, check_downloaded, reading
from .manifest import Manifest, Variant
from .probes import TOLERANCE, logit_error, probe_images
from .schema import parse_versioned

MANIFEST_FILE = "manifest.json"
FINGERPRINTS_FILE = "fingerprints.bin"
AUDITS_FOLDER = "audits"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Bundle":
        folder = Path(folder)
        file = folder / MANIFEST_FILE
        if not folder.exists():
            raise InputError(f"{folder}: no such bundle")
        if not file.is_file():
            raise InputError(f"{folder} is not a bundle: `edgeproof export` writes a folder with {file.name}")
        with reading(file, "a bundle's manifest"):
            return cls(folder, parse_versioned(Manifest, file.read_bytes(), file))

    def variant(self, name: str) -> Variant:
        if name not in self.manifest.variants:
            raise InputError(f"{self.folder} has no variant {name!r}; it has: {', '.join(self.manifest.variants)}")
        return self.manifest.variants[name]

    def graph_file(self, name: str) -> Path:
        return self.folder / f"{name}.onnx"

    def read_graph(self, name: str) -> bytes:
        return _read_checked(self.graph_file(name), self.variant(name).sha256)

    def read_fingerprints(self) -> bytes:
        """Fingerprints of the images used in training and calibration."""
        return _read_checked(self.folder / FINGERPRINTS_FILE, self.manifest.provenance.fingerprints_sha256)

    def open_engine(self, name: str, backend: type[Engine], *, threads: int | None = None) -> Engine:
        """Load a variant, and make sure that this engine gives the answers recorded at export."""
        variant, paths = self.variant(name), self.manifest.paths
        path = np.array(paths.masks[0], np.int64) if paths and variant.takes_path else None
        with reading(self.graph_file(name), "the model that the manifest describes"):
            engine = backend(self.read_graph(name), threads=threads)
            error = logit_error(engine.run(probe_images(self.manifest.input), path), variant.probe_logits)
        if error > TOLERANCE[variant.precision]:
            raise InputError(
                f"{self.graph_file(name)} gives wrong answers on the {backend.identity().backend} backend: "
                f"its probe logits are {error:.1%} off those recorded at export"
            )
        return engine


def _read_checked(file: Path, expected: str) -> bytes:
    with reading(file, "readable"):
        content = file.read_bytes()
    if sha256(content) != expected:
        check_downloaded(file, content)
        raise InputError(
            f"{file} is damaged or was changed after export: its {len(content):,} bytes do not match "
            f"the SHA-256 in {MANIFEST_FILE}"
        )
    return content
