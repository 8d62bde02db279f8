"""A `standard` audit against pyautoattack's standard run: the same model, the same images, one after the other.

    python benchmarks/autoattack.py path/to/cifar10 [--eps 8/255] [--samples 1000] [--cache model.safetensors]

The model is a small adversarially trained CNN. The audit sees only its ONNX file, and has no second model to borrow
examples from. Its time includes loading, the trial and the evidence file.
"""

import argparse
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from pyautoattack import AutoAttack
from robust_cnn import robust_cnn

from edgeproof.audit import audit
from edgeproof.datasets import load_dataset
from edgeproof.runtime.images import to_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--eps", type=Fraction, default="8/255")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    dataset, eps = load_dataset(options.data), float(options.eps)
    model, test = robust_cnn(dataset, eps, options.epochs, options.cache), dataset.test[: options.samples]
    images, labels = torch.from_numpy(to_batch(test.items)), torch.tensor(test.labels)

    with tempfile.TemporaryDirectory() as name:
        file, data, out = (Path(name) / part for part in ("model.onnx", "data.npz", "out"))
        torch.onnx.export(model, (images[:2],), file, dynamic_shapes=({0: "batch"},), verbose=False)
        np.savez(data, images=test.items, labels=test.labels)
        start = time.perf_counter()
        ours = audit(file, data=data, eps=eps, samples=options.samples, checks=["clean", "adversarial"], out=out)
        our_time = time.perf_counter() - start
    print(f"{ours.engine.processor}, {ours.samples} images, eps {eps:.4f}, clean {ours.reference.clean:.1%}")
    print(f"edgeproof standard    {ours.reference.robust:.1%} robust in {our_time:.1f} s", flush=True)

    start = time.perf_counter()
    examples, _ = AutoAttack(model, eps=eps, seed=0).run_standard_evaluation(images, labels)
    their_time, theirs = time.perf_counter() - start, (model(examples).argmax(dim=1) == labels).float().mean()
    print(f"pyautoattack standard {theirs:.1%} robust in {their_time:.1f} s")
    print(f"{100 * (ours.reference.robust - theirs):+.1f} points in {our_time / their_time:.3f} of the time")


if __name__ == "__main__":
    main()
