"""Let only a few messages through in any hour, and never lose the one that the user is waiting for."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from nbguard.alerts.message import ENDS, HANGS, Message
from nbguard.model.units import counted

HOUR_S = 3600.0
DAY_S = 24 * HOUR_S
MOST_IN_AN_HOUR = 6
RESERVE = 2  # more than that, for a message after which nothing else has happened
MANY_IN_A_DAY = 60  # after this many, an hour has room for one, and the reserve
LONG_RUN_S = 1800.0  # the end of a cell that ran for this long is always told
IDLE_S = 10.0  # with no guarded cell for this long, Run All has ended
LASTING_S = 600.0  # the same for a cell that goes on, such as one that stays stuck


class Ration:
    """A message for which there is no room is held. Only the newest of those is ever sent."""

    def __init__(self) -> None:
        self._sent: list[float] = []  # when, in the last day
        self._held: list[Message] = []
        self._held_at = 0.0

    def offer(self, message: Message, now: float) -> Message | None:
        """Return the message if it is to be sent now. Otherwise hold it."""
        if message.event == "cleared" and self._held and self._held[-1].event in HANGS:
            self._held.pop()  # the user never heard of that hang
            return None
        self._held.append(message)
        self._held_at = now
        ends_a_long_run = message.event in ENDS and message.elapsed >= LONG_RUN_S
        if message.event == "died" or ends_a_long_run or self._room(now) > 0:
            return self.release(now)
        return None

    def due(self, now: float, idle_for: float) -> Message | None:
        """Return a held message whose time has come. `idle_for` is how long no guarded cell has run."""
        if not self._held:
            return None
        is_the_last = idle_for >= IDLE_S or now - self._held_at >= LASTING_S
        reserve = RESERVE if is_the_last else 0
        return self.release(now) if self._room(now) + reserve > 0 else None

    def forget_alarms(self) -> None:
        """Drop what is held about a cell that has now ended, unless it tells of an end."""
        while self._held and self._held[-1].event not in ENDS:
            self._held.pop()

    def release(self, now: float) -> Message | None:
        """Return the newest held message, whatever the room, with a count of those before it."""
        if not self._held:
            return None
        *earlier, message = self._held
        self._held = []
        self._sent = [at for at in self._sent if now - at < DAY_S]
        self._sent.append(now)
        if not earlier:
            return message
        counts = Counter(each.event for each in earlier)
        kinds = ", ".join(f"{count} {event}" for event, count in counts.items())
        line = f"Left out to send fewer alerts: {counted(len(earlier), 'earlier message')} ({kinds})."
        return replace(message, lines=(*message.lines, line))

    def _room(self, now: float) -> int:
        today = sum(now - at < DAY_S for at in self._sent)
        this_hour = sum(now - at < HOUR_S for at in self._sent)
        most = MOST_IN_AN_HOUR if today < MANY_IN_A_DAY else 1
        return most - this_hour
