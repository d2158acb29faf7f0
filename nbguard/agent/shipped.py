"""Classes and functions that came to a worker by value, and how they go back.

The kernel gives each a number. When the worker pickles one, as the class of something in a batch,
it sends only that number, so the kernel gets its own class and not a copy. That holds even for a
class that has been redefined since, or was defined inside a function.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from nbguard.agent import cell_globals
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good

originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # in the kernel
_copies: dict[int, tuple[int, Any]] = {}  # in a worker, by id


def arrive(number: int, name: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """In the worker. With a `name`, it is also put in `__main__`, for the worker's own pickles."""
    copy = make(*arguments)
    if not _copies:
        send_back = staticmethod(_send_back)
        install_for_good(registry.RETURN_DEFINITIONS, ForkingPickler, "reducer_override", send_back)
    _copies[id(copy)] = number, copy
    if name:
        cell_globals.offer({name: copy})
    return copy


def with_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _send_back(value: Any) -> Any:
    known = _copies.get(id(value))
    return (original, (known[0],)) if known else NotImplemented


def original(number: int) -> Any:
    """In the kernel, or in a process that a worker has forked."""
    copies = (copy for each, copy in _copies.values() if each == number)
    return next(copies, None) or originals[number]
