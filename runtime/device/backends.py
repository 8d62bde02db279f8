"""A device's backends, with the interface of those that run here."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import fields as fields_of
from itertools import count
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..bundle import sha256
from ..engines import BACKENDS, HERE, Backend, EngineIdentity, Logits, Machine
from ..errors import RequirementError
from ..images import Batch
from ..patches import PatchSearch
from ..paths import EulerPath, Paths
from ..progress import Remark, unheard
from ..schema import InputShape, Precision
from ..words import printable, size
from .channel import Arrays
from .link import Link

_REQUEST_BYTES = 2**25


@contextmanager
def connected(on: str | Machine | None, remark: Remark = unheard) -> Iterator[Machine]:
    """Give the device that the command `on` reaches, with a worker there until the block ends, or else this machine."""
    if not isinstance(on, str):
        yield on or HERE
        return
    with closing(Link(on, remark)) as link:
        link.greet()
        device = _Device(link)
        backends = {name: device.counterpart_of(backend) for name, backend in BACKENDS.items()}
        yield Machine(backends, {"EDGEPROOF_BACKEND": device.described(None)["usual"] or ""}, is_device=True)


class _Device:
    """What the engines of one link share."""

    def __init__(self, link: Link) -> None:
        self.link, self.handles, self.released = link, count(), list[int]()
        self._described, self._warned = dict[str | None, dict[str, Any]](), False

    def counterpart_of(self, backend: type[Backend]) -> type[Backend]:
        facts = {name: getattr(backend, name) for name in ("name", "is_target", "simulates", "formats")}
        return type(backend.__name__, (DeviceEngine,), facts | {"device": self})

    def ask(self, doing: str, request: str, arrays: Arrays | None = None, **fields: Any) -> tuple[Any, Arrays]:
        released = [self.released.pop() for _ in range(len(self.released))]
        answer, found = self.link.ask(doing, {"request": request, "released": released, **fields}, arrays)
        if answer.get("unkept") and not self._warned:
            self._warned, cause = True, printable(answer["unkept"])
            self.link.remark(f"The device cannot keep what it is sent ({cause}), so some files may be sent again.")
        return answer, found

    def described(self, backend: str | None) -> dict[str, Any]:
        """Ask about a backend only when it is needed, since that loads its libraries there."""
        if backend not in self._described:
            try:
                self._described[backend] = self.ask(f"start {backend or 'an engine'}", "describe", backend=backend)[0]
            except RequirementError as error:
                if backend is None:
                    raise
                self._described[backend] = {"obstacle": str(error), "deploys": []}
        return self._described[backend]


class DeviceEngine(Backend):
    """An engine on a device. Each loop of calls runs there as one request, so that none waits for the network."""

    device: ClassVar[_Device]

    def __init__(
        self, model: bytes, *, threads: int | None = None, save_memory: bool = False, simulated: bool = False
    ) -> None:
        self._model, self._handle = model, next(self.device.handles)
        self._options = {"threads": threads, "save_memory": save_memory, "simulated": simulated}
        weakref.finalize(self, self.device.released.append, self._handle)
        self._load()

    @classmethod
    def identity(cls) -> EngineIdentity:
        if "obstacle" in (facts := cls.device.described(cls.name)):
            raise RequirementError(facts["obstacle"])
        return EngineIdentity.model_validate(facts["identity"])

    @classmethod
    def deploys(cls, target: str | None, precision: Precision) -> bool:
        return [target, precision] in cls.device.described(cls.name)["deploys"]

    def run(self, images: Batch, path: EulerPath | None = None) -> Logits:
        return self._in_pieces("run", images, lambda rows: {} if path is None else {"path": path})

    def run_each(self, images: Batch, paths: NDArray[np.int64] | None = None) -> Logits:
        return self._in_pieces("run_each", images, lambda rows: {} if paths is None else {"paths": paths[rows]})

    def time_turn(self, shape: InputShape, paths: Paths | None, **turn: Any) -> list[float]:
        described = {"shape": shape.model_dump(), "paths": paths and paths.model_dump()}
        return self._ask("time", {}, described | turn)[0]["calls"]

    def search(self, search: PatchSearch) -> Batch:
        parts = {field.name: getattr(search, field.name) for field in fields_of(search)}
        arrays = {name: parts.pop(name) for name, part in list(parts.items()) if isinstance(part, np.ndarray)}
        return self._ask("search", arrays | {"images": _compact(search.images)}, parts)[1]["examples"]

    def _run_batch(self, images: Batch, path: EulerPath | None) -> Logits:
        return self.run(images, path)

    def _in_pieces(self, request: str, images: Batch, others: Callable[[slice], Arrays]) -> Logits:
        """The pieces are whole batches, so the device computes just as it would with all the images at hand."""
        logits = np.empty((len(images), self.classes), np.float32)
        step = self.max_batch * max(1, _REQUEST_BYTES // max(1, images[: self.max_batch].nbytes))
        for rows in (slice(start, start + step) for start in range(0, len(images), step)):
            logits[rows] = self._ask(request, {"images": _compact(images[rows]), **others(rows)}, {})[1]["logits"]
        return logits

    def _ask(self, request: str, arrays: Arrays, fields: Mapping[str, Any]) -> tuple[Any, Arrays]:
        doing = f"run a file of {size(len(self._model))} on {self.name}"
        while "missing" in (answer := self.device.ask(doing, request, arrays, engine=self._handle, **fields))[0]:
            self._load()
        return answer

    def _load(self) -> None:
        """Name the file by its hash, and send it only if the device does not have it."""
        doing = f"load a file of {size(len(self._model))} on {self.name}"
        fields = {"handle": self._handle, "backend": self.name, "digest": sha256(self._model), "options": self._options}
        if "missing" in (answer := self.device.ask(doing, "load", **fields)[0]):
            answer, _ = self.device.ask(doing, "load", {"sent": np.frombuffer(self._model, np.uint8)}, **fields)
        sizes = answer["sizes"]
        self.classes, self.few_sizes = sizes["classes"], sizes["few_sizes"]
        self.min_batch, self.max_batch = sizes["min_batch"], sizes["max_batch"]


def _compact(images: Batch) -> NDArray[Any]:
    """Turn images into bytes, a quarter of the size, if that loses nothing."""
    for some in (images[:1], images):
        pixels = np.rint(np.nan_to_num(255 * some).clip(0, 255)).astype(np.uint8)
        if not np.array_equal(np.divide(pixels, 255, dtype=np.float32), some):
            return images
    return pixels
