"""What this process has trained so far. It keeps none of the user's objects alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from nbguard.checkpoint.state import tensors
from nbguard.checkpoint.state.nodes import Kind, Node, Ref, Value, same_value, same_values
from nbguard.checkpoint.state.scopes import FrameScope
from nbguard.checkpoint.state.walk import Walk


def _identity(walk: Walk, number: int) -> int:
    value = walk.objects[number]
    return id(value.variables if walk.graph.nodes[number].kind is Kind.SCOPE else value)


def _by_identity(walk: Walk, value: Value) -> Value:
    return Ref(_identity(walk, value)) if type(value) is Ref else value


class Leftovers:
    """The state in which an unfinished run has left this kernel. That is no difference from the run."""

    def __init__(self, walk: Walk) -> None:
        self._nodes: dict[int, Node] = {}
        self._entries: dict[int, dict[Value, Value]] = {}
        self._weights: dict[int, weakref.ref[Any]] = {}
        for number, node in walk.graph.nodes.items():
            value = walk.objects[number]
            if isinstance(value, FrameScope):
                continue
            identity = _identity(walk, number)
            self._nodes[identity] = Node(
                node.kind,
                node.type,
                {name: _by_identity(walk, each) for name, each in node.attributes.items()},
                [_by_identity(walk, each) for each in node.keys],
                [_by_identity(walk, each) for each in node.items],
                node.facts,
                node.digest,
            )
            if node.kind is Kind.TENSOR and tensors.is_weight(value):
                self._weights[identity] = weakref.ref(value)

    def _node_of(self, today: Walk, number: int) -> Node | None:
        node = self._nodes.get(_identity(today, number))
        return node if node and node.type == today.graph.nodes[number].type else None

    def has_values(self, today: Walk, number: int) -> bool:
        """Whether its items, or the values of a tensor, are as they were left."""
        left = self._node_of(today, number)
        now = today.graph.nodes[number]
        if left is None or left.digest != now.digest or left.facts != now.facts:
            return False
        return all(
            same_values(before, [_by_identity(today, each) for each in values])
            for before, values in ((left.keys, now.keys), (left.items, now.items))
        )

    def has_attribute(self, today: Walk, number: int, name: str) -> bool:
        left = self._node_of(today, number)
        now = today.graph.nodes[number].attributes
        if left is None or (name in left.attributes) != (name in now):
            return False
        return same_value(left.attributes.get(name), _by_identity(today, now.get(name)))

    def is_same_weight(self, value: Any) -> bool:
        """Whether it is the very object that the run has trained, and not one that was made again."""
        reference = self._weights.get(id(value))
        return reference is not None and reference() is value


class ProcessHistory:
    def __init__(self) -> None:
        self.leftovers: dict[str, Leftovers] = {}  # by the name of an unfinished run
        self.finished: set[str] = set()  # the runs that it has finished or restored
        self.failed_in: dict[str, object] = {}  # the execution in which an unfinished run was last used
        self._trainers: dict[int, tuple[weakref.ref[Any], str]] = {}

    def note_trained(self, weights: Iterable[Any], stage: str) -> None:
        for weight in weights:
            key = id(weight)
            self._trainers[key] = weakref.ref(weight, lambda _, key=key: self._trainers.pop(key, None)), stage  # type: ignore[misc]

    def trainers_of(self, weights: Iterable[Any]) -> list[str]:
        """The finished loops that have last trained them."""
        return sorted({self._trainers[id(each)][1] for each in weights if id(each) in self._trainers})


history = ProcessHistory()
