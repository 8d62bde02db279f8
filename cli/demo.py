"""The whole chain on the packaged sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from PIL import Image

from ..audit import AuditResult, audit
from ..audit.run import REPORT_FILE
from ..datasets import SAMPLE, load_dataset
from ..export import export
from ..runtime import Prediction, load
from ..runtime.engines import CpuEngine
from ..runtime.progress import Progress, silent
from ..train import train
from ..train.recipes import Augmentation

# A run this short does not overfit, so DCC-ECNN's augmentation would only slow its learning.
EPOCHS_AND_AUGMENTATION: dict[str, tuple[int, Augmentation]] = {"apode": (6, "noise"), "dcc-ecnn": (4, "none")}
AUDITED_IMAGES = 500
_CLASSIFIED_IMAGES = 4


@dataclass(frozen=True)
class DemoResult:
    model: str
    bundle: Path
    audit: AuditResult
    report: Path
    files: list[Path]
    predictions: list[Prediction]


def new_run_folder(out: Path) -> Path:
    """Each run gets a folder of its own, so that a second one overwrites nothing."""
    CpuEngine.identity()  # Without ONNX Runtime, stop before training and not after it.
    out.mkdir(parents=True, exist_ok=True)
    folder = next(path for number in count(1) if not (path := out / f"run-{number}").exists())
    folder.mkdir()
    return folder


def demo_model(model: str, folder: Path, *, progress: Progress = silent) -> DemoResult:
    """Train, export, audit, and classify a few test images with the INT8 variant."""
    epochs, augmentation = EPOCHS_AND_AUGMENTATION[model]
    checkpoint, bundle, audited = folder / f"{model}.safetensors", folder / model, folder / f"{model}-audit"
    train(model, data=SAMPLE, out=checkpoint, epochs=epochs, augmentation=augmentation, progress=progress)
    export(checkpoint, out=bundle, data=SAMPLE, progress=progress)
    result = audit(
        bundle,
        data=SAMPLE,
        samples=AUDITED_IMAGES,
        effort="quick",
        backend="cpu",
        out=audited,
        progress=progress,
    )
    files = list(_save_test_images(folder / "images"))
    return DemoResult(
        model,
        bundle,
        result,
        audited / REPORT_FILE,
        files,
        load(bundle, variant="int8-cpu", backend="cpu").predict(files),
    )


def _save_test_images(folder: Path) -> Iterator[Path]:
    """Named after their true classes."""
    dataset = load_dataset(SAMPLE)
    test = dataset.audit_split(dataset.classes)[:_CLASSIFIED_IMAGES]
    folder.mkdir(exist_ok=True)
    for index, (pixels, label) in enumerate(zip(test.items, test.labels, strict=True)):
        file = folder / f"{index}-{dataset.classes[label].lower().replace(' ', '-')}.png"
        Image.fromarray(pixels[..., 0]).save(file)
        yield file
