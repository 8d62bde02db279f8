"""Messages over a pair of pipes, which may also carry a login banner, stall or break."""

import io
import json
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

PROTOCOL = 1
"""Raised whenever either side could misread the other. The frames, and a first one that holds this, never change."""

Arrays = Mapping[str, NDArray[Any]]

_HEADER = re.compile(rb"\0edgeproof (\d{1,10})\n$")
_BEAT_SECONDS, _TICK_SECONDS = 2, 0.25
_PIECE = 2**18
_MOST_STRAY_LINES = 10_000


def pack(fields: Mapping[str, Any], arrays: Arrays | None = None) -> bytes:
    """Write a message as an `.npz` file, whose checksums show any damage on the way."""
    members: Any = {"fields": np.frombuffer(json.dumps(fields).encode(), np.uint8), **(arrays or {})}
    np.savez(file := io.BytesIO(), **members)
    return file.getvalue()


def unpack(message: bytes) -> tuple[dict[str, Any], Arrays]:
    """Read a message. It holds JSON and numbers, and never a pickle."""
    with np.load(io.BytesIO(message), allow_pickle=False) as members:
        arrays = dict(members)
    return json.loads(arrays.pop("fields").tobytes()), arrays


class Channel:
    """One end of a link. It sends empty frames while idle, so that the other can tell long work from a dead link."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.stray = ""
        """The last line that was no frame."""
        self._inbox, self._outbox = SimpleQueue[bytes | None](), SimpleQueue[bytes | None]()
        self._quiet_ticks = 0
        threading.Thread(target=self._read, args=[incoming], daemon=True).start()
        threading.Thread(target=self._write, args=[outgoing], daemon=True).start()

    def send(self, message: bytes) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(None)

    def poll(self, patience: float) -> bytes | None:
        """Wait a moment for a message. Raise `EOFError` at the end, and `TimeoutError` after so long a silence.

        The silence is counted in ticks and not by the clock, so the time that this process was suspended is no part.
        """
        try:
            message = self._inbox.get(timeout=_TICK_SECONDS)
        except Empty:
            self._quiet_ticks += 1
            if self._quiet_ticks * _TICK_SECONDS > patience:
                raise TimeoutError from None
            return None
        if message is None:
            raise EOFError
        return message

    def _read(self, stream: IO[bytes]) -> None:
        strays = 0
        try:
            while strays < _MOST_STRAY_LINES and (line := stream.readline(_PIECE)):
                if not (header := _HEADER.search(line)):
                    self.stray, strays = line.decode(errors="replace").strip() or self.stray, strays + 1
                    continue
                pieces, left, strays, self._quiet_ticks = [], int(header[1]), 0, 0
                while left and (piece := stream.read(min(left, _PIECE))):
                    pieces.append(piece)
                    left, self._quiet_ticks = left - len(piece), 0
                if pieces and not left:
                    self._inbox.put(b"".join(pieces))
        finally:
            self._inbox.put(None)
            stream.close()

    def _write(self, stream: IO[bytes]) -> None:
        """It starts to beat after the first message, since before the worker runs, a shell might read the frames."""
        with suppress(OSError), stream:
            message = self._outbox.get()
            while message is not None:
                stream.write(b"\0edgeproof %d\n" % len(message))
                stream.write(message)
                stream.flush()
                try:
                    message = self._outbox.get(timeout=_BEAT_SECONDS)
                except Empty:
                    message = b""
