"""A CPU has no TF32 to show, so these read torch's settings at the moment when a GPU's kernels would."""

import subprocess
import sys

import pytest
import torch
import toys

from edgeproof.audit import Sampler, Screen, audit, check_options
from edgeproof.compress import FEWER_STEPS, Teacher, distil
from edgeproof.datasets import SAMPLE, Fingerprints
from edgeproof.graph import Twin, from_bytes
from edgeproof.perturb import Threat

EXACT = (False, False, True)


def settings():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.deterministic


@pytest.fixture
def backward_passes(monkeypatch):
    """The settings in each backward pass through any twin, in a program that has asked for TF32."""
    seen, run = [], Twin._run

    def watched(*arguments):
        if (scores := run(*arguments)).requires_grad:
            scores.register_hook(lambda gradient: seen.append(settings()))
        return scores

    monkeypatch.setattr(Twin, "_run", watched)
    torch.backends.cuda.matmul.allow_tf32 = True
    yield seen
    left, torch.backends.cuda.matmul.allow_tf32 = settings(), False
    assert left == (True, True, False)


def test_an_audit_takes_every_gradient_exactly(backward_passes, copy_bundle):
    audit(copy_bundle("dcc-ecnn"), data=SAMPLE, samples=4, effort="quick", checks=["adversarial"])
    assert set(backward_passes) == {EXACT}


def test_the_searchs_screen_takes_every_gradient_exactly(backward_passes):
    reference, rounded = (toys.subject(toys.reader(toys.STRONG, rounded=rounded)) for rounded in (False, True))
    sample = Sampler(toys.make_data(20), toys.SHAPE, Fingerprints(), 0)
    sample.take(20)
    screen = Screen(reference, sample, "ab", check_options(eps=0.1, checks=["adversarial"]), None, 100)
    before = len(backward_passes)
    screen(rounded)
    assert (set(backward_passes), 0 < before < len(backward_passes)) == ({EXACT}, True)


def test_fine_tuning_takes_every_gradient_exactly(backward_passes):
    data, teacher = toys.make_data(8), toys.subject(toys.reader(toys.STRONG)).engine.run
    teacher = Teacher(teacher, lambda i: (data.items[i], data.labels[i]), 8, Threat(0.1))
    distil(from_bytes(toys.reader(toys.FAINT)), teacher, FEWER_STEPS)
    assert set(backward_passes) == {EXACT}


def test_it_overrides_and_restores_torchs_newer_setting_too():
    """In a process of its own, since torch cannot go back to the older settings."""
    program = """
import torch
from edgeproof.graph import exact_arithmetic
def precisions():
    return {torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision}
torch.backends.fp32_precision = "tf32"
with exact_arithmetic(), exact_arithmetic():
    assert precisions() == {"ieee"}
assert precisions() == {"tf32"}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
