"""On a CPU an error comes from the very call that failed, so its argument is there to be read."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbguard.agent.frames import locals_of
from nbguard.agent.objects import attributes, is_a, is_tensor
from nbguard.culprit.bounds import Bound, as_text, outside
from nbguard.culprit.layers import Layer, heads, maker_of
from nbguard.log import optional
from nbguard.model.culprit import INDEXED, LOSS_INPUT, LOSS_TARGET, ONE_HOT, Kind

INDEXING = re.compile(
    r"index (-?\d+) (?:is out of bounds for dimension \d+ with size |out of range for tensor of size \[)(\d+)"
)
_TAKE_AN_INDEX = re.compile(r"gather|scatter\w*|index_\w+|take\w*")
_KEEP_THE_VALUES = re.compile(
    r"view|reshape|(un)?squeeze|flatten|contiguous|to|cpu|long|int|detach|clone|t|item"
)


@dataclass(frozen=True)
class Argument:
    bound: Bound
    tensor: Any

    @property
    def value(self) -> str:
        """The first bad one."""
        return "".join(map(as_text, self.tensor[outside(self.bound, self.tensor)][:1].tolist()))


def of_failing_call(
    kind: Kind | None, error: Exception, layers: list[Layer], used: list[Layer]
) -> Argument | None:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    names = frame.f_globals | locals_of(frame)
    with optional(
        "Reading the failing call's argument"
    ):  # another version's arguments, or a line that cannot be read
        if kind and frame.f_globals.get("__name__") == "torch.nn.functional":
            return _of_a_functional(kind, str(error), names, layers, used)
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        nodes = [
            n for n in ast.walk(tree) if isinstance(n, ast.expr) and n.lineno <= line <= (n.end_lineno or 0)
        ]
        found = [each for each in _of_a_builtin(nodes, str(error), names, used) if each.value]
        return found[0] if len({id(each.tensor) for each in found}) == 1 else None
    return None


def _readable(bound: Bound, tensor: Any) -> Argument | None:
    return Argument(bound, tensor.detach()) if is_tensor(tensor) and tensor.device.type == "cpu" else None


def _of_a_functional(
    kind: Kind, message: str, names: dict[str, Any], layers: list[Layer], used: list[Layer]
) -> Argument | None:
    given = names["input"]
    if kind == "index":
        owners = [layer for layer in layers if layer.owns(names["weight"]) and not layer.width]
        name, recipe = (owners[0].name, owners[0].recipe) if owners else ("", "")
        return _readable(Bound(kind, len(names["weight"]), name, recipe=recipe), given)
    if kind == "label":
        size = given.shape[min(1, given.dim() - 1)]
        # Without a graph, as in validation, it is named only if the code uses no other of that width.
        alike = [layer for layer in heads(used) if layer.width == size]
        head = None
        if given.grad_fn:
            head = maker_of(given, size, layers)
        elif len(alike) == 1:
            head = alike[0]
        name, recipe = (head.name, head.recipe) if head else ("", "")
        return _readable(Bound(kind, size, name, (names.get("ignore_index", -100),), recipe), names["target"])
    if "target" in message:
        return _readable(Bound(kind, layer=LOSS_TARGET), names["target"])
    return _readable(Bound(kind, layer=LOSS_INPUT), given)


def _of_a_builtin(
    nodes: list[ast.expr], message: str, names: dict[str, Any], used: list[Layer]
) -> Iterator[Argument]:
    """`one_hot`, `gather` and indexing have no Python frame, so their arguments are read off the line."""
    index = INDEXING.search(message)
    for node in nodes:
        called = node.func if isinstance(node, ast.Call) else None
        name = getattr(called, "attr", None) or getattr(called, "id", "")
        given = [*node.args, *(each.value for each in node.keywords)] if isinstance(node, ast.Call) else []
        if isinstance(node, ast.Subscript):
            given = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        values = [_evaluated(each, names) for each in given]
        for tensor in (v for v in values if is_tensor(v) and v.device.type == "cpu"):
            if name == "one_hot" and not index:
                sizes = [v for v in values if type(v) is int] or {layer.width for layer in heads(used)}
                yield from (
                    Argument(Bound("label", size, ONE_HOT), tensor) for size in sizes if len(sizes) == 1
                )
            elif (
                index
                and (called is None or _TAKE_AN_INDEX.fullmatch(name))
                and (tensor == int(index[1])).any()
            ):
                yield Argument(Bound("index", int(index[2]), INDEXED), tensor)


def _evaluated(node: ast.expr | None, names: dict[str, Any]) -> Any:
    """Its value, give or take its shape and type, if that needs none of the user's code. Else None."""
    match node:
        case ast.Name(name):
            return names.get(name)
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
        case ast.Tuple(items):
            return tuple(_evaluated(item, names) for item in items)
        case ast.Slice(lower, upper, step):
            return slice(*(_evaluated(each, names) for each in (lower, upper, step)))
        case ast.Attribute(owner, name):
            return attributes(_evaluated(owner, names)).get(name)
        case ast.Call(ast.Attribute(owner, name)) if _KEEP_THE_VALUES.fullmatch(name):
            return _evaluated(owner, names)
        case ast.Subscript(owner, key):
            held = _evaluated(owner, names)
            held = held.data if is_a(held, "collections", "UserDict") else held  # a tokenizer's batch
            with contextlib.suppress(LookupError, TypeError, RuntimeError):
                return (
                    held[_evaluated(key, names)]
                    if type(held) in (dict, list, tuple) or is_tensor(held)
                    else None
                )
    return None
