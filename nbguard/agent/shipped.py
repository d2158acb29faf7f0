"""Classes and functions that came to a worker by value, and how they go back.

The kernel gives each a number. When the worker pickles one, as the class of something in a batch,
it sends only that number, so the kernel gets its own class and not a copy. That holds even for a
class that has been redefined since, or was defined inside a function.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # in the kernel
_copies: dict[int, tuple[int, Any]] = {}  # in a worker, by id
_latest: dict[int, int] = {}  # each number's copy, where a pool's tasks bring one after another
_versions: dict[str, int] = {}  # of the kernel's globals that this worker has


def arrive(sender: int, number: int, name: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """In the worker. With a `name`, it is also put in `__main__`, for the dataset's own pickles."""
    if sender == os.getpid():
        return originals[number]
    copy = make(*arguments)
    if _versions:
        _copies.pop(_latest.get(number, 0), None)
    _copies[id(copy)], _latest[number] = (number, copy), id(copy)
    if name:
        setattr(sys.modules["__main__"], name, copy)
    setattr(ForkingPickler, "reducer_override", staticmethod(_send_back))  # noqa: B010
    return copy


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def fill_if_abroad(definition: Any, given: tuple[int, Callable[..., None], Any]) -> None:
    """A Pool that is terminated reads its unsent tasks back. That must change nothing in the kernel."""
    sender, fill, state = given
    if sender != os.getpid():
        fill(definition, state)


def fill_function(function: Any, given: tuple[Callable[..., None], Any, dict[str, int]]) -> None:
    """A global that the kernel has not rebound stays as this worker has made it, in its initializer, say."""
    fill, (state, slots), versions = given
    values = slots["__globals__"]
    slots["__globals__"] = {name: values[name] for name in values if _versions.get(name) != versions[name]}
    _versions.update(versions, __name__=0)
    fill(function, (state, slots))


def _send_back(value: Any) -> Any:
    known = _copies.get(id(value))
    return (original, (known[0],)) if known else NotImplemented


def original(number: int) -> Any:
    """In the kernel, or in a process that a worker has forked."""
    copies = (copy for each, copy in _copies.values() if each == number)
    return next(copies, None) or originals[number]
