"""What a device does for each request. A request holds names, numbers and model files, and is never code."""

import errno
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ..bundle import sha256
from ..cache import CacheEntry
from ..engines import BACKENDS, HERE, TARGET_NAMES, Engine
from ..errors import describe
from ..external import check_self_contained
from ..images import Batch
from ..patches import PatchSearch
from ..paths import Paths
from ..schema import InputShape, Precision
from .channel import pack, unpack

_Answer = tuple[dict[str, Any], dict[str, NDArray[Any]]]

_NO_MEMORY = re.compile(r"MemoryError|bad_alloc|out.?of.?memory|(failed to|cannot|unable to) allocate", re.IGNORECASE)
_KEPT_BYTES, _KEPT_SHARE = 2**30, 0.1
"""The files that it keeps take at most so much, and at most this share of the free disk."""


class Host:
    def __init__(self) -> None:
        self._engines: dict[int, Engine] = {}

    def answer(self, message: bytes) -> bytes:
        """Carry out one request. Its fields and its arrays are the arguments of the method that it names."""
        requests: dict[str, Callable[..., _Answer]] = {
            "describe": self._describe, "load": self._load, "run": _run, "run_each": _run_each, "time": _time,
            "search": _search,
        }  # fmt: skip
        try:
            fields, arrays = unpack(message)
            for handle in fields.pop("released"):
                self._engines.pop(handle, None)
            if "engine" in fields:
                if fields["engine"] not in self._engines:  # It was loaded in a process that has died since.
                    return pack({"missing": True})
                fields["engine"] = self._engines[fields["engine"]]
            return pack(*requests[fields.pop("request")](**fields, **arrays))
        except Exception as error:  # The engines' errors share no base class of their own.
            return pack({"error": _cause(error)})

    def _describe(self, backend: str | None) -> _Answer:
        """Describe one backend, or else only the machine."""
        if backend is None:
            return {"usual": HERE.usual}, {}
        if obstacle := (kind := BACKENDS[backend]).obstacle():
            return {"obstacle": obstacle, "deploys": []}, {}
        forms = product((None, *TARGET_NAMES), get_args(Precision))
        return {"identity": kind.identity().model_dump(), "deploys": [f for f in forms if kind.deploys(*f)]}, {}

    def _load(
        self, handle: int, backend: str, digest: str, options: dict[str, Any], sent: NDArray[np.uint8] | None = None
    ) -> _Answer:
        entry, unkept = CacheEntry("received", "model", {"sha256": digest}), None
        if (content := entry.read() if sent is None else sent.tobytes()) is None:
            return {"missing": True}, {}
        if sha256(content) != digest:
            raise ValueError("the file is not the one that was named")
        check_self_contained("the file", content)
        if sent is not None:
            unkept = _keep(entry, content)
        with suppress(OSError):
            os.utime(entry.file, ns=(now := time.time_ns(), now))  # The system's own stamps are too coarse to order.
        self._engines[handle] = engine = BACKENDS[backend](content, **options)
        sizes = {name: getattr(engine, name) for name in ("classes", "min_batch", "max_batch", "few_sizes")}
        return {"sizes": sizes, "unkept": unkept}, {}


def _run(engine: Engine, images: NDArray[Any], path: Any = None) -> _Answer:
    return {}, {"logits": engine.run(_as_floats(images), path)}


def _run_each(engine: Engine, images: NDArray[Any], paths: Any = None) -> _Answer:
    return {}, {"logits": engine.run_each(_as_floats(images), paths)}


def _time(engine: Engine, shape: Any, paths: Any, **turn: Any) -> _Answer:
    calls = engine.time_turn(InputShape.model_validate(shape), paths and Paths.model_validate(paths), **turn)
    return {"calls": calls}, {}


def _search(engine: Engine, images: NDArray[Any], **search: Any) -> _Answer:
    return {}, {"examples": engine.search(PatchSearch(_as_floats(images), **search))}


def _as_floats(images: NDArray[Any]) -> Batch:
    return np.divide(images, 255, dtype=np.float32) if images.dtype == np.uint8 else images


def _keep(entry: CacheEntry, content: bytes) -> str | None:
    """Keep a file for later commands, in place of those that were used longest ago. Say why it could not be kept."""
    try:
        entry.file.parent.mkdir(0o700, parents=True, exist_ok=True)
        kept = sorted((file.stat().st_mtime, file.stat().st_size, file) for file in entry.file.parent.glob("*.model"))
        used = sum(size for _, size, _ in kept)
        room = min(_KEPT_BYTES, _KEPT_SHARE * (shutil.disk_usage(entry.file.parent).free + used))
        if len(content) > room:
            return "it has too little free disk"
        for _, size, file in kept:
            if used + len(content) > room:
                file.unlink(missing_ok=True)
                used -= size
        entry.store(content)
    except OSError as error:
        return _cause(error)
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "it ran out of disk"
    return "it ran out of memory" if _NO_MEMORY.search(f"{type(error).__name__} {error}") else describe(error)
