"""The public data sets, fetched by name into the cache. A folder there is either whole and checked, or absent."""

import hashlib
import http.client
import json
import os
import shutil
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..runtime.cache import cache_folder
from ..runtime.errors import InputError, RequirementError, describe, writing
from ..runtime.progress import Progress

_CHUNK = 2**20
_LARGEST_FILE = 4 * 2**30
_TIMEOUT_SECONDS = 60
_ABANDONED_SECONDS = 24 * 3600
_RECEIPT = "checksums.json"


@dataclass(frozen=True)
class Download:
    url: str
    md5: Mapping[str, str]
    """Each file's, as its publisher gives it."""
    members: tuple[str, ...] = ()
    """If the file is a tar archive, what to take from it."""


def _idx(*sums: str) -> dict[str, str]:
    names = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
    return dict(zip(names, sums, strict=True))


SOURCES = {
    "mnist": Download(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        _idx(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": Download(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        _idx(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
        ("batches.meta", "test_batch", *(f"data_batch_{number}" for number in range(1, 6))),
    ),
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
        ("meta", "train", "test"),
    ),
    "svhn": Download(
        "http://ufldl.stanford.edu/housenumbers",
        {"train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373", "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3"},
    ),
    "stl10": Download(
        "http://ai.stanford.edu/~acoates/stl10",
        {"stl10_binary.tar.gz": "91f7769df0f17e558f3565bffb0c7dfb"},
        ("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin", "class_names.txt"),
    ),
}


def fetch(name: str, progress: Progress) -> Path:
    """Fetch the data set and return its folder. `EDGEPROOF_MIRROR` is a copy's URL, with a folder for each name."""
    source, folder, mirror = SOURCES[name], cache_folder() / "data" / name, os.environ.get("EDGEPROOF_MIRROR")
    if _is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.parent.glob(f".{name}.*"):  # What a killed download left.
        with suppress(OSError):
            if time.time() - abandoned.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(abandoned)
    with writing(folder), tempfile.TemporaryDirectory(prefix=f".{name}.", dir=folder.parent) as scratch:
        staged, url = Path(scratch, name), f"{mirror.rstrip('/')}/{name}" if mirror else source.url
        staged.mkdir()
        for file, expected in source.md5.items():
            _download(f"{url}/{file}", staged / file, progress)
            if _md5(staged / file) != expected:
                raise InputError(f"{url}/{file} does not match its checksum: it was cut short, or is another file")
            if source.members:
                _unpack(staged / file, source.members)
        (staged / _RECEIPT).write_text(json.dumps({file.name: _md5(file) for file in staged.iterdir()}))
        try:
            staged.rename(folder)
        except OSError:  # It is there already: damaged, or just fetched by another process.
            if not _is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                staged.rename(folder)
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        return all(_md5(folder / name) == md5 for name, md5 in json.loads((folder / _RECEIPT).read_bytes()).items())
    except (OSError, ValueError):
        return False


def _download(url: str, file: Path, progress: Progress) -> None:
    with file.open("wb") as target:
        for chunk, total in _chunks(url):
            target.write(chunk)
            progress(f"downloading {file.name}", target.tell() >> 10, total >> 10, "KiB")


def _chunks(url: str) -> Iterator[tuple[bytes, int]]:
    """Each with the size of the whole. Apart from the writing, so that a full disk is not blamed on the network."""
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            total, received = int(response.headers.get("Content-Length", 0)), 0
            while max(total, received) <= _LARGEST_FILE and (chunk := response.read(_CHUNK)):
                received += len(chunk)
                yield chunk, max(total, received)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RequirementError(
            f"cannot download {url}: {describe(error)}; give --data the folder of a copy instead"
        ) from error


def _unpack(file: Path, names: tuple[str, ...]) -> None:
    with tarfile.open(file, "r|gz") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (content := archive.extractfile(member)):
                with file.with_name(name).open("wb") as target:
                    shutil.copyfileobj(content, target)
    file.unlink()


def _md5(file: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()
