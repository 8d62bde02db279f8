"""What the user asks of the shipped file, besides that it keeps its accuracy and robustness."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...runtime.errors import InputError
from ...runtime.schema import Precision
from ...runtime.words import size
from ..targets import Target
from .candidates import FLOAT, Form
from .result import Attempt


@dataclass(frozen=True)
class Limits:
    max_latency: float | None = None
    """In milliseconds, for one image."""
    max_size: float | None = None
    """In megabytes, of a million bytes each."""
    precisions: Sequence[Precision] = ()
    """If there are none, any will do."""

    def __post_init__(self) -> None:
        for option, limit in (("--max-latency", self.max_latency), ("--max-size", self.max_size)):
            if limit is not None and not 0 < limit < math.inf:
                raise InputError(f"{option} is above 0 and finite, not {limit:g}")

    def fits(self, file_bytes: int) -> bool:
        return file_bytes <= 1e6 * (self.max_size or math.inf)

    def allows(self, precision: Precision, file_bytes: int = 0) -> bool:
        return self.fits(file_bytes) and precision in (self.precisions or [precision])

    def forms(self, targets: Sequence[Target], *, assumed: bool) -> list[Form]:
        """List the forms to try. Those of an `assumed` target need not run here."""
        forms = list[Form]()
        for target in targets:
            for precision in target.precisions + target.on_request * bool(self.precisions):
                if self.allows(precision) and (assumed or target.backend.deploys(target.name, precision)):
                    forms.append((precision, target))
        return forms

    @property
    def float_forms(self) -> list[Form]:
        return [FLOAT] * self.allows(FLOAT[0])

    def missed_by(self, shipped: Attempt) -> Iterator[str]:
        """Word the limits on size and precision that the shipped variant does not keep."""
        if not self.fits(shipped.bytes):
            yield f"no variant that passes is within {self.max_size:g} MB: {shipped.name} takes {size(shipped.bytes)}"
        if not self.allows(shipped.precision):
            yield f"no variant that passes is {' or '.join(self.precisions)}"
