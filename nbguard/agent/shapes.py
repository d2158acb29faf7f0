"""The parts of a sample and their forms, read without running the user's code."""

from __future__ import annotations

import collections
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from nbguard.agent.objects import attributes, derives

_WIDTH = 32
_DEPTH = 4
MISSING = "missing"
Form = str | tuple[Any, ...]  # a tensor's is its shape and its dtype, which are slow to put in words


@functools.lru_cache(maxsize=256)
def _family(cls: type) -> str:
    if derives(cls, "torch", "Tensor") or derives(cls, "numpy", "ndarray"):
        return "array"
    if derives(cls, "numpy", "generic") or cls in (int, float, bool):
        return "a number"
    if issubclass(cls, (dict, collections.UserDict)):
        return "a dict"
    if issubclass(cls, (list, tuple)):
        return "list"
    return "None" if cls is type(None) else f"a {cls.__name__}"


def parts(value: Any, path: str = "sample", depth: int = _DEPTH) -> Iterator[tuple[str, Form, Any]]:
    """Each part's path, form and value."""
    cls: Any = type(value)
    family = _family(cls)
    if family == "array":
        yield path, (tuple(value.shape), value.dtype), value
        return
    yield path, f"a list of {len(value)}" if family == "list" else family, value
    if family == "a dict" and depth:
        items = dict.items(value) if isinstance(value, dict) else attributes(value).get("data", {}).items()
        for (key, item), _ in zip(items, range(_WIDTH), strict=False):
            if type(key) in (str, int):
                yield from parts(item, f"{path}[{key!r}]", depth - 1)
    elif family == "list" and depth and len(value) <= (_WIDTH if depth == _DEPTH else 4):
        for at, item in enumerate(value):
            yield from parts(item, f"{path}[{at}]", depth - 1)


def forms(value: Any) -> dict[str, Form]:
    return {path: form for path, form, _ in parts(value)}


def contrast(path: str, odd: Form, usual: Form) -> str:
    if isinstance(odd, tuple) and isinstance(usual, tuple):
        at = int(odd[0] == usual[0])
        words = [str(form[1]) if at else str(list(form[0])) for form in (odd, usual)]
        return f"{path} has {'dtype' if at else 'shape'} {words[0]}, where the others have {words[1]}"
    odd, usual = (form if isinstance(form, str) else f"of shape {list(form[0])}" for form in (odd, usual))
    return f"{path} is {odd}, where in the others it is {usual}"


def odd_ones(samples: Sequence[dict[str, Form]]) -> tuple[dict[int, str], str]:
    """By place, how each odd one differs. And the first part that has no usual form."""
    found: dict[int, str] = {}
    varies = ""
    for path in dict.fromkeys(path for sample in samples for path in sample):
        given = [sample.get(path, MISSING) for sample in samples]
        usual, count = collections.Counter(given).most_common(1)[0]
        if count * 3 < len(given) * 2:
            varies = varies or path
            continue
        for at, form in enumerate(given):
            if form != usual:
                found.setdefault(at, contrast(path, form, usual))
    return found, varies


def not_finite(form: Form, value: Any) -> str:
    """The name of the first of NaN, inf and -inf that this part holds."""
    if isinstance(form, tuple):
        floats = value.dtype.kind == "f" if hasattr(value.dtype, "kind") else value.is_floating_point()
        if not floats or math.isfinite(value.sum()):
            return ""
        tests = ("NaN", value != value), ("inf", value == math.inf), ("-inf", value == -math.inf)
        return next((name for name, found in tests if found.any()), "")
    numpy = sys.modules.get("numpy")
    floating = (float, numpy.floating) if numpy else float
    values = value if form.startswith("a list") and value and isinstance(value[0], floating) else [value]
    bad = {str(float(each)) for each in values if isinstance(each, floating) and not math.isfinite(each)}
    return next((name for name in ("NaN", "inf", "-inf") if name.lower() in bad), "")
