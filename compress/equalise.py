"""Evening out the channels of each tensor that is rounded, so that one grid suits them all."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from .channels import size
from .layers import is_depthwise, multiplications
from .placement import Placement
from .ranges import rounding_error
from .rescale import Rescaling
from .statistics import Channels, Floats

_TOWARDS_RANGE = 0.75
"""At 1 every channel fills the grid, and at 0 every channel's weights fill theirs."""
_LEAST_EFFECT = 0.1
"""A channel that matters less than this share of the usual gets room to spare, which costs almost nothing."""
_ERROR_FOR_TIME = 4
"""A Mul must save this many per cent of the error for each per cent of time that it is likely to take."""
_PRODUCTS_IN_A_PASS = 50
"""The integer multiplications that take as long as one float operation on a value in memory."""


def equalise(placement: Placement, tensors: Mapping[str, Channels]) -> tuple[ir.Model, dict[str, Floats]]:
    """Return an equivalent graph with the rounded `tensors` evened out, and each tensor's channel divisors."""
    values = ir.convenience.create_value_mapping(placement.model.graph)
    rescaling, signed = Rescaling(placement.model, [values[name] for name in tensors]), placement.scheme.signed
    sets, offers = rescaling.sets, []
    errors = {name: rounding_error(channels, signed=signed) for name, channels in tensors.items()}
    for family in sets.families:
        seams = [seam for value in family for seam in rescaling.seams(value)]
        rounded = {value: tensors[str(value.name)] for value in family if value.name in tensors}
        if any(seam.node.name in placement.fused for seam in seams):
            continue
        readers = (node for value in rounded for node in value.consumers() if node.name in placement.layers)
        mixed = not all(map(is_depthwise, readers))
        by_set = _factors([(sets.of[v], each) for v, each in rounded.items()], sets.count, mixed=mixed, signed=signed)
        factors = {value: by_set[sets.of[value]] for value in family}
        after = {str(v.name): rounding_error(each.divided(factors[v]), signed=signed) for v, each in rounded.items()}
        # An engine that fuses what follows a convolution takes a Mul into the rounding after it.
        fused = () if placement.scheme.rounds_outputs else rounded
        passes = sum(seam.size for seam in seams if not (seam.value in fused and seam.value in seam.node.outputs))
        offers.append((factors, sum(errors[name] - error for name, error in after.items()), passes))
        errors |= after

    work = sum(multiplications(node) for node in placement.model.graph) / _PRODUCTS_IN_A_PASS
    work += 4 * sum(size(values[name]) for name in tensors)
    price = _ERROR_FOR_TIME * sum(errors.values()) / work
    worthwhile = (factors for factors, gain, passes in offers if not passes or gain > price * passes)
    chosen = {value: each for factors in worthwhile for value, each in factors.items()}
    return rescaling.apply(chosen), {str(value.name): factors for value, factors in chosen.items()}


def _factors(tensors: Sequence[tuple[np.ndarray, Channels]], count: int, *, mixed: bool, signed: bool) -> Floats:
    """For each of `count` sets of channels. `mixed` says that a layer's weights will carry several of them."""
    extent, sensitivity, used = np.zeros((2, count)), np.zeros(count), np.zeros(count, bool)
    for sets, channels in tensors:
        # Short of the very largest value, which is too much a matter of chance.
        np.maximum.at(extent.T, sets, (np.mean(channels.extremes.astype(float) ** 4, axis=1) ** 0.25).T)
        np.add.at(sensitivity, sets, channels.sensitivity)
        used[sets] = True
    (below, above), response, factors = extent[:, used], np.sqrt(sensitivity[used]), np.ones(count, np.float32)
    # The channels share a zero point, so they split the grid between its two sides in one ratio.
    ratios = np.ones((1, 1)) if signed else np.geomspace(1 / 4, 64, 17)[:, None]
    spans = np.maximum(above, below * ratios) * (1 + 1 / ratios)
    span = spans[np.argmin(((spans * response) ** 2).sum(axis=1))]
    if not 0 < (usual := np.sqrt(np.mean((span * response) ** 2))) < np.inf:
        return factors
    # A channel that these images never needed may still matter for others.
    response = np.maximum(response, np.minimum(0.02 * usual / span.clip(1e-20), np.median(response[response > 0])))
    effect = np.maximum(span * response, _LEAST_EFFECT * usual)
    found = effect ** (_TOWARDS_RANGE if mixed else 1) / response
    factors[used] = (found / np.exp(np.log(found).mean())).clip(1e-4, 1e4)
    return factors
