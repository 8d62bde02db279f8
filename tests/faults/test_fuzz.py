"""A manifest, an audit record or a checkpoint's metadata, with any value changed, is read or refused.

The idx, CIFAR and request readers have theirs beside their other tests. HYPOTHESIS_PROFILE=long runs many more.
"""

import json
import shutil
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgeproof.runtime import EdgeproofError, InputError, load
from edgeproof.train import load_checkpoint
from edgeproof.train.tensor_file import _digest

V1 = Path(__file__).parent.parent / "formats/v1"
GONE = object()
VALUES = st.sampled_from([GONE, None, True, [], {}, [[]], "", "../x", "\ud800", "1", 0, 1, 3, -1, 0.5, 4096, 10**30])
VALUES |= st.floats() | st.integers(-5, 70) | st.lists(st.integers(-1, 3), max_size=4)


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    return [place for key, child in children for place in ((*path, key), *places(child, (*path, key)))]


def changed(text, data):
    document = json.loads(text)
    *path, last = data.draw(st.sampled_from(places(document)))
    parent, value = reduce(getitem, path, document), data.draw(VALUES)
    if value is GONE:
        del parent[last]
    else:
        parent[last] = value
    return json.dumps(document)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(shutil.copytree(V1, tmp_path_factory.mktemp("fuzz"), dirs_exist_ok=True))


@pytest.mark.parametrize("pattern", ["manifest.json", "audits/int8-cpu-*.json"])
@given(st.data(), st.sampled_from([None, "reference", "int8-cpu"]))
def test_a_bundles_json(folder, pattern, data, variant):
    file, images = next((folder / "bundle").glob(pattern)), np.arange(784, dtype=np.uint8).reshape(1, 28, 28)
    original = file.read_text()
    file.write_text(changed(original, data))
    try:
        with suppress(EdgeproofError):
            (prediction,) = load(folder / "bundle", variant=variant).predict(images)
            assert prediction.probabilities.sum() == pytest.approx(1, abs=1e-4)
    finally:
        file.write_text(original)


def rewritten(folder, text=lambda text: text, tensors=lambda tensors: tensors):
    """With a checksum that fits, as only a deliberate change would have."""
    with safetensors.safe_open(V1 / "model.safetensors", "pt") as file:
        metadata = text(file.metadata()["edgeproof"])
    stored = tensors(safetensors.torch.load_file(V1 / "model.safetensors"))
    safetensors.torch.save_file(
        stored, folder / "changed", {"edgeproof": metadata, "sha256": _digest(metadata, stored)}
    )
    return folder / "changed"


@given(st.data())
def test_a_checkpoints_metadata(folder, data):
    with suppress(InputError), torch.no_grad():
        checkpoint = load_checkpoint(rewritten(folder, lambda text: changed(text, data)))
        side = min(64, checkpoint.info.input.height)
        logits = checkpoint.model(torch.zeros(1, checkpoint.info.input.channels, side, side))
        assert logits.shape == (1, len(checkpoint.info.classes))


def test_weights_of_another_type_are_refused(folder):
    file = rewritten(folder, tensors=lambda tensors: tensors | {"normalize.std": tensors["normalize.std"].double()})
    with pytest.raises(InputError, match=r"normalize\.std is not torch\.float32"):
        load_checkpoint(file)
