"""edgeproof's graphs against a stock `torch.onnx.export`, on ONNX Runtime's CPU provider.

    python benchmarks/int8_cpu.py [--threads 2] [--batch 32] [--rounds 60]

Both paper presets. Each round times every contender once, so a noisy machine slows them alike; a speed-up is the
median of the rounds' ratios.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from paper_models import SHAPES, paper_bundle
from torch import Tensor, nn

from edgeproof.runtime import Bundle, load
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.images import to_batch
from edgeproof.train import load_checkpoint
from edgeproof.train.models import Apode


class OnePath(nn.Module):
    """APODE's own layers in a plain Euler loop on one path, as one would write it for `torch.onnx.export`."""

    def __init__(self, model: Apode, path: Sequence[int]) -> None:
        super().__init__()
        self.model, self.path = model, path

    def forward(self, images: Tensor) -> Tensor:
        z, h = self.model.stem(self.model.normalize(images)), 1 / len(self.path)
        for step, choice in enumerate(self.path):
            z = z + h * self.model.functions[choice](torch.tensor(step * h), z)
        return self.model.head(z)


def contenders(name: str, folder: Path, batch: int, threads: int) -> dict[str, Callable[[], np.ndarray]]:
    checkpoint, bundle, pixels = paper_bundle(name, folder, max(batch, 160))
    images = to_batch(pixels[:batch])
    model, paths = load_checkpoint(checkpoint).model, Bundle.open(bundle).manifest.paths
    torch.onnx.export(
        OnePath(model, paths.masks[0]).eval() if paths else model,
        (torch.from_numpy(to_batch(pixels[:2])),),
        folder / "stock.onnx",
        input_names=["images"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise its idle workers would spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    stock = onnxruntime.InferenceSession(folder / "stock.onnx", options, providers=["CPUExecutionProvider"])

    runs = {"stock": lambda: stock.run(None, {"images": images})[0]}
    for variant in ("fp32", "int8-cpu"):
        runs[variant] = partial(load(bundle, variant=variant, backend="cpu", threads=threads).engine.run, images)
    np.testing.assert_allclose(runs["fp32"](), runs["stock"](), atol=1e-3)
    return runs


def race(runs: dict[str, Callable[[], np.ndarray]], rounds: int) -> dict[str, list[float]]:
    warm_up = 3
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(warm_up + rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: values[warm_up:] for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    engine = CpuEngine.identity()
    print(f"{engine.processor}, ONNX Runtime {engine.version}, {options.threads} threads, batch {options.batch}")
    for name in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            times = race(contenders(name, Path(folder), options.batch, options.threads), options.rounds)
        for contender, values in times.items():
            low, middle, high = statistics.quantiles(np.divide(times["stock"], values), n=4)
            print(
                f"{name:9} {contender:9} {statistics.median(values):8.2f} ms  "
                f"{middle:.2f} times stock (quartiles {low:.2f} to {high:.2f})"
            )


if __name__ == "__main__":
    main()
