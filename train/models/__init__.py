"""The models. Each takes NCHW images in [0, 1] and returns logits."""

from typing import Annotated

from pydantic import Field

from ...runtime.errors import InputError
from ...runtime.schema import InputShape
from .apode import Apode, ApodeConfig
from .dcc_ecnn import DccEcnn, DccEcnnConfig

__all__ = ["Apode", "ApodeConfig", "DccEcnn", "DccEcnnConfig", "Model", "ModelConfig", "build_model"]

Model = Apode | DccEcnn
ModelConfig = Annotated[ApodeConfig | DccEcnnConfig, Field(discriminator="name")]


def build_model(config: ModelConfig, shape: InputShape, classes: int) -> Model:
    if min(shape.height, shape.width) < config.min_side:
        raise InputError(
            f"{config.name} needs images of at least {config.min_side} pixels a side, "
            f"not {shape.width}x{shape.height}: enlarge them with --size"
        )
    if isinstance(config, ApodeConfig):
        return Apode(config, shape.channels, classes)
    return DccEcnn(config, shape.channels, classes)
