"""`manifest.json`: what a bundle holds and where it came from."""

from typing import Annotated, Any, Literal

from pydantic import Field, SerializerFunctionWrapHandler, ValidationError, model_serializer, model_validator

from .engines import TARGET_NAMES
from .paths import Paths
from .schema import Activation, DataUse, InputShape, Precision, Record, Sha256
from .terms import BundleTerms

__all__ = ["FP32", "REFERENCE", "Manifest", "Provenance", "Tuning", "Variant"]

Clipping = Literal["minmax", "percentile", "mse"]

REFERENCE = "reference"
FP32 = "fp32"

# A variant's name is also its file's, so this pattern keeps a manifest inside its folder.
VariantName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,63}$")]


class Tuning(Record):
    """What `ship` chose for a variant. The defaults are those of `export`."""

    clipping: Clipping = "mse"
    stressed: bool = False
    """Whether the calibration images included adversarial and distorted ones."""
    float_blocks: tuple[int, ...] = ()
    """The blocks of layers that were not quantized, counted from the input."""
    fine_tuned: bool = False
    tuned_in_int8: bool = False
    """Whether its integer weights and its scales were trained."""


class Variant(Record):
    """One graph, stored as `<name>.onnx`."""

    sha256: Sha256
    precision: Precision
    target: str | None
    """None for a graph that suits every target."""
    takes_path: bool
    steps: int | None = Field(default=None, ge=1, le=1000)
    """Set for an Euler grid coarser than the trained one."""
    side: int | None = Field(default=None, ge=1)
    """Set if it scales images down itself, until their shorter side has this length."""
    width: int | None = Field(default=None, ge=1, le=100)
    """Set if it has lost channels: the per cent of the multiplications that was to be left."""
    tuning: Tuning | None = None
    probe_logits: tuple[tuple[float, ...], ...]


def _is_from_a_later_release(entry: Any) -> bool:
    """Whether it names a target, a precision or another choice that this release does not have."""
    try:
        entry = dict(Variant.model_validate(entry))
    except ValidationError as error:
        return any(fault["type"] == "literal_error" and isinstance(fault["input"], str) for fault in error.errors())
    return entry["target"] not in (None, *TARGET_NAMES)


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
    format_version: Literal[1, 2] = 2
    input: InputShape
    batch: int | None = Field(default=None, ge=1)
    """Set if the graphs take only this many images at a time."""
    classes: tuple[str, ...] = Field(min_length=2)
    class_ids: tuple[str, ...] = ()
    """A second name for each class, such as its WordNet id, by which data may call it."""
    activation: Activation = "softmax"
    paths: Paths | None
    provenance: Provenance
    terms: BundleTerms | None = None
    """Those of the `ship` that wrote the bundle."""
    fp32_is_last_resort: bool = False
    """Set if that `ship` asked for a size or a precision that `fp32` does not have. Its speed then does not count."""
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
        if len(self.class_ids) not in (0, len(self.classes)):
            raise ValueError(f"the class ids do not match the {len(self.classes)} classes")
        for name, variant in self.variants.items():
            if variant.takes_path and self.paths is None:
                raise ValueError(f"{name} takes a path, but no paths are described")
            if {len(row) for row in variant.probe_logits} != {len(self.classes)}:
                raise ValueError(f"the logits of {name} do not match the {len(self.classes)} classes")
        return self
