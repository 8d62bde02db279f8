"""Which of a model's outputs each of the data's classes is."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

UNKNOWN, AMBIGUOUS = -1, -2

_IMAGENET_IDS = Path(__file__).with_name("imagenet-ids.txt")
_IMAGENET_CLASSES = 1000
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


def is_unnamed(classes: Sequence[str]) -> bool:
    return all(name == str(index) for index, name in enumerate(classes))


def is_number(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,9}", name))


def positions(labels: Sequence[str], names: Sequence[str], ids: Sequence[str] = ()) -> list[int]:
    """Return each label's place among a model's `names`, or `UNKNOWN` or `AMBIGUOUS`. The closest spelling wins."""
    # Numbers are places, unless the model has numbers for names: its class "1" may be its first.
    if all(map(is_number, labels)) and (is_unnamed(names) or not any(map(is_number, (*names, *ids)))):
        return [int(label) if int(label) < len(names) else UNKNOWN for label in labels]
    if not ids and len(names) == _IMAGENET_CLASSES:
        ids = _IMAGENET_IDS.read_text().split()
    synonyms = [name.split(",") for name in names]
    readings: list[tuple[Callable[[str], str], dict[str, int]]] = [
        (str, _places([name] for name in names)),
        (str, _places([key] for key in ids)),
        (_wordnet_id, _places([_wordnet_id(key)] for key in (names if _WORDNET_ID.match(names[0]) else ids))),
        (_spaced, _places([_spaced(words[0])] for words in synonyms)),
        (_folded, _places(map(_folded, [name, *words]) for name, words in zip(names, synonyms, strict=True))),
    ]
    return [next((table[key] for spell, table in readings if (key := spell(x)) in table), UNKNOWN) for x in labels]


def _places(spellings: Iterable[Iterable[str]]) -> dict[str, int]:
    table: dict[str, int] = {}
    for place, each in enumerate(spellings):
        for spelling in filter(None, each):
            table[spelling] = place if table.get(spelling, place) == place else AMBIGUOUS
    return table


def _wordnet_id(name: str) -> str:
    """A name may follow it, as in `n02085620-Chihuahua`."""
    return match[0] if (match := _WORDNET_ID.match(name)) else ""


def _spaced(name: str) -> str:
    return " ".join(name.replace("_", " ").split())


def _folded(name: str) -> str:
    return _spaced(name).casefold()
