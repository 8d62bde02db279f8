"""Types shared by the files that edgeproof writes: checkpoints, manifests and audit records."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

__all__ = ["MAX_SIDE", "Activation", "Cropping", "DataUse", "InputShape", "Interpolation", "Precision", "Record"]

MAX_SIDE = 4096

Precision = Literal["fp32", "fp16", "bf16", "int8"]
Activation = Literal["softmax", "sigmoid"]
"""What turns a model's logits into its probabilities."""
Cropping = Literal["torchvision", "transformers"]
Interpolation = Literal["bilinear", "bicubic", "nearest"]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Record(BaseModel):
    """An immutable, validated JSON object."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class InputShape(Record):
    """What a model sees. Other images are scaled to cover this size and cropped at the centre."""

    channels: Literal[1, 3]
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    resize: int | None = Field(default=None, ge=1, le=MAX_SIDE)
    """If set, other images are scaled until their shorter side has this length, and then cropped."""
    interpolation: Interpolation = "bilinear"
    stretch: bool = False
    """Whether both sides are scaled to `resize`, or else to this size, whatever the image's proportions."""
    cropping: Cropping | None = None
    """The library whose scaling and cropping are followed, even for a file that has this size."""
    reduces_jpegs: bool = False
    """Whether a large JPEG is decoded at a fraction of its size. Fingerprints hold only for one of the two ways."""

    @property
    def chw(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def hwc(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


class DataUse(Record):
    """Which images went into training or calibration."""

    source: str
    images: int
    split_seed: int | None = Field(ge=0)
    """The seed that divided data with no splits of its own."""
