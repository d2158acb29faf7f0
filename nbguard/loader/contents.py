"""What a loader holds, read without running the user's code."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import re
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

from nbguard.agent.objects import Node, attributes, functions_of, is_a, is_tensor, names_in, walk
from nbguard.agent.sender import named
from nbguard.loader.shipping import CACHED_FUNCTION
from nbguard.model.code import Frame, Frames
from nbguard.model.evidence import Emptiness, Part

_TO_GPU = re.compile(r"\.cuda\(|\.to\([^)]*(device|cuda)|\bdevice\s*=\s*(?![\"']cpu)[^=]", re.IGNORECASE)
_MOST_PARTS = 8
_LONGEST_SOURCE = 6000


def subset_chain(dataset: Any) -> tuple[Any, list[Any]]:
    """The dataset below any Subsets, and their index lists from the outside in."""
    layers: list[Any] = []
    while is_a(dataset, "torch", "Subset") and len(layers) < 50:
        held = attributes(dataset)
        if "dataset" not in held:
            break
        layers.append(held.get("indices"))
        dataset = held["dataset"]
    return dataset, layers


def batches_per_epoch(iterator: Any) -> int | None:
    """None unless torch's own samplers can say. A custom `__len__` may draw random numbers."""
    batches = iterator._index_sampler
    samples = batches.sampler if is_a(batches, "torch", "BatchSampler") else batches
    if iterator._dataset_kind:  # iterable: its length is known if the user has already asked for it
        if type(iterator._dataset).__name__ == "_FakeLoader":
            return len(iterator._dataset.d)
        length = iterator._IterableDataset_len_called
        size = getattr(batches, "batch_size", 1)
        return int(length // size if iterator._drop_last else -(-length // size)) if length else None
    stock = all(
        type(s).__module__.partition(".")[0] in ("torch", "torchdata", "builtins", "numpy")
        for s in (batches, samples)
    )
    return len(batches) if stock and hasattr(samples, "__len__") else None


def emptiness(iterator: Any) -> Emptiness:
    """Why an epoch had no batch. Only torch's own samplers are asked for their length."""
    batches = iterator._index_sampler
    batched = type(batches).__name__ == "BatchSampler"
    samples = batches.sampler if batched else batches
    stock = type(samples).__module__.partition(".")[0] in ("torch", "builtins", "numpy")
    count = len(samples) if stock and hasattr(samples, "__len__") and not iterator._dataset_kind else None
    return Emptiness(
        0, False, count, batches.batch_size if batched else None, batched and bool(batches.drop_last)
    )


def _nodes(state: dict[str, Any]) -> list[Node]:
    """`state` is an iterator's: the loader itself is often gone as soon as its loop begins."""
    return list(walk([(name, state.get("_" + name)) for name in ("dataset", "collate_fn", "worker_init_fn")]))


def _used_by(definitions: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """What goes along with classes and functions that are sent by value."""
    for each in definitions:
        if type(each) is CACHED_FUNCTION:  # the function inside it is among them too
            continue
        if isinstance(each, type):
            yield from (
                (f"{each.__name__}.{k}", v) for k, v in vars(each).items() if not k.startswith("_abc")
            )
            continue
        yield from (
            (name, each.__globals__[name]) for name in names_in(each.__code__) if name in each.__globals__
        )
        for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=False):
            with contextlib.suppress(ValueError):  # an empty cell
                yield name, cell.cell_contents


def unsendable_value(state: dict[str, Any], sent: Iterable[Any], value: Any) -> tuple[Part, ...]:
    """The path to the very object that the pickler failed on."""
    nodes = itertools.chain(_nodes(state), walk(_used_by(sent)))
    found = (node.path for node in nodes if node.value is value)
    name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.").removeprefix(
        "__main__."
    )
    return tuple(Part(path, name, "object", blamed=True) for path in itertools.islice(found, 1))


def shipped_parts(sent: Iterable[Any]) -> tuple[Part, ...]:
    """Those that the user would name: no methods, and nothing that a decorator made."""
    parts = [
        _with_source(Part("", each.__name__, _kind(each), each.__module__ == "__main__"), each)
        for each in sent
        if each.__qualname__.rpartition("<locals>.")[2].count(".") == 0 and not each.__name__.startswith("_")
        if type(each) is not CACHED_FUNCTION  # the function inside it is sent too
        if isinstance(each, type) or each.__module__ == "__main__" or each.__name__ == "<lambda>"
    ]
    return tuple(dict.fromkeys(parts))[:_MOST_PARTS]


