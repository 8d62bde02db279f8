"""The commands in the two environments of `minimums.sh`. The device's has NumPy 1, and no torch to run the tests on."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from machines import Machine
from PIL import Image
from servers import running

from edgeproof.datasets import SAMPLE
from edgeproof.runtime import load
from edgeproof.runtime.images import to_batch

DEVICE = os.environ.get("EDGEPROOF_TEST_DEVICE_PYTHON")
pytestmark = pytest.mark.skipif(not DEVICE, reason="`make minimums` runs these")


def output_of(python, *arguments, exits=(0,)):
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode in exits, done.stderr
    assert not re.search(r"\wWarning: ", done.stderr), "a library's warning would reach the user"
    return done.stdout


def test_every_variant_gives_the_workstations_answers(bundles, model_name, sample, tmp_path):
    np.save(images := tmp_path / "images.npy", sample.test.items[:16])
    survey = Path(__file__).with_name("survey.py"), bundles[model_name], images
    here, there = (json.loads(output_of(python, *survey)) for python in (sys.executable, DEVICE))
    assert (list(there["engines"]), there["problems"]) == (["cpu", "openvino"], [])
    assert all("logits" in each for answers in there["answers"].values() for each in answers.values())
    assert there == here


def test_the_devices_commands_take_what_the_workstations_wrote(bundles, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edgeproof, bundle = ("-m", "edgeproof.cli"), bundles["dcc-ecnn"]
    options = "--data", SAMPLE, "--eps", "2/255", "--samples", 32, "--effort", "quick", "--out", "report", "--dry-run"
    output_of(
        sys.executable, *edgeproof, "audit", bundle, *options, "--on", Machine((DEVICE,)).as_device(), exits=(0, 3)
    )
    Image.fromarray(sample.test.items[0, ..., 0]).resize((90, 60)).save("photo.jpg")
    for arguments in (
        ["doctor"],
        ["predict", bundle, "photo.jpg"],
        ["bench", bundle, "--batch", 1],
        ["verify", bundle, "--evidence", "report/evidence.npz"],
        ["triton", bundle, "--out", "repository"],
    ):
        output_of(DEVICE, *edgeproof, *arguments)
    classifier, images = load(bundle), to_batch(sample.test.items[:3])
    with running(bundle, python=(DEVICE,)) as server:
        np.testing.assert_allclose(server.logits(images), classifier.run(images), atol=1e-5)
        answer = json.loads(server.ask("/predict", Path("photo.jpg").read_bytes())[1])
    np.testing.assert_allclose(answer["probabilities"], classifier.predict("photo.jpg")[0].probabilities, atol=1e-5)
