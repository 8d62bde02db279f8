"""Which graphs a bundle gets, and the rewrites that make each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from ..compress import Quantizer, Samples, to_bf16, to_fp16
from ..runtime.errors import InputError, check_choices
from ..runtime.manifest import REFERENCE, Tuning
from ..runtime.schema import Precision
from .targets import Target

TOLERANCE = 1e-4
"""How far an FP32 graph's answers may be from its source's."""


@dataclass(frozen=True)
class VariantPlan:
    precision: Precision = "fp32"
    target: Target | None = None
    steps: int | None = None
    """Set for a grid coarser than the trained one."""
    side: int | None = None
    width: int | None = None
    """These two are as in `Variant`."""
    is_reference: bool = False

    @property
    def is_shrunk(self) -> bool:
        return bool(self.side or self.width)

    @property
    def name(self) -> str:
        sizes = (
            f"{letter}{size}" for letter, size in zip("srw", (self.steps, self.side, self.width), strict=True) if size
        )
        parts = self.precision, self.target and self.target.name, *sizes
        return REFERENCE if self.is_reference else "-".join(part for part in parts if part)


ALWAYS = (VariantPlan(is_reference=True), VariantPlan())


def plan_variants(
    targets: Sequence[Target], precisions: Sequence[Precision], *, has_data: bool, steps: int | None = None
) -> list[VariantPlan]:
    """Plan the named precisions, or else the usual ones, for each target, beyond the two graphs of every bundle."""
    check_choices("precision", precisions, Precision)
    if "int8" in precisions and not has_data:
        raise InputError("INT8 needs images to calibrate on: give --data")
    if unmade := set(precisions) - {"fp32"}.union(*(target.precisions + target.on_request for target in targets)):
        raise InputError(f"there is no {min(unmade)} variant for --target {' or '.join(t.name for t in targets)}")
    plans = [VariantPlan("fp32", None, steps)] if steps and (not precisions or "fp32" in precisions) else []
    for target in targets:
        wanted = set(precisions or target.usual_precisions()) & {*target.precisions, *target.on_request}
        plans += [VariantPlan(each, target, steps) for each in sorted(wanted) if has_data or each != "int8"]
    return plans


class Rounder:
    """Makes the variants of one float graph, which it measures on `samples` at most once for INT8.

    `harder` gives other samples on which to find what FP16 cannot hold, if those for INT8 are too mild for that.
    """

    def __init__(self, model: ir.Model, samples: Samples, harder: Callable[[], Samples] | None = None) -> None:
        self._model, self._samples, self._for_fp16 = model, samples, harder or (lambda: samples)

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer(self._model, self._samples)

    def make(self, plan: VariantPlan, tuning: Tuning | None = None) -> ir.Model:
        if plan.target is None:
            return self._model
        respell, scheme = plan.target.respell, plan.target.scheme
        if plan.precision == "bf16":
            return respell(to_bf16(self._model))
        if plan.precision == "fp16":
            return to_fp16(respell(self._model), self._for_fp16())
        rounded = respell(self.quantizer.quantize(scheme, tuning or Tuning()))
        return to_fp16(rounded, self._for_fp16()) if scheme.half else rounded
