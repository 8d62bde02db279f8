"""What a search has found, on disk, and its clock. A search that is run again replays these, and goes on from there."""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from ...runtime.atomic import write_file
from ...runtime.bundle import sha256

T = TypeVar("T")

_PREFIX = "unfinished-search-"
_CLOCK = 16
"""The bytes at the start of an entry that hold the seconds spent by its end."""


def left_by_a_search(report: Path, file: Path) -> bool:
    """Tell whether any unfinished search in `report` wrote this file, before it is known which search this is."""
    return file.is_file() and any(report.glob(f"{_PREFIX}*/{_entry_name(_stamp(file))}"))


class SearchJournal:
    def __init__(self, report: Path, bundle: Path, identity: str) -> None:
        """Open the journal of a search for `bundle`. `identity` holds everything that the search depends on."""
        self._siblings = f"{_PREFIX}{_entry_name(ascii(bundle.resolve()))[:8]}-"
        self.folder = report / f"{self._siblings}{_entry_name(identity)[:16]}"
        self._start = time.monotonic()
        self._met = set[str]()
        self.resumes = self.folder.exists()

    @property
    def seconds(self) -> float:
        """The seconds that the search has taken, in earlier runs too."""
        return time.monotonic() - self._start

    def recall(self, key: str) -> bytes | None:
        """Read an entry, if there is one. An earlier run's entry sets the clock to when it was kept."""
        with suppress(OSError, ValueError):
            entry = self._file(key).read_bytes()
            if sha256(entry[64:]).encode() == entry[:64]:
                if key not in self._met:
                    self._start = time.monotonic() - float(entry[64 : 64 + _CLOCK])
                self._met.add(key)
                return entry[64 + _CLOCK :]
        return None

    def keep(self, key: str, content: bytes) -> bytes:
        entry = f"{self.seconds:{_CLOCK}.3f}".encode() + content
        write_file(self._file(key), sha256(entry).encode() + entry)
        self._met.add(key)
        return content

    def recall_or(self, key: str, kind: type[T], find: Callable[[], T]) -> T:
        adapter = TypeAdapter(kind)
        return adapter.validate_json(self.recall(key) or self.keep(key, adapter.dump_json(find())))

    def note_written(self, file: Path) -> None:
        self.keep(_stamp(file), b"written")

    def wrote(self, file: Path) -> bool:
        """Tell whether a file is this search's own, from a run that was interrupted, and has not changed since."""
        return file.is_file() and self._file(_stamp(file)).exists()

    def discard(self) -> None:
        """Delete the journal, and those of earlier searches for the same bundle."""
        for folder in self.folder.parent.glob(f"{self._siblings}*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _file(self, key: str) -> Path:
        return self.folder / _entry_name(key)


def _entry_name(key: str) -> str:
    return sha256(key.encode(errors="replace"))[:32]


def _stamp(file: Path) -> str:
    return f"{file.name} {file.stat().st_size} {file.stat().st_mtime_ns}"