def _kind(definition: Any) -> Literal["class", "function", "lambda"]:
    if isinstance(definition, type):
        return "class"
    return "lambda" if definition.__name__ == "<lambda>" else "function"


def unsendable_parts(state: dict[str, Any], message: str, from_cells: bool) -> tuple[Part, ...]:
    """What a pickling error's `message` names, and then whatever else was defined in a cell."""
    blamed: list[tuple[bool, Part]] = []
    defined: dict[str, Part] = {}
    for node in _nodes(state):
        value = node.value
        definition = value if issubclass(type(value), (type, types.FunctionType)) else type(value)
        name = definition.__qualname__
        in_cell = from_cells and definition.__module__ == "__main__"
        kind = _kind(definition)
        if in_cell:
            defined.setdefault(name, _with_source(Part(node.path, name, kind, in_cell=True), definition))
        if named(value, message) or named(definition, message):
            local = kind != "class" or "<locals>" in name or in_cell
            part = defined.get(name) or Part(node.path, name, kind if local else "object")
            # A class with its own __getstate__ may well leave this attribute out.
            filtered = any(
                f.__name__ == "__getstate__" for up in node.ancestors() for f in functions_of(up.value)
            )
            blamed.append((filtered, part))
    first = [replace(part, blamed=True) for _, part in sorted(blamed, key=lambda pair: pair[0])[:1]]
    rest = [part for part in defined.values() if all(part.name != other.name for other in first)]
    return (*first, *rest)[:_MOST_PARTS]


def _with_source(part: Part, definition: Any) -> Part:
    source = _source(definition)
    namespace = vars(sys.modules["__main__"])
    names = [name for name in dict.fromkeys(re.findall(r"(?<![\w.])[^\W\d]\w*", source)) if name in namespace]
    needs = (_statement_for(name, namespace[name]) for name in names if name != part.name)
    return replace(
        part, source=source, needs=tuple(sorted(filter(None, needs), key=lambda line: "#" in line))
    )


def _under_its_name(value: Any, name: str) -> str:
    return name if name == value.__name__ else f"{value.__name__} as {name}"


def _statement_for(name: str, value: Any) -> str:
    """What gives a module of its own the same global."""
    if isinstance(value, types.ModuleType):
        return f"import {_under_its_name(value, name)}"
    if type(value) in (int, float, str, bool) and len(repr(value)) < 200 and not name.startswith("_"):
        return f"{name} = {value!r}"
    if not issubclass(type(value), (type, types.FunctionType)):
        return f"# {name} = (if this code uses the notebook's {name}, make it here)"
    imported = f"from {value.__module__} import {_under_its_name(value, name)}"
    return (
        imported
        if hasattr(sys.modules.get(value.__module__), value.__name__) and value.__module__ != "__main__"
        else ""
    )


def _source(definition: Any) -> str:
    """The statement that defined a class or function in a cell. `inspect` cannot find such a class."""
    is_class = isinstance(definition, type)
    members = vars(definition).values() if is_class else [definition]
    start = re.compile(rf"(class|def|async def) {re.escape(definition.__name__)}\b")
    for code in (member.__code__ for member in members if type(member) is types.FunctionType):
        lines = linecache.getlines(code.co_filename)
        headers = [at for at, line in enumerate(lines[: code.co_firstlineno + 3]) if start.match(line)]
        if not headers:
            continue
        first = last = headers[-1]
        while first and lines[first - 1].startswith("@"):
            first -= 1
        while last + 1 < len(lines) and lines[last + 1][:1] in " \t\r\n)":
            last += 1
        source = "".join(lines[first : last + 1]).rstrip()
        return source if len(source) < _LONGEST_SOURCE else ""
    return ""


def lines_that_use_cuda(state: dict[str, Any]) -> Frames:
    found = {}
    examples = {type(n.value) if not callable(n.value) else id(n.value): n.value for n in _nodes(state)}
    for value in examples.values():
        for function in [] if is_tensor(value) else functions_of(value):
            code = function.__code__
            for line in sorted(_lines_of(code)):
                if _TO_GPU.search(linecache.getline(code.co_filename, line).partition("#")[0]):
                    found[code.co_filename, line] = Frame(code.co_filename, line, function.__qualname__)
    return tuple(sorted(found.values(), key=lambda frame: frame.function.endswith("__init__")))


def _lines_of(code: types.CodeType) -> set[int]:
    nested = (_lines_of(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return {line for _, _, line in code.co_lines() if line and line != code.co_firstlineno}.union(
        *nested
    ) or {code.co_firstlineno}
