"""A run's history as a CSV log and as a plot."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..runtime.atomic import write_file
from .state import Epoch

_COLUMNS = "epoch,seconds,learning_rate,loss,validation_loss,validation_accuracy,validation_robust"


def write_log(file: Path, history: Sequence[Epoch]) -> None:
    lines = [",".join("" if value is None else f"{value:.6g}" for value in _row(epoch)) for epoch in history]
    write_file(file, "\n".join([_COLUMNS, *lines, ""]).encode())


def write_plot(file: Path, history: Sequence[Epoch], best_epoch: int) -> None:
    numbers, _, _, loss, validation_loss, accuracy, robust = zip(*map(_row, history), strict=True)
    panels = {"loss": {"training": loss, "validation, clean": validation_loss}}
    if accuracy[0] is not None:
        panels["validation accuracy"] = {"clean": accuracy, "under PGD": robust}
    figure = Figure(figsize=(4.5 * len(panels), 3.4), layout="constrained")
    for column, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), column + 1, title=title, xlabel="epoch")
        for label, values in lines.items():
            if values[0] is not None:
                axes.plot(numbers, values, marker=".", label=label)
        axes.axvline(best_epoch, color="grey", linestyle=":", label="kept")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if column:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
    figure.savefig(image := io.BytesIO(), format="png")
    write_file(file, image.getvalue())


def _row(epoch: Epoch) -> tuple[float | None, ...]:
    score = epoch.validation
    validation = (score.loss, score.accuracy, score.robust) if score else (None,) * 3
    return epoch.number, epoch.seconds, epoch.learning_rate, epoch.loss, *validation
