"""Search the user's variables: for kept batches, and for a model worth saving.

Reading a running function's locals takes a snapshot that keeps them alive for longer, so these run
only once something has gone wrong.
"""

from __future__ import annotations

import collections
import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from nbguard.agent.objects import Node, is_a, is_tensor, walk
from nbguard.model.code import Frame
from nbguard.model.evidence import Holder

_FEWEST = 8  # tensors; a loop's own variables hold fewer
_BUDGET = 200_000  # objects in one search
_IPYTHON_NAMES = ("In", "Out", "exit", "quit", "get_ipython")


@dataclass(frozen=True)
class Variable:
    name: str
    value: Any
    function: str = ""  # empty for a global


def variables(namespace: dict[str, Any], frames: Iterable[FrameType]) -> Iterator[Variable]:
    """Globals first, since those are the names that the user can reach after the cell."""
    scopes = [("", namespace)]
    scopes += [(f.f_code.co_name, f.f_locals) for f in frames if f.f_locals is not namespace]
    for function, scope in scopes:
        for name, value in list(scope.items()):
            if (
                isinstance(name, str)
                and name.isidentifier()
                and name[0] != "_"
                and name not in _IPYTHON_NAMES
            ):
                yield Variable(name, value, "" if function == "<module>" else function)


def _shared(value: Any) -> Literal["tensor", "array"] | None:
    """Whether it is backed by memory that a worker shared. `.numpy()` keeps that memory too."""
    base = value
    while is_a(base, "numpy", "ndarray"):
        base = base.base
    if is_tensor(base) and base.device.type == "cpu" and not base.is_sparse and base.is_shared():
        return "tensor" if base is value else "array"
    return None


def _opaque(value: Any) -> bool:
    return is_a(value, "torch", "Tensor", "DataLoader", "_BaseDataLoaderIter", "Parameter")


def find_holders(candidates: Iterable[Variable], files: Iterable[str]) -> tuple[Holder, ...]:
    holders: list[Holder] = []
    seen: set[int] = set()
    budget = _BUDGET
    for variable in candidates:
        counts: collections.Counter[Node] = collections.Counter()
        items: dict[Node, Any] = {}
        limit = max(500, min(budget, 40_000))
        for node in walk([(variable.name, variable.value)], limit=limit, width=20_000, leaf=_opaque):
            budget -= 1
            if id(node.value) not in seen and (item := _shared(node.value)):
                seen.add(id(node.value))
                for ancestor in node.ancestors():
                    counts[ancestor] += 1
                    items.setdefault(ancestor, item if ancestor is node.parent else "nested")
        # The container to blame is the one where the count spreads out over many children.
        passes_on = {
            n.parent
            for n, count in counts.items()
            if n.parent and count * 5 > counts[n.parent] and count >= _FEWEST
        }
        holders += [
            Holder(node.path, count, items[node], variable.function)
            for node, count in counts.items()
            if count >= _FEWEST
            and node not in passes_on
            and (node.parent is None or node.parent in passes_on)
        ]
    holders = sorted(holders, key=lambda holder: -holder.tensors)[:3]
    return tuple(
        Holder(h.path, h.tensors, h.item, h.function, _line_adding_to(h.path, files)) for h in holders
    )


def _line_adding_to(path: str, files: Iterable[str]) -> Frame | None:
    name = re.escape(re.findall(r"[A-Za-z_]\w*", path)[-1])
    adds = re.compile(
        rf"\b{name}['\"]?\]?(\[.*\])?(\.(append|extend|add|insert)\(|\s*\+=)|\b{name}\[.*\]\s*=[^=]"
    )
    for file in files:
        for number, line in enumerate(linecache.getlines(file), 1):
            if adds.search(line.partition("#")[0]):
                return Frame(file, number, "")
    return None


def worth_saving(candidates: Iterable[Variable]) -> list[Variable]:
    """Models that have weights and are not part of another, and optimizers."""
    found: dict[int, Variable] = {}
    for variable in candidates:
        if is_a(variable.value, "torch", "Module", "Optimizer"):
            found.setdefault(id(variable.value), variable)
    modules = {key: list(_modules(v.value)) for key, v in found.items() if is_a(v.value, "torch", "Module")}
    inner = {id(module) for family in modules.values() for module in family[1:]}
    return [
        variable
        for key, variable in found.items()
        if key not in modules or (key not in inner and any(vars(m).get("_parameters") for m in modules[key]))
    ]


def _modules(module: Any) -> Iterator[Any]:
    pending, seen = [module], {id(module)}
    for each in pending:
        yield each
        inner = [m for m in vars(each).get("_modules", {}).values() if m is not None and id(m) not in seen]
        seen.update(map(id, inner))
        pending += inner
