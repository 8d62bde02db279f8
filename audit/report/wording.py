"""An audit's facts in words for a reader who does not know edgeproof."""

import re

from ...runtime.engines import EngineIdentity
from ...runtime.terms import CHECKS
from ...runtime.words import percent, size
from ..result import AuditResult, Measurement

_ENGINES = {
    "cpu": "ONNX Runtime {version}, on the processor {processor}",
    "openvino": "OpenVINO {version}, on the processor {processor}",
    "cuda": "ONNX Runtime {version}, on the GPU {processor}",
    "tensorrt": "TensorRT {version}, on the GPU {processor}",
}
_SAME_SPEED = 1.05
_MOSTLY_FOOLED = 0.5


def engine_in_words(engine: EngineIdentity) -> str:
    processor = re.sub(r"\((R|TM)\)| \([0-9a-f]{8}\)$", "", engine.processor)
    return _ENGINES.get(engine.backend, "{engine}").format(version=engine.version, processor=processor, engine=engine)


def speed_up(model: Measurement, reference: Measurement) -> str:
    """Word a model's speed against the reference's, unless they ran on different engines."""
    if model.engine != reference.engine:
        return ""
    if 1 / _SAME_SPEED < (ratio := reference.latency_ms / model.latency_ms) < _SAME_SPEED:
        return "about as fast"
    return f"{ratio:.1f} times as fast" if ratio > 1 else f"{1 / ratio:.1f} times as slow"


def gain(model: Measurement, reference: Measurement) -> str:
    """Word a model's speed and size, against the original's."""
    speed = speed_up(model, reference)
    time = f"{model.latency_ms:.2f} ms for one image"
    time = f"{speed} as the original ({time}, against {reference.latency_ms:.2f})" if speed else time
    return f"{time}, and {size(model.bytes)} against {size(reference.bytes)}"


def nothing_changed(result: AuditResult) -> str:
    """Word the outcome of an audit that only compared the reference with itself."""
    scores = ", ".join(f"{percent(x)} on {CHECKS[c].images}" for c, x in result.reference.scores.items() if c in CHECKS)
    return (
        f"The {result.terms.measure} is {scores}. Nothing was changed: the file is the reference, "
        f"byte for byte, so the verdict says nothing of how good it is."
    )


def caution(result: AuditResult) -> str:
    """Correct what a PASS would let a reader assume."""
    if result.terms.unattacked == "fragile":
        return "This model is not robust: the smallest attack already fools the original on nearly every image."
    if (robust := result.reference.robust) is None or robust >= _MOSTLY_FOOLED or not result.candidates:
        return ""
    return (
        f"Under this attack even the original withstands only {percent(robust)} of the images. The verdict is about "
        f"what was lost beyond that, and does not say that the model is robust."
    )
