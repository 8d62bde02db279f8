"""Regenerate the papers' tables. Stop it at any time: run again, it carries on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgeproof.runtime.atomic import write_file
from edgeproof.runtime.manifest import FP32, REFERENCE

from . import published
from .command import parser_for, run, table
from .intervals import Estimate, difference, estimate
from .scales import DENSE_MODELS, ODE_MODELS, SCALES, Family
from .trials import Results, Trial

Trials = dict[str, list[Trial]]
"""Each model's, one for each seed."""

_NAMES = ODE_MODELS | DENSE_MODELS
_UNDER_ARC = ("odenet", "apode", "apode-star")
_WHOLE_SPLIT = 10_000
_SMALL_EPS = 2 / 255
"""At the paper's eps an audit leaves these models next to nothing, and so cannot tell them apart."""


@dataclass(frozen=True)
class Column:
    title: str
    measure: Callable[[Trial], Results]
    key: str = REFERENCE

    def scores(self, trials: Sequence[Trial], key: str | None = None) -> np.ndarray:
        return np.array([self.measure(trial)[key or self.key] for trial in trials])


_CLEAN = Column("Clean", Trial.clean)


def apode_tables(data: str, trials: Trials, family: Family) -> Iterator[str]:
    settings = published.APODE_COLUMNS[data]
    columns, eps = [_perturbed(*setting) for setting in settings], settings[3][1]
    papers = {model: (None, *row, None) for model, row in published.APODE_TABLE_1[data].items()}
    yield f"### APODE's Table 1: accuracy on {data}"
    yield _by_model(trials, [_CLEAN, *columns, _audited(eps)], papers)
    yield from _doubts(trials, eps)

    count = family.arc_images
    pgd = Column(columns[3].title, lambda trial: {REFERENCE: columns[3].measure(trial)[REFERENCE][:count]})
    under_arc = Column(f"ARC {_eps(eps)}", lambda trial: trial.arc(eps, count))
    yield f"### APODE's ARC comparison: accuracy on {count:,} images of {data}"
    yield _by_model({model: trials[model][:1] for model in _UNDER_ARC}, [pgd, under_arc], {})
    yield published.APODE_ARC

    compared, apode, odenet = [_CLEAN, columns[1], *columns[3:], _audited(eps)], trials["apode"], trials["odenet"]
    gaps = {
        "Random paths minus a fixed path": [estimate(c.scores(apode) - c.scores(apode, FP32)) for c in compared],
        "Random paths minus ODENet": [difference(c.scores(apode), c.scores(odenet)) for c in compared],
    }
    yield f"### What random paths add on {data}, over {len(apode)} seeds"
    yield _differences(compared, gaps)


def dcc_ecnn_tables(data: str, trials: Trials, cifar10_c: Path | None) -> Iterator[str]:
    sizes = [own[0].training()["parameters"] for own in trials.values()]
    papers = {model: (accuracy,) for model, accuracy in published.DCC_ACCURACY[data].items()}
    yield f"### DCC-ECNN's Table II: accuracy on the whole test split of {data}"
    yield _by_model(trials, [Column("Clean", lambda trial: trial.clean(_WHOLE_SPLIT))], papers)
    yield f"The models have from {min(sizes):,} to {max(sizes):,} parameters."
    if data != "cifar10":
        return

    groups = {"noise": "Noise error", "blur": "Blur error", "all": "mCE"}
    errors = [Column(title, lambda trial: trial.corruptions(cifar10_c), group) for group, title in groups.items()]
    yield f"### DCC-ECNN's Tables I and IV: error under {'CIFAR-10-C' if cifar10_c else 're-created corruptions'}"
    yield _by_model(trials, errors, published.DCC_CORRUPTIONS)

    eps = published.DCC_EPS
    attacks = [_CLEAN, _perturbed("FGSM", eps), _perturbed("PGD", eps), _audited(eps), _audited(_SMALL_EPS)]
    yield "### DCC-ECNN's Tables III and V: accuracy under attack"
    yield _by_model(trials, attacks, {model: (None, *row, None, None) for model, row in published.DCC_ATTACKS.items()})
    yield from _doubts(trials, eps, _SMALL_EPS)

    corrupted = Column("Corrupted", lambda trial: {REFERENCE: 1 - errors[2].scores([trial])[0]})
    compared, own = [_CLEAN, corrupted, *attacks[1:3], attacks[4]], trials["dcc-ecnn"]
    gaps = {
        f"Minus {_NAMES[other]}": [difference(c.scores(own), c.scores(trials[other])) for c in compared]
        for other in ("ensemble-cnn", "dense-ensemble")
    }
    yield f"### What cross-connections add: DCC-ECNN over {len(own)} seeds"
    yield _differences(compared, gaps)


