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

    def __post_init__(self) -> None:
        timeout, workers = self.timeout, self.workers
        if timeout is not None and not (_is(timeout, int, float) and 0 < timeout < math.inf):
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        if workers is not None and not (_is(workers, int) and 0 <= workers <= MOST_WORKERS):
            raise ValueError(f"workers must be a whole number from 0 to {MOST_WORKERS}, not {workers!r}")


def _is(value: object, *kinds: type) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool)
