"""What is kept between runs because it is slow to make again. Anything doubtful is a miss."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .atomic import write_file

__all__ = ["CacheEntry", "cache_folder"]


class CacheEntry:
    """A file that starts with a digest of its key and its content, so that it cannot pass for another's."""

    def __init__(self, folder: str, kind: str, key: Mapping[str, object]) -> None:
        self._key = json.dumps(key, sort_keys=True).encode()
        self.file = cache_folder() / folder / f"{hashlib.sha256(self._key).hexdigest()[:32]}.{kind}"

    def read(self) -> bytes | None:
        try:
            stored = self.file.read_bytes()
        except OSError:
            return None
        digest, content = stored[:32], stored[32:]
        return content if digest == self._digest(content) else None

    def write(self, content: bytes) -> None:
        with suppress(OSError):  # A read-only or full disk only costs a rebuild next time.
            self.store(content)

    def store(self, content: bytes) -> None:
        """Write it, or raise `OSError`."""
        self.file.parent.mkdir(0o700, parents=True, exist_ok=True)  # An engine holds code for the GPU.
        write_file(self.file, self._digest(content) + content)

    def _digest(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).digest()


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (Path's raises.)
    return Path(os.environ.get("EDGEPROOF_CACHE") or shared / "edgeproof")
