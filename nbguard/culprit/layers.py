"""The user's models: which of them the failing code uses, and what their layers are called."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nbguard.agent.objects import functions_of, is_a, names_in, walk
from nbguard.loader.variables import Variable

_SCORERS = ("Linear", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d", "ConvTranspose3d")
_MOST_STEPS = 200  # of a graph, back from the loss


@dataclass(frozen=True)
class Layer:
    name: str
    module: Any
    model: int  # the id of the largest model that holds it

    def setting(self, *names: str) -> Any:
        return next((vars(self.module)[name] for name in names if name in vars(self.module)), None)

    @property
    def width(self) -> int:
        """How many scores it gives, or 0."""
        scores = is_a(self.module, "torch", *_SCORERS)
        return int(self.setting("out_features", "out_channels") or 0) if scores else 0

    @property
    def recipe(self) -> str:
        """The call that makes it, with a gap for its size."""
        if is_a(self.module, "torch", "Embedding", "EmbeddingBag"):
            return f"{type(self.module).__name__}({{}}, {self.setting('embedding_dim')})"
        return f"Linear({self.setting('in_features')}, {{}})" if is_a(self.module, "torch", "Linear") else ""

    def owns(self, tensor: Any) -> bool:
        return any(each is tensor for each in (self.setting("_parameters") or {}).values())


def named_layers(candidates: list[Variable]) -> list[Layer]:
    """Each under the name that the user would call it: from the largest model that holds it."""
    taken = {variable.name for variable in candidates if not variable.local}
    families = []
    for variable in candidates:
        where = f" in {variable.function}()" if variable.function and variable.name in taken else ""
        roots = [(variable.name, variable.value)]
        for node in walk(roots, limit=60, leaf=lambda v: is_a(v, "torch", "Module", "Tensor", "Dataset")):
            if is_a(node.value, "torch", "Module"):
                family = [
                    Layer(path + where, m, id(node.value)) for path, m in _family(node.path, node.value)
                ]
                families.append(((-len(family), variable.local, node.path.count(".")), family))
    layers: dict[int, Layer] = {}
    for _, family in sorted(families, key=lambda pair: pair[0]):
        for layer in family:
            layers.setdefault(id(layer.module), layer)
    return list(layers.values())


def _family(path: str, root: Any) -> Iterator[tuple[str, Any]]:
    pending = [(path, root)]
    seen = set()
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            inner = vars(module).get("_modules", {}).items()
            pending += reversed(
                [(f"{path}[{key}]" if key.isdecimal() else f"{path}.{key}", m) for key, m in inner]
            )


def in_use(layers: list[Layer], candidates: list[Variable], frames: list[FrameType]) -> list[Layer]:
    """Those that the frames hold, or that their code, or a function that it names, mentions."""
    values = {variable.name: variable.value for variable in candidates if not variable.local}
    held = [variable for variable in candidates if variable.local]
    codes = [frame.f_code for frame in frames]
    codes += [each.__code__ for variable in held for each in functions_of(variable.value)[:1]]
    for code in codes:  # which grows
        for name in names_in(code) & values.keys():
            held.append(Variable(name, values.pop(name)))
            codes += [f.__code__ for f in functions_of(held[-1].value) if f.__module__ == "__main__"]
    used = {id(layer.module) for layer in named_layers(held)}
    return [layer for layer in layers if id(layer.module) in used]


def heads(layers: list[Layer]) -> list[Layer]:
    """Layers whose width no later layer takes in, and each model's last: one of them scores the classes."""
    scorers = [layer for layer in layers if layer.width]
    found = []
    for at, layer in enumerate(scorers):
        later = [
            other.setting("in_features", "in_channels")
            for other in scorers[at + 1 :]
            if other.model == layer.model
        ]
        flattened = any(takes and takes % layer.width == 0 for takes in later[:1]) and layer.width > 16
        if layer.width not in later and not flattened:
            found.append(layer)
    return [layer for layer in found if layer.width > 1] or found


def maker_of(scores: Any, width: int, layers: list[Layer]) -> Layer | None:
    """The layer that computed them, by their graph."""
    steps = collections.deque([scores.grad_fn])
    for _ in range(_MOST_STEPS):
        if not steps:
            break
        if (weight := getattr(step := steps.popleft(), "variable", None)) is not None:
            owners = (layer for layer in layers if layer.width == width and layer.owns(weight))
            if owner := next(owners, None):
                return owner
        steps.extend(earlier for earlier, _ in step.next_functions if earlier is not None)
    return None
