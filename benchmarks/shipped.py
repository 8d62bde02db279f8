"""What `edgeproof ship` made of a model, beside what the peers make of it, at batch 1 and 32.

    python benchmarks/shipped.py MODEL DATA BUNDLE [--audit SAMPLES] [--max-drop 3]

`MODEL` is a checkpoint, or an ONNX file that takes NCHW images in [0, 1]. Each peer counts with its fastest form.
With `--audit`, our file and one of each INT8 peer are audited, each on its own engine.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
from peers import by_quantize_static, engine_peers, nncf, plain_module, stock_export
from real_models import CALIBRATION_IMAGES
from speed import BATCHES, race

from edgeproof.audit import audit
from edgeproof.datasets import load_dataset
from edgeproof.runtime import Bundle, Classifier, load
from edgeproof.runtime.images import to_batch
from edgeproof.runtime.words import percent
from edgeproof.train import load_checkpoint


def audit_all(stock: Path, images: np.ndarray, ours: Classifier, options: argparse.Namespace) -> None:
    """Against the same float file. NNCF is given that ONNX file here, since its OpenVINO files cannot be audited."""
    calibration, bundle = nncf.Dataset(images[:, None], lambda image: {"images": image}), Bundle.open(options.bundle)
    by_nncf = nncf.quantize(onnx.load(stock), calibration, preset=nncf.QuantizationPreset.MIXED)
    onnx.save(by_nncf, stock.with_name("nncf.onnx"))
    files = {
        bundle.graph_file(ours.variant): ours.engine.runs_on.backend,
        stock.with_name("nncf.onnx"): "openvino",
        next(by_quantize_static(stock, images)): "cpu",
    }
    eps = bundle.manifest.provenance.adversarial_eps
    terms = {"data": options.data, "eps": eps, "samples": options.audit, "max_drop": options.max_drop}
    for file, backend in files.items():
        result = audit(file, reference=stock, backend=backend, classes=ours.classes, **terms)
        for row in result.models:
            print(f"{row.name:32}", *map(percent, (row.clean, row.corrupted, row.robust)))
        (found,) = result.candidates
        drops = ", ".join(f"{check} {drop.in_points}" for check, drop in found.drops.items())
        print(
            f"{file.name} on {backend}: {found.verdict.upper()}; drops: {drops}", *found.reasons, sep="\n", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "data", "bundle"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--audit", type=int, metavar="SAMPLES")
    parser.add_argument("--max-drop", type=float, default=2)
    parser.add_argument("--keep", type=Path, help="a folder for the peers' files, which are used again")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21, help="with 0, nothing is timed")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    manifest, train = Bundle.open(options.bundle).manifest, load_dataset(options.data).train
    images = to_batch(train[train.order(0)[:CALIBRATION_IMAGES]].pixels(manifest.input))
    with tempfile.TemporaryDirectory() as temporary:
        (stock := (options.keep or Path(temporary)) / "stock.onnx").parent.mkdir(exist_ok=True)
        if options.model.suffix == ".onnx":
            stock.write_bytes(options.model.read_bytes())
        elif not stock.exists():
            path = manifest.paths.masks[0] if manifest.paths else ()
            stock_export(plain_module(load_checkpoint(options.model).model, path), images, stock)
        ours = load(options.bundle, threads=options.threads)
        entries = [*engine_peers(stock, images, options.threads), (ours.variant, "", ours.run)]
        for batch in BATCHES if options.rounds else ():
            times = race(entries, images[:batch], options.rounds)
            print(f"\n{options.model}, batch {batch}: milliseconds, and the gain of {ours.variant}")
            for name, each in times.items():
                print(f"{name:32}{np.median(each):9.3f}{np.median(each / times[ours.variant]):7.2f}", flush=True)
        if options.audit:
            audit_all(stock, images, ours, options)


if __name__ == "__main__":
    main()
