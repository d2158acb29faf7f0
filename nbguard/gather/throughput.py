"""Batches a second, measured from one batch's arrival to another's, so that a steady rate reads as steady."""

from __future__ import annotations

import collections
import itertools

_WINDOW_S = 10.0
_MOST_POINTS = 200
_ROUNDS = 4  # workers deliver in rounds, and a window of fewer would swing with them
_OVERDUE = 2
_OVERDUE_S = 1.5  # times the longest gap, and at least; after that there is no rate


class Throughput:
    """Its clock is the loader's own, which stands still between epochs."""

    def __init__(self) -> None:
        self._points: collections.deque[tuple[float, int]] = collections.deque(maxlen=_MOST_POINTS)

    def read(self, arrived: float, delivered: int, silence: float, workers: int) -> float:
        """`arrived`: when the last wait for a batch ended. `silence`: the seconds since then."""
        points = self._points
        if delivered > (points[-1][1] if points else 0):
            points.append((arrived, delivered))
        elif points:  # that wait ended with no batch
            arrived, silence = points[-1][0], silence + arrived - points[-1][0]
        while (
            len(points) > 2
            and points[-1][0] - points[1][0] >= _WINDOW_S
            and delivered - points[1][1] >= _ROUNDS * workers
        ):
            points.popleft()
        if len(points) < 2:  # the first batch's time is not known, and a round's worth comes at once
            known = delivered > max(1, workers) and silence <= max(_OVERDUE_S, _OVERDUE * arrived)
            return (delivered - 1) / (arrived + silence) if known else 0.0
        longest = max(later[0] - earlier[0] for earlier, later in itertools.pairwise(points))
        if silence > max(_OVERDUE_S, _OVERDUE * longest) or not longest:
            return 0.0
        return (delivered - points[0][1]) / (points[-1][0] - points[0][0])
