"""The commands that need torch. Each imports it only when it runs."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from ..runtime import InputError
from ..runtime.words import printable
from . import show
from .options import (
    ANY_DATA_HELP,
    DATA_HELP,
    AllowMissingClasses,
    Backend,
    Checks,
    Data,
    Effort,
    Eps,
    Exportable,
    Force,
    Json,
    MaxDrop,
    NewBundle,
    Norm,
    On,
    Paths,
    PathSeed,
    Precisions,
    Seed,
    Variants,
    arguments,
    with_preprocessing,
)
from .terminal import progress_display, remark, say

_VERDICT_CODES = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}


def demo(
    out: Annotated[Path, Option(help="Each run gets a new folder in here.")] = Path("edgeproof-demo"),
    json: Json = False,
) -> None:
    """Run the whole chain on a packaged Fashion-MNIST sample."""
    from .demo import EPOCHS_AND_AUGMENTATION, demo_model, new_run_folder

    folder, documents = new_run_folder(out), {}
    for model in EPOCHS_AND_AUGMENTATION:
        remark(f"Training and shipping {model} in {folder}")
        with progress_display() as progress:
            result = demo_model(model, folder, progress=progress)
        rows = show.prediction_rows(result.files, result.predictions)
        documents[model] = {**dict(result.shipped), "predictions": rows}
        if not json:
            say("", f"== {model}: {printable(result.shipped.bundle)} ==")
            show.shipped(result.shipped)
            say("", f"Test images classified by {result.shipped.variant}:")
            show.predictions(result.files, result.predictions)
            say("")
    if json:
        show.as_json(documents)


def train(
    context: typer.Context,
    model: Annotated[str | None, Argument(help="apode, dcc-ecnn, or one of the papers' other models.")] = None,
    data: Annotated[str | None, Option(metavar="NAME|PATH", help=DATA_HELP)] = None,
    out: Annotated[Path | None, Option(help="The checkpoint to write, such as model.safetensors.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of options, which those given here override.")] = None,
    preset: Annotated[Literal["small", "paper"] | None, Option(help="small, the default, suits a CPU.")] = None,
    adversarial: Annotated[str | None, Option(metavar="EPS", help="Train against an attack, such as 2/255.")] = None,
    method: Annotated[Literal["pgd", "trades"] | None, Option(help="Of adversarial training. By default, pgd.")] = None,
    attack_steps: Annotated[int | None, Option(help="Instead of the preset's.")] = None,
    epochs: Annotated[int | None, Option(help="Instead of the preset's.")] = None,
    batch_size: Annotated[int | None, Option(help="Instead of the preset's.")] = None,
    learning_rate: Annotated[float | None, Option(help="Instead of the preset's.")] = None,
    augmentation: Annotated[
        Literal["noise", "crop-flip-rotate", "crop-rotate", "crop-flip", "none"] | None,
        Option(help="Instead of the preset's."),
    ] = None,
    solver: Annotated[str | None, Option(metavar="NAME", help="For an ODE model. Only euler exports.")] = None,
    adjoint: Annotated[
        bool, Option("--adjoint", help="For an ODE model: take gradients by the adjoint method.")
    ] = False,
    validation: Annotated[
        int | None, Option(metavar="N", help="Training images held out to pick the epoch. 0 keeps the last.")
    ] = None,
    size: Annotated[int | None, Option(help="Scale and crop the images to this many pixels a side.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The same seed repeats the run.")] = None,
    device: Annotated[Literal["cpu", "cuda"] | None, Option(help="CUDA when present, by default.")] = None,
    precision: Annotated[Literal["fp32", "bf16"] | None, Option(help="By default, the faster here.")] = None,
    force: Annotated[bool, Option("--force", help="Replace --out, or another run's unfinished work.")] = False,
    json: Json = False,
) -> None:
    """Train a model and write its checkpoint.

    If interrupted, run it again to resume."""
    from ..train import train

    architecture = {name: value for name, value in {"solver": solver, "adjoint": adjoint}.items() if value}
    with progress_display() as progress:
        given = arguments(context, "solver", "adjoint")
        result = train(**given, architecture=architecture, progress=progress, remark=remark)
    if result.rank == 0:
        (show.as_json if json else show.training)(result)


@with_preprocessing
def export(
    context: typer.Context,
    model: Exportable,
    out: NewBundle,
    data: Annotated[str | None, Option(metavar="NAME|PATH", help=f"To calibrate INT8 on. {ANY_DATA_HELP}")] = None,
    target: Annotated[list[str] | None, Option(metavar="cpu|openvino|tensorrt", help="Repeatable.")] = None,
    precision: Precisions = None,
    paths: Paths = "fixed",
    path_seed: PathSeed = 0,
    steps: Annotated[int | None, Option(metavar="N", help="For APODE: fewer Euler steps, in all but fp32.")] = None,
    force: Force = False,
    json: Json = False,
    **preprocessing: Any,
) -> None:
    """Write a model's FP32, 16-bit and INT8 ONNX graphs as a bundle."""
    from ..export import export

    with progress_display() as progress:
        result = export(**arguments(context), progress=progress)
    (show.as_json if json else show.exported)(result)


