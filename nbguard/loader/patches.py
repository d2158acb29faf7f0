"""Putting wrappers on and taking them off, and the places for the tap's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from nbguard.loader.importhook import WhenImported

_MULTI, _STATEFUL = "_MultiProcessingDataLoaderIter", "_StatefulMultiProcessingDataLoaderIter"
# By module: a class, or "" for the module itself; its attribute; and the wrapper's name.
Places = dict[str, tuple[tuple[str, str, str], ...]]

TAP_PLACES: Places = {
    "torch.utils.data.dataloader": (
        ("DataLoader", "__iter__", "iter"),
        ("_BaseDataLoaderIter", "__next__", "next"),
        ("_BaseDataLoaderIter", "_next_index", "next_index"),
        ("_SingleProcessDataLoaderIter", "__init__", "init"),
        (_MULTI, "_shutdown_workers", "shutdown"),
        (_MULTI, "__init__", "init_workers"),
        (_MULTI, "_reset", "reset"),
        (_MULTI, "_get_data", "get_data"),
        (_MULTI, "_try_put_index", "put_index"),
    ),
    "torchdata.stateful_dataloader.stateful_dataloader": (
        ("StatefulDataLoader", "__iter__", "iter"),
        ("_StatefulSingleProcessDataLoaderIter", "__init__", "init"),
        (_STATEFUL, "_shutdown_workers", "shutdown"),
        (_STATEFUL, "__init__", "init_workers"),
        (_STATEFUL, "_reset", "reset"),
    ),
    "fastai.data.load": (("", "_loaders", "fastai"),),
}


class Patches:
    def __init__(
        self,
        places: Places,
        wrappers: Mapping[str, Callable[[Any], Any]],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._places, self._wrappers, self._on_fault = places, wrappers, on_fault
        self._hooks: list[WhenImported] = []
        self._made: list[tuple[Any, str, Any, Any]] = []

    def install(self) -> None:
        self._hooks = [WhenImported(name, self._patch) for name in self._places]

    def _patch(self, module: ModuleType) -> None:
        for place, name, wrapper in self._places[module.__name__]:
            try:
                owner = getattr(module, place) if place else module
                stock = vars(owner)[name]
                ours = self._wrappers[wrapper](stock)
                if callable(ours):  # what matters of functools.wraps, which would double the time
                    ours.__wrapped__, ours.__doc__ = stock, stock.__doc__
                setattr(owner, name, ours)
                self._made.append((owner, name, stock, ours))
            except Exception as error:
                self._on_fault(error)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.cancel()
        while self._made:
            owner, name, stock, ours = self._made.pop()
            if vars(owner).get(name) is ours:
                setattr(owner, name, stock)
