"""Refusing an ONNX graph that keeps tensors in other files. A device has no onnx package, so this reads protobuf."""

from collections.abc import Iterator

from .errors import InputError, reading

__all__ = ["check_self_contained", "has_external_data"]

# For each message of onnx.proto that can lead to a tensor: the fields that do, by number, with their messages.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external"},
}


def has_external_data(content: bytes) -> bool:
    """Tell whether any tensor names another file. Such a tensor has the key `location`, which few graphs hold."""
    waiting = [("model", memoryview(content))] if b"location" in content else []
    while waiting:
        kind, message = waiting.pop()
        if kind == "external":
            return True
        waiting += [(_FIELDS[kind][number], field) for number, field in _fields(message) if number in _FIELDS[kind]]
    return False


def check_self_contained(name: object, content: bytes) -> None:
    """Refuse a graph that would have an engine load weights from the working folder, outside the graph's hash."""
    with reading(str(name), "an ONNX model"):
        if has_external_data(content):
            raise InputError(f"{name} keeps weights in another file, which its hash does not cover")


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    position = 0

    def number() -> int:
        nonlocal position
        for length, byte in enumerate(digits := message[position : position + 10], 1):
            if byte < 128:
                position += length
                return sum((digit & 127) << 7 * place for place, digit in enumerate(digits[:length]))
        raise ValueError("a number has no end")

    while position < len(message):
        field, wire_type = divmod(number() % 2**32, 8)
        length = number() if wire_type in (0, 2) else {1: 8, 5: 4}[wire_type]
        if wire_type == 2:
            yield field, message[position : position + length]
        position += length if wire_type else 0
