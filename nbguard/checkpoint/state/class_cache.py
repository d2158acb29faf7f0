"""Answers that depend on a class alone. They keep it alive, so they are forgotten when the cell ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_caches: list[Any] = []


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    cached = functools.cache(function)
    _caches.append(cached)
    return cached


def forget() -> None:
    for cache in _caches:
        cache.cache_clear()
