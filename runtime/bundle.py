"""Reading a bundle: every file is checked against the manifest before it is used."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .atomic import recover
from .engines import HERE, Backend, Engine, Logits, Machine, find_backend, named_backend
from .errors import EdgeproofError, InputError, RequirementError, check_downloaded, describe, reading
from .external import check_self_contained
from .manifest import Manifest, Variant
from .migrations import parse_versioned
from .paths import Paths
from .probes import TOLERANCE, logit_error, probe_images

__all__ = ["AUDITS_FOLDER", "FINGERPRINTS_FILE", "MANIFEST_FILE", "Bundle", "sha256"]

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
        recover(folder)
        if not folder.exists():
            raise InputError(f"{folder}: no such bundle")
        if not file.is_file():
            raise InputError(f"{folder} is not a bundle: `edgeproof export` writes a folder with {file.name}")
        with reading(file, "a bundle's manifest"):
            return cls(folder, parse_versioned(Manifest, file.read_bytes(), file))

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes that go with any list of the variants."""
        return tuple(f"{name} needs a newer edgeproof" for name in self.manifest.unknown_variants)

    def variant(self, name: str) -> Variant:
        if name in self.manifest.unknown_variants:
            raise RequirementError(f"{name} in {self.folder} needs a newer edgeproof: upgrade it")
        if name not in self.manifest.variants:
            missing = f"{self.folder} has no variant {name!r}; it has: {', '.join(self.manifest.variants)}"
            raise InputError("; ".join([missing, *self.notes]))
        return self.manifest.variants[name]

    def probabilities(self, logits: Logits) -> Logits:
        """Turn logits into the original model's probabilities. Those of a sigmoid need not add up to 1."""
        if self.manifest.activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def graph_file(self, name: str) -> Path:
        return self.folder / f"{name}.onnx"

    def read_graph(self, name: str) -> bytes:
        content = _read_checked(file := self.graph_file(name), self.variant(name).sha256)
        check_self_contained(file, content)
        return content

    def read_fingerprints(self) -> bytes:
        """Read the fingerprints of the images used in training and calibration."""
        return _read_checked(self.folder / FINGERPRINTS_FILE, self.manifest.provenance.fingerprints_sha256)

    def paths_of(self, name: str) -> Paths | None:
        """Give the paths that a variant draws from, if it takes one."""
        variant, paths = self.variant(name), self.manifest.paths
        return paths.on_grid(variant.steps) if paths and variant.takes_path else None

    def deployed_by(self, backend: type[Backend]) -> list[str]:
        return [name for name, each in self.manifest.variants.items() if backend.deploys(each.target, each.precision)]

    def left_out_by(self, backend: type[Backend]) -> tuple[str, ...]:
        """Name the variants that `deployed_by` leaves out."""
        others = [name for name in self.manifest.variants if name not in self.deployed_by(backend)]
        return (
            *self.notes,
            *[f"left out, since the {backend.name} backend does not deploy them: {', '.join(others)}"] * bool(others),
        )

    def backend_for(self, variants: Sequence[str], name: str | None, machine: Machine = HERE) -> type[Backend]:
        """Find the named backend, or else the first on the machine that deploys these variants (by default, any)."""
        made = [each for each in map(self.variant, variants or self.manifest.variants) if each.target]
        suited = (
            backend
            for backend in machine.backends.values()
            if (all if variants else any)(backend.deploys(each.target, each.precision) for each in made)
        )
        able = (each for each in suited if not each.obstacle())
        return named_backend(name, machine) or next(able, None) or find_backend(None, machine)

    def model_name(self, given: str | None) -> str:
        """Name the model for a URL or a repository: by default after its folder, with odd characters replaced."""
        if given is not None and not re.fullmatch(r"\w[\w.-]{0,99}", given, re.ASCII):
            raise InputError(
                f"a model's name is up to 100 letters, digits, dots, dashes and underscores, not {given!r}"
            )
        return (
            given or re.sub(r"[^\w.-]+", "-", self.folder.resolve().name, flags=re.ASCII).strip(".-")[:100] or "model"
        )

    def open_engine(
        self, name: str, backend: type[Backend], *, threads: int | None = None, save_memory: bool = False
    ) -> Engine:
        """Load a variant, and make sure that this engine gives the answers recorded at export."""
        variant = self.variant(name)
        if (simulated := not backend.deploys(variant.target, variant.precision)) and not backend.simulates:
            raise InputError(f"{name} is made for {variant.target}, and cannot run on {backend.name}")
        try:
            engine = backend(self.read_graph(name), threads=threads, save_memory=save_memory, simulated=simulated)
            self.check_probes(name, engine)
        except EdgeproofError:
            raise
        except Exception as error:  # The file matched its hash, so the fault may as well be the machine's.
            raise RequirementError(
                f"the {backend.name} backend cannot run {self.graph_file(name)}, or that is not the model that the "
                f"manifest describes: {describe(error)}"
            ) from error
        return engine

    def check_probes(self, name: str, engine: Engine) -> None:
        """Refuse an engine that misses the recorded probe logits, at each batch size that it sets up apart."""
        variant, paths, probes = self.variant(name), self.paths_of(name), probe_images(self.manifest.input)
        path = paths.first if paths else None
        sizes = [2**power for power in range(engine.max_batch.bit_length())] if engine.few_sizes else [len(probes)]
        picks = (np.arange(size) % len(probes) for size in sizes)
        error = max(logit_error(engine.run(probes[rows], path), np.array(variant.probe_logits)[rows]) for rows in picks)
        if error > TOLERANCE[variant.precision]:
            raise InputError(
                f"{self.graph_file(name)} gives wrong answers on the {engine.runs_on.backend} backend: "
                f"its probe logits are {error:.1%} off those recorded at export"
            )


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
