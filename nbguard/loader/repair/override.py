"""`--workers N`: iterate a loader with another number of workers, and leave it as it was."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

_ITERABLE = 1  # torch's _DatasetKind.Iterable


class WorkerOverride:
    def __init__(self) -> None:
        self._persistent: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._held: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()

    def iterate(self, loader: Any, workers: int, stock_iter: Callable[[Any], Any]) -> Any:
        if loader._dataset_kind == _ITERABLE:  # an extra worker would repeat every sample
            workers = min(workers, loader.num_workers)
        if workers == loader.num_workers:
            return stock_iter(loader)
        kept = self._persistent.get(loader)
        changes = {
            "num_workers": workers,
            "_iterator": kept if kept is not None and kept._num_workers == workers else None,
        }
        if workers:
            changes["prefetch_factor"] = loader.prefetch_factor or 2
        else:
            changes["timeout"] = 0
        # An iterator copies its settings as it starts, so they need to hold only for this call.
        state = vars(loader)
        before = {name: state[name] for name in changes}
        state.update(changes)
        if "next_iter_state" in state:  # torchdata's state_dict() asks the iterator that the loader holds
            self._held.setdefault(loader, before)
            return stock_iter(loader)
        try:
            return stock_iter(loader)
        finally:
            if state["_iterator"] is not None:
                self._persistent[loader] = state["_iterator"]
            state.update(before)

    def without_workers(self, loader: Any, iterator_class: Callable[[Any], Any]) -> Any:
        before = loader.num_workers, loader.timeout
        loader.num_workers = loader.timeout = 0
        try:
            return iterator_class(loader)
        finally:
            loader.num_workers, loader.timeout = before

    def close(self) -> None:
        for loader, before in list(self._held.items()):
            vars(loader).update(before)
        self._held.clear()
        self._persistent.clear()  # torch ends an iterator's workers when the last reference goes
