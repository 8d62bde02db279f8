"""A third-party model's classes, from the lists and tables in which people keep them."""

import ast
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..runtime.errors import InputError, reading
from .dataset import Dataset
from .layout import class_name
from .matching import is_unnamed, positions

ClassNames = str | os.PathLike[str] | Sequence[str] | None
"""The names in the model's order, or a file of them."""

_MAX_BYTES = 2**25


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    """In the order of the model's outputs."""
    ids: tuple[str, ...] = ()
    """A second name for each, such as its WordNet id, by which data may call it."""

    @property
    def named(self) -> bool:
        return not is_unnamed(self.names)


def read_classes(file: Path) -> Classes:
    with reading(file, "a list of class names in UTF-8"):
        if file.stat().st_size > _MAX_BYTES:
            raise InputError(f"{file} is too large for a list of class names: the limit is {_MAX_BYTES >> 20} MiB")
        text = file.read_text("utf-8-sig").strip()
        if file.suffix.lower() == ".json" or re.fullmatch(r"\{.*\}|\[\s*['\"].*\]", text, re.DOTALL):
            return parse_classes(text)
        return _from_lines([line.strip() for line in text.split("\n") if line.strip()])


def parse_classes(text: str) -> Classes:
    """Parse a list of names, or a table from numbers to names or the reverse, as JSON or as Python prints it."""
    try:
        found = json.loads(text)
    except ValueError:
        found = ast.literal_eval(text)
    if isinstance(found, dict):
        found = found.get("id2label", found)
    entries = _in_order(found) if isinstance(found, dict) else found
    if isinstance(entries, list) and entries:
        if all(isinstance(entry, (str, int)) for entry in entries):
            return Classes(tuple(map(str, entries)))
        if all(isinstance(entry, list) and list(map(type, entry)) == [str, str] for entry in entries):  # Keras's.
            return Classes(tuple(name for _, name in entries), tuple(key for key, _ in entries))
    raise ValueError("it is no list of names, and no table of numbers and names")


def _in_order(table: dict[Any, Any]) -> list[Any]:
    by_name = all(isinstance(value, int) for value in table.values())
    numbered = {str(number): name for name, number in table.items()} if by_name else table
    numbered = {str(number): name for number, name in numbered.items()}
    if set(numbered) != set(map(str, range(len(table)))):
        raise ValueError("its classes are not numbered from 0, once each")
    return [numbered[str(number)] for number in range(len(table))]


def _from_lines(lines: list[str]) -> Classes:
    """Each may begin with its own number, or with its WordNet id."""
    matches = [re.fullmatch(r"(n\d{8}|\d+)[\s:,;]+(.+)", line) for line in lines]
    if lines and all(matches):
        keys, names = zip(*(match.groups() for match in matches if match), strict=True)
        if is_unnamed(keys):
            return Classes(names)
        if all(key.startswith("n") for key in keys):
            return Classes(names, keys)
    return Classes(tuple(lines))


def given_classes(count: int, given: str | os.PathLike[str] | Sequence[str]) -> Classes:
    found = read_classes(Path(given)) if isinstance(given, (str, os.PathLike)) else Classes(tuple(map(str, given)))
    if len(found.names) != count:
        raise InputError(f"--classes gives {len(found.names):,} names, and the model has {count:,} classes")
    return Classes(tuple(map(class_name, found.names)), found.ids)


def renamed_classes(own: Classes, given: str | os.PathLike[str] | Sequence[str]) -> Classes:
    """Return other names for a bundle's classes. The bundle still serves its own, so `given` may not reorder them."""
    found = given_classes(len(own.names), given)
    places = positions(found.names, own.names, own.ids) if own.named and found.named else []
    if moved := [(index, place) for index, place in enumerate(places) if place >= 0 and place != index]:
        index, place = moved[0]
        raise InputError(
            f"--classes has {found.names[index]!r} at {index}, and the bundle serves that as class {place}: "
            f"if the bundle is wrong, export it again with --classes"
        )
    return found


def model_classes(count: int, given: ClassNames, own: Classes | None, dataset: Dataset | None) -> Classes:
    """Return the `given` classes, else the model's own, else the data's in order if it has `count`, else numbers."""
    if given is not None:
        return given_classes(count, given)
    if own and (len(own.names), count) == (1, 2):  # One score, for the one thing that it looks for.
        return Classes((f"not {own.names[0]}", own.names[0]))
    if own and len(own.names) == count and own.named:
        return own
    numbers = tuple(map(str, range(count)))
    if dataset and len(dataset.classes) == count and set(dataset.classes) != set(numbers):
        return Classes(dataset.classes)
    return Classes(numbers)
