"""Send what a cell defines to a spawned worker, by value.

multiprocessing's own pickler does the work, in one pass, so tensors stay in shared memory and a
loader that needs nothing of this is pickled exactly as before. Only in the thread that is starting
workers, or that feeds a spawned pool, does that pickler ask cloudpickle about classes and functions.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbguard.agent import shipped

_HOOK = "reducer_override"
_starting = threading.local()
_lock = threading.Lock()
_open = 0
# For the tasks of spawned pools, by the writing end of each one's queue.
standing: weakref.WeakKeyDictionary[Any, Shipment] = weakref.WeakKeyDictionary()


def in_a_notebook() -> bool:
    """A script's own definitions reach its workers, which import it again."""
    main = sys.modules.get("__main__")
    return not (getattr(main, "__file__", None) or getattr(main, "__spec__", None))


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
        if not (_open or standing) and isinstance(vars(ForkingPickler).get(_HOOK), _Hook):
            delattr(ForkingPickler, _HOOK)
        elif (_open or standing) and _HOOK not in vars(
            ForkingPickler
        ):  # else another library has plans for it
            setattr(ForkingPickler, _HOOK, _Hook())


class _Hook:
    """To any other thread, the pickler has no such attribute."""

    def __get__(self, pickler: object, owner: object = None) -> Callable[[Any], Any]:
        shipment: Shipment | None = getattr(_starting, "shipment", None) or _fed_by_this_thread()
        if shipment is None:
            raise AttributeError(_HOOK)
        return shipment.reducer()


class Shipment:
    def __init__(self) -> None:
        self.sent: dict[int, Any] = {}  # by id; held, since batches may come back as their instances
        self.in_hand: Any = None  # after a pickling error, the object that could not be pickled

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        __tracebackhide__ = True
        update_hook(+1)
        _starting.shipment = self
        try:
            yield
            self.in_hand = None
        finally:
            _starting.shipment = None
            update_hook(-1)

    def reducer(self) -> Callable[[Any], Any]:
        """For one pickle. The functions in it share one copy of their globals."""
        cloud: Any = None

        def reduce(value: Any) -> Any:
            nonlocal cloud
            self.in_hand, kind = value, type(value)
            if kind is types.FunctionType or issubclass(kind, type):
                if cloud is None and not _needs_shipping(value):
                    return NotImplemented
                cloud = cloud or self._pickler()
                return self._numbered(value, cloud.reducer_override(value))
            # cloudpickle would turn an open text file into a copy of its contents.
            if cloud is None or kind is io.TextIOWrapper or kind in vars(ForkingPickler)["_extra_reducers"]:
                return NotImplemented
            if kind is types.CodeType:  # cloudpickle may drop the file name, which leads to the user's line
                return marshal.loads, (marshal.dumps(value),)
            by_kind = cloud.dispatch_table.get(kind)
            return by_kind(value) if by_kind else NotImplemented

        return reduce

    def _pickler(self) -> Any:
        import cloudpickle

        return cloudpickle.Pickler(io.BytesIO())

    def _numbered(self, value: Any, recipe: Any) -> Any:
        if recipe is NotImplemented or len(recipe) < 3:  # by reference, or a builtin type
            return recipe
        self.sent[id(value)] = shipped.originals[id(value)] = value
        current = vars(sys.modules["__main__"]).get(value.__name__) is value
        return shipped.arrive, (os.getpid(), id(value), value.__name__ * current, *recipe[:2]), *recipe[2:]


def _needs_shipping(definition: Any) -> bool:
    return definition.__module__ == "__main__" or "<" in definition.__qualname__  # <lambda>, <locals>