def _eps(eps: float) -> str:
    return f"{eps:g}" if eps == round(eps, 2) else f"{round(255 * eps)}/255"


def _perturbed(kind: str, strength: float) -> Column:
    if kind == "noise":
        return Column(f"Noise {_eps(strength)}", lambda trial: trial.noise(strength))
    return Column(f"{kind} {_eps(strength)}", lambda trial: trial.attack(kind, strength))


def _audited(eps: float) -> Column:
    return Column(f"Audit {_eps(eps)}", lambda trial: trial.audit(eps))


def _beside(ours: object, paper: float | None) -> str:
    return f"{ours}" if paper is None else f"{ours} *({paper})*"


def _by_model(trials: Trials, columns: Sequence[Column], papers: dict[str, Sequence[float | None]]) -> str:
    rows = []
    for model, own in trials.items():
        pairs = zip(columns, papers.get(model, [None] * len(columns)), strict=True)
        name = _NAMES[model].replace("*", r"\*") + f", {len(own)} seeds" * (len(own) > 1)
        rows.append([name, *(_beside(estimate(column.scores(own)), paper) for column, paper in pairs)])
    return table(["Model", *(column.title for column in columns)], rows)


def _differences(columns: Sequence[Column], gaps: dict[str, list[Estimate]]) -> str:
    rows = [[name, *(f"**{gap}**" if gap.excludes_zero else gap for gap in row)] for name, row in gaps.items()]
    return table(["Points of accuracy", *(column.title for column in columns)], rows)


def _doubts(trials: Trials, *budgets: float) -> Iterator[str]:
    for model, own in trials.items():
        for trial in own:
            for eps in budgets:
                if doubts := trial.audit(eps)["doubts"]:
                    which = f"{_NAMES[model]}, seed {trial.run.seed}, at {_eps(eps)}"
                    yield f"The audit of {which} noted: {'; '.join(doubts)}."


def regenerate(name: str, family: Family, out: Path, data_folder: Path | None, cifar10_c: Path | None) -> str:
    """One paper's tables, in Markdown."""
    by_data: dict[str, Trials] = defaultdict(lambda: defaultdict(list))
    for each in family.runs():
        by_data[each.data][each.model].append(Trial(each, out / name, data_folder))
    parts = []
    for data, trials in by_data.items():
        parts += apode_tables(data, trials, family) if name == "apode" else dcc_ecnn_tables(data, trials, cifar10_c)
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--scale", choices=SCALES, default="reduced", help="paper wants a GPU, and days")
    parser.add_argument("--only", choices=SCALES["paper"], help="one paper's tables")
    parser.add_argument("--data-folder", type=Path, help="holds mnist/, cifar10/ and so on; the rest is downloaded")
    parser.add_argument("--cifar10-c", type=Path, help="the folder of CIFAR-10-C's .npy files, if you have it")
    given = parser.parse_args()
    for name, family in SCALES[given.scale].items():
        if given.only in (None, name):
            text = regenerate(name, family, given.out / given.scale, given.data_folder, given.cifar10_c)
            write_file(given.out / given.scale / f"{name}.md", text.encode())
            print(text, flush=True)


if __name__ == "__main__":
    run(main)
