"""Options in, one function called, its result shown. Torch is imported only by the commands that use it."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from ..runtime import InputError, load
from ..runtime.images import find_images
from ..runtime.words import printable
from . import show
from .terminal import progress_display, remark, say

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_VERDICT_CODES = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}
_DATA_HELP = "A folder of idx files, CIFAR-10 batches or class folders; an .npz file; or fashion-mnist-sample."

Data = Annotated[str, Option(metavar="PATH", help=_DATA_HELP)]
BundlePath = Annotated[Path, Argument(help="A folder written by `edgeproof export`.")]
Backend = Annotated[str | None, Option(metavar="NAME", help="The engine to run on: cpu.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace --out if it exists.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The same seed repeats the run.")]
Mean = Annotated[str | None, Option(metavar="M[,M,M]", help="An ONNX file is fed (x - mean) / std, for x in [0, 1].")]
Std = Annotated[str | None, Option(metavar="S[,S,S]", help="See --mean. 1/255 feeds it pixels from 0 to 255.")]
Resize = Annotated[int | None, Option(min=1, metavar="N", help="For an ONNX file: scale the shorter side to N first.")]
Crop = Annotated[int | None, Option(min=1, metavar="N", help="For an ONNX file that takes any size: the side to feed.")]
Layout = Annotated[Literal["nchw", "nhwc"] | None, Option(help="For an ONNX file whose input shape does not tell.")]
Classes = Annotated[Path | None, Option(help="An ONNX file's class names: one on each line, or JSON.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"edgeproof {version('edgeproof')}")
        raise typer.Exit


@app.callback()
def root(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Train, quantize and run robust image classifiers, and re-check them on the shipped file.

    Exit codes: 0 success or PASS, 1 FAIL, 2 bad input, 3 INCONCLUSIVE, 70 a crash.
    """


@app.command()
def demo(
    out: Annotated[Path, Option(help="Each run gets a new folder in here.")] = Path("edgeproof-demo"),
    json: Json = False,
) -> None:
    """Run the whole chain on a packaged Fashion-MNIST sample."""
    from .demo import EPOCHS_AND_AUGMENTATION, demo_model, new_run_folder

    folder, documents = new_run_folder(out), {}
    for model in EPOCHS_AND_AUGMENTATION:
        remark(f"Training, exporting and auditing {model} in {folder}")
        with progress_display() as progress:
            result = demo_model(model, folder, progress=progress)
        rows = show.prediction_rows(result.files, result.predictions)
        documents[model] = {"bundle": result.bundle, "audit": result.audit, "predictions": rows}
        if not json:
            say("", f"== {model}: {printable(result.bundle)} ==")
            show.audited(result.audit)
            say("", "Test images classified by int8-cpu:")
            show.predictions(result.files, result.predictions)
            say("")
    if json:
        show.as_json(documents)


