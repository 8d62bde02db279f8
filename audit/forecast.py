"""Telling the user how long an audit will take: from a trial at first, and then from its own pace."""

import time
from collections.abc import Sequence

from ..runtime.progress import Remark

_WORTH_CORRECTING = 1.5
_MINUTE = 60


class Forecast:
    def __init__(self, sizes: Sequence[int], expected: int, processes: int, remark: Remark) -> None:
        """Start a forecast for about `expected` images, of which `processes` will have a share."""
        self._sizes, self._expected, self._processes, self._remark = sizes, expected, processes, remark
        self._size, self._images, self._seconds, self._pace, self._lap = sizes[0], 0, 0.0, 1.0, 0.0

    def estimate(self, seconds_an_image: float) -> None:
        sizes, expected, self._pace = self._sizes, self._expected, seconds_an_image / self._processes
        count = f"about {expected:,}" if expected < sizes[0] else f"{sizes[0]:,}"
        self._remark(
            f"Auditing {count} images will take {_duration(self._left(0))}."
            + f" If they do not settle it, the sample grows to at most {sizes[-1]:,}."
            * (len(sizes) > 1 and expected > sizes[0])
        )

    def begin(self, done: int, size: int) -> None:
        """Note that the sample is about to grow to `size`."""
        grows, self._size, self._lap = size > self._size, size, time.monotonic()
        if grows and self._left(done):
            self._remark(
                f"The sample grows to {min(size, self._expected):,}, which takes {_duration(self._left(done))} more."
            )

    def advance(self, done: int, measured: int) -> None:
        """Correct the pace by the images that were `measured` since the last call, and not simply recalled."""
        promised, earlier, self._lap = self._left(done), self._lap, time.monotonic()
        if not measured:
            return
        self._images, self._seconds = self._images + measured, self._seconds + self._lap - earlier
        change = self._seconds / self._images / self._pace
        if self._seconds > _MINUTE / 4 and max(change, 1 / change) > _WORTH_CORRECTING:
            self._pace *= change
            if max(promised, self._left(done)) > _MINUTE:
                self._remark(f"At this pace, the rest will take {_duration(self._left(done))}.")

    def _left(self, done: int) -> float:
        return max(0, min(self._size, self._expected) - done) * self._pace


def _duration(seconds: float) -> str:
    minutes = round(seconds / _MINUTE)
    if seconds < 1.5 * _MINUTE:
        return "under 15 seconds" if seconds < 10 else f"about {round(seconds, -1):.0f} seconds"
    return f"about {minutes} minutes" if minutes < 100 else f"about {seconds / 3600:.1f} hours"