@with_preprocessing
def audit(
    context: typer.Context,
    model: Annotated[str, Argument(help="A bundle, an ONNX file, timm:NAME or hf:NAME.")],
    data: Data,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The original to compare an ONNX file with.")] = None,
    variant: Variants = None,
    eps: Eps = None,
    norm: Norm = "linf",
    pixels: Annotated[Literal["float", "uint8"], Option(help="uint8 examples survive saving as PNG.")] = "float",
    samples: Annotated[int | None, Option(help="By default 500, then 2,000, then 10,000, until decided.")] = None,
    effort: Effort = "standard",
    attack: Annotated[list[str] | None, Option(metavar="paper|arc", help="Add an attack. Repeatable.")] = None,
    checks: Checks = None,
    cifar10_c: Annotated[Path | None, Option(help="The folder of CIFAR-10-C's .npy files, if you have it.")] = None,
    max_drop: MaxDrop = 2.0,
    allow_missing_classes: AllowMissingClasses = False,
    backend: Backend = None,
    on: On = None,
    url: Annotated[str | None, Option(help="Let this `edgeproof serve` judge the variant that it serves.")] = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, Option(help="The folder for the report and evidence. By default, a new one in edgeproof-audits.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace files in --out that no audit wrote.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Keep nothing in the bundle.")] = False,
    set_terms: Annotated[bool, Option("--set-terms", help="Make this audit's terms the bundle's.")] = False,
    json: Json = False,
    **preprocessing: Any,
) -> None:
    """Check whether a bundle's variants, or an ONNX file, kept the reference's robustness.

    If interrupted, run it again to resume."""
    from ..audit import REPORT_FILE, audit, torchrun_processes, unused_folder

    paths = {"model": Path(model), "reference": reference and Path(reference)}  # `bundle/` resumes what `bundle` began.
    out = out or unused_folder(Path(model), repr(sorted((context.params | paths | {"json": None}).items())))
    with torchrun_processes() as processes:
        with progress_display() as progress:
            result = audit(**arguments(context, "out"), out=out, processes=processes, progress=progress, remark=remark)
        if processes.leads:
            remark(f"Wrote {out / REPORT_FILE}, with the JSON, a summary and the evidence beside it")
        # The others wait for it, since torchrun stops every process once one has exited with a FAIL.
        processes.from_leader(lambda: (show.as_json if json else show.audited)(result))
    raise typer.Exit(_VERDICT_CODES[result.verdict])


@with_preprocessing
def ship(
    context: typer.Context,
    model: Exportable,
    data: Data,
    out: NewBundle,
    on: On = None,
    target: Annotated[
        str | None, Option(metavar="cpu|openvino|tensorrt", help="By default, each that runs here, or on the device.")
    ] = None,
    minutes: Annotated[float, Option(metavar="N", help="The time that the search may take, besides the audit.")] = 15,
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="Take the least changed variant that answers one image within this.")
    ] = None,
    max_size: Annotated[float | None, Option(metavar="MB", help="Only files that are no larger.")] = None,
    precision: Precisions = None,
    eps: Eps = None,
    norm: Norm = "linf",
    max_drop: MaxDrop = 2.0,
    allow_missing_classes: AllowMissingClasses = False,
    samples: Annotated[int, Option(help="The test images that the winner is audited on.")] = 2000,
    effort: Effort = "standard",
    checks: Checks = None,
    paths: Paths = "fixed",
    path_seed: PathSeed = 0,
    report: Annotated[
        Path | None, Option(help="The folder for the report and evidence. By default, a new one in edgeproof-audits.")
    ] = None,
    force: Force = False,
    json: Json = False,
    **preprocessing: Any,
) -> None:
    """Find the fastest variant that keeps the model's robustness, audit it, and write its bundle."""
    from ..export import ship
    from ..train import under_torchrun

    if under_torchrun():
        raise InputError("ship times engines, so it runs in one process: start it without torchrun")
    with progress_display() as progress:
        result = ship(**arguments(context), progress=progress, remark=remark)
    (show.as_json if json else show.shipped)(result)
    raise typer.Exit(
        _VERDICT_CODES[result.verdict] or _VERDICT_CODES["inconclusive"] * (result.too_slow or result.ruled_out)
    )
