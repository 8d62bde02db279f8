"""The search as a picture: latency against accuracy on the hardest check."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from ...runtime.terms import wording
from .result import Attempt, SearchResult

_STYLES = {"kept": ("o", "#1a7f37"), "rejected": ("X", "#c2352b")}


def search_plot(search: SearchResult, max_drop: float) -> bytes:
    """Draw each graph that was screened, at the reference's accuracy less its drop."""
    figure = Figure(figsize=(9, 5), dpi=110, layout="constrained")
    screened = [attempt for attempt in search.attempts if attempt.drops]
    check = max(reversed(search.reference), key=lambda c: max((a.drops[c].mean for a in screened), default=0))
    axes, reference = figure.subplots(), 100 * search.reference[check]
    axes.axhline(reference, color="#555", linewidth=1, label="reference")
    axes.axhspan(reference - 100 * max_drop, reference, color="#1a7f37", alpha=0.08, label="allowed drop")
    for number, attempt in enumerate(screened, 1):
        (marker, colour), drop = _STYLES[attempt.outcome], attempt.drops[check]
        x, y, won = _cost(attempt), reference - 100 * drop.mean, attempt == search.winner
        bounds = [[100 * (drop.upper - drop.mean)], [100 * (drop.mean - drop.lower)]]
        label = f"{number}. {attempt.label}" + ": chosen" * won
        axes.errorbar(x, y, bounds, color=colour, linewidth=0.7)
        axes.plot(x, y, "*" if won else marker, color=colour, markersize=15 if won else 7, label=label)
        axes.annotate(str(number), (x, y), (6, 4), textcoords="offset points", fontsize=9)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    simulated = search.winner.latency_ms is None
    axes.set_xlabel("Arithmetic, as a share of fp32's (simulated)" if simulated else "Latency for one image (ms)")
    axes.set_ylabel(f"Score on {wording(check).images} (%)")
    axes.set_title(f"The search, on {search.images:,} held-out training images. Crosses were rejected.", fontsize=10)
    figure.legend(loc="outside right upper", fontsize=8, frameon=False)
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _cost(attempt: Attempt) -> float:
    return attempt.latency_ms or 1 / attempt.speedup
