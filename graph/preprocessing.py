"""What the user says of a third-party model, which its file does not hold."""

from collections.abc import Sequence
from typing import Literal, TypedDict, cast

from ..datasets import ClassNames
from ..runtime.errors import check_choices
from ..runtime.schema import Interpolation

Layout = Literal["nchw", "nhwc"]


class Preprocessing(TypedDict, total=False):
    """The keyword arguments that `export`, `audit` and `ship` share. It is fed `(x - mean) / std` for `x` in [0, 1]."""

    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    resize: int | None
    crop: int | None
    interpolation: Interpolation | None
    layout: Layout | None
    bgr: bool | None
    """Whether it takes blue first. `mean` and `std` are then in that order too."""
    output: str | None
    classes: ClassNames


PIXEL_OPTIONS = ("mean", "std", "layout", "bgr", "output")
"""The options that are about one file's own input and output, and not about the photos or the classes."""


def without_pixel_options(given: Preprocessing) -> Preprocessing:
    return cast(Preprocessing, {name: value for name, value in given.items() if name not in PIXEL_OPTIONS})


def stated(given: Preprocessing) -> Preprocessing:
    """Check the options, and keep those that have a value."""
    if unknown := given.keys() - Preprocessing.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    for name, known in (("interpolation", Interpolation), ("layout", Layout)):
        check_choices(name, filter(None, [given.get(name)]), known)
    values = {name: value for name, value in given.items() if value is not None and value is not False}
    return cast(Preprocessing, values)
