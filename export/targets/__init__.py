"""All that differs between the engines that variants are made for. A new one takes a record here, and a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...compress import Scheme
from ...graph import project_by_token, scale_queries_only, without_idle_masks
from ...runtime.engines import Backend, CpuEngine, OpenVinoEngine, TensorRtEngine
from ...runtime.errors import check_choices
from ...runtime.schema import Precision
from .openvino_forms import for_openvino
from .tensorrt_rules import lint_for_tensorrt


@dataclass(frozen=True)
class Target:
    backend: type[Backend]
    title: str
    precisions: tuple[Precision, ...]
    """Those that it runs faster than FP32, on hardware that has them."""
    scheme: Scheme
    on_request: tuple[Precision, ...] = ()
    respell: Callable[[ir.Model], ir.Model] = lambda model: model
    """The last change to each of its variants, but for the change to FP16."""
    gathers_weights: bool = False
    """Whether each step of a random path should gather its weights, rather than branch to constant ones."""
    records_probes: bool = False
    """Whether its engine gives its variants' probe logits, where it runs. A deep model magnifies another's rounding."""
    problems: Callable[[ir.Model], list[str]] = lambda model: []
    """What it would refuse or compute wrongly, found without running it."""

    @property
    def name(self) -> str:
        return self.backend.name

    def usual_precisions(self) -> list[Precision]:
        """Return the target's precisions, with bf16 only where it runs: many processors of the same kind lack it."""
        return [each for each in self.precisions if self.backend.deploys(self.name, each)]


CPU = Target(CpuEngine, "ONNX Runtime", ("int8",), Scheme(rounds_outputs=True), on_request=("fp16",))
OPENVINO = Target(OpenVinoEngine, "OpenVINO", ("bf16", "int8"), Scheme(), respell=for_openvino, records_probes=True)
TENSORRT = Target(
    TensorRtEngine,
    "TensorRT",
    ("fp16", "int8"),
    # It fuses attention only if both of its products have one precision.
    Scheme(signed=True, rounds_shortcuts=True, rounds_scores=False, half=True),
    respell=lambda model: project_by_token(scale_queries_only(without_idle_masks(model))),
    gathers_weights=True,
    problems=lint_for_tensorrt,
)

TARGETS = {target.name: target for target in (CPU, OPENVINO, TENSORRT)}


def find_targets(names: Sequence[str]) -> list[Target]:
    """Return the named targets, or all targets if none is named."""
    check_choices("target", names, TARGETS)
    return [target for name, target in TARGETS.items() if name in names or not names]
