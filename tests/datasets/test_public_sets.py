"""CIFAR-100, SVHN and STL-10, on files made to their published layouts; and downloads, from a loopback server."""

import errno
import hashlib
import io
import pickle
import shutil
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from scipy.io import savemat

from edgeproof.datasets import load_dataset
from edgeproof.datasets.download import SOURCES
from edgeproof.runtime import InputError, RequirementError

LABELS = np.array([0, 9, 1, 0])


def images(side):
    return np.random.default_rng(side).integers(256, size=(4, side, side, 3), dtype=np.uint8)


def cifar100():
    rows = images(32).transpose(0, 3, 1, 2).reshape(4, -1)
    batch = pickle.dumps({b"data": rows, b"fine_labels": LABELS.tolist(), b"coarse_labels": [3] * 4}, 2)
    meta = pickle.dumps({b"fine_label_names": [b"fine%d" % n for n in range(100)], b"coarse_label_names": []}, 2)
    return {"train": batch, "test": batch, "meta": meta}


def cifar10():
    batch = pickle.dumps({"data": images(32).transpose(0, 3, 1, 2).reshape(4, -1), "labels": LABELS.tolist()})
    meta = pickle.dumps({"label_names": list("abcdefghij")})
    return {name: meta if name == "batches.meta" else batch for name in SOURCES["cifar10"].members}


def svhn():
    arrays = {"X": np.stack(list(images(32)), axis=-1), "y": np.array([[10], [9], [1], [10]], np.uint8)}
    savemat(file := io.BytesIO(), arrays, do_compression=True)
    return dict.fromkeys(["train_32x32.mat", "test_32x32.mat"], file.getvalue())


def stl10():
    # MATLAB's own order for each height x width x channel image.
    parts = {"X": b"".join(image.tobytes(order="F") for image in images(96)), "y": bytes([1, 10, 2, 1])}
    files = {f"{split}_{part}.bin": content for split in ("train", "test") for part, content in parts.items()}
    return files | {"class_names.txt": b"airplane\nbird\ncar\ncat\ndeer\ndog\nhorse\nmonkey\nship\ntruck\n"}


MADE = {"cifar10": cifar10, "cifar100": cifar100, "svhn": svhn, "stl10": stl10}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def assert_is_what_was_written(dataset, name):
    np.testing.assert_array_equal(dataset.test.items, images(96 if name == "stl10" else 32))
    assert dataset.test.labels.tolist() == dataset.train.labels[:4].tolist() == LABELS.tolist()
    assert dataset.classes[9] == {"cifar10": "j", "cifar100": "fine9", "svhn": "9", "stl10": "truck"}[name]


@pytest.mark.parametrize("name", MADE)
def test_the_original_format_is_read_from_its_folder_or_the_one_above(tmp_path, name):
    write(tmp_path / "unpacked", MADE[name]())
    for folder in (tmp_path, tmp_path / "unpacked"):
        assert_is_what_was_written(load_dataset(folder), name)


@pytest.mark.parametrize(("name", "file"), [("cifar100", "test"), ("svhn", "test_32x32.mat"), ("stl10", "test_X.bin")])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_file_cut_short_is_named(tmp_path, name, file, kept):
    files = MADE[name]()
    write(tmp_path, files | {file: files[file][: int(kept * len(files[file]))]})
    with pytest.raises(InputError, match=file.replace("X", ".")):
        load_dataset(tmp_path)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A served folder, and the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("EDGEPROOF_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("EDGEPROOF_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield tmp_path / "served", asked
        server.shutdown()


def publish(served, name, monkeypatch):
    """Small files under the real names, with their own checksums in the real ones' place."""
    files = MADE[name]()
    if SOURCES[name].members:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            for member, content in (files | {"../../unlabeled_X.bin": b"unwanted"}).items():
                (entry := tarfile.TarInfo(f"top/{member}")).size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        files = dict.fromkeys(SOURCES[name].md5, packed.getvalue())
    write(served / name, files)
    sums = {file: hashlib.md5(files[file]).hexdigest() for file in SOURCES[name].md5}
    monkeypatch.setitem(SOURCES, name, replace(SOURCES[name], md5=sums))


@pytest.mark.parametrize("name", MADE)
def test_a_name_is_downloaded_once_and_again_if_the_cache_is_damaged(mirror, tmp_path, monkeypatch, name):
    served, asked = mirror
    publish(served, name, monkeypatch)
    for _ in range(2):
        assert_is_what_was_written(load_dataset(name), name)
    assert asked == [f"/{name}/{file}" for file in SOURCES[name].md5]
    assert not list(tmp_path.rglob("unlabeled*"))
    largest = max((tmp_path / "cache/data" / name).iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:500] + bytes(9) + largest.read_bytes()[509:])
    assert_is_what_was_written(load_dataset(name), name)
    assert len(asked) == 2 * len(SOURCES[name].md5)


def test_the_real_mnist_passes_its_published_checksums(mirror, test_data):
    shutil.copytree(test_data / "mnist", mirror[0] / "mnist", copy_function=shutil.copyfile).chmod(0o700)
    dataset = load_dataset("mnist")
    assert (dataset.name, len(dataset.train)) == ("mnist", 60_000)


def test_a_wrong_or_missing_file_is_refused_and_nothing_is_cached(mirror, tmp_path):
    with pytest.raises(RequirementError, match=r"cannot download .*/fashion-mnist/train-images.* 404"):
        load_dataset("fashion-mnist")
    write(mirror[0] / "svhn", svhn())
    with pytest.raises(InputError, match=r"train_32x32\.mat does not match its checksum"):
        load_dataset("svhn")
    assert not list((tmp_path / "cache/data").iterdir())


def test_a_download_that_fills_the_disk_names_the_cache_and_not_the_network(mirror, tmp_path, monkeypatch):
    publish(mirror[0], "svhn", monkeypatch)

    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "open", lambda *_, **__: Full())
    with pytest.raises(OSError, match=r"No space.*cache/data/svhn"):
        load_dataset("svhn")


def test_a_folder_of_the_same_name_is_preferred(mirror, tmp_path):
    write(tmp_path / "svhn", svhn())
    assert (len(load_dataset("svhn").train), mirror[1]) == (4, [])
