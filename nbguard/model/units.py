"""Numbers as people read them."""

from __future__ import annotations

import time

from nbguard.model.progress import Count


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s".replace(".0 ", " ")
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def time_of_day(at: float, with_date: bool = False) -> str:
    """Return a Unix time as this machine's clock shows it, such as "14:03 CET".

    It names the time zone, since a hosted kernel's is seldom the reader's.
    """
    try:
        local = time.localtime(at)
    except (OverflowError, OSError, ValueError):
        return "an unknown time"
    zone = local.tm_zone
    if not (zone.isalpha() and len(zone) <= 5):  # Windows has names such as "W. Europe Standard Time"
        zone = time.strftime("UTC%z", local)
    words = f"{local.tm_hour:02}:{local.tm_min:02} {zone}"
    return f"{words} on {local.tm_mday} {time.strftime('%b', local)}" if with_date else words


def size(count: float) -> str:
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= step:
            return f"{count / step:.1f} {unit}".replace(".0 ", " ")
    return f"{count:.0f} bytes"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return a count with its noun, such as "1 worker" or "1,024 workers"."""
    if count == 1:
        return f"{count:,} {noun}"
    return f"{count:,} {plural or noun + 's'}"


# For times below each limit, the seconds that they are rounded to: with a steady rate, and with a rough one.
_ROUNDING = (
    (20, 1, 5),
    (100, 5, 10),
    (600, 10, 60),
    (3600, 60, 300),
    (10 * 3600, 600, 1800),
    (72 * 3600, 3600, 3 * 3600),
)


def rounded_time(seconds: float, is_rough: bool) -> float:
    """Round a time that is only a forecast."""
    unit = 24 * 3600 if is_rough else 6 * 3600
    for limit, steady_unit, rough_unit in _ROUNDING:
        if seconds < limit:
            unit = rough_unit if is_rough else steady_unit
            break
    return max(1, round(seconds / unit)) * unit


def time_left(seconds: float, at_most: bool = False, more_follows: bool = False) -> str:
    """Return words such as "about 2 h 10 min left", for a time that is already rounded."""
    parts = []
    rest = round(seconds)
    units = [("h", 3600), ("min", 60), ("s", 1)]
    if rest >= 72 * 3600:
        units.insert(0, ("days", 24 * 3600))
    for name, length in units:
        count, rest = divmod(rest, length)
        if count:
            parts.append(f"{count:,} {name}")
    words = f"{'up to' if at_most else 'about'} {' '.join(parts)} left"
    return f"{words} in this loop" if more_follows else words


def count_words(count: Count) -> str:
    """Return words such as "epoch 3 of 40"."""
    words = f"{count.unit} {count.number:,}"
    return words if count.total is None else f"{words} of {count.total:,}"
