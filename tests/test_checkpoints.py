"""The checkpoints in the repository."""

from pathlib import Path

import pytest

from edgeproof.datasets import load_dataset
from edgeproof.export import export
from edgeproof.runtime import load
from edgeproof.train import load_checkpoint
from edgeproof.train.options import configure, gather, recipe_for
from edgeproof.train.presets import find_preset

FOLDER = Path(__file__).parent.parent / "checkpoints"
CLEAN = {"apode-mnist": 0.985, "apode-mnist-robust": 0.97, "dcc-ecnn-cifar10": 0.86, "dcc-ecnn-cifar10-robust": 0.70}


@pytest.mark.parametrize("name", CLEAN)
def test_it_is_small_and_is_what_its_options_file_describes(name):
    model, options = gather(None, FOLDER / f"{name}.toml", {})
    info, preset = load_checkpoint(options["out"]).info, find_preset(model, "small")
    assert (info.model, info.recipe) == (configure(preset, options), recipe_for(preset, options, info.training.images))
    assert (options["out"].stem, options["data"]) == (name, info.training.source)
    assert options["out"].stat().st_size < 3_000_000


@pytest.mark.parametrize("name", CLEAN)
def test_its_fp32_export_reaches_its_clean_accuracy(name, test_data, tmp_path):
    bundle = export(FOLDER / f"{name}.safetensors", out=tmp_path / "bundle", precisions=["fp32"]).bundle
    test = load_dataset(test_data / ("mnist" if "mnist" in name else "cifar10")).test
    assert ([prediction.index for prediction in load(bundle).predict(test.items)] == test.labels).mean() >= CLEAN[name]
