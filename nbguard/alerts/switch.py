"""Decide when to post, renew and withdraw the delayed message: a dead man's switch. Time here is a number.

The service sends that message unless it is replaced or withdrawn in time. Each of those requests counts
against ntfy's daily limit of 250, and a cell that runs all day makes 48.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from nbguard.alerts.ration import DAY_S

DELAY_S = 45 * 60
RENEW_S = 30 * 60  # which leaves a quarter of an hour for a network that is down
RETRY_S = 60.0
BRIEF_S = 3.0  # a cell that has run for less gets none
IDLE_S = 3.0  # it stays from one cell to the next, unless they are further apart than this
MANY_IN_A_DAY = 40  # after this many requests, only a long cell gets one
LONG_CELL_S = 30 * 60

Step = Literal["post", "withdraw"]


@dataclass(frozen=True)
class Activity:
    """What the kernel is doing."""

    running_for: float = 0  # how long the running cell has run, once it may alert
    idle_for: float = math.inf  # how long no guarded cell has run


class Switch:
    def __init__(self) -> None:
        self.is_set = False  # the service may hold a message
        self._posted_at = -math.inf
        self._failed_at = -math.inf
        self._requests: list[float] = []  # when, in the last day

    def next_step(self, now: float, activity: Activity) -> Step | None:
        if abs(now - self._failed_at) < RETRY_S:
            return None
        if not self.is_set:
            return "post" if self._deserves_one(now, activity) else None
        if activity.idle_for >= IDLE_S:
            return "withdraw"
        return "post" if abs(now - self._posted_at) >= RENEW_S else None

    def _deserves_one(self, now: float, activity: Activity) -> bool:
        today = sum(now - at < DAY_S for at in self._requests)
        return activity.running_for >= (BRIEF_S if today < MANY_IN_A_DAY else LONG_CELL_S)

    def note(self, step: Step, now: float, worked: bool) -> None:
        """Note how a request went. A post that got no answer may still have arrived."""
        self.is_set = step == "post" or not worked
        if not worked:
            self._failed_at = now
            return
        self._posted_at = now if step == "post" else -math.inf
        self._requests = [at for at in self._requests if now - at < DAY_S]
        self._requests.append(now)
