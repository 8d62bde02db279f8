"""The papers' experiments, at a size that only shows that they run, resume and count rightly."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from edgeproof.runtime import InputError, InputShape
from edgeproof.train.models import build_model
from edgeproof.train.options import configure
from edgeproof.train.presets import PRESETS
from papers import choices, latent_ode, scales, spheres, tables, trials
from papers.intervals import difference, estimate

ODE = {"channels": 4, "groups": 2, "steps": 2}
DENSE = {"stem_channels": 4, "growth": 2, "depths": [1, 1, 1]}


@pytest.fixture
def data_folder(sample, tmp_path):
    """Grey 16x16 stand-ins under the real sets' names."""
    for name in ("mnist", "cifar10"):
        for split, part in (("train", sample.train[:100]), ("test", sample.test[:10])):
            for index, (pixels, label) in enumerate(zip(part.items, part.labels % 2, strict=True)):
                (folder := tmp_path / "data" / name / split / str(label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels[6:22, 6:22, 0]).save(folder / f"{index}.png")
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("paper", "sizes", "wanted"),
    [
        ("apode", dict.fromkeys(["odenet", "apode", "apode-star"], ODE), ["*(77.4)*", "ARC 0.2", "minus ODENet"]),
        (
            "dcc-ecnn",
            {"ensemble-cnn": {"stem_channels": 4, "width": 2}, "dense-ensemble": DENSE, "dcc-ecnn": DENSE},
            ["*(30.1)*", "*(95.1)*", "Audit 2/255", "Minus Ensemble CNN"],
        ),
    ],
)
def test_tables_are_made_once_and_resume_to_the_same_figures(data_folder, tmp_path, monkeypatch, paper, sizes, wanted):
    monkeypatch.setattr(scales, "SEEDS", (0, 1))
    family = replace(scales.SCALES["reduced"][paper], models=tuple(sizes), sizes=sizes, images=4, arc_images=2)
    text = tables.regenerate(paper, family, tmp_path, data_folder, None)
    assert [part for part in wanted if part not in text] == []

    monkeypatch.delattr(trials, "train")
    lost = sorted(tmp_path.glob(f"{paper}/*/{paper}-1/[Pa]*.json"))
    before = [json.loads(file.read_text()) for file in lost]
    for file in lost:
        file.unlink()
    assert tables.regenerate(paper, family, tmp_path, data_folder, None) == text
    assert [json.loads(file.read_text()) for file in lost] == before != []
    with pytest.raises(InputError, match="another scale"):
        tables.regenerate(paper, replace(family, images=5), tmp_path, data_folder, None)


def test_the_reduced_models_of_dcc_ecnns_tables_are_one_size():
    sizes, shape = [], InputShape(channels=3, height=32, width=32)
    for model, size in scales.SCALES["reduced"]["dcc-ecnn"].sizes.items():
        network = build_model(configure(PRESETS[model]["small"], {"architecture": size}), shape, 10)
        sizes.append(sum(parameter.numel() for parameter in network.parameters()))
    assert sizes == pytest.approx([118_330] * 6, rel=0.05)


def test_intervals_cover_the_truth_when_both_seeds_and_images_vary():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        ease = rng.uniform(0.3, 0.7, 200)
        these, those = (rng.random((3, 200)) < ease + gain + rng.normal(0, 0.03, (3, 1)) for gain in (0.05, 0))
        covered.append(
            [abs(e.mean - t) <= e.reach for e, t in [(estimate(these), 0.55), (difference(these, those), 0.05)]]
        )
    assert (np.mean(covered, axis=0) >= 0.95).all()


def test_with_many_images_a_difference_is_welchs_interval():
    these, those = [0.50, 0.60, 0.58], [0.40, 0.41, 0.43]
    found = difference(*(np.repeat(np.array(runs)[:, None], 100_000, axis=1) for runs in (these, those)))
    expected = stats.ttest_ind(these, those, equal_var=False).confidence_interval()
    assert (found.mean - found.reach, found.mean + found.reach) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("example", "plot"), [(spheres, "spheres.png"), (latent_ode, "latent-ode.png")])
def test_the_toy_examples_print_a_table_and_draw(example, plot, tmp_path, capsys):
    example.main(["--steps", "2", "--seeds", "1", "--out", str(tmp_path)])
    assert "APODE | " in capsys.readouterr().out
    assert Image.open(tmp_path / plot).width >= 900


def test_the_sweep_prints_a_table_and_draws(few, tmp_path, capsys):
    choices.main(["--data", str(few), "--epochs", "1", "--seeds", "1", "--images", "2", "--out", str(tmp_path)])
    assert capsys.readouterr().out.count("\n| APODE, p = ") == 5
    assert Image.open(tmp_path / "choices.png").width >= 900


def test_the_toy_data_is_the_papers():
    torch.manual_seed(0)
    points, targets = spheres.spheres(200, 2)
    assert points[targets < 0].norm(dim=1).max() <= 0.5 < 1 <= points[targets > 0].norm(dim=1).min()
    amplitudes, times, values = latent_ode.series(100)
    noise = values - latent_ode.truth(amplitudes, times)
    assert ((noise > 0).float().mean().item(), noise.max().item()) == pytest.approx((0.1, 2), abs=0.02)
