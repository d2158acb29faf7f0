"""Send what a cell defines to a spawned pool or Process, so that it behaves as a forked one would."""

from __future__ import annotations

import itertools
import os
import types
from typing import Any

from nbguard.agent import shipped
from nbguard.loader.launch import Call
from nbguard.loader.shipping import Shipment

_serials = itertools.count(1)


class TaskShipment(Shipment):
    """The functions of every task share one set of globals in each worker: its `__main__`."""

    def __init__(self) -> None:
        super().__init__()
        self.news: dict[int, Any] = {}  # sent since the card was last told
        self._globals: dict[str, tuple[Any, int]] = {}  # as last sent, with a serial number

    def _pickler(self) -> Any:
        pickler = super()._pickler()
        pickler.globals_ref[id(shipped.main_namespace())] = Call(shipped.main_namespace)
        return pickler

    def _numbered(self, value: Any, recipe: Any) -> Any:
        self.in_hand = None
        if recipe is NotImplemented or len(recipe) < 3:
            return recipe
        main, is_function = shipped.main_namespace(), type(value) is types.FunctionType
        self.news[id(value.__code__ if is_function else value)] = value
        make, arguments, state, _, _, fill = recipe
        if is_function and value.__globals__ is main:
            versions = {name: self._version(name, each) for name, each in state[1]["__globals__"].items()}
            state, fill = (fill, state, versions), shipped.fill_function
        recipe = make, arguments, (os.getpid(), fill, state), None, None, shipped.fill_if_abroad
        # There may be a new closure for each task, and those are not worth holding.
        fleeting = is_function and main.get(value.__name__) is not value
        return recipe if fleeting else super()._numbered(value, recipe)

    def _version(self, name: str, value: Any) -> int:
        if name not in self._globals or self._globals[name][0] is not value:
            self._globals[name] = value, next(_serials)
        return self._globals[name][1]
