"""`--workers N`: iterate a loader with another number of workers, and leave it as it was."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer, installed

_ITERABLE = 1  # torch's _DatasetKind.Iterable


class WorkerOverride:
    def __init__(self) -> None:
        self._persistent: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._held: weakref.WeakKeyDictionary[Any, Installer] = weakref.WeakKeyDictionary()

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
        if "next_iter_state" in vars(loader):  # torchdata's state_dict() asks the loader's own iterator
            self._held.setdefault(loader, Installer()).install(registry.LOADER_SETTINGS, loader, changes)
            return stock_iter(loader)
        # An iterator copies its settings as it starts, so they need to hold only for this call.
        with installed(registry.LOADER_SETTINGS, loader, changes):
            try:
                return stock_iter(loader)
            finally:
                if loader._iterator is not None:
                    self._persistent[loader] = loader._iterator

    def without_workers(self, loader: Any, iterator_class: Callable[[Any], Any]) -> Any:
        with installed(registry.LOADER_SETTINGS, loader, {"num_workers": 0, "timeout": 0}):
            return iterator_class(loader)

    def close(self) -> None:
        for hooks in list(self._held.values()):
            hooks.remove()
        self._held.clear()
        self._persistent.clear()  # torch ends an iterator's workers when the last reference goes
