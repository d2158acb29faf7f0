"""Send what a cell defines to a spawned worker, by value.

multiprocessing's own pickler does the work, in one pass, so a loader's tensors stay in shared memory and a
loader that needs nothing of this is pickled exactly as before. Only for a worker that is starting, or a
spawned pool's task, does that pickler ask cloudpickle about classes and functions.
"""

from __future__ import annotations

import contextlib
import functools
import io
import marshal
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbguard.agent import cell_globals, shipped
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer

CACHED_FUNCTION = type(functools.cache(len))
_ATTRIBUTE = "reducer_override"
_starting = threading.local()
_lock = threading.Lock()
_hooks = Installer()
_open = 0
# For the tasks of spawned pools, by the writing end of each one's queue.
standing: weakref.WeakKeyDictionary[Any, Shipment] = weakref.WeakKeyDictionary()


def in_a_notebook() -> bool:
    """A script's own definitions reach its workers, which import it again."""
    main = sys.modules.get("__main__")
    return not (getattr(main, "__file__", None) or getattr(main, "__spec__", None))


def is_definition(value: Any) -> bool:
    return type(value) in (types.FunctionType, CACHED_FUNCTION) or issubclass(type(value), type)


def needs_shipping(definition: Any) -> bool:
    """Whether a worker cannot import it. `<` is in the names of lambdas and of what a function defines."""
    return definition.__module__ == "__main__" or "<" in getattr(definition, "__qualname__", "")


def shipment_of(queue: Any) -> Shipment | None:
    """Of the pool that has this queue of tasks."""
    writer = getattr(queue, "__dict__", {}).get("_writer")
    return next((shipment for end, shipment in list(standing.items()) if end is writer), None)


def _fed_by_this_thread() -> Shipment | None:
    """A queue's feeder, and a Pool's, is given a method of the queue's writing end."""
    arguments = getattr(threading.current_thread(), "_args", ()) if standing else ()
    owners = [each.__self__ for each in arguments if type(each) is types.MethodType]
    return next((shipment for end, shipment in list(standing.items()) if any(end is o for o in owners)), None)


def update_hook(opened: int = 0) -> None:
    """It is in place only while something needs it."""
    global _open
    with _lock:
        _open += opened
        if not (_open or standing):
            _hooks.remove()
        elif _ATTRIBUTE not in vars(ForkingPickler):  # else it is ours, or another library has plans for it
            _hooks.install(registry.SEND_DEFINITIONS, ForkingPickler, _ATTRIBUTE, _Override())


def remove_hook() -> None:
    with _lock:
        _hooks.remove()


class _Override:
    """To any other thread, the pickler has no such attribute."""

    def __get__(self, pickler: object, owner: object = None) -> Callable[[Any], Any]:
        shipment: Shipment | None = getattr(_starting, "shipment", None) or _fed_by_this_thread()
        if shipment is not None:
            return shipment.reducer()
        if standing and get_spawning_popen() is not None:
            return _IfAPoolsWorker()
        raise AttributeError(_ATTRIBUTE)


class _IfAPoolsWorker:
    """The reducer for a process that is starting. A pool starts workers from any thread, at any time."""

    def __init__(self) -> None:
        self._reducer: Reducer | None = None

    def __call__(self, value: Any) -> Any:
        if self._reducer is None and issubclass(type(value), BaseProcess):
            arguments = vars(value).get("_args")
            if arguments and (shipment := shipment_of(arguments[0])):
                self._reducer = shipment.reducer()
        return self._reducer(value) if self._reducer else NotImplemented


class Shipment:
    def __init__(self) -> None:
        self.sent: dict[int, Any] = {}  # by id; held, since batches may come back as their instances
        self.in_hand: Any = None  # after a pickling error, the object that could not be pickled

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """For the processes that this thread starts in the block."""
        __tracebackhide__ = True
        update_hook(+1)
        _starting.shipment = self
        try:
            yield
            self.in_hand = None
        finally:
            _starting.shipment = None
            update_hook(-1)

    def reducer(self) -> Reducer:
        return Reducer(self)


class Reducer:
    """For one pickle. Until it meets a definition that a worker cannot import, it changes nothing."""

    def __init__(self, shipment: Shipment) -> None:
        self._shipment = shipment
        self._cloud: Any = None

    def __call__(self, value: Any) -> Any:
        self._shipment.in_hand = value
        if is_definition(value) and (self._cloud or needs_shipping(value)):
            return self._reduce_definition(value)
        if self._cloud is None:
            return NotImplemented
        return self._reduce_object(value)

    def _new_cloudpickler(self) -> Any:
        """The functions that it reduces share one copy of their globals."""
        import cloudpickle

        return cloudpickle.Pickler(io.BytesIO())

    def _reduce_definition(self, definition: Any) -> Any:
        self._cloud = self._cloud or self._new_cloudpickler()
        if type(definition) is CACHED_FUNCTION:
            if not needs_shipping(definition):
                return NotImplemented
            recipe = shipped.with_cache, (definition.__wrapped__, definition.cache_parameters())
            return self._numbered(definition, recipe)
        recipe = self._cloud.reducer_override(definition)
        if recipe is NotImplemented or len(recipe) < 3:  # by reference, or a builtin type
            return recipe
        return self._by_value(definition, recipe)

    def _by_value(self, definition: Any, recipe: Any) -> Any:
        return self._numbered(definition, recipe)

    def _numbered(self, definition: Any, recipe: Any) -> Any:
        number = id(definition)
        self._shipment.sent[number] = shipped.originals[number] = definition
        is_current = cell_globals.main_namespace().get(definition.__name__) is definition
        name = definition.__name__ if is_current else ""
        return shipped.arrive, (number, name, *recipe[:2]), *recipe[2:]

    def _reduce_object(self, value: Any) -> Any:
        kind = type(value)
        # cloudpickle would turn an open text file into a copy of its contents.
        if kind is io.TextIOWrapper or kind in vars(ForkingPickler)["_extra_reducers"]:
            return NotImplemented
        if kind is types.CodeType:  # cloudpickle may drop the file name, which leads to the user's line
            return marshal.loads, (marshal.dumps(value),)
        by_kind = self._cloud.dispatch_table.get(kind)
        return by_kind(value) if by_kind else NotImplemented
