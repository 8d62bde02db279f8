"""The searches that a device runs by itself, against the library's Square and the twin's own margin."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgeproof.perturb import Threat, margin, rounding_patches, square, square_patches
from edgeproof.runtime.patches import PatchSearch, try_patches
from edgeproof.runtime.verdict import leads_of, scores_of


def problem(shape, count):
    torch.manual_seed(0)
    images = torch.randint(256, (count, *shape)) / 255
    layers = torch.nn.Conv2d(shape[0], 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(32, 3)).requires_grad_(False)
    model[-1].bias -= model(images).mean(dim=0)
    return model, images, model(images).argmax(dim=1)


def searched(model, images, labels, start, patches, **options):
    search = PatchSearch(*(each.contiguous().numpy() for each in (images, start, labels, *patches)), **options)
    return torch.from_numpy(try_patches(lambda x, path: model(torch.from_numpy(x)).numpy(), search))


@pytest.mark.parametrize("shape", [(3, 12, 12), (1, 8, 14)])
def test_our_square_breaks_as_many_images_as_the_librarys(shape):
    (model, images, labels), threat = problem(shape, 300), Threat(0.012)
    start, patches = square_patches(images, threat, queries=150, generator=torch.Generator().manual_seed(0))
    found = (
        start,
        searched(model, images, labels, start, patches),
        square(model, images, labels, threat, queries=150, seed=0),
    )
    striped, ours, theirs = (float((model(x).argmax(dim=1) == labels).float().mean()) for x in found)
    assert 0.1 < theirs < striped - 0.15
    assert ours <= theirs + 0.03


@pytest.mark.parametrize("threat", [Threat(0.004), Threat(1.5 / 255, uint8=True), Threat(0.02, "l2")], ids=str)
def test_patches_stay_in_the_ball_and_only_lower_the_lead(threat):
    model, images, labels = problem((3, 9, 12), 6)
    length = threat.eps if threat.norm == "l2" else None
    patches = rounding_patches(torch.ones_like(images), threat, queries=50, generator=torch.Generator().manual_seed(0))
    found = searched(model, images, labels, images, patches, on_grid=threat.uint8, length=length, most_at_once=8)
    torch.testing.assert_close(threat.admit(found, images), found, atol=0 if threat.uint8 else 2e-7, rtol=0)
    assert (margin(model(found), labels) < margin(model(images), labels)).all()


@given(st.integers(0, 1000), st.booleans())
def test_a_lead_is_the_margin_and_is_negative_just_where_the_answer_is_wrong(seed, multi_label):
    rng = np.random.default_rng(seed)
    logits = rng.choice(np.float32([-2, -1, 0, 1, 3, np.nan, np.inf]), (30, 3), p=[0.18] * 5 + [0.05] * 2)
    labels = rng.random((30, 3)) < 0.5 if multi_label else rng.integers(3, size=30)
    leads, finite = leads_of(logits, labels), np.isfinite(logits).all(axis=1)
    assert ((leads >= 0) == (scores_of(logits, labels) == 1)).all()
    np.testing.assert_allclose(leads[finite], margin(torch.tensor(logits), torch.tensor(labels))[finite], atol=1e-20)
