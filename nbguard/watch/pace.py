"""When to tick, and which ticks take a full look. A healthy run needs few of either."""

from __future__ import annotations

import math
from dataclasses import dataclass

TICK_S, CALM_TICK_S = 0.2, 0.4
_CALM_S, _WARY_S, _STILL_S = 1.95, 0.95, 0.35  # between looks; each is just short of a whole tick
_STILL_AFTER_S = 0.7
_BUSY = 0.3  # of a core


@dataclass(frozen=True)
class Glance:
    """What every tick learns, at a tenth of the cost of a look."""

    now: float
    place: object = None  # changes when the cell moves on
    explained: bool = False  # its stillness is a loader's to answer for, or is no block: a sleep, say
    cpu: float = 0  # the process's, in seconds
    news: bool = False  # from a worker or a loader, a long wait for one, or a limit that is near
    wary: bool = False  # a reading needs following, though nothing is wrong yet


class Pace:
    def __init__(self) -> None:
        self.calm = False
        self._last = Glance(0)
        self._moved_at = 0.0
        self._looked_at = -math.inf

    def looked(self, now: float) -> None:
        self._looked_at = now

    def wants_look(self, glance: Glance, timeout: float | None) -> bool:
        last, self._last, now = self._last, glance, glance.now
        if glance.place != last.place:
            self._moved_at = now
        busy = not timeout and glance.cpu - last.cpu > _BUSY * (now - last.now)
        long_enough = now - self._moved_at >= min(_STILL_AFTER_S, (timeout or math.inf) / 4)
        still = long_enough and not (busy or glance.explained)
        wary = glance.wary or now < _CALM_S
        self.calm = not (glance.news or wary)
        return glance.news or now - self._looked_at >= (_STILL_S if still else _WARY_S if wary else _CALM_S)
