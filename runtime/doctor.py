"""Which backends work on a machine, and why the others do not."""

from dataclasses import dataclass

import numpy as np

from .device import connected
from .engines import Backend, EngineIdentity
from .errors import LinkError, describe

__all__ = ["Diagnosis", "doctor"]


@dataclass(frozen=True)
class Diagnosis:
    backend: str
    works: bool
    engine: EngineIdentity | None
    problem: str | None


def doctor(*, on: str | None = None) -> list[Diagnosis]:
    """Run a tiny graph on each backend, here or on the device behind `on`, and diagnose each, the preferred first."""
    with connected(on) as machine:
        return [_diagnose(backend) for backend in machine.backends.values()]


def _diagnose(backend: type[Backend]) -> Diagnosis:
    images, identity = np.array([[[[0.25, 0.75]]]], np.float32), None
    try:
        identity = backend.identity()
        right = np.array_equal(backend(_tiny_graph()).run(images), [[0.25, 0.75]])
        problem = None if right else "it gives a wrong answer"
    except LinkError:
        raise
    except Exception as error:
        problem = describe(error)
    return Diagnosis(backend.name, problem is None, identity, problem)


def _tiny_graph() -> bytes:
    """Two pixels, flattened into two logits: spelled out in protobuf, since a device has no onnx package."""

    def field(number: int, *parts: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content := b"".join(parts))]) + content

    def tensor(name: bytes, *sizes: int) -> bytes:
        dims = field(1, field(2, b"n")), *(field(1, bytes([8, size])) for size in sizes)
        return field(1, name) + field(2, field(1, b"\x08\x01", field(2, *dims)))

    node = field(1, field(1, b"images"), field(2, b"logits"), field(4, b"Flatten"))
    graph = field(7, node, field(2, b"g"), field(11, tensor(b"images", 1, 1, 2)), field(12, tensor(b"logits", 2)))
    return b"\x08\x09" + graph + field(8, b"\x10\x13")  # IR version 9, and opset 19.
