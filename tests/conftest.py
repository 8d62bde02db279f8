import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from edgeproof.cli import main
from edgeproof.datasets import SAMPLE, Fingerprints, load_dataset
from edgeproof.export import export, preview
from edgeproof.runtime import InputShape, RequirementError, timing
from edgeproof.runtime.engines import find_backend
from edgeproof.runtime.schema import DataUse
from edgeproof.train import Checkpoint, CheckpointInfo, save_checkpoint, train
from edgeproof.train.models import build_model
from edgeproof.train.presets import PRESETS

collect_ignore = ["platforms"]  # They are slow, and `make platforms` runs them.

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.register_profile("long", max_examples=1500, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# The real structures, at sizes that learn the sample in seconds.
TINY = {
    "apode": {"channels": 16, "groups": 4, "steps": 4},
    "dcc-ecnn": {"stem_channels": 16, "growth": 8, "depths": (1, 2, 3)},
}
REPEATABLE = {"device": "cpu", "precision": "fp32", "channels_last": True}
GREY = InputShape(channels=1, height=28, width=28)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """The same defaults on any machine, and no cache of the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEPROOF_BACKEND", "cpu")
        patch.setenv("EDGEPROOF_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("EDGEPROOF_API_KEY", raising=False)
        patch.setattr(preview, "_HELD_OUT", 8)
        patch.setattr(timing, "_BRIEF_CALLS", 1)
        yield


def pytest_runtest_setup(item):
    """`gpu` alone needs torch with CUDA. `gpu(backend=NAME)` needs that backend instead."""
    if marker := item.get_closest_marker("gpu"):
        try:
            if "backend" in marker.kwargs:
                find_backend(marker.kwargs["backend"])
            elif not torch.cuda.is_available():
                pytest.skip("needs PyTorch with an NVIDIA GPU")
        except RequirementError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session")
def test_data():
    if "EDGEPROOF_TEST_DATA" not in os.environ:
        pytest.skip("set EDGEPROOF_TEST_DATA to a folder that holds data/mnist and data/cifar10")
    return Path(os.environ["EDGEPROOF_TEST_DATA"]) / "data"


@pytest.fixture(scope="session")
def sample():
    return load_dataset(SAMPLE)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for name, size in TINY.items():
        out = folder / f"{name}.safetensors"
        train(name, data=SAMPLE, out=out, architecture=size, epochs=3, augmentation="none", validation=0, **REPEATABLE)
    return {name: folder / f"{name}.safetensors" for name in TINY}


@pytest.fixture(scope="session")
def bundles(checkpoints, tmp_path_factory):
    """Shared by every test, so not to be changed: `copy_bundle` gives a private one."""
    folder = tmp_path_factory.mktemp("bundles")
    return {name: export(file, out=folder / name, data=SAMPLE).bundle for name, file in checkpoints.items()}


@pytest.fixture
def copy_bundle(bundles, tmp_path):
    return lambda name: Path(shutil.copytree(bundles[name], tmp_path / f"{name}-copy"))


@pytest.fixture(params=list(TINY))
def model_name(request):
    return request.param


@pytest.fixture
def untrained(tmp_path):
    """Writes a checkpoint with seeded random weights, which `edit` may change first."""

    def write(config, shape=GREY, edit=None):
        torch.manual_seed(0)
        model = build_model(config, shape, 10).eval()
        if edit:
            with torch.no_grad():
                edit(model)
        info = CheckpointInfo(
            model=config,
            input=shape,
            classes=tuple("0123456789"),
            training=DataUse(source="none", images=0, split_seed=None),
            recipe=PRESETS[config.name]["small"].recipe,
            seed=0,
        )
        save_checkpoint(Checkpoint(info, model, Fingerprints()), tmp_path / "untrained.safetensors", force=True)
        return tmp_path / "untrained.safetensors"

    return write


@pytest.fixture
def npz(tmp_path):
    def write(images, labels=None, name="data.npz", **others):
        labels = np.arange(len(images)) % 10 if labels is None else labels
        np.savez(tmp_path / name, images=images, labels=labels, **others)
        return tmp_path / name

    return write


@pytest.fixture
def few(npz, sample):
    return npz(sample.train.items[:60], sample.train.labels[:60])


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
