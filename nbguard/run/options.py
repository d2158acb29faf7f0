"""What the user asked of a guard."""

from __future__ import annotations

import math
from dataclasses import dataclass

MOST_WORKERS = 1024


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    workers: int | None = None
    observe: bool = False
    recover: bool = False
    checkpoint: bool = False
    resume: bool = False
    resume_from: str = ""
    checkpoint_every: float | None = None
    checkpoint_dir: str = ""
    notify: bool | None = None  # None sends alerts only after a minute's run
    max_time: float | None = None  # seconds
    timed_from: float = 0  # when the `with` block began that has given `max_time`, by time.monotonic
    stop_on_nan: bool = False
    block: str = ""  # where the `with` statement is that has given these
    rerun: bool = False  # a button has run the cell again, without workers

    @property
    def keeps_checkpoints(self) -> bool:
        return bool(
            self.checkpoint or self.resume or self.resume_from or self.checkpoint_every or self.checkpoint_dir
        )

    def __post_init__(self) -> None:
        workers = self.workers
        for name, seconds in (("timeout", self.timeout), ("checkpoint-every", self.checkpoint_every)):
            if seconds is not None and not (_is(seconds, int, float) and 0 < seconds < math.inf):
                raise ValueError(f"{name} must be a number of seconds above 0, not {seconds!r}")
        if not isinstance(self.notify, bool | None):  # it may be an address, so it is not shown
            raise ValueError("notify must be True or False. To set an address, run: nbguard notify add")
        if workers is not None and not (_is(workers, int) and 0 <= workers <= MOST_WORKERS):
            raise ValueError(f"workers must be a whole number from 0 to {MOST_WORKERS}, not {workers!r}")


def _is(value: object, *kinds: type) -> bool:
    """Whether the value is of one of these types. A bool does not count as a number."""
    return isinstance(value, kinds) and not isinstance(value, bool)
