"""Each command's result, for a person to read."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic_core import to_json
from rich import box
from rich.table import Table
from rich.text import Text

from ..runtime import Prediction
from ..runtime.verdict import Verdict
from .terminal import printable, say

if TYPE_CHECKING:  # These import torch.
    from ..audit import AuditResult, Measurement
    from ..export import ExportResult
    from ..train import TrainResult

_COLOURS: dict[Verdict, str] = {"pass": "green", "fail": "red", "inconclusive": "yellow"}


def as_json(result: object) -> None:
    print(to_json(result, indent=2).decode(), flush=True)


def training(result: "TrainResult") -> None:
    info = result.info
    say(
        f"Trained {info.model.name} ({result.parameters:,} parameters) on {info.training.images:,} images of "
        f"{info.input.width}x{info.input.height} in {result.seconds:.0f} s "
        f"(epochs: {info.recipe.epochs}, device: {result.device})."
    )
    if result.test_accuracy is not None:
        kind = "test" if info.training.split_seed is None else "held-out"
        say(f"Accuracy on {result.test_images:,} {kind} images: {result.test_accuracy:.1%}.")
    say(f"Wrote {printable(result.checkpoint)}")


def exported(result: "ExportResult") -> None:
    table = _table("variant", "size", "largest difference from PyTorch")
    for variant in result.variants:
        error = "-" if variant.pytorch_error is None else f"{variant.pytorch_error:.1e}"
        table.add_row(variant.name, _size(variant.bytes), error)
    say(table)
    if result.calibration_images:
        say(f"Calibrated on {result.calibration_images} training images.")
    else:
        say("No INT8 variants: they need --data to calibrate on.")
    say(f"Wrote {printable(result.bundle)}; `edgeproof audit` checks what its variants lost.")


def audited(result: "AuditResult") -> None:
    attack = "" if result.eps is None else f", L-infinity eps {255 * result.eps:.3g}/255 ({result.eps:.3g})"
    say(f"{result.samples:,} images of {printable(result.data)}{attack}, {result.terms.effort} effort")
    say(
        f"Judged by the {result.engine.backend} backend {result.engine.version} on {result.engine.processor}",
        "",
    )

    table = _table("variant", "clean", "noise", "FGSM", "PGD", "robust", "latency", "size", "verdict")
    table.add_row(*_measurement(result.reference))
    for candidate in result.candidates:
        table.add_row(*_measurement(candidate), _verdict(candidate.verdict))
    say(table, "")

    drops = _table("drop (bounds)", *result.terms.checks)
    for candidate in result.candidates:
        cells = (f"{100 * d.mean:.1f} ({100 * d.lower:.1f} to {100 * d.upper:.1f})" for d in candidate.drops.values())
        drops.add_row(candidate.name, *cells)
    say(
        drops,
        f"Drops are in points. A PASS needs every upper bound within {100 * result.terms.max_drop:g}.",
        "",
    )

    for candidate in result.candidates:
        say(*(f"{candidate.name}: {reason}." for reason in candidate.reasons))
    say(*(f"{variant.name}: not audited here; {variant.reason}." for variant in result.not_audited))
    say(*(f"Note: {printable(note)}." for note in result.notes))
    if result.eps is not None:
        say("Robust accuracy is an upper bound: stronger attacks may find less.")
    if result.verdict:
        say(Text.assemble("Verdict: ", _verdict(result.verdict)))


def predictions(names: Sequence[object], results: Sequence[Prediction]) -> None:
    for name, result in zip(names, results, strict=True):
        say(f"{printable(name)}  {printable(result.label)}  {result.probabilities[result.index]:.1%}")


def prediction_rows(names: Sequence[object], results: Sequence[Prediction]) -> list[dict[str, object]]:
    return [
        {"file": str(name), "index": r.index, "label": r.label, "probabilities": r.probabilities.tolist()}
        for name, r in zip(names, results, strict=True)
    ]


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(header, justify="right", overflow="fold")
    return table


def _measurement(row: "Measurement") -> list[str]:
    accuracies = ("-" if v is None else f"{v:.1%}" for v in (row.clean, row.noise, row.fgsm, row.pgd, row.robust))
    return [row.name, *accuracies, f"{row.latency_ms:.2f} ms", _size(row.bytes)]


def _verdict(verdict: Verdict) -> Text:
    return Text(verdict.upper(), f"bold {_COLOURS[verdict]}")


def _size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
