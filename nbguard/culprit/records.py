"""Which file or record lies behind a sample."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable
from typing import Any

from nbguard.agent.failing import as_path
from nbguard.agent.objects import attributes, is_a
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.loader.pool import index_below


def beneath(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that really holds it, below any Subset or ConcatDataset, and its index there."""
    while True:
        state = attributes(dataset)
        if (
            is_a(dataset, "torch", "Subset")
            and (inner := index_below([state.get("indices")], index)) is not None
        ):
            dataset = state["dataset"]
            index = inner
        elif is_a(dataset, "torch", "ConcatDataset"):
            at = bisect.bisect_right(ends := state["cumulative_sizes"], index)
            dataset = state["datasets"][at]
            index = index - (ends[at - 1] if at else 0)
        else:
            return dataset, index


def listed_file(dataset: Any, index: int) -> str:
    """From a list of paths that the dataset keeps, as ImageFolder does."""
    dataset, index = beneath(dataset, index)
    for rows in attributes(dataset).values():
        if (type(rows) in (list, tuple) or is_a(rows, "numpy", "ndarray")) and _length(rows) == len(
            dataset
        ) > index:
            row = rows[index]
            paths = map(as_path, row if type(row) in (list, tuple) else [row])
            if path := next((path for path in paths if path and os.path.isfile(path)), ""):
                return path
    return ""


def _length(rows: Any) -> int:
    return len(rows) if getattr(rows, "ndim", 1) else 0


def on_each_open(note: Callable[[str], None]) -> None:
    """For the rest of this process's life, so only for a disposable one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and (path := as_path(arguments[0]))
            and not path.startswith(("/proc/", "/sys/", "/dev/"))
        ):
            note(path)

    install_for_good(registry.SEARCH_AUDIT, hook)


def load(dataset: Any, index: Any) -> Any:
    """As a loader would."""
    many = getattr(dataset, "__getitems__", None)
    return many([index])[0] if many else dataset[index]


class Reader:
    """Loads samples in the disposable child, and knows which file each one opened."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._opened: list[str] = []
        self.files: dict[int, str] = {}
        on_each_open(self._opened.append)

    def load(self, index: int) -> Any:
        self._opened.clear()
        try:
            return load(self._dataset, index)
        finally:
            self.files[index] = "".join(self._opened[-1:]) or listed_file(self._dataset, index)
