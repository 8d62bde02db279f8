"""Each command's result, for a person to read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python
from rich import box
from rich.table import Table
from rich.text import Text

from ..runtime.words import percent, printable, size
from .terminal import say

if TYPE_CHECKING:  # These are slow to import.
    from ..audit import AuditResult, Measurement
    from ..export import ExportResult, ShipResult
    from ..runtime import Prediction
    from ..runtime.bench import BenchResult
    from ..runtime.doctor import Diagnosis
    from ..runtime.verdict import Verdict
    from ..runtime.verify import VerifyResult
    from ..train import TrainResult

_COLOURS: dict["Verdict", str] = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_MODEL_LABELLED = "The images are model-labelled: each figure is agreement with the reference's clean answers."


def as_json(result: object) -> None:
    print(json.dumps(to_jsonable_python(result), indent=2), flush=True)


def training(result: "TrainResult") -> None:
    info, score = result.info, result.history[result.best_epoch - 1].validation
    processes = f" in {result.processes} processes" * (result.processes > 1)
    say(
        f"Trained {info.model.name} ({result.parameters:,} parameters) on {info.training.images:,} images of "
        f"{info.input.width}x{info.input.height} in {result.seconds:.0f} s "
        f"({result.device}{processes}, {result.arithmetic})."
    )
    if score:
        attacked = "" if score.robust is None else f", and {score.robust:.1%} under a short PGD"
        say(
            f"Kept epoch {result.best_epoch} of {info.recipe.epochs}: "
            f"{score.accuracy:.1%} on {info.validation_images:,} validation images{attacked}."
        )
    if result.test_accuracy is not None:
        kind = "test" if info.training.split_seed is None else "held-out"
        say(f"Accuracy on {result.test_images:,} {kind} images: {result.test_accuracy:.1%}.")
    say(printable(f"Wrote {result.checkpoint}, with {result.log.name} and {result.plot.name} beside it"))


def exported(result: "ExportResult") -> None:
    table = _table("variant", "size", "largest difference", "answers changed", "one image", "on")
    for variant in result.variants:
        table.add_row(
            variant.name,
            size(variant.bytes),
            "-" if variant.error is None else f"{variant.error:.1e}",
            "-" if variant.changed is None else f"{variant.changed} of {result.held_out_images}",
            "-" if variant.latency_ms is None else f"{variant.latency_ms:.2f} ms",
            variant.backend or "-",
        )
    say(table)
    if result.calibration_images:
        say(f"Calibrated on {result.calibration_images} training images.")
    say(*(f"Warning: {warning}." for warning in result.warnings))
    say(*(f"Note: {printable(note)}." for note in result.notes))
    say(f"Wrote {printable(result.bundle)}; `edgeproof audit` checks what its variants lost.")


def audited(result: "AuditResult") -> None:
    _findings(result)
    if result.verdict:
        _conclusion(result, "Verdict", result.verdict)


def _conclusion(audit: "AuditResult | None", title: str, verdict: "Verdict") -> None:
    if audit:
        say(*(f"Warning: {printable(warning)}." for warning in audit.warnings))
        say(printable(f"The verdict covers {audit.covers}."))
    plain = bool(audit and audit.unchanged and verdict == "pass")
    say(*["Nothing was changed, so nothing could be lost."] * plain)
    say(Text.assemble(f"{title}: ", "PASS" if plain else _verdict(verdict)))


def _findings(result: "AuditResult") -> None:
    from ..audit import nothing_changed

    say(*[printable(nothing_changed(result))] if result.unchanged else ())
    say(f"{result.samples:,} images of {printable(result.data)}, {result.terms.in_words}")
    if result.terms.model_labelled:
        say(_MODEL_LABELLED)
    say(printable(f"Judged by the {' and the '.join(map(str, result.engines))}"), "")
    columns, labels = _columns(result.reference.scores), _columns(result.reference.scores, on_labels=True)
    table = _table("model", *columns.values(), "latency", "size", "verdict")
    table.add_row(*_measurement(result.reference, columns))
    for row in result.candidates:
        unchanged = row.unchanged and row.verdict == "pass"
        table.add_row(*_measurement(row, columns), "unchanged" if unchanged else _verdict(row.verdict))
    say(table, "")

    _shares("label agreement", {m.name: {labels[check]: m.scores[check] for check in labels} for m in result.models})
    _shares(
        f"{result.terms.measure} after",
        {m.name: {attack: m.after.get(attack) for attack in result.attacks} for m in result.models},
    )
    if len(result.reference.alone) > 1:
        _shares("each attack alone", {model.name: model.alone for model in result.models})
    _shares(
        f"error, {result.corruptions}",
        {
            m.name: e.by_group | {"mCE": e.mce}
            for m in result.models
            if (e := m.corruption_errors) and e.mce is not None
        },
    )
    if result.candidates:
        for checks in filter(None, (result.terms.checks, labels)):
            drops = _table("drop (bounds)", *checks)
            for candidate in result.candidates:
                drops.add_row(printable(candidate.name), *(candidate.drops[check].in_points for check in checks))
            say(drops)
        say(f"Drops are in points. A PASS needs every upper bound within {100 * result.terms.max_drop:g}.", "")

    for candidate in result.candidates:
        say(*(printable(f"{candidate.name}: {reason}.") for reason in candidate.reasons))
        worst = candidate.worst_class
        if candidate.verdict != "fail" and worst and worst.drop.lower > result.terms.max_drop:
            fall = f"of the class {worst.name} fell from {worst.reference:.1%} to {worst.candidate:.1%}"
            say(printable(f"{candidate.name}: the {result.terms.score_name(worst.check)} {fall}."))
    if not result.candidates:
        say(*(f"The figures may be too good: {printable(doubt)}." for doubt in result.reference.doubts))
    say(*(f"{variant.name}: not audited here; {variant.reason}." for variant in result.not_audited))
    say(*(f"Note: {printable(note)}." for note in result.notes))
    if result.eps is not None:
        say(f"Robust {result.terms.measure} is an upper bound: stronger attacks may find less.")


def shipped(result: "ShipResult") -> None:
    search, checks = result.search, _columns(result.search.reference)
    simulated = ", simulated on the CPU" if result.simulated else ", on the device" * result.on_device
    attacked = " under a short attack" * ("adversarial" in search.reference)
    say(f"The search: {search.images:,} held-out training images{attacked}{simulated}", "")
    table = _table("variant", *checks.values(), "latency", "speed", "size", "outcome")
    table.add_row("reference", *(percent(search.reference[check]) for check in checks))
    for row in search.attempts:
        table.add_row(
            row.label.replace(", ", ",\n  "),
            *(percent(search.reference[c] - row.drops[c].mean if c in row.drops else None) for c in checks),
            "-" if row.latency_ms is None else f"{row.latency_ms:.2f} ms",
            "-" if row.latency_ms is None else f"{row.speedup:.1f}x",
            size(row.bytes),
            Text("chosen" if result.variant == row.name else "turned down", "bold")
            if row == search.winner and not result.simulated
            else row.outcome,
        )
    speed = " Speed is against fp32: the mean for one image and for a batch." * (not result.simulated)
    say(table, f"Each {result.terms.measure} is the reference's less the variant's drop.{speed}", "")
    if result.audit:
        say("The audit, on the test split:")
        _findings(result.audit)
        say("")
    say(*(f"Note: {printable(note)}." for note in result.notes))
    say(printable(f"Wrote {result.bundle}, and the {'plot' if result.simulated else 'report'} in {result.report}"))
    if result.simulated:
        say("The target does not run here, so nothing was timed or audited. This does both on the device:")
        say(*(f"  {printable(command)}" for command in result.commands))
    elif result.on_device:
        say(printable(f"Copy {result.bundle} to the device."))
    title = f"Kept {' and '.join(result.kept or [result.variant])}" if result.simulated else f"Shipped {result.variant}"
    _conclusion(result.audit, title, result.verdict)


def verified(result: "VerifyResult") -> None:
    say(f"{result.samples:,} images replayed on the {result.engine}", f"The audit's terms: {result.terms.in_words}", "")
    if result.terms.model_labelled:
        say(_MODEL_LABELLED, "")
    table = _table("model", "clean", "replayed", *(f"{check} drop" for check in result.reference), "result")
    table.add_row("reference", percent(result.reference["clean"]), percent(result.reference.get("adversarial")))
    outcomes = {"consistent": Text("consistent"), "fail": _verdict("fail")}
    for row in result.variants:
        drops = (drop.in_points for drop in row.drops.values())
        table.add_row(row.name, percent(row.clean), percent(row.replayed), *drops, outcomes[row.verdict])
    say(table, "", *(f"Note: {printable(note)}." for note in result.notes))
    carried = [row.name for row in result.variants if row.carried]
    say(
        *(
            f"{name} computes the same function as on the audited engine, so its PASS counts on this one."
            for name in carried
        )
    )
    if not carried or any(row.differences and not row.carried for row in result.variants):
        say("Replayed examples understate a direct attack. To audit this engine, run this on the workstation:")
        say(f"  {printable(result.command)}")
    say(Text.assemble("Result: ", outcomes[result.verdict]))


def timings(result: "BenchResult") -> None:
    table = _table("variant", "batch", "p50", "p99", "images/s", "calls")
    for row in result.timings:
        times = f"{row.p50_ms:.2f} ms", f"{row.p99_ms:.2f} ms"
        table.add_row(row.variant, str(row.batch), *times, f"{row.images_per_second:,.0f}", str(row.calls))
    say(f"On the {result.engine}", "", table)
    plain = {row.batch: row.p50_ms for row in result.timings if row.variant == "fp32"}
    slower = [row for row in result.timings if "int8" in row.variant and row.p50_ms > plain.get(row.batch, row.p50_ms)]
    say(*(f"{row.variant} is slower than fp32 at batch {row.batch}." for row in slower))
    say(*(f"Note: {note}." for note in result.notes))


def diagnoses(found: Sequence["Diagnosis"]) -> None:
    for row in found:
        say(printable(f"{row.backend}: works ({row.engine})" if row.works else f"{row.backend}: no, {row.problem}"))


def linted(problems: Sequence[str]) -> None:
    say(*map(printable, problems or ["It breaks none of TensorRT's rules that can be checked without building it."]))


def predictions(names: Sequence[object], results: Sequence["Prediction"]) -> None:
    for name, result in zip(names, results, strict=True):
        say(f"{printable(name)}  {printable(result.label)}  {result.probabilities[result.index]:.1%}")


def prediction_rows(names: Sequence[object], results: Sequence["Prediction"]) -> list[dict[str, object]]:
    return [
        {"file": str(name), "index": r.index, "label": r.label, "probabilities": r.probabilities.tolist()}
        for name, r in zip(names, results, strict=True)
    ]


def _columns(checks: Iterable[str], *, on_labels: bool = False) -> dict[str, str]:
    """Pick and head the checks of the top class, or else those of each label. A terminal is too narrow for both."""
    from ..runtime.terms import ON_LABELS, wording

    return {c: wording(c.removesuffix(ON_LABELS)).column for c in checks if c.endswith(ON_LABELS) == on_labels}


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(header, justify="right", overflow="fold")
    return table


def _shares(title: str, rows: Mapping[str, Mapping[str, float | None]]) -> None:
    if columns := list(dict.fromkeys(column for row in rows.values() for column in row)):
        table = _table(title, *columns)
        for name, row in rows.items():
            table.add_row(printable(name), *(percent(row.get(column)) for column in columns))
        say(table, "")


def _measurement(row: "Measurement", checks: Iterable[str]) -> list[str]:
    return [printable(row.name), *(percent(row.scores[c]) for c in checks), f"{row.latency_ms:.2f} ms", size(row.bytes)]


def _verdict(verdict: "Verdict") -> Text:
    return Text(verdict.upper(), f"bold {_COLOURS[verdict]}")
