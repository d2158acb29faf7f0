"""Read a duration as people write it: `90`, `45m` or `11h30m`."""

from __future__ import annotations

import math
import re

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_UNITS = {"d": 24 * 3600, "h": 3600, "m": 60, "s": 1}
_PARTS = re.compile("".join(rf"(?:(?P<{unit}>{_NUMBER}){unit})?" for unit in _UNITS))
_LONGEST_TEXT = 40


def seconds_in(value: object) -> float:
    """Return the seconds in a duration, which is text or a number of seconds.

    Raise ValueError if it is none. The message is to follow the option's name.
    """
    seconds = 0.0
    if isinstance(value, str):
        seconds = _parse(value.strip().lower())
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        seconds = value
    if not 0 < seconds < math.inf:
        raise ValueError(
            f"must be a time above 0, such as 90 (seconds), 45m or 11h30m, not {value!r:.{_LONGEST_TEXT}}"
        )
    return seconds


def _parse(text: str) -> float:
    """Return the seconds that the text stands for, or 0 if it is no duration."""
    if len(text) > _LONGEST_TEXT:
        return 0
    if re.fullmatch(_NUMBER, text):
        return float(text)
    match = _PARTS.fullmatch(text)
    if match is None:
        return 0
    return sum(float(number) * _UNITS[unit] for unit, number in match.groupdict("0").items())
