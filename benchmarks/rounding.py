"""Do the verdicts on INT8 files survive an independent attack? A sweep over models, quantizers and coarse grids.

    python benchmarks/rounding.py path/to/data --out sweep [--models dcc-ecnn mnist-cntk] [--scales 1 8 64]

The folder holds data/mnist, data/cifar10, models/resnet8-float.onnx and models/mnist-cntk.onnx. One channel of each
model is scaled up, and the next layer's weights for it down, which leaves the function as it was and coarsens its grid.
Each INT8 file gets a `standard` audit, and then `random_search.py`. Finished rows are kept, so a sweep can resume.
"""

import argparse
import json
import logging
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime import quantization
from random_search import search_after_audit

from edgeproof.audit import audit
from edgeproof.datasets import load_dataset
from edgeproof.export import export
from edgeproof.runtime.images import to_batch

_CHECKPOINTS = Path(__file__).parent.parent / "checkpoints"
QUANTIZERS = ("edgeproof", "quantize_static")


@dataclass(frozen=True)
class Case:
    file: str
    data: str
    eps: float
    samples: int


CASES = {
    "dcc-ecnn": Case("dcc-ecnn-cifar10-robust.safetensors", "cifar10", 2 / 255, 250),
    "apode": Case("apode-mnist-robust.safetensors", "mnist", 0.1, 200),
    "resnet8": Case("resnet8-float.onnx", "cifar10", 1 / 255, 500),
    "mnist-cntk": Case("mnist-cntk.onnx", "mnist", 16 / 255, 1000),
    "mnist-cntk-mild": Case("mnist-cntk.onnx", "mnist", 6 / 255, 1000),
}


def with_a_scaled_channel(model: onnx.ModelProto, scale: float, images: np.ndarray) -> onnx.ModelProto:
    """At the first convolution whose input comes, through ReLUs and pools only, from a layer with no other use."""
    producers = {name: node for node in model.graph.node for name in node.output}
    readers = Counter(name for node in model.graph.node for name in node.input)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    def source(name: str) -> onnx.NodeProto | None:
        node = producers.get(name) if readers[name] == 1 else None
        return source(node.input[0]) if node and node.op_type in ("Relu", "MaxPool") else node

    def rescale(node: onnx.NodeProto, index: int, axis: int, factor: float) -> None:
        values = weights[node.input[index]].copy()
        values.swapaxes(0, axis)[channel] *= factor
        node.input[index] += f"/scaled for {node.output[0]}"  # Other Euler steps may share the original.
        model.graph.initializer.append(numpy_helper.from_array(values, node.input[index]))

    second, first = next(
        (node, found)
        for node in model.graph.node
        if node.op_type == "Conv" and weights[node.input[1]].shape[1] > 1
        if (found := source(node.input[0])) and found.op_type in ("Conv", "BatchNormalization")
    )
    probe = onnx.ModelProto.FromString(model.SerializeToString())
    probe.graph.output.add(name=second.input[0])
    session = onnxruntime.InferenceSession(probe.SerializeToString())
    channel = session.run([second.input[0]], {"images": images})[0].max(axis=(0, 2, 3)).argmax()
    for index in range(1, min(3, len(first.input))):
        rescale(first, index, 0, scale)
    rescale(second, 1, 1, 1 / scale)
    return model


def measure(name: str, quantizer: str, scale: int, root: Path, folder: Path) -> dict[str, object]:
    case, original, rounded = CASES[name], folder / "float.onnx", folder / "int8.onnx"
    data, third_party = root / "data" / case.data, case.file.endswith(".onnx")
    source, options = (root / "models" / case.file, {"std": 1 / 255}) if third_party else (_CHECKPOINTS / case.file, {})
    export(source, out=folder / "plain", precisions=["fp32"], force=True, **options)
    images = to_batch(load_dataset(data).train.items[:512])
    onnx.save(with_a_scaled_channel(onnx.load(folder / "plain/fp32.onnx"), scale, images[:64]), original)
    if quantizer == "edgeproof":
        export(original, out=folder / "ours", data=data, targets=["cpu"], force=True)
        (folder / "ours/int8-cpu.onnx").replace(rounded)
    else:
        batches = iter({"images": batch} for batch in np.split(images, 16))
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        quantization.quantize_static(original, rounded, reader)
    result = audit(rounded, reference=original, data=data, eps=case.eps, samples=case.samples, out=folder / "audit")
    found, (candidate,) = search_after_audit(rounded, folder / "audit/evidence.npz"), result.candidates
    return asdict(found) | {
        "verdict": result.verdict,
        "doubted": bool(candidate.doubts),
        "before": candidate.after["transfer"],
        "false_pass": result.verdict == "pass" and bool(found.reference - found.searched > result.terms.max_drop),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, default=QUANTIZERS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    print("| Model | Quantizer | Scale | Float | Other attacks | As audited | After the search | Verdict |")
    for name, scale, quantizer in product(options.models, options.scales, options.quantizers):
        (folder := options.out / f"{name}-{quantizer}-{scale}").mkdir(parents=True, exist_ok=True)
        if not (file := folder / "row.json").exists():
            file.write_text(json.dumps(measure(name, quantizer, scale, options.root, folder)))
        row = json.loads(file.read_text())
        figures = " | ".join(f"{100 * row[key]:.1f}" for key in ("reference", "before", "audited", "searched"))
        verdict = row["verdict"].upper() + ", with a doubt" * row["doubted"] + ": FALSE" * row["false_pass"]
        print(f"| {name} | {quantizer} | {scale} | {figures} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
