"""APODE's accuracy against p, and against an ensemble of two ODE blocks. Stop it at any time: it carries on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from edgeproof.datasets import SAMPLE
from edgeproof.runtime.manifest import REFERENCE

from .command import parser_for, run, save_plot, table
from .intervals import Estimate, estimate
from .scales import FULL_RUN, NARROW, SEEDS, SHORT_RUN, Run
from .trials import Trial

_SWEEP = (0, 0.25, 0.5, 0.75, 1)


def measure(base: Run, out: Path, eps: float, seeds: Sequence[int]) -> tuple[Estimate, Estimate, float]:
    """Clean accuracy, accuracy under the paper's PGD, and the seconds of training."""
    trials = [Trial(replace(base, seed=seed), out / "choices") for seed in seeds]
    clean = estimate([trial.clean()[REFERENCE] for trial in trials])
    attacked = estimate([trial.attack("PGD", eps)[REFERENCE] for trial in trials])
    return clean, attacked, sum(trial.training()["seconds"] for trial in trials) / len(trials)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", default=SAMPLE, help="the paper sweeps p on cifar100; default: %(default)s")
    parser.add_argument("--paper", action="store_true", help="the paper's size and recipe, which want a GPU")
    parser.add_argument("--epochs", type=int, help="default: 3, or the paper's")
    parser.add_argument("--eps", type=float, default=8 / 255, help="of the attack; default: 8/255")
    parser.add_argument("--seeds", type=int, default=len(SEEDS))
    parser.add_argument("--images", type=int, default=500, help="test images")
    given = parser.parse_args(arguments)
    options = dict(FULL_RUN) if given.paper else SHORT_RUN | {"epochs": 3}
    options |= {"epochs": given.epochs} if given.epochs else {}
    size, seeds = {} if given.paper else NARROW, range(given.seeds)

    def measured(model: str, label: str = "", **changes: float) -> tuple[Estimate, Estimate, float]:
        base = Run(model, given.data, 0, options | {"architecture": size | changes}, given.images, label)
        return measure(base, given.out, given.eps, seeds)

    sweep = {p: measured("apode", f"-p{p}", p=p) for p in _SWEEP}
    pair = {"APODE": sweep[0.5], "ODE ensemble": measured("ode-ensemble")}
    rows = {f"APODE, p = {p}": found for p, found in sweep.items()} | {"ODE ensemble": pair["ODE ensemble"]}
    header = ["Model", "Clean", f"PGD {255 * given.eps:.3g}/255", "Training"]
    print(table(header, [[name, clean, attacked, f"{s:.0f} s"] for name, (clean, attacked, s) in rows.items()]))

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for column, label in enumerate(["clean", "under the paper's PGD"]):
        means, reaches = zip(*((100 * f[column].mean, 100 * f[column].reach) for f in sweep.values()), strict=True)
        left.errorbar(_SWEEP, means, reaches, marker="o", capsize=3, label=label)
        means, reaches = zip(*((100 * f[column].mean, 100 * f[column].reach) for f in pair.values()), strict=True)
        right.bar([0.3 * column - 0.15, 0.3 * column + 0.85], means, 0.3, yerr=reaches, capsize=3)
    left.set(title="The sweep over p", xlabel="p", xticks=_SWEEP, ylabel="accuracy, %", ylim=(0, 100))
    left.legend()
    right.set(title="APODE against the ODE ensemble", xticks=[0, 1], xticklabels=list(pair))
    save_plot(figure, given.out / "choices.png")


if __name__ == "__main__":
    run(main)
