"""Methods that make a graph cheaper, one in each file. None of them knows of a bundle or a verdict."""

from .distillation import FEWER_STEPS, ROUNDING, SHRINKING, Teacher, TrainingPlan, distil
from .distort import distorted_copies
from .half import to_bf16, to_fp16
from .int8 import Quantizer
from .layers import layer_blocks, multiplications
from .muon import Muon
from .placement import Scheme, attention_scores
from .pruning import Pruner
from .resolution import SIDE_STEP, at_resolution
from .samples import Samples

__all__ = [
    "FEWER_STEPS",
    "ROUNDING",
    "SHRINKING",
    "SIDE_STEP",
    "Muon",
    "Pruner",
    "Quantizer",
    "Samples",
    "Scheme",
    "Teacher",
    "TrainingPlan",
    "at_resolution",
    "attention_scores",
    "distil",
    "distorted_copies",
    "layer_blocks",
    "multiplications",
    "to_bf16",
    "to_fp16",
]  # fmt: skip
