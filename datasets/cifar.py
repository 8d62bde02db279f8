"""CIFAR-10's and CIFAR-100's Python batches. They are pickles, read without calling anything that they name."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.errors import reading
from .dataset import Dataset, Split, check_size, from_splits

_KIND = "a CIFAR batch"


def is_cifar10(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("batches.meta", "data_batch_1", "test_batch"))


def is_cifar100(folder: Path) -> bool:
    return sum((folder / name).is_file() for name in ("meta", "train", "test")) >= 2


def read_cifar10(folder: Path) -> Dataset:
    parts = [read_batch(folder / f"data_batch_{number}") for number in range(1, 6)]
    train = Split(np.concatenate([p.items for p in parts]), np.concatenate([p.labels for p in parts]))
    names = _read_names(folder / "batches.meta", "label_names")
    return from_splits(folder, [train, read_batch(folder / "test_batch")], names)


def read_cifar100(folder: Path) -> Dataset:
    splits = [read_batch(folder / name, "fine_labels") for name in ("train", "test")]
    return from_splits(folder, splits, _read_names(folder / "meta", "fine_label_names"))


def read_batch(file: Path, labels: str = "labels") -> Split:
    with reading(file, _KIND):
        batch = _unpickle(file)
        planes = np.frombuffer(batch["data"].content(), np.uint8).reshape(-1, 3, 32, 32)
        return Split.checked(file, planes.transpose(0, 2, 3, 1), np.array([int(n) for n in batch[labels]]))


def _read_names(file: Path, key: str) -> list[str]:
    with reading(file, _KIND):
        return [_text(name) for name in _unpickle(file)[key]]


class _Inert:
    """Takes the place of a NumPy array or dtype, and only remembers what the pickle gave it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def content(self) -> bytes:
        if self.state is None:  # Protocol 5 passes the buffer to the constructor.
            content, dtype, _, order = self.arguments
            fortran = order == "F"
        else:
            _, _, dtype, fortran, content = self.state
        if _text(dtype.arguments[0]) != "u1" or fortran:
            raise ValueError("its pixels are not rows of uint8")
        return content


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            # A class of its own each time, since a pickle can set attributes on what it is handed.
            return type(name, (_Inert,), {})
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes at protocol 2.
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _unpickle(file: Path) -> dict[str, Any]:
    check_size(file, file.stat().st_size)
    pickled = file.read_bytes()
    # The unpickler would set aside memory for any length, or any slot in its memo, that a few bytes name.
    for opcode, slot, _ in pickletools.genops(pickled):
        if opcode.name.endswith("PUT") and isinstance(slot, int) and slot > len(pickled):
            raise ValueError("it names more objects than it can hold")
    content = _Unpickler(io.BytesIO(pickled), encoding="bytes").load()
    return {_text(key): value for key, value in content.items()}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