@app.command()
def train(
    model: Annotated[Literal["apode", "dcc-ecnn"], Argument()],
    data: Data,
    out: Annotated[Path, Option(help="The checkpoint to write, such as model.safetensors.")],
    preset: Annotated[Literal["small", "paper"], Option(help="small trains in minutes on a CPU.")] = "small",
    epochs: Annotated[int | None, Option(help="Instead of the preset's.")] = None,
    batch_size: Annotated[int | None, Option(help="Instead of the preset's.")] = None,
    learning_rate: Annotated[float | None, Option(help="Instead of the preset's.")] = None,
    augment: Annotated[bool, Option(help="APODE adds noise; DCC-ECNN shifts, mirrors and turns.")] = True,
    size: Annotated[int | None, Option(help="Scale and crop the images to this many pixels a side.")] = None,
    seed: Seed = 0,
    device: Annotated[Literal["cpu", "cuda"] | None, Option(help="CUDA when present, by default.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Train a model and write its checkpoint."""
    from ..train import train

    with progress_display() as progress:
        result = train(
            model,
            data=data,
            out=out,
            preset=preset,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            augment=augment,
            size=size,
            seed=seed,
            device=device,
            force=force,
            progress=progress,
        )
    (show.as_json if json else show.training)(result)


@app.command()
def export(
    model: Annotated[Path, Argument(help="A checkpoint written by `edgeproof train`, or an FP32 ONNX file.")],
    out: Annotated[Path, Option(help="The bundle folder to write.")],
    data: Annotated[str | None, Option(metavar="PATH", help=f"To calibrate INT8 on. {_DATA_HELP}")] = None,
    target: Annotated[list[str] | None, Option(metavar="cpu|tensorrt", help="Repeatable.")] = None,
    precision: Annotated[list[str] | None, Option(metavar="fp32|fp16|int8", help="Repeatable.")] = None,
    path_seed: Annotated[int, Option(help="Picks the path that APODE's variants unroll.")] = 0,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    layout: Layout = None,
    classes: Classes = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a model's FP32, FP16 and INT8 ONNX graphs as a bundle."""
    from ..export import export

    with progress_display() as progress:
        result = export(
            model,
            out=out,
            data=data,
            targets=_words(target),
            precisions=_words(precision),
            path_seed=path_seed,
            mean=_numbers("mean", mean),
            std=_numbers("std", std),
            resize=resize,
            crop=crop,
            layout=layout,
            classes=classes,
            force=force,
            progress=progress,
        )
    (show.as_json if json else show.exported)(result)


@app.command()
def audit(
    context: typer.Context,
    model: Annotated[Path, Argument(help="A bundle, or an ONNX file.")],
    data: Data,
    reference: Annotated[Path | None, Option(help="The ONNX file to compare an ONNX file with.")] = None,
    variant: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Repeatable. By default, all that run here as deployed."),
    ] = None,
    eps: Annotated[
        str | None,
        Option(metavar="8/255", help="The attack's budget. By default, one that halves the reference's accuracy."),
    ] = None,
    norm: Annotated[Literal["linf", "l2"], Option(help="How the budget is measured.")] = "linf",
    pixels: Annotated[Literal["float", "uint8"], Option(help="uint8 examples survive saving as PNG.")] = "float",
    samples: Annotated[int | None, Option(help="By default 500, then 2,000, then 10,000, until decided.")] = None,
    effort: Annotated[
        Literal["quick", "standard", "full"],
        Option(help="quick: FGSM and PGD. standard: APGD, transfer and Square. full: AutoAttack too."),
    ] = "standard",
    attack: Annotated[list[str] | None, Option(metavar="paper|arc", help="Add an attack. Repeatable.")] = None,
    checks: Annotated[str, Option(metavar="LIST", help="What a PASS covers.")] = "clean,adversarial,corruption",
    cifar10_c: Annotated[Path | None, Option(help="The folder of CIFAR-10-C's .npy files, if you have it.")] = None,
    max_drop: Annotated[float, Option(metavar="POINTS", help="The accuracy that a variant may lose.")] = 2.0,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    layout: Layout = None,
    classes: Classes = None,
    backend: Backend = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, Option(help="The folder for the report and evidence. By default, a new one in edgeproof-audits.")
    ] = None,
    json: Json = False,
) -> None:
    """Check whether a bundle's variants, or an ONNX file, kept the reference's robustness.

    If interrupted, run it again to resume."""
    from ..audit import audit
    from ..audit.run import REPORT_FILE, unused_folder

    out = out or unused_folder(model, repr(sorted((context.params | {"json": None}).items())))
    with progress_display() as progress:
        result = audit(
            model,
            data=data,
            reference=reference,
            variants=_words(variant),
            eps=None if eps is None else _fraction("eps", eps),
            norm=norm,
            pixels=pixels,
            samples=samples,
            effort=effort,
            attacks=_words(attack),
            checks=_words([checks]),
            cifar10_c=cifar10_c,
            max_drop=max_drop,
            mean=_numbers("mean", mean),
            std=_numbers("std", std),
            resize=resize,
            crop=crop,
            layout=layout,
            classes=classes,
            backend=backend,
            seed=seed,
            out=out,
            progress=progress,
            remark=remark,
        )
    remark(f"Wrote {out / REPORT_FILE}, with the JSON, a summary and the evidence beside it")
    (show.as_json if json else show.audited)(result)
    raise typer.Exit(_VERDICT_CODES[result.verdict])


@app.command()
def predict(
    bundle: BundlePath,
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    variant: Annotated[str | None, Option(metavar="NAME", help="By default, the bundle's audits choose.")] = None,
    backend: Backend = None,
    json: Json = False,
) -> None:
    """Classify images with a bundle."""
    classifier = load(bundle, variant=variant, backend=backend)
    files = []
    for path in images:
        if not (found := find_images(path) if path.is_dir() else [path]):
            raise InputError(f"{path} holds no image files")
        files += found
    results = classifier.predict(files)
    remark(f"Using {classifier.variant} on {classifier.engine.identity().backend}: {classifier.reason}.")
    if json:
        show.as_json(show.prediction_rows(files, results))
    else:
        show.predictions(files, results)


def _words(values: list[str] | None) -> list[Any]:
    """A repeated option, each use of which may hold several values with commas between them."""
    return [word for value in values or () for word in value.replace(",", " ").split()]


def _numbers(option: str, text: str | None) -> list[float] | None:
    return None if text is None else [_fraction(option, word) for word in _words([text])]


def _fraction(option: str, text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"--{option} must be a number such as 0.1 or 8/255, not {text!r}") from None
