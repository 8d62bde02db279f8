"""The models on which quantizers are compared, each as a stock ONNX file with images to calibrate and to test on."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from peers import plain_module, stock_export
from PIL import Image

from edgeproof.datasets import load_dataset
from edgeproof.export import export
from edgeproof.runtime import Bundle, InputShape
from edgeproof.runtime.images import to_batch
from edgeproof.train import load_checkpoint

CALIBRATION_IMAGES = 128
HUB = {
    "resnet18": "resnet18.a1_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
}
CHECKPOINTS = {
    "dcc-ecnn": ("dcc-ecnn-cifar10-robust", "cifar10"),
    "dcc-ecnn-plain": ("dcc-ecnn-cifar10", "cifar10"),
    "apode": ("apode-mnist-robust", "mnist"),
}
NAMES = (*HUB, "resnet8", "dcc-ecnn", "apode")


@dataclass(frozen=True)
class Case:
    source: Path
    """What edgeproof is given."""
    stock: Path
    """What the peers are given. It takes NCHW images in [0, 1], and gives logits."""
    data: Path
    """A data set whose training split is the calibration images."""
    calibration: np.ndarray
    images: np.ndarray
    labels: np.ndarray


def prepare(name: str, inputs: Path, folder: Path, count: int) -> Case:
    """`inputs` holds `data/` and `models/`. What `folder` already has is used again."""
    folder.mkdir(parents=True, exist_ok=True)
    source = stock = folder / "stock.onnx"
    if name in CHECKPOINTS:
        source = Path(__file__).parents[1] / "checkpoints" / f"{CHECKPOINTS[name][0]}.safetensors"
    if name in HUB:
        pixels, labels = _photos(inputs / "data/photos1000", count)
    else:
        dataset = load_dataset(inputs / "data" / (CHECKPOINTS[name][1] if name in CHECKPOINTS else "cifar10"))
        shape = load_checkpoint(source).info.input if source != stock else InputShape(channels=3, height=32, width=32)
        splits = dataset.train[:CALIBRATION_IMAGES], dataset.test[-4 * count :]
        pixels = np.concatenate([split.pixels(shape) for split in splits])
        labels = np.concatenate([split.labels for split in splits])
    images = to_batch(pixels)
    if not stock.exists():
        _write_stock(name, source, inputs, stock, images)
    for split, rows in {"train": range(CALIBRATION_IMAGES), "test": range(CALIBRATION_IMAGES, 256)}.items():
        for row in rows:
            (file := folder / "data" / split / f"class {row % 2}" / f"{row}.png").parent.mkdir(
                exist_ok=True, parents=True
            )
            if not file.exists():
                Image.fromarray(pixels[row].squeeze()).save(file)
    calibration, test = np.split(images, [CALIBRATION_IMAGES])
    return Case(source, stock, folder / "data", calibration, test, labels[CALIBRATION_IMAGES:])


def _photos(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first ones to calibrate on, and the last `count`."""
    with (folder / "labels.csv").open() as table:
        rows = list(csv.DictReader(table))
    rows = rows[:CALIBRATION_IMAGES] + rows[CALIBRATION_IMAGES:][-count:]
    pixels = [np.asarray(Image.open(folder / row["file"]).convert("RGB"))[16:240, 16:240] for row in rows]
    return np.stack(pixels), np.array([int(row["label"]) for row in rows])


class _Normalised(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.mean, self.std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model((images - self.mean) / self.std)


def hub_model(name: str, **options: int) -> torch.nn.Module:
    """It takes images in [0, 1]."""
    for operator in ("nms", "qnms"):  # Beside a CPU-only torch, torchvision lacks these and would not import.
        with suppress(RuntimeError):
            torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou) -> Tensor")
    import timm

    return _Normalised(timm.create_model(HUB[name], pretrained=True, **options))


def _write_stock(name: str, source: Path, inputs: Path, stock: Path, images: np.ndarray) -> None:
    if name in HUB:
        stock_export(hub_model(name).eval(), images, stock)
    elif name in CHECKPOINTS:
        paths = Bundle.open(export(source, out=stock.with_name("float"), precisions=["fp32"]).bundle).manifest.paths
        stock_export(plain_module(load_checkpoint(source).model, paths.masks[0] if paths else ()), images, stock)
    else:  # Its file takes NHWC bytes and ends in a softmax, which would hide the error in the logits.
        original = inputs / "models/resnet8-float.onnx"
        bundle = export(original, out=stock.with_name("float"), precisions=["fp32"], std=[1 / 255]).bundle
        stock.write_bytes((bundle / "fp32.onnx").read_bytes())
