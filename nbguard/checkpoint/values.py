"""Plain values as JSON, with their tensors set aside. Reading them back runs no code of the file's."""

from __future__ import annotations

import collections
import math
import sys
from typing import Any

from nbguard.agent.objects import is_a, is_tensor

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "deque": collections.deque}
_FACTORIES: dict[str, Any] = {"list": list, "float": float, "int": int, "dict": dict}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}


class NotPlain(Exception):
    """Its message is the name of the type."""


def encode(value: Any, key: str, tensors: dict[str, Any]) -> Any:
    """`tensors` gets each tensor itself, and no copy, under a name that begins with `key`."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        return {"float": str(value)}
    if kind is list:
        return [encode(item, f"{key}/{at}", tensors) for at, item in enumerate(value)]
    if kind in _SEQUENCES.values():
        return {kind.__name__: encode(list(value), key, tensors), "limit": getattr(value, "maxlen", None)}
    if kind in _MAPPINGS.values() or (
        kind is collections.defaultdict and value.default_factory in _FACTORIES.values()
    ):
        items = [
            [encode(name, key, tensors), encode(item, f"{key}/{name}", tensors)]
            for name, item in value.items()
        ]
        name = value.default_factory.__name__ if kind is collections.defaultdict else kind.__name__
        return {"defaultdict" if kind is collections.defaultdict else "mapping": name, "items": items}
    if is_a(value, "numpy", "generic") and value.dtype.kind in "fiub":
        return {"numpy": value.dtype.name, "value": encode(value.item(), key, tensors)}
    return _encode_tensor(value, key, tensors)


def _encode_tensor(value: Any, key: str, tensors: dict[str, Any]) -> Any:
    torch = sys.modules["torch"]
    while key in tensors:
        key += "'"
    if (
        is_tensor(value)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_complex() or value.is_meta)
    ):
        tensors[key] = value.detach()
        return {"tensor": key, "device": str(value.device)}
    if type(value).__name__ == "ndarray" and value.dtype.kind in "fiub":
        tensors[key] = torch.frombuffer(bytearray(value.tobytes() or b" "), dtype=torch.uint8)[: value.nbytes]
        return {"array": key, "dtype": value.dtype.str, "shape": list(value.shape)}
    raise NotPlain(type(value).__name__)


def decode(data: Any, tensors: dict[str, Any], placed: bool = True) -> Any:
    """Unless `placed`, tensors stay on the CPU, and are not copied."""

    def inner(each: Any) -> Any:
        return decode(each, tensors, placed)

    match data:
        case list():
            return list(map(inner, data))
        case {"float": text}:
            return float(text)
        case {"tensor": key, "device": device}:
            return tensors[key].to(device, copy=True) if placed else tensors[key]
        case {"array": key, "dtype": dtype, "shape": shape}:
            return tensors[key].numpy().view(dtype).reshape(shape).copy()
        case {"numpy": dtype, "value": value}:
            return __import__("numpy").dtype(dtype).type(inner(value))
        case {"mapping": name, "items": items}:
            return _MAPPINGS[name](dict(map(inner, items)))
        case {"defaultdict": name, "items": items}:
            return collections.defaultdict(_FACTORIES[name], map(inner, items))
        case {"deque": items, "limit": limit}:
            return collections.deque(inner(items), limit)
        case dict():
            return next(kind(inner(data[name])) for name, kind in _SEQUENCES.items() if name in data)
    return data
