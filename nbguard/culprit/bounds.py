"""The ranges that the live layers accept. Shapes can be read even after a device-side assert."""

from __future__ import annotations

import contextlib
import linecache
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from nbguard.agent.objects import is_a, is_tensor, walk
from nbguard.loader.variables import Variable
from nbguard.model.culprit import Kind

_MOST = 32
_HEADS = ("Linear", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d", "ConvTranspose3d")
_IGNORED = re.compile(r"ignore_index\s*=\s*(-?\w+)")


@dataclass(frozen=True)
class Bound:
    kind: Kind
    size: int = 0  # values run from 0 to size - 1; a probability's from 0 to 1
    layer: str = ""
    ignored: tuple[int, ...] = ()
    nan_only: bool = False  # for the loss's input, which no sample feeds directly
    values: tuple[str, ...] = ()  # the bad ones, where the failing call's own tensor can be read


def _held(module: Any, name: str) -> Any:
    state = vars(module)
    return next((each[name] for each in (state, state.get("_parameters", {})) if name in each), None)


def named_modules(candidates: list[Variable]) -> dict[int, tuple[str, Any]]:
    """By id, each under the name that the user would call it: from the largest model that holds it."""
    found = [
        (node.path, node.value)
        for variable in candidates
        for node in walk(
            [(variable.name, variable.value)],
            limit=60,
            leaf=lambda v: is_a(v, "torch", "Module", "Tensor", "Dataset"),
        )
        if is_a(node.value, "torch", "Module")
    ]
    families = [list(_family(path, module)) for path, module in found]
    modules: dict[int, tuple[str, Any]] = {}
    for family in sorted(families, key=lambda family: (-len(family), family[0][0].count("."))):
        for path, module in family:
            modules.setdefault(id(module), (path, module))
    return modules


def _family(path: str, root: Any) -> Iterator[tuple[str, Any]]:
    pending, seen = [(path, root)], set()
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            inner = vars(module).get("_modules", {}).items()
            pending += reversed(
                [(f"{path}[{key}]" if key.isdecimal() else f"{path}.{key}", m) for key, m in inner]
            )


def live_bounds(kinds: tuple[Kind, ...], candidates: list[Variable], frames: list[FrameType]) -> list[Bound]:
    modules = list(named_modules(candidates).values())
    bounds = []
    if "index" in kinds:
        embeddings = [(path, m) for path, m in modules if is_a(m, "torch", "Embedding", "EmbeddingBag")]
        bounds += [Bound("index", vars(module)["num_embeddings"], path) for path, module in embeddings]
    if "label" in kinds:
        ignored = _ignored(modules, candidates, frames)
        bounds += [Bound("label", size, path, ignored) for path, size in _heads(modules)]
    if "probability" in kinds:
        bounds += [Bound("probability"), Bound("probability", nan_only=True)]
    return bounds[:_MOST]


def _heads(modules: list[tuple[str, Any]]) -> list[tuple[str, int]]:
    """Layers whose width no later layer takes in, and each model's last: one of them scores the classes."""
    layers = [
        (
            path,
            state.get("in_features", state.get("in_channels")),
            state.get("out_features", state.get("out_channels")),
        )
        for path, module in modules
        if is_a(module, "torch", *_HEADS) and (state := vars(module))
    ]
    heads = []
    for at, (path, _, width) in enumerate(layers):
        model = re.split(r"[.\[]", path)[0]
        later = [takes for other, takes, _ in layers[at + 1 :] if re.split(r"[.\[]", other)[0] == model]
        flattened = any(takes and width and takes % width == 0 for takes in later[:1]) and width > 16
        if width and width > 1 and width not in later and not flattened:
            heads.append((path, width))
    return heads


def _ignored(
    modules: list[tuple[str, Any]], candidates: list[Variable], frames: list[FrameType]
) -> tuple[int, ...]:
    values = {vars(module).get("ignore_index") for _, module in modules}
    numbers = {variable.name: variable.value for variable in candidates if type(variable.value) is int}
    for file in {frame.f_code.co_filename for frame in frames}:
        for word in _IGNORED.findall("".join(linecache.getlines(file))):
            values.add(int(word) if word.lstrip("-").isdecimal() else numbers.get(word))
    return tuple(sorted(value for value in values if type(value) is int)) or (-100,)


def failing_call(
    kind: Kind, error: BaseException, candidates: list[Variable], bounds: list[Bound]
) -> Bound | None:
    """On the CPU an error comes from the very call that failed, whose arguments say the bound exactly."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or frames[-1].f_globals.get("__name__") != "torch.nn.functional":
        return None
    arguments = frames[-1].f_locals
    with contextlib.suppress(Exception):
        given = arguments["input"]
        if kind == "index":
            weight = arguments["weight"]
            owners = [path for path, m in named_modules(candidates).values() if _held(m, "weight") is weight]
            return _with_values(Bound(kind, len(weight), owners[0] if owners else "the embedding"), given)
        if kind == "label":
            size = given.shape[min(1, given.dim() - 1)]
            layer = next((bound.layer for bound in reversed(bounds) if bound.size == size), "the model")
            return _with_values(
                Bound(kind, size, layer, (arguments.get("ignore_index", -100),)), arguments["target"]
            )
        of_target = "target" in str(error)
        bound = _with_values(Bound(kind), arguments["target"] if of_target else given)
        return replace(
            bound, nan_only=not of_target, layer="the loss's target" if of_target else "the loss's input"
        )
    return None


def _with_values(bound: Bound, tensor: Any) -> Bound:
    if not is_tensor(tensor) or tensor.device.type != "cpu":
        return bound
    tensor = tensor.detach().flatten()
    return replace(
        bound, values=tuple(dict.fromkeys(map(as_text, tensor[outside(bound, tensor)][:256].tolist())))
    )


def outside(bound: Bound, tensor: Any) -> Any:
    """A mask. NaN is outside every bound."""
    if bound.nan_only:
        return ~tensor.isfinite()
    mask = ~((tensor >= 0) & (tensor <= (1 if bound.kind == "probability" else bound.size - 1)))
    for value in bound.ignored:
        mask &= tensor != value
    return mask


def as_text(value: float) -> str:
    if value != value or value == -(2**63):  # the second is what .long() makes of the first
        return "NaN"
    return str(int(value)) if abs(value) < 2**63 and value == int(value) else f"{value:.6g}"
