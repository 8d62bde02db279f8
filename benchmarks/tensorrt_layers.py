"""edgeproof's files for TensorRT beside ModelOpt's: the kernels that NVIDIA's builder makes, and the logits' error.

    python benchmarks/tensorrt_layers.py INPUTS --modelopt PYTHON [--only deit] [--keep FOLDER]

It needs no GPU: it reads the log of TensorRT-RTX's builder for an Ada GPU, and computes each file on ONNX Runtime.
`INPUTS` and the error are as in quantizers.py. `PYTHON` is that of an environment with ModelOpt, which needs an older
onnx than ours: benchmarks/requirements.txt says how to make one.
"""

import argparse
import logging
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tensorrt_rtx as trt
from quantizers import error, logits
from real_models import CHECKPOINTS, NAMES, Case, prepare

from edgeproof.export import export
from edgeproof.runtime.engines import CpuEngine
from edgeproof.runtime.engines.driver import Gpu
from edgeproof.runtime.engines.tensorrt.build import logger, plan_for

_USUAL = ("resnet18", "mobilenetv3", "deit", "dcc-ecnn-plain")
_NOT_KERNELS = re.compile(r"LayerType: (shape_call|signal|wait)\b")


def built_kernels(graph: bytes) -> list[str]:
    lines, create = [], trt.Builder.create_builder_config

    def detailed(builder: trt.Builder) -> trt.IBuilderConfig:
        config = create(builder)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        return config

    with (
        patch.object(trt.Builder, "create_builder_config", detailed),
        patch.object(type(logger(trt)), "log", lambda _, __, message: lines.extend(message.splitlines())),
    ):
        plan_for(trt, Gpu("An Ada GPU", (8, 9)), graph, rebuild=True)
    return [line for line in lines if "LayerType: " in line and not _NOT_KERNELS.search(line)]


def by_modelopt(python: Path, case: Case) -> Path:
    """With its defaults. An earlier file is used again."""
    if not (file := case.stock.with_name("modelopt.onnx")).exists():
        np.save(images := file.with_name("calibration.npy"), case.calibration)
        paths = "--onnx_path", case.stock, "--calibration_data_path", images, "--output_path", file
        with file.with_suffix(".log").open("w") as log:
            subprocess.run([python, "-m", "modelopt.onnx.quantization", *paths], stdout=log, stderr=log, check=True)
    return file


def compare(name: str, case: Case, modelopt: Path, *, show: bool) -> None:
    def computed(file: Path) -> np.ndarray:
        return logits(CpuEngine(file.read_bytes(), threads=1, simulated=True).run, case.images)

    out, expected = case.stock.with_name("tensorrt"), computed(case.stock)
    bundle = export(case.source, out=out, data=case.data, targets=["tensorrt"], force=True).bundle
    print(f"| {name} | float | | | | | {(expected.argmax(axis=1) == case.labels).mean():.1%} |")
    for file in (bundle / "fp16-tensorrt.onnx", bundle / "int8-tensorrt.onnx", by_modelopt(modelopt, case)):
        kernels, found = built_kernels(file.read_bytes()), computed(file)
        attention = sum("_mha_" in line.partition("LayerType")[0] for line in kernels)
        layers = (line for line in kernels if re.search(r"LayerType: (correlation|gemm)\b", line))
        types = Counter(re.findall(r"Datatype: (\w+)", line)[0] for line in layers)
        cells = len(kernels), attention, types["Int8"], f"{error(found, expected):.2g}"
        top1 = (found.argmax(axis=1) == case.labels).mean()
        print(f"| | {file.stem} | {' | '.join(map(str, cells))} | {top1:.1%} |", *kernels * show, sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("--modelopt", type=Path, required=True, metavar="PYTHON")
    parser.add_argument("--only", choices=sorted({*NAMES, *CHECKPOINTS}), nargs="+", default=_USUAL)
    parser.add_argument("--keep", type=Path, help="a folder for the models and ModelOpt's files, which are used again")
    parser.add_argument("--images", type=int, default=500, help="to test on; four times as many of 32 pixels or fewer")
    parser.add_argument("--show", action="store_true", help="print every kernel")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(f"TensorRT-RTX {trt.__version__}, {CpuEngine.identity()}")
    print("| Model | File | Kernels | Fused attention | INT8 layers | Error | Top-1 |")
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.only:
            case = prepare(name, options.inputs, (options.keep or Path(temporary)) / name, options.images)
            compare(name, case, options.modelopt, show=options.show)


if __name__ == "__main__":
    main()
