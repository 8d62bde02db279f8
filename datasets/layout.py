"""Which folders of a tree of images are splits, and which are classes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.errors import InputError

TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout")
"""In order of preference."""
_WORDS = TRAINING_NAMES + HELD_OUT_NAMES
_SPLIT_NAME = re.compile(rf"(.*[-_ ])?({'|'.join(_WORDS)})([-_ ].*|set|data)?", re.IGNORECASE)


@dataclass
class Folder:
    path: Path
    images: list[Path] = field(default_factory=list)
    """In it and below it."""

    @property
    def loose(self) -> list[Path]:
        depth = len(self.path.parts) + 1
        return [image for image in self.images if len(image.parts) == depth]

    def children(self) -> dict[str, "Folder"]:
        """Return the subfolders that hold images."""
        found: dict[str, Folder] = {}
        depth = len(self.path.parts)
        for image in self.images:
            if len(image.parts) > depth + 1:
                if (name := class_name(image.parts[depth])) not in found:
                    found[name] = Folder(self.path / image.parts[depth])
                found[name].images.append(image)
        return found


def class_name(folder_name: str) -> str:
    """Return a folder's name with accents composed: macOS decomposes them, and a class must match across systems."""
    return unicodedata.normalize("NFC", folder_name)


def find_splits(root: Folder) -> tuple[list[Folder], list[str]]:
    """Find the folders of classes or unlabelled images, training split first, with a note on each one left out."""
    children = root.children()
    training, held_out = _named_as_splits(list(children))
    classes = {name: set(children[name].children()) for name in children}
    splits = [name for name in training + held_out if classes[name]]
    others = [name for name in children if name not in training + held_out]
    if not splits and training and held_out and not others:
        why = f"is left out: only {training[0]}/ and {held_out[0]}/ are read"
        rest = (children[name] for name in training[1:] + held_out[1:])
        return [children[training[0]], children[held_out[0]]], [f"{x.path} ({counted(x.images)}) {why}" for x in rest]
    if not splits or (others and _are_classes(root, splits, others, classes)):
        return [root], []

    used = splits[:1]
    if used[0] in training and (labelled := [name for name in held_out if classes[name]]):
        if not (matching := [name for name in labelled if classes[name] & classes[used[0]]]):
            raise InputError(
                f"{children[labelled[0]].path} has none of the classes of {used[0]}/: "
                f"name its folders alike, or move it away if it is unlabelled"
            )
        used.append(matching[0])
    reason = f"only {' and '.join(f'{name}/' for name in used)} {'are' if len(used) > 1 else 'is'} read"
    notes = [
        f"{child.path} ({counted(child.images)}) is left out: {reason if classes[name] else 'it has no class folders'}"
        for name, child in children.items()
        if name not in used
    ]
    return [children[name] for name in used], notes


def counted(images: Sequence[Path]) -> str:
    return f"{len(images):,} image{'s' * (len(images) != 1)}"


def _named_as_splits(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Longer names count only in pairs, such as `seg_train` and `seg_test`: `freight_train` alone is a class."""
    by_affixes: dict[tuple[str, str], tuple[list[str], list[str]]] = {("", ""): ([], [])}
    matches = filter(None, map(_SPLIT_NAME.fullmatch, names))
    for match in sorted(matches, key=lambda match: _WORDS.index(match[2].lower())):
        before, word, after = map(str.lower, match.groups(""))
        by_affixes.setdefault((before, after), ([], []))[word in HELD_OUT_NAMES].append(match[0])
    return next(filter(all, by_affixes.values()), by_affixes["", ""])


def _are_classes(root: Folder, named: Sequence[str], others: Sequence[str], inside: Mapping[str, set[str]]) -> bool:
    """Whether folders with subfolders and a split's name are classes like the `others`. Raises if unclear."""
    first = named[0]
    alike = [name for name in inside if name != first and inside[name] & inside[first]]
    if set(alike) & set(named):
        return False
    if not alike and len(named) == 1 and (len(others) > 1 or root.children()[first].loose):
        return True
    raise InputError(
        f"{root.path / first} may be a split, or a class like {(alike or others)[0]}/: for a split, keep only "
        f"train/ and test/ there or name its own folder as the data; for a class, move its images out of its subfolders"
    )
