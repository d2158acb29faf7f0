"""Keep the shape of a run's loss in a few points, however long the run is."""

from __future__ import annotations

import math
from dataclasses import dataclass

_MOST_POINTS = 32
_FIRST_WIDTH_S = 0.1


@dataclass
class _Bin:
    total: float = 0.0
    count: int = 0


class Curve:
    """The mean loss in equal spans of time. When there are too many spans, each two become one."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._width = _FIRST_WIDTH_S
        self._bins: dict[int, _Bin] = {}

    def add(self, at: float, loss: float) -> None:
        if not math.isfinite(loss):
            return
        if self._began is None:
            self._began = at
        while at - self._began >= _MOST_POINTS * self._width:
            self._widen()
        span = self._bins.setdefault(int((at - self._began) / self._width), _Bin())
        span.total += loss
        span.count += 1

    def _widen(self) -> None:
        self._width *= 2
        wider: dict[int, _Bin] = {}
        for index, narrow in self._bins.items():
            span = wider.setdefault(index // 2, _Bin())
            span.total += narrow.total
            span.count += narrow.count
        self._bins = wider

    @property
    def points(self) -> tuple[float, ...]:
        """The means, oldest first, to four digits. A span with no step has none."""
        means = (span.total / span.count for span in self._bins.values())
        return tuple(float(f"{mean:.4g}") for mean in means if math.isfinite(mean))
