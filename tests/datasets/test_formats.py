import contextlib
import gzip
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from edgeproof.datasets import load_dataset
from edgeproof.datasets.cifar import read_batch
from edgeproof.datasets.idx import read_array
from edgeproof.runtime import InputError, InputShape

PIXELS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
CIFAR_BATCH = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(6, -1), "labels": [0, 1, 2, 3, 4, 5]}


def idx_bytes(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def save_images(root, *names):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[index]).save(root / name, "PNG")


def test_the_sample_is_named_and_balanced(sample):
    assert (sample.train.items.shape, sample.test.items.shape) == ((6000, 28, 28, 1), (1000, 28, 28, 1))
    assert sample.classes[sample.test.labels[0]] == "Ankle boot"
    assert np.bincount(sample.train.labels).min() > 500


def test_real_mnist(test_data):
    mnist = load_dataset(test_data / "mnist")
    assert (len(mnist.train), len(mnist.test), mnist.classes) == (60_000, 10_000, tuple("0123456789"))
    assert mnist.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert mnist.train.items.mean() / 255 == pytest.approx(0.1307, abs=1e-4)


@pytest.mark.filterwarnings("ignore:dtype")
def test_real_cifar_equals_what_pickle_reads(test_data):
    cifar = load_dataset(test_data / "cifar10")
    batch = pickle.loads((test_data / "cifar10/cifar-10-batches-py/test_batch").read_bytes(), encoding="latin1")
    np.testing.assert_array_equal(cifar.test.items.transpose(0, 3, 1, 2).reshape(10_000, -1), batch["data"])
    assert (cifar.test.labels.tolist(), len(cifar.train), cifar.classes[3]) == (batch["labels"], 50_000, "cat")


@given(array=arrays(np.uint8, array_shapes(min_dims=3, max_dims=3)), zipped=st.booleans())
def test_idx_round_trip(tmp_path_factory, array, zipped):
    file = tmp_path_factory.getbasetemp() / ("array.gz" if zipped else "array")
    file.write_bytes(gzip.compress(idx_bytes(array)) if zipped else idx_bytes(array))
    np.testing.assert_array_equal(read_array(file, 3), array)


@given(position=st.integers(0, 15), value=st.integers(0, 255), cut=st.integers(0, 40))
def test_an_idx_file_with_a_changed_header_or_length_is_refused(tmp_path_factory, position, value, cut):
    whole = idx_bytes(np.ones((2, 3, 4), np.uint8))
    damaged = (
        whole[:cut]
        if cut < 10
        else whole[:position] + bytes([value ^ (value == whole[position])]) + whole[position + 1 :]
    )
    file = tmp_path_factory.getbasetemp() / "damaged"
    file.write_bytes(damaged)
    with pytest.raises(InputError, match="damaged"):
        read_array(file, 3)


