"""A large JPEG is decoded at a fraction of its size, and must still be cut and scaled as the whole one is."""

import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from edgeproof.audit import audit
from edgeproof.export import export
from edgeproof.runtime import InputError, InputShape, decoding, load, threads
from edgeproof.runtime.images import batches, read_all, read_fitted, stored_shape, to_batch
from edgeproof.train import load_checkpoint, save_checkpoint, train

FORMATS = Path(__file__).parent.parent / "formats"
SHAPE = InputShape(channels=3, height=24, width=32, reduces_jpegs=True)
WAYS = {
    "cover": {},
    "stretch": {"stretch": True},
    "resize": {"resize": 36},
    "torchvision": {"resize": 37, "cropping": "torchvision", "interpolation": "bicubic"},
    "transformers": {"resize": 35, "cropping": "transformers", "stretch": True, "channels": 1},
}


def save_photo(file, size=(809, 601), seed=0, orientation=1, **options):
    """Its slopes are steep enough to show a shift of a tenth of the model's pixel. Eight divides neither side."""
    coarse = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file, quality=95, exif=exif, **options)
    return file


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("way", WAYS)
def test_it_gives_nearly_the_pixels_of_the_whole_photo(tmp_path, way, orientation):
    file, shape = save_photo(tmp_path / "a.jpg", orientation=orientation), SHAPE.model_copy(update=WAYS[way])
    whole = read_fitted(file, shape.model_copy(update={"reduces_jpegs": False}))
    assert 0 < np.abs(read_fitted(file, shape).astype(int) - whole).mean() < 0.8
    with Image.open(file) as image:
        assert stored_shape(file) == (*ImageOps.exif_transpose(image).size[::-1], 3)


@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        ("a.jpg", (809, 601), {"reduces_jpegs": False}),
        ("a.jpg", (809, 601), {"interpolation": "nearest"}),
        ("a.jpg", (400, 191), {}),
        ("a.png", (809, 601), {}),
    ],
)
def test_any_other_file_gets_the_very_pixels_that_pillow_gives(tmp_path, name, size, changes):
    file, shape = save_photo(tmp_path / name, size), SHAPE.model_copy(update=changes)
    with Image.open(file) as image:
        expected = ImageOps.fit(image, (32, 24), Image.Resampling[shape.interpolation.upper()])
    np.testing.assert_array_equal(read_fitted(file, shape), expected)


def test_threads_keep_the_order_and_name_the_first_broken_file(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 4)
    files = [save_photo(tmp_path / f"{n}.jpg", (809 // (1 + n % 3), 601), seed=n) for n in range(9)]
    expected = np.stack([read_fitted(file, SHAPE) for file in files])
    np.testing.assert_array_equal(read_all(files, SHAPE), expected)
    np.testing.assert_array_equal(np.concatenate(list(batches(files, SHAPE, 4))), to_batch(expected))
    for file in files[5], files[7]:
        file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"5\.jpg is damaged"):
        read_all(files, SHAPE)


@pytest.mark.parametrize(("options", "most"), [({}, 3), ({"progressive": True}, 1)])
def test_images_that_take_much_memory_are_decoded_one_at_a_time(tmp_path, monkeypatch, options, most):
    """A progressive JPEG is held whole, however far it is reduced."""
    running, counts, as_shown = set(), [], decoding.as_shown

    def watched(image, name):
        if not name.startswith(str(tmp_path)):  # After an error, another test's threads finish their files.
            return as_shown(image, name)
        running.add(threading.get_ident())
        time.sleep(0.2)
        counts.append(len(running))
        running.remove(threading.get_ident())
        return as_shown(image, name)

    monkeypatch.setattr(threads, "cores", lambda: 3)
    monkeypatch.setattr(decoding, "as_shown", watched)
    monkeypatch.setattr(decoding, "_MOST_SHARED_PIXELS", 100_000)
    read_all([save_photo(tmp_path / "a.jpg", **options)] * 3, SHAPE)
    assert max(counts) == most


def test_training_the_audit_and_prediction_see_the_same_pixels(tmp_path):
    files = [save_photo(tmp_path / "photos" / "ab"[n % 2] / f"{n:02}.jpg", (401, 303), seed=n) for n in range(40)]
    size = {"stem_channels": 4, "width": 2, "depth": 1}
    trained = train("resnet", data=tmp_path / "photos", out=tmp_path / "m", architecture=size, epochs=1)
    bundle = export(trained.checkpoint, out=tmp_path / "bundle", targets=["cpu"]).bundle
    result = audit(bundle, data=tmp_path / "photos", checks=["clean"], out=tmp_path / "audit")
    assert "images left out because training or calibration used them: 32" in result.notes

    classifier, evidence = load(bundle), np.load(tmp_path / "audit/evidence.npz")
    audited = np.array(sorted(files), object)[evidence["indices"]].tolist()
    assert classifier.input.reduces_jpegs
    np.testing.assert_array_equal(classifier.logits(audited), classifier.logits(evidence["images"]))


@pytest.mark.parametrize(
    ("source", "seed", "reduces"), [("photos", None, False), ("svhn", 0, False), ("cifar10", None, True)]
)
def test_an_earlier_model_that_may_have_seen_large_photos_still_decodes_them_whole(tmp_path, source, seed, reduces):
    """Or an audit would not recognise them as its training images."""
    earlier = load_checkpoint(FORMATS / "v1/model.safetensors")
    info = earlier.info.model_copy(
        update={"training": earlier.info.training.model_copy(update={"source": source, "split_seed": seed})}
    )
    save_checkpoint(replace(earlier, info=info), tmp_path / "m")
    assert load(export(tmp_path / "m", out=tmp_path / "b", targets=["cpu"]).bundle).input.reduces_jpegs is reduces
    assert not load(FORMATS / "v1/bundle").input.reduces_jpegs
