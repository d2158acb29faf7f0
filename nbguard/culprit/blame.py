"""What either kind of search comes back with."""

from __future__ import annotations

import re
from dataclasses import dataclass

from nbguard.culprit.bounds import Bound

RANDOM = "its transforms are random, so it reads differently each time"
_LABELS = re.compile(r"label|target|class|\by\b", re.IGNORECASE)


@dataclass(frozen=True)
class Blame:
    bound: Bound
    batch: int  # counted from the newest
    rows: tuple[int, ...]  # in that batch; none where collate_fn adds the value
    part: str
    value: str
    position: tuple[int, ...]
    doubt: str = ""
    repeatable: bool | None = None
    whole: bool = True  # the layer takes all of that part, and not only some columns


def is_named_for(part: str, bound: Bound) -> bool:
    return bound.kind != "index" and bool(_LABELS.search(part))
