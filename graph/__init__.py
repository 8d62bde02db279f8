"""An ONNX model in memory, as onnx-ir holds it: its files, its image interface, its passes and its twin."""

from .build import Builder, NewClassifier, Operand, rewrite, with_shapes
from .files import OnnxFile, from_bytes, to_bytes
from .memory import sweep
from .metadata import described, recorded_shape
from .model_file import ModelFile
from .original import GivenModel, Original, as_path, is_third_party, read_original, read_pair
from .passes.adopt import CONTROL_FLOW, RANDOM, adopt
from .passes.attention import project_by_token, scale_queries_only, without_idle_masks
from .passes.branches import as_branches
from .passes.gates import clip_hard_sigmoids
from .passes.norms import fold_batch_norms, group_norms_as_pools
from .passes.pools import pool_first, pools_as_convs
from .passes.resizes import resizes_as_products
from .preprocessing import Preprocessing, stated
from .twin import Saturation, Twin, UnsupportedError, exact_arithmetic, has_bfloat16, twin_batch
from .walk import attributes, constant, downstream, made_by, upstream

__all__ = [
    "CONTROL_FLOW", "RANDOM", "Builder", "GivenModel", "ModelFile", "NewClassifier", "OnnxFile", "Operand", "Original",
    "Preprocessing", "Saturation", "Twin", "UnsupportedError", "adopt", "as_branches", "as_path", "attributes",
    "clip_hard_sigmoids", "constant", "described", "downstream", "exact_arithmetic", "fold_batch_norms", "from_bytes",
    "group_norms_as_pools", "has_bfloat16", "is_third_party", "made_by", "pool_first", "pools_as_convs",
    "project_by_token", "read_original", "read_pair", "recorded_shape", "resizes_as_products", "rewrite",
    "scale_queries_only", "stated", "sweep", "to_bytes", "twin_batch", "upstream", "with_shapes",
    "without_idle_masks",
]  # fmt: skip
