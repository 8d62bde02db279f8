"""Options that several commands share, and their parsing."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from ..runtime.words import fraction

DATA_HELP = (
    "Class folders, a CSV of files and labels, an .npz file or a public set's folder; "
    "or mnist, fashion-mnist, cifar10, cifar100, svhn or stl10, which are downloaded; or fashion-mnist-sample."
)

ANY_DATA_HELP = f"{DATA_HELP} A folder of unlabelled images serves too."

Data = Annotated[str, Option(metavar="NAME|PATH", help=ANY_DATA_HELP)]
BundlePath = Annotated[Path, Argument(help="A folder written by `edgeproof export`.")]
Backend = Annotated[
    str | None, Option(metavar="NAME", help="tensorrt, cuda, cpu or openvino. By default, one that suits the variant.")
]
On = Annotated[
    str | None, Option(metavar="COMMAND", help="Run the engines on the device that this reaches, as in 'ssh jetson'.")
]
Precisions = Annotated[list[str] | None, Option(metavar="fp32|fp16|bf16|int8", help="Only these. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace --out if it exists.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The same seed repeats the run.")]
Paths = Annotated[
    str, Option(metavar="fixed|random|K", help="For APODE: one seeded path, a fresh one each call, or the mean of K.")
]
PathSeed = Annotated[int, Option(help="Picks the paths that APODE's variants unroll.")]
Eps = Annotated[
    str | None, Option(metavar="8/255", help="By default, the bundle's or training's, or one that halves accuracy.")
]
Norm = Annotated[Literal["linf", "l2"], Option(help="How the budget is measured.")]
Effort = Annotated[
    Literal["quick", "standard", "full"],
    Option(help="quick: FGSM and PGD. standard: APGD, transfer and Square. full: AutoAttack too."),
]
Checks = Annotated[str | None, Option(metavar="LIST", help="What a PASS covers: clean,adversarial,corruption.")]
AllowMissingClasses = Annotated[
    bool, Option("--allow-missing-classes", help="Let it pass though the data lacks some of the model's classes.")
]
MaxDrop = Annotated[float, Option(metavar="POINTS", help="The accuracy that a variant may lose.")]
Exportable = Annotated[
    str, Argument(help="A checkpoint of `edgeproof train`, an FP32 ONNX file, timm:NAME or hf:NAME.")
]
NewBundle = Annotated[Path, Option(help="The bundle folder to write.")]
Variant = Annotated[str | None, Option(metavar="NAME", help="By default, the bundle's audits choose.")]
Variants = Annotated[
    list[str] | None, Option(metavar="NAME", help="Repeatable. By default, all that run here as deployed.")
]
Threads = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="By default, one for each core.")]
Name = Annotated[str | None, Option(help="The model's name. By default, the bundle folder's.")]


def arguments(context: Context, *left_out: str) -> dict[str, Any]:
    """Turn a command's options into the arguments of its function. A repeatable option gets a plural name."""
    found: dict[str, Any] = {}
    for name, value in context.params.items():
        if isinstance(value, (tuple, list)) and value:
            found[f"{name}{'es' if name == 'batch' else 's'}"] = [word for each in value for word in _words(each)]
        elif name not in ("json", *left_out) and value not in (None, (), []):
            found[name] = _PARSERS[name](value) if name in _PARSERS else value
    return found


def _words(text: str | int) -> list[Any]:
    return text.replace(",", " ").split() if isinstance(text, str) else [text]


_PARSERS: dict[str, Callable[[Any], object]] = {
    "eps": partial(fraction, "eps"),
    "mean": lambda text: [fraction("mean", word) for word in _words(text)],
    "std": lambda text: [fraction("std", word) for word in _words(text)],
    "checks": _words,
    "paths": lambda text: int(text) if text.isdecimal() and len(text) < 10 else text,
}
_PREPROCESSING = {
    "mean": (str, Option(metavar="M[,M,M]", help="A third-party model is fed (x - mean) / std, for x in [0, 1].")),
    "std": (str, Option(metavar="S[,S,S]", help="See --mean. 1/255 feeds it pixels from 0 to 255.")),
    "resize": (int, Option(min=1, metavar="N", help="For a third-party model: scale the shorter side to N first.")),
    "crop": (int, Option(min=1, metavar="N", help="For a model that takes any size: the side to feed.")),
    "interpolation": (Literal["bilinear", "bicubic", "nearest"], Option(help="How its images are scaled.")),
    "bgr": (bool, Option("--bgr", help="It takes blue first. --mean and --std are then in that order too.")),
    "output": (str, Option(metavar="NAME", help="For a model with several outputs: the one with the class scores.")),
    "layout": (Literal["nchw", "nhwc"], Option(help="For an ONNX file whose input shape does not tell.")),
    "classes": (Path, Option(help="The class names in the model's order: one on each line, or JSON.")),
}


def with_preprocessing(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that describe a third-party model, in place of its `**preprocessing`."""
    *own, _ = inspect.signature(command).parameters.values()
    added = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])
        for name, (kind, option) in _PREPROCESSING.items()
    )
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return command
