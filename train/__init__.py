"""The models, their training and their checkpoints."""

from .checkpoint import Checkpoint, CheckpointInfo, load_checkpoint, save_checkpoint
from .processes import ProcessGroup, assemble, under_torchrun
from .recipes import Augmentation
from .run import TrainResult, train

__all__ = [
    "Augmentation", "Checkpoint", "CheckpointInfo", "ProcessGroup", "TrainResult", "assemble", "load_checkpoint",
    "save_checkpoint", "train", "under_torchrun",
]  # fmt: skip
