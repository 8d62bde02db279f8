"""Which graphs a bundle gets, and the rewrites that make each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from ..runtime.errors import InputError, check_choices
from ..runtime.images import Batch
from ..runtime.manifest import FP32, REFERENCE, Precision, Target, Tuning
from .fp16 import to_fp16
from .graph import Graph
from .int8 import QUANTIZERS


@dataclass(frozen=True)
class Plan:
    precision: Precision = "fp32"
    target: Target | None = None
    steps: int | None = None
    """Set for a grid coarser than the trained one."""
    is_reference: bool = False

    @property
    def name(self) -> str:
        parts = self.precision, self.target, self.steps and f"s{self.steps}"
        return REFERENCE if self.is_reference else "-".join(part for part in parts if part)


ALWAYS = (Plan(is_reference=True), Plan(FP32))


def plan_variants(
    targets: Sequence[Target], precisions: Sequence[Precision], *, has_data: bool, steps: int | None = None
) -> list[Plan]:
    """Each precision for each target, beyond the two that every bundle has. An empty sequence means the usual ones."""
    check_choices("target", targets, Target)
    check_choices("precision", precisions, Precision)
    if "int8" in precisions and not has_data:
        raise InputError("INT8 needs images to calibrate on: give --data")
    plans = [Plan("fp32", None, steps)] if steps and (not precisions or "fp32" in precisions) else []
    for target in get_args(Target):
        if targets and target not in targets:
            continue
        # CPUs have no fast FP16 convolution, so that variant is made only on request.
        if "fp16" in precisions or (not precisions and target != "cpu"):
            plans.append(Plan("fp16", target, steps))
        if "int8" in precisions or (not precisions and has_data):
            plans.append(Plan("int8", target, steps))
    return plans


def make_variant(graph: Graph, plan: Plan, images: Batch) -> Graph:
    """`images` show the range of each tensor."""
    if plan.precision == "fp32":
        return graph
    if plan.precision == "fp16":
        return to_fp16(graph, images)
    return QUANTIZERS[plan.target or "cpu"](graph, images).quantize(Tuning())
