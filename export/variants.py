"""Which graphs a bundle gets, and the rewrites that make each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from ..runtime.errors import InputError
from ..runtime.images import Batch
from ..runtime.manifest import FP32, Precision, Target
from ..runtime.schema import InputShape
from ..train.models import Apode, ApodeConfig, Model, ModelConfig, SodefConfig, SonetConfig
from .fp16 import to_fp16
from .graph import Graph
from .int8 import quantize_for_cpu, quantize_for_tensorrt
from .lower import lower
from .norms import channels_last_norms, fold_batch_norms, standard_norms
from .unroll import unroll


@dataclass(frozen=True)
class Plan:
    name: str
    precision: Precision
    target: Target | None


def plan_variants(targets: Sequence[Target], precisions: Sequence[Precision], *, has_data: bool) -> list[Plan]:
    """`fp32`, and each precision for each target. An empty sequence means all that make sense."""
    for kind, given, known in (("target", targets, Target), ("precision", precisions, Precision)):
        if unknown := set(given) - set(get_args(known)):
            raise InputError(f"there is no {kind} {min(unknown)!r}; choose from: {', '.join(get_args(known))}")
    if "int8" in precisions and not has_data:
        raise InputError("INT8 needs images to calibrate on: give --data")
    plans = [Plan(FP32, "fp32", None)]
    for target in get_args(Target):
        if targets and target not in targets:
            continue
        # CPUs have no fast FP16 convolution, so that variant is made only on request.
        if "fp16" in precisions or (not precisions and target != "cpu"):
            plans.append(Plan(f"fp16-{target}", "fp16", target))
        if "int8" in precisions or (not precisions and has_data):
            plans.append(Plan(f"int8-{target}", "int8", target))
    return plans


def why_not_exportable(config: ModelConfig) -> str | None:
    is_ode = isinstance(config, ApodeConfig)
    if isinstance(config, (SodefConfig, SonetConfig)) or (is_ode and (config.noise or config.members)):
        return f"{config.name} is a baseline for the papers' tables, and runs only in PyTorch"
    if is_ode and config.solver != "euler":
        return f"it was trained with the solver {config.solver}, and only euler can be unrolled"
    return None


def model_graph(model: Model, shape: InputShape, classes: int, mask: Sequence[int] | None) -> Graph:
    """The model in FP32. An APODE follows `mask`, or takes its path as an input if that is None."""
    if isinstance(model, Apode):
        graph = Graph(
            shape, classes, path_steps=model.config.steps if model.config.draws_paths and mask is None else None
        )
        graph.output = unroll(model, graph, mask)
    else:
        graph = Graph(shape, classes)
        graph.output = lower(model, graph, "images")
    return graph


def make_variant(graph: Graph, plan: Plan, images: Batch) -> Graph:
    """`images` show the range of each tensor."""
    if plan.precision == "fp32":
        return standard_norms(graph)
    if plan.precision == "fp16":
        return to_fp16(standard_norms(fold_batch_norms(graph)), images)
    if plan.target == "cpu":
        return quantize_for_cpu(channels_last_norms(fold_batch_norms(graph, as_conv=True)), images)
    return quantize_for_tensorrt(standard_norms(fold_batch_norms(graph)), images)
