"""The INT8 forms of one graph: its best calibration, and then ever more of its layers left in float."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

from ...runtime.images import Batch
from ...runtime.manifest import Clipping, Tuning
from ..int8 import QUANTIZERS
from ..layers import layer_blocks
from .screen import Screen
from .workbench import Option, Workbench

_WORTH_A_SCREEN = 0.8
"""The share of the disturbance that may be left, of the last form that was offered."""


def int8_options(exact: Option, clean: Batch, stressed: Batch, bench: Workbench, screen: Screen) -> Iterator[Option]:
    """`exact` has the INT8 plan and its graph still in float."""
    kind, original = QUANTIZERS[exact.plan.target or "cpu"], bench.subject(exact, twin=False)
    quantizers = {False: kind(exact.graph, clean), True: kind(exact.graph, stressed)}

    def build(tuning: Tuning) -> Option:
        return Option(exact.source, exact.plan, tuning, quantizers[tuning.stressed].quantize(tuning))

    def disturbance(tuning: Tuning) -> float:
        return screen.disturbance(bench.subject(build(tuning), twin=False), original)

    calibrations = (
        exact.tuning.model_copy(update={"clipping": clipping, "stressed": stress})
        for stress, clipping in product((False, True), get_args(Clipping))
    )
    last, best = min(((disturbance(tuning), tuning) for tuning in calibrations), key=lambda pair: pair[0])
    yield build(best)

    def leaving(blocks: list[int]) -> Tuning:
        return best.model_copy(update={"float_blocks": tuple(sorted(blocks))})

    blocks = list(range(len(layer_blocks(quantizers[False].graph))))
    ranked = sorted(blocks, key=lambda alone: -disturbance(leaving([other for other in blocks if other != alone])))
    for count in range(1, len(ranked)):
        if (left := disturbance(tuning := leaving(ranked[:count]))) < _WORTH_A_SCREEN * last:
            last = left
            yield build(tuning)
