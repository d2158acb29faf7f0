"""How much memory each of the user's variables holds. Only sizes are read, never values."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from nbguard.agent.objects import children, is_a, is_tensor
from nbguard.loader.variables import Variable, is_shell
from nbguard.log import optional

Kind = Literal["list", "graph", "metric", "other"]
_NARROW = 32
_DEPTH = 6
_BUDGET = 60_000
_MOST_NODES = 200_000


class Size(NamedTuple):
    amount: int  # bytes, or for a graph its nodes
    kind: Kind


class Sizes:
    """By function and path: each variable, and each part of one that has few parts."""

    def __init__(self, candidates: Iterable[Variable]) -> None:
        self.found: dict[tuple[str, str], Size] = {}
        self._seen: set[int] = set()
        self._nodes: set[Any] = set()
        for variable in (every := list(candidates)):
            self._budget = max(500, _BUDGET // len(every))
            self._measure(variable.value, variable.function, variable.name, _DEPTH)
        self._nodes.clear()

    def _measure(self, value: Any, function: str, path: str, depth: int) -> int:
        if id(value) in self._seen or is_shell(value) or is_a(value, "torch", "_BaseDataLoaderIter"):
            return 0
        self._seen.add(id(value))
        self._budget -= 1
        if is_tensor(value):
            return self._tensor(value, function, path)
        if is_a(value, "numpy", "ndarray"):
            return int(value.nbytes)
        if type(value) in (bytes, bytearray, str, float, int):
            return sys.getsizeof(value)
        length = (
            len(value)
            if type(value) in (list, tuple, dict, set, collections.deque, collections.defaultdict)
            else 0
        )
        steps = children(value, _NARROW if length else 4 * _NARROW) if depth and self._budget > 0 else []
        named = path if not length or (length <= 8 and isinstance(value, dict)) else ""
        total = sum(self._measure(item, function, named and named + step, depth - 1) for step, item in steps)
        total = total * length // len(steps) + 8 * length if length and steps else total
        if path:
            resets = callable(getattr(type(value), "reset", None)) and callable(
                getattr(type(value), "update", None)
            )
            size = Size(total, "list" if type(value) is list else "other")
            self.found[function, path] = Size(total, "metric") if resets else size
        return total

    def _tensor(self, tensor: Any, function: str, path: str) -> int:
        nodes = [tensor.grad_fn] if tensor.grad_fn is not None else []
        for node in nodes:
            fresh = {each for each, _ in node.next_functions if each is not None} - self._nodes
            self._nodes |= fresh
            nodes += fresh if len(self._nodes) < _MOST_NODES else ()
        amount = 0
        with optional("Sizing a tensor"):  # a sparse one has no one storage
            storage = tensor.untyped_storage()
            if tensor.is_cpu and storage._cdata not in self._seen:
                amount = storage.nbytes()
            self._seen.add(storage._cdata)
        if path:
            self.found[function, path] = Size(len(nodes), "graph") if nodes else Size(amount, "other")
        return int(amount) + 1024 * len(nodes)  # what a node keeps cannot be seen, and is seldom less