def test_idx_faults_name_the_file(tmp_path):
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx_bytes(PIXELS[..., 0]))
    with pytest.raises(InputError, match=r"train-labels-idx1-ubyte\.gz: no such file"):
        load_dataset(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx_bytes(np.arange(5, dtype=np.uint8)))
    with pytest.raises(InputError, match="6 images, but labels"):
        load_dataset(tmp_path)
    (tmp_path / "train-images.idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**31, 28, 28))
    with pytest.raises(InputError, match="the limit is 8"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_cifar_batches_saved_again_by_any_python(tmp_path, protocol):
    (tmp_path / "batch").write_bytes(pickle.dumps(CIFAR_BATCH, protocol))
    np.testing.assert_array_equal(read_batch(tmp_path / "batch").items, PIXELS)


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(InputError, match=r"data_batch_1 .* asks to run _?io\.open"):
        load_dataset(tmp_path)
    assert not (tmp_path / "created").exists()


@given(position=st.integers(0, 200), value=st.integers(0, 255))
def test_a_changed_cifar_batch_is_read_right_or_refused(tmp_path_factory, position, value):
    content = bytearray(pickle.dumps({**CIFAR_BATCH, "data": np.zeros((6, 3072), np.uint8)}, 4))
    content[position] = value
    file = tmp_path_factory.getbasetemp() / "batch"
    file.write_bytes(content)
    with contextlib.suppress(InputError):
        assert read_batch(file).items.shape == (6, 32, 32, 3)


def test_npz_forms_give_the_same_data(npz):
    labels = np.arange(6)
    for images, written in [(PIXELS, labels), (PIXELS / 255, labels[:, None]), (PIXELS, labels.astype(float))]:
        dataset = load_dataset(npz(images, written, classes=list("abcdef")))
        np.testing.assert_array_equal(dataset.train.items, PIXELS)
        assert (dataset.train.labels.tolist(), dataset.classes, dataset.test) == ([*range(6)], tuple("abcdef"), None)
    assert load_dataset(npz(PIXELS[..., 0])).train.items.shape == (6, 32, 32, 1)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (PIXELS.transpose(0, 3, 1, 2), None, "height, width, channels"),
        (PIXELS.astype(np.float32), None, r"must be in \[0, 1\]"),
        (PIXELS, np.arange(6) - 1, "labels must be from 0"),
        (PIXELS, np.arange(6) / 2, "whole numbers"),
        (PIXELS, np.eye(6), "labels of shape"),
        (PIXELS, np.array([{}] * 6), "plain arrays"),
        (PIXELS[:0], None, "no images"),
    ],
)
def test_bad_npz_files_are_refused(npz, images, labels, message):
    with pytest.raises(InputError, match=rf"data\.npz.*{message}"):
        load_dataset(npz(images, labels))


def test_class_folders_ignore_strays_and_name_a_broken_image(tmp_path):
    save_images(tmp_path, "dog/a.PNG", "cat/b.png", "cat/deep/c.png", "__MACOSX/cat/._b.png", "cat/._b.png")
    (tmp_path / "cat/Thumbs.db").write_bytes(b"x")
    dataset, shape = load_dataset(tmp_path), InputShape(channels=3, height=32, width=32)
    assert (dataset.classes, dataset.train.labels.tolist()) == (("cat", "dog"), [0, 0, 1])
    np.testing.assert_array_equal(dataset.train.pixels(shape), PIXELS[[1, 2, 0]])
    (tmp_path / "dog/broken.jpg").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"broken\.jpg is damaged"):
        load_dataset(tmp_path).train.pixels(shape)


def test_split_folders_share_one_list_of_classes(tmp_path):
    save_images(tmp_path, "train/2/a.png", "train/10/b.png", "val/10/c.png")
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, dataset.test.labels.tolist()) == (("2", "10"), [1])


def test_a_class_called_train_is_not_a_split(tmp_path):
    save_images(tmp_path, "bus/a.png", "train/b.png", "train/steam/c.png")
    assert load_dataset(tmp_path).classes == ("bus", "train")


def test_folders_are_matched_to_a_models_classes_by_name(tmp_path):
    save_images(tmp_path, "cat/a.png", "dog/b.png")
    dataset = load_dataset(tmp_path)
    assert dataset.audit_split(["dog", "bird", "cat"]).labels.tolist() == [2, 0]
    with pytest.raises(InputError, match="class 'cat'"):
        dataset.audit_split(["0", "1"])


def test_labels_beyond_a_models_classes_are_refused(npz):
    with pytest.raises(InputError, match="label 5, but the model has 2 classes"):
        load_dataset(npz(PIXELS)).audit_split(["cat", "dog"])


@given(counts=st.lists(st.integers(1, 30), min_size=1, max_size=5), seed=st.integers(0, 9))
def test_a_seeded_split_holds_out_a_fifth_of_each_class(tmp_path_factory, counts, seed):
    file, labels = tmp_path_factory.getbasetemp() / "split.npz", np.repeat(range(len(counts)), counts)
    np.savez(file, images=np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1), labels=labels)
    dataset = load_dataset(file).with_test_split(seed)
    assert sorted([*dataset.train.items.ravel(), *dataset.test.items.ravel()]) == list(range(len(labels)))
    assert np.bincount(dataset.test.labels, minlength=len(counts)).tolist() == [round(n / 5) for n in counts]
