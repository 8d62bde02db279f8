"""`manifest.json`: what a bundle holds and where it came from."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, SerializerFunctionWrapHandler, ValidationError, model_serializer, model_validator

from .schema import DataUse, InputShape, Record, Sha256

Precision = Literal["fp32", "fp16", "int8"]
Target = Literal["cpu", "tensorrt"]
Clipping = Literal["minmax", "percentile", "mse"]
EulerPath = NDArray[np.int64]
"""For each Euler step, the index of the dynamic function that it uses."""

REFERENCE = "reference"
FP32 = "fp32"

# A variant's name is also its file's, so this pattern keeps a manifest inside its folder.
VariantName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,63}$")]


class Paths(Record):
    """APODE's paths: how to draw one, and those that the fixed variants unroll."""

    steps: int = Field(ge=1, le=1000)
    probabilities: tuple[Annotated[float, Field(ge=0, le=1)], ...]
    seed: int
    masks: tuple[tuple[int, ...], ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> "Paths":
        if abs(sum(self.probabilities) - 1) > 1e-9:
            raise ValueError("the probabilities do not add up to 1")
        functions = set(range(len(self.probabilities)))
        if any(len(mask) != self.steps or not set(mask) <= functions for mask in self.masks):
            raise ValueError("a mask does not choose one function for each step")
        return self

    @property
    def first(self) -> EulerPath:
        return np.array(self.masks[0], np.int64)

    def draw(self, rng: np.random.Generator) -> EulerPath:
        return draw_path(self.probabilities, self.steps, rng)

    def on_grid(self, steps: int | None) -> "Paths":
        """For a coarser grid. Each of its steps takes the choice that a mask makes at the time when it starts."""
        if steps is None:
            return self
        masks = tuple(tuple(mask[step * self.steps // steps] for step in range(steps)) for mask in self.masks)
        return self.model_copy(update={"steps": steps, "masks": masks})


def draw_path(probabilities: tuple[float, ...], steps: int, rng: np.random.Generator) -> EulerPath:
    return rng.choice(len(probabilities), steps, p=probabilities).astype(np.int64)


class Tuning(Record):
    """What `ship` chose for a variant. The defaults are those of `export`."""

    clipping: Clipping = "minmax"
    stressed: bool = False
    """Whether the calibration images included adversarial and distorted ones."""
    float_blocks: tuple[int, ...] = ()
    """The blocks of layers that were not quantized, counted from the input."""
    fine_tuned: bool = False


class Variant(Record):
    """One graph, stored as `<name>.onnx`."""

    sha256: Sha256
    precision: Precision
    target: Target | None
    """None for a graph that suits every target."""
    takes_path: bool
    steps: int | None = Field(default=None, ge=1, le=1000)
    """Set for an Euler grid coarser than the trained one."""
    tuning: Tuning | None = None
    probe_logits: tuple[tuple[float, ...], ...]


def _is_from_a_later_release(entry: Any) -> bool:
    """Whether it names a target, a precision or another choice that this release does not have."""
    try:
        Variant.model_validate(entry)
    except ValidationError as error:
        return any(fault["type"] == "literal_error" and isinstance(fault["input"], str) for fault in error.errors())
    return False


class Provenance(Record):
    edgeproof: str
    model: str
    source_sha256: Sha256
    """Of the checkpoint or the ONNX file that was exported."""
    training: DataUse | None
    """None for a third-party model."""
    adversarial_eps: float | None = Field(default=None, gt=0, lt=1)
    """The L-infinity eps of the model's adversarial training."""
    calibration: DataUse | None
    fingerprints_sha256: Sha256


class Manifest(Record):
    format_version: Literal[1] = 1
    input: InputShape
    batch: int | None = Field(default=None, ge=1)
    """Set if the graphs take only this many images at a time."""
    classes: tuple[str, ...] = Field(min_length=2)
    paths: Paths | None
    provenance: Provenance
    variants: dict[VariantName, Variant]
    later_entries: dict[VariantName, Any] = Field(default_factory=dict, exclude=True)
    """The entries of `variants` that only a later release understands. They are written back as they were read."""

    @property
    def unknown_variants(self) -> tuple[str, ...]:
        """The names of the variants that need a newer edgeproof."""
        return tuple(self.later_entries)

    @model_validator(mode="before")
    @classmethod
    def _set_later_entries_aside(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(entries := fields.get("variants"), dict):
            return fields
        later = {name: entry for name, entry in entries.items() if _is_from_a_later_release(entry)}
        known = {name: entry for name, entry in entries.items() if name not in later}
        return fields | {"variants": known, "later_entries": later} if later else fields

    @model_serializer(mode="wrap")
    def _with_later_entries(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        if "variants" in fields:
            fields["variants"] |= self.later_entries
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> "Manifest":
        if needed := {REFERENCE, FP32} & set(self.later_entries):
            raise ValueError(f"{min(needed)} needs a newer edgeproof")
        if not {REFERENCE, FP32} <= set(self.variants):
            raise ValueError(f"the variants must include {REFERENCE} and {FP32}")
        for name, variant in self.variants.items():
            if variant.takes_path and self.paths is None:
                raise ValueError(f"{name} takes a path, but no paths are described")
            if {len(row) for row in variant.probe_logits} != {len(self.classes)}:
                raise ValueError(f"the logits of {name} do not match the {len(self.classes)} classes")
        return self
