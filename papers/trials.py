"""Training one run and measuring it. Each result is kept in the run's folder, so that nothing is done twice."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgeproof.audit.attacks.gradients import ARC_MEMBERS
from edgeproof.audit.models.lineup import Lineup, bundle_lineup
from edgeproof.audit.models.model import ModelUnderTest
from edgeproof.audit.options import check_options
from edgeproof.audit.run import Audit
from edgeproof.audit.sampling import Chunk, Sampler
from edgeproof.cli.terminal import progress_display, remark
from edgeproof.datasets import Classes, Dataset, load_dataset
from edgeproof.export import export
from edgeproof.export.sources.checkpoint import why_not_exportable
from edgeproof.graph import exact_arithmetic, twin_batch
from edgeproof.perturb import Threat, arc, fgsm, gaussian_noise, paper_pgd
from edgeproof.perturb.corruptions import CORRUPTIONS, GROUPS
from edgeproof.runtime import Bundle, InputError
from edgeproof.runtime.atomic import write_file
from edgeproof.runtime.manifest import FP32, REFERENCE
from edgeproof.train import Checkpoint, load_checkpoint, train

from .in_torch import model_in_torch
from .scales import Run

Results = dict[str, Any]
"""By model: `reference` is the model as trained, and `fp32` is one fixed path of a model that draws them."""

_ATTACKS = {"FGSM": fgsm, "PGD": paper_pgd}


class Trial:
    def __init__(self, run: Run, out: Path, data_folder: Path | None = None) -> None:
        self.run, self._folder = run, out / Path(run.data).name / run.name
        local = data_folder / run.data if data_folder else None
        self._data = local if local and local.exists() else run.data
        described, file = json.dumps(asdict(run)), self._folder / "run.json"
        if not file.exists():
            write_file(file, described.encode())
        elif file.read_text() != described:
            raise InputError(f"{self._folder} holds a run of another scale: choose another --out")

    def training(self) -> dict[str, Any]:
        """Its size and its time."""

        def work() -> Results:
            with progress_display() as progress:
                options = {"data": self._data, "out": self._folder / "model.safetensors", "seed": self.run.seed}
                result = train(self.run.model, **options, **self.run.options, force=True, progress=progress)
            return {"parameters": result.parameters, "seconds": result.seconds}

        return self._kept("training", work)

    def clean(self, images: int | None = None) -> Results:
        return self._scored(f"clean-{images or self.run.images}", lambda model, images, labels: images, images)

    def noise(self, sigma: float) -> Results:
        generator = torch.Generator().manual_seed(0)
        return self._scored(f"noise-{sigma:.4f}", lambda _, x, __: gaussian_noise(x, sigma, generator=generator))

    def attack(self, name: str, eps: float) -> Results:
        """As in the papers: a random model's gradient comes from one draw."""
        attack = partial(_ATTACKS[name], threat=Threat(eps))
        return self._scored(f"{name}-{eps:.4f}", lambda model, x, y: attack(model.differentiable(), x, y))

    def arc(self, eps: float, images: int) -> Results:
        def attack(model: ModelUnderTest, images: Tensor, labels: Tensor) -> Tensor:
            if (known := self._checkpoint.model.member_paths) is not None:
                members = [partial(self._checkpoint.model, path=path) for path in known.tolist()]
            else:
                members = list(map(model.differentiable, model.draw_paths(ARC_MEMBERS)))
            return arc([(1 / len(members), member) for member in members], images, labels, Threat(eps))

        return self._scored(f"ARC-{eps:.4f}-{images}", attack, images, reference_only=True)

    def audit(self, eps: float) -> Results:
        """The `standard` audit's scores, and under "doubts" its signs that the attack faltered."""

        def work() -> Results:
            audited = self._audit(eps=eps, checks=["adversarial"])
            models = audited.run().models
            scores = {
                m.name: own["adversarial"].scores.tolist() for m, own in zip(models, audited.results, strict=True)
            }
            return scores | {"doubts": [doubt for model in models for doubt in model.doubts]}

        return self._kept(f"audit-{eps:.4f}", work)

    def corruptions(self, cifar10_c: Path | None) -> Results:
        """Each image's error rate over all five severities of each group's corruptions, and of all 15."""

        def work() -> Results:
            (audited := self._audit(cifar10_c, checks=["corruption"], effort="full")).run()
            errors = 1 - audited.results[0]["corruption"].cells.mean(axis=2, dtype=np.float64)
            groups = {group: [CORRUPTIONS.index(name) for name in names] for group, names in GROUPS.items()}
            return {group: errors[:, at].mean(axis=1).tolist() for group, at in (groups | {"all": slice(None)}).items()}

        return self._kept("cifar10-c" if cifar10_c else "corruptions", work)

    def _kept(self, name: str, work: Callable[[], Results]) -> Results:
        file = self._folder / f"{name}.json"
        if not file.exists():
            remark(f"{self.run.data}, {self.run.name}: {name}")
            write_file(file, json.dumps(work()).encode())
        return json.loads(file.read_bytes())

    @exact_arithmetic()
    def _scored(
        self,
        name: str,
        change: Callable[[ModelUnderTest, Tensor, Tensor], Tensor],
        images: int | None = None,
        *,
        reference_only: bool = False,
    ) -> Results:
        """Each image's score once `change` has been made to it. A random model meets fresh draws."""

        def work() -> Results:
            chunk, results = self._chunk(images or self.run.images), {}
            for model in self._lineup().models[: 1 if reference_only else None]:
                model = model.seeded([self.run.seed, *name.encode()])
                parts = (part.to(model.device).split(twin_batch(chunk.shape)) for part in (chunk.images, chunk.labels))
                changed = torch.cat([change(model, *part).cpu() for part in zip(*parts, strict=True)])
                results[model.name] = model.score(changed, chunk.labels).tolist()
            return results

        return self._kept(name, work)

    def _audit(self, cifar10_c: Path | None = None, **terms: Any) -> Audit:
        options = check_options(samples=self.run.images, **terms)
        return Audit(self._lineup(), self._dataset, options, cifar10_c)

    def _chunk(self, count: int) -> Chunk:
        """The images that the audit takes, in its order."""
        info, seen = self._checkpoint.info, self._checkpoint.fingerprints
        return Sampler(self._dataset.audit_split(info.classes), info.input, seen, 0).take(count)

    def _lineup(self) -> Lineup:
        """Made afresh for each measurement, so that a resumed run draws what an unbroken one would."""
        checkpoint, folder = self._checkpoint, self._folder / "bundle"
        if why_not_exportable(checkpoint.info.model):
            info = checkpoint.info
            return Lineup([model_in_torch(checkpoint)], info.input, Classes(info.classes), checkpoint.fingerprints)
        if not folder.exists():
            export(self._folder / "model.safetensors", out=folder, precisions=["fp32"], path_seed=self.run.seed)
        lineup = bundle_lineup(bundle := Bundle.open(folder), [FP32], None)
        return lineup if bundle.paths_of(REFERENCE) else replace(lineup, models=lineup.models[:1])

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        self.training()
        return load_checkpoint(self._folder / "model.safetensors")

    @property
    def _dataset(self) -> Dataset:
        return _load(self._data).with_test_split(self.run.seed)


_load = lru_cache(maxsize=1)(load_dataset)
