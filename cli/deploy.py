"""The commands that run on a device, without torch."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..runtime import InputError
from ..runtime.words import printable
from . import show
from .options import Backend, BundlePath, Json, Name, On, Threads, Variant, Variants, arguments
from .terminal import progress_display, remark, say


def predict(
    bundle: BundlePath,
    images: Annotated[list[Path], Argument(help="Image files, or folders of them.")],
    variant: Variant = None,
    backend: Backend = None,
    json: Json = False,
) -> None:
    """Classify images with a bundle."""
    from ..runtime import load
    from ..runtime.listing import Listing, list_images, skipped_notes

    classifier = load(bundle, variant=variant, backend=backend)
    files, skipped = [], []
    for path in images:
        found = list_images(path) if path.is_dir() else Listing([path], [])
        if not found.images:
            raise InputError("; ".join([f"{path} holds no image files", *skipped_notes(found.skipped)]))
        files += found.images
        skipped += found.skipped
    results = classifier.predict(files)
    remark(f"Using {classifier.variant} on {classifier.engine.runs_on.backend}: {classifier.reason}.")
    for note in skipped_notes(skipped):
        remark(f"Note: {note}.")
    if json:
        show.as_json(show.prediction_rows(files, results))
    else:
        show.predictions(files, results)


def serve(
    context: typer.Context,
    bundle: BundlePath,
    name: Name = None,
    host: Annotated[str, Option(help="Any but loopback needs an API key, or --no-auth.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    variant: Variant = None,
    backend: Backend = None,
    threads: Threads = None,
    max_batch: Annotated[int, Option(help="Images that share a call of the engine. 1 turns batching off.")] = 32,
    max_queue: Annotated[int, Option(help="Images that may wait. More get a 503.")] = 512,
    max_request_mb: Annotated[float, Option(help="Larger requests get a 413.")] = 32,
    api_key: Annotated[str | None, Option(help="Better set in EDGEPROOF_API_KEY, where others cannot see it.")] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone who can reach --host use it.")] = False,
) -> None:
    """Serve a bundle over HTTP: the Open Inference Protocol, and image files at /predict."""
    from ..runtime.server import serve

    serve(**arguments(context), remark=remark)


def verify(
    context: typer.Context,
    bundle: BundlePath,
    evidence: Annotated[Path, Option(help="The evidence.npz of an audit of this bundle.")],
    variant: Variants = None,
    backend: Backend = None,
    on: On = None,
    json: Json = False,
) -> None:
    """Replay an audit's evidence on another engine. Its PASS counts there if that computes the same function."""
    from ..runtime.verify import verify

    with progress_display() as progress:
        result = verify(**arguments(context), progress=progress, remark=remark)
    (show.as_json if json else show.verified)(result)
    raise typer.Exit(int(result.verdict == "fail"))


def bench(
    context: typer.Context,
    bundle: BundlePath,
    variant: Variants = None,
    batch: Annotated[list[int] | None, Option(help="Repeatable. By default 1, 8 and 32.")] = None,
    seconds: Annotated[float, Option(help="For each variant and batch size.")] = 1,
    backend: Backend = None,
    on: On = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Measure each variant's latency and throughput, on this machine or on a device."""
    from ..runtime.bench import bench

    with progress_display() as progress:
        result = bench(**arguments(context), progress=progress, remark=remark)
    (show.as_json if json else show.timings)(result)


def triton(
    bundle: BundlePath,
    out: Annotated[Path, Option(help="The model repository to add it to.")],
    name: Name = None,
    variant: Annotated[
        str | None, Option(metavar="NAME", help="By default fp32, unless it has failed an audit.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the model of that name in --out.")] = False,
    json: Json = False,
) -> None:
    """Write one variant into a Triton model repository."""
    from ..runtime.triton import write_triton

    result = write_triton(bundle, out=out, name=name, variant=variant, force=force)
    if json:
        show.as_json(result)
    else:
        say(f"Wrote {result.variant} to {printable(result.model)}. No audit covers Triton's own engine.")
        say("Clients send images that are already scaled and cropped, as FP32 in [0, 1]. Start it with:")
        say(printable(f"  tritonserver --model-repository {shlex.quote(str(out))}"))


def doctor(
    graph: Annotated[
        Path | None, Argument(help="An ONNX file to check against TensorRT's rules. Needs the train extra.")
    ] = None,
    on: On = None,
    json: Json = False,
) -> None:
    """Say which backends work on this machine or on a device, and why the others do not."""
    if graph and on is not None:
        raise InputError("an ONNX file is checked without a device: leave out either the file or --on")
    if graph:
        from ..export import lint_for_tensorrt
        from ..graph import OnnxFile

        problems = lint_for_tensorrt(OnnxFile.read(graph).model)
        (show.as_json if json else show.linted)(problems)
        raise typer.Exit(2 if problems else 0)

    from ..runtime.doctor import doctor

    found = doctor(on=on)
    (show.as_json if json else show.diagnoses)(found)
    raise typer.Exit(0 if any(backend.works for backend in found) else 2)


def worker() -> None:
    """Run this machine's engines for a command elsewhere. --on starts it, and talks over its input and output."""
    from ..runtime.device import work

    work()
