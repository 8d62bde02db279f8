"""The whole chain on the packaged sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from PIL import Image

from ..datasets import SAMPLE, load_dataset
from ..export import ShipResult, ship
from ..runtime import Prediction, load
from ..runtime.engines import CpuEngine
from ..runtime.progress import Progress, silent
from ..train import Augmentation, train

# A run this short does not overfit, so DCC-ECNN's augmentation would only slow its learning.
EPOCHS_AND_AUGMENTATION: dict[str, tuple[int, Augmentation]] = {"apode": (6, "noise"), "dcc-ecnn": (4, "none")}
AUDITED_IMAGES = 500
_SEARCH_MINUTES = 2
_MAX_DROP = 5
"""So few images could seldom show that a variant is within the usual 2 points."""
_CLASSIFIED_IMAGES = 4


@dataclass(frozen=True)
class DemoResult:
    shipped: ShipResult
    files: list[Path]
    predictions: list[Prediction]


def new_run_folder(out: Path) -> Path:
    """Make a folder of its own for each run, so that a second one overwrites nothing."""
    CpuEngine.identity()  # Without ONNX Runtime, stop before training and not after it.
    out.mkdir(parents=True, exist_ok=True)
    folder = next(path for number in count(1) if not (path := out / f"run-{number}").exists())
    folder.mkdir()
    return folder


def demo_model(model: str, folder: Path, *, progress: Progress = silent) -> DemoResult:
    """Train, ship, and classify a few test images with the variant that was shipped."""
    epochs, augmentation = EPOCHS_AND_AUGMENTATION[model]
    checkpoint, bundle = folder / f"{model}.safetensors", folder / model
    train(model, data=SAMPLE, out=checkpoint, epochs=epochs, augmentation=augmentation, progress=progress)
    shipped = ship(
        checkpoint,
        data=SAMPLE,
        out=bundle,
        target="cpu",
        minutes=_SEARCH_MINUTES,
        samples=AUDITED_IMAGES,
        max_drop=_MAX_DROP,
        effort="quick",
        report=folder / f"{model}-report",
        progress=progress,
    )
    files = list(_save_test_images(folder / "images"))
    return DemoResult(shipped, files, load(bundle, variant=shipped.variant, backend="cpu").predict(files))


def _save_test_images(folder: Path) -> Iterator[Path]:
    """Named after their true classes."""
    dataset = load_dataset(SAMPLE)
    test = dataset.audit_split(dataset.classes)[:_CLASSIFIED_IMAGES]
    folder.mkdir(exist_ok=True)
    for index, (pixels, label) in enumerate(zip(test.items, test.labels, strict=True)):
        file = folder / f"{index}-{dataset.classes[label].lower().replace(' ', '-')}.png"
        Image.fromarray(pixels[..., 0]).save(file)
        yield file
