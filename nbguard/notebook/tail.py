"""Keep the last lines that a cell has printed, for a page that was closed meanwhile."""

from __future__ import annotations

import collections

from nbguard.views.text import printable

_MOST_LINES = 15
_LONGEST_LINE = 200
_CURSOR_UP = "\x1b[A"  # a line that ends in it is an inner progress bar, which the next one overwrites


def _last_drawn(line: str) -> str:
    """Return what is left of a line that carriage returns have drawn again, as a progress bar does."""
    return line.rstrip("\r").rpartition("\r")[2]


class Tail:
    """One thread adds to it, and any may read `lines`."""

    def __init__(self) -> None:
        self._complete: collections.deque[str] = collections.deque(maxlen=_MOST_LINES)
        self._open: dict[str, str] = {}  # the line that each stream has not yet ended
        self._latest: tuple[str, ...] = ()

    @property
    def lines(self) -> tuple[str, ...]:
        shown = (printable(_last_drawn(line))[:_LONGEST_LINE].rstrip() for line in self._latest)
        return tuple(filter(None, shown))[-_MOST_LINES:]

    def add(self, stream: str, text: str) -> None:
        *ended, rest = (self._open.get(stream, "") + text).split("\n")
        for line in ended[-10 * _MOST_LINES :]:
            drawn = _last_drawn(line)
            if drawn.strip() and _CURSOR_UP not in line:
                self._complete.append(drawn[: 10 * _LONGEST_LINE])
        last_break = rest.rstrip("\r").rfind("\r")
        self._open[stream] = rest[max(0, last_break) :][: 10 * _LONGEST_LINE]
        self._latest = (*self._complete, *self._open.values())

    def clear(self) -> None:
        self._complete.clear()
        self._open.clear()
        self._latest = ()
