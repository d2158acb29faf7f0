"""Look at the tqdm bars that a cell has made. Any thread may call these, and they change nothing."""

from __future__ import annotations

import sys
from typing import Any

from nbguard.agent.objects import is_a


def _open_bars(since: float) -> list[dict[str, Any]]:
    """Return the attributes of each bar that was made since that Unix time, and is not closed."""
    try:
        bars = [vars(bar) for bar in sys.modules["tqdm"].tqdm._instances]
    except (AttributeError, KeyError, RuntimeError):
        return []
    return [bar for bar in bars if bar.get("start_t", since) >= since]


def count_text_bars(since: float) -> int:
    """Count the open bars that are drawn as text, and not as widgets."""
    return sum("sp" in bar for bar in _open_bars(since))


def one_counts_batches(since: float) -> bool:
    """Return whether a bar wraps a DataLoader. It draws itself before it asks the loader for a batch."""
    return any(is_a(bar.get("iterable"), "torch", "DataLoader") for bar in _open_bars(since))
