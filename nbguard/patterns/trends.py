"""Whether a resource will run out at its present rate. A cache that fills and levels off must not count."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from nbguard.model.evidence import Gauge, Loader
from nbguard.model.units import counted, duration, size

_FEWEST_BATCHES = 20
_FEWEST_READINGS = 5
_LATELY_S = 5.0
_LATELY_BATCHES = 8
_TIME_TO_ACT_S = 60.0
_EARLY_SHARE = 0.3
_PARTS = 4  # of the recent history; each must show growth
# The share of the limit that must be in use: when this epoch is enough to reach the limit, and
# when growth has merely gone on from one epoch to the next, or with no end in sight.
_THRESHOLDS = {"descriptors": (0.3, 0.7), "shm": (0.4, 0.75), "memory": (0.6, 0.85), "gpu": (0.5, 0.75)}


@dataclass(frozen=True)
class Forecast:
    per_batch: float
    batches_left: int
    seconds_left: float


def _has_levelled_off(gauge: Gauge, per_second: float, pace: float) -> bool:
    """A quarter of a long history is slow to show it, and with no more batches the history stands still."""
    span = max(_LATELY_S, _LATELY_BATCHES * pace)
    then = next((each for each in reversed(gauge.history) if gauge.at - each.at >= span), None)
    if then is None:
        return False
    peak = max([gauge.used, *(each.used for each in gauge.history if each.at > then.at)])
    return peak - then.used < per_second * (gauge.at - then.at) / 10


def forecast(gauge: Gauge, loader: Loader | None, early: bool = False) -> Forecast | None:
    """`early` is for growth that is known to be no cache's, where the time that is left counts too."""
    history = gauge.history
    if loader is None or not gauge.ours or len(history) < _FEWEST_READINGS:
        return None
    marks = [history[(len(history) - 1) * part // _PARTS] for part in range(_PARTS + 1)]
    first = marks[0]
    last = marks[-1]
    steps = [(b.used - a.used, b.batches - a.batches) for a, b in itertools.pairwise(marks)]
    if last.batches - first.batches < _FEWEST_BATCHES or any(min(step) <= 0 for step in steps):
        return None
    average = (last.used - first.used) / (last.batches - first.batches)
    rates = [growth / batches for growth, batches in steps]
    if min(rates) < average / 3:  # a step or a plateau, not a slope
        return None
    pace = (last.at - first.at) / (last.batches - first.batches)
    if _has_levelled_off(gauge, average / pace if pace else 0, pace):
        return None
    per_batch = min(average, rates[-1])
    batches_left = max(0, gauge.limit - gauge.used) / per_batch
    this_epoch, open_ended = _THRESHOLDS[gauge.resource]
    share = gauge.used / gauge.limit
    if loader.total is not None and batches_left < loader.total - loader.batch:
        due = share >= this_epoch
    elif loader.total is None:
        due = share >= open_ended and batches_left < 2 * (last.batches - first.batches)
    else:
        # It kept growing after the first epoch, so it is no cache, and one more epoch is too much.
        due = share >= open_ended and loader.epoch > 1 and batches_left < 2 * loader.total - loader.batch
    goes_on = loader.total is None or loader.epoch > 2 or batches_left < loader.total - loader.batch
    soon = batches_left * pace < _TIME_TO_ACT_S and share >= _EARLY_SHARE
    due = due or (
        early and goes_on and (soon or share >= this_epoch) and batches_left * pace < 10 * _TIME_TO_ACT_S
    )
    return Forecast(per_batch, int(batches_left), batches_left * pace) if due else None


def _amount(gauge: Gauge, count: float) -> str:
    return f"{count:,.{0 if count >= 10 else 1}f}" if gauge.resource == "descriptors" else size(count)


def forecast_lines(noun: str, gauge: Gauge, forecast: Forecast) -> tuple[str, str]:
    """A title, and the trend behind it."""
    return (
        f"{noun} will run out in about {counted(forecast.batches_left, 'batch', 'batches')}",
        f"{_amount(gauge, gauge.used)} of {_amount(gauge, gauge.limit)} in use, rising by "
        f"{_amount(gauge, forecast.per_batch)} a batch: about {duration(forecast.seconds_left)} left",
    )
