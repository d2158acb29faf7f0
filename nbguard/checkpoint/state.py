"""The training state: models and their like, the variables that the training changes, and random states."""

from __future__ import annotations

import collections
import ctypes
import inspect
import random
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbguard.agent.frames import locals_of
from nbguard.agent.objects import attributes, is_a, is_tensor
from nbguard.checkpoint import values
from nbguard.checkpoint.files import Copy
from nbguard.checkpoint.rewrite import Plan
from nbguard.loader.variables import Variable, nested, stateful, variables

_LARGEST = 2**26  # bytes of a variable's tensors


def random_state(generators: dict[str, Any]) -> dict[str, Any]:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    state = {
        "random": random.getstate(),
        "torch": torch.get_rng_state(),
        "numpy": numpy and numpy.get_state(),
    }
    state["cuda"] = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
    state["own"] = {name: _state_of(each) for name, each in generators.items()}
    return state


def _state_of(generator: Any) -> Any:
    return (
        generator.bit_generator.state
        if hasattr(generator, "bit_generator")
        else (getattr(generator, "get_state", None) or generator.getstate)()
    )


def set_random_state(state: dict[str, Any], generators: dict[str, Any]) -> None:
    torch = sys.modules["torch"]
    random.setstate(state["random"])
    torch.set_rng_state(state["torch"])
    if state["numpy"]:
        __import__("numpy").random.set_state(state["numpy"])
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    for name, saved in state["own"].items():
        if hasattr(generator := generators.get(name), "bit_generator"):
            generators[name].bit_generator.state = saved
        elif generator is not None:
            (getattr(generator, "set_state", None) or generator.setstate)(saved)


def _scope_of(frame: types.FrameType) -> str:
    return frame.f_code.co_name if frame.f_code.co_flags & inspect.CO_OPTIMIZED else "<module>"


class State:
    """As the running training sees it. `frames` are the user's, outermost first, in this thread."""

    def __init__(self, namespace: dict[str, Any], frames: list[types.FrameType], plan: Plan | None) -> None:
        self._namespace, self._plan = namespace, plan
        self._frames = {_scope_of(frame): frame for frame in frames if _scope_of(frame) != "<module>"}
        named = [each for each in variables(namespace) if plan is None or each.name in plan.mentioned]
        local = [
            Variable(f"{function}.{name}", value)
            for function, frame in self._frames.items()
            for name, value in locals_of(frame).items()
        ]
        nodes = list(nested([*named, *local]))
        self.objects = {node.path: node.value for node in stateful(nodes).values()}
        layers = {
            id(layer)
            for each in self.objects.values()
            if is_a(each, "torch", "Module")
            for layer in list(each.modules())[1:]
        }
        self.objects = {path: each for path, each in self.objects.items() if id(each) not in layers}
        self.generators = {node.path: node.value for node in nodes if _is_a_generator(node.value)}
        self._loaders = {node.path: node.value for node in nodes if is_a(node.value, "torch", "DataLoader")}
        self.unkept: dict[str, str] = {}

    def _scope(self, function: str) -> dict[str, Any]:
        scope = dict(self._namespace) if function == "<module>" else locals_of(self._frames[function])
        return scope | {f"self.{name}": value for name, value in attributes(scope.get("self")).items()}

    @property
    def lengths(self) -> dict[str, int]:
        sized = {path: each.dataset for path, each in self._loaders.items() if not each._dataset_kind}
        return {path: len(dataset) for path, dataset in sized.items() if hasattr(dataset, "__len__")}

    def capture(self) -> Copy:
        """Its tensors are the live ones."""
        tensors: dict[str, Any] = {}
        objects = {
            path: kept for path, each in self.objects.items() if (kept := self._object(path, each, tensors))
        }
        kept = {function: self._variables(function, tensors) for function in ("<module>", *self._frames)}
        return Copy({"objects": objects, "variables": kept, "lengths": self.lengths}, tensors)

    def _object(self, path: str, value: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        state = {}
        for key, item in value.state_dict().items():
            try:
                state[key] = values.encode(item, f"{path}/{key}", tensors)
            except values.NotPlain as kind:
                self.unkept |= {} if callable(item) else {f"{path}'s {key}": str(kind)}
        kept = {"class": type(value).__name__, "state": state, "sizes": _sizes(value)}
        if is_a(value, "torch", "Module"):
            gradients = {
                name: each.grad.to_dense() for name, each in value.named_parameters() if each.grad is not None
            }
            kept["gradients"] = values.encode(gradients, f"{path}.grad", tensors)
            kept["training"] = [each.training for each in value.modules()]
        return kept

    def _variables(self, function: str, tensors: dict[str, Any]) -> dict[str, Any]:
        if (plan := self._plan) is None:
            return {}
        scope, found = self._scope(function), {}
        handed = {name for name in plan.handed.get(function, ()) if _is_a_log(scope.get(name))}
        for name in sorted((plan.kept.get(function, set()) | handed) & scope.keys()):
            value, own = scope[name], dict[str, Any]()
            try:
                plain = (
                    type(value).__module__ == "__main__"
                    and not is_a(value, "torch", "Module", "Dataset")
                    and not callable(value)
                )
                data = values.encode(
                    attributes(value) if plain else value, f"variables/{function}/{name}", own
                )
                if sum(each.numel() * each.element_size() for each in own.values()) > _LARGEST * (
                    1 if is_tensor(value) else 1024
                ):
                    raise values.NotPlain("large tensor")
            except (values.NotPlain, RecursionError) as kind:
                if not (name in plan.targets or name in handed or _needs_no_keeping(value)):
                    self.unkept[name] = str(kind)[:40]
            else:
                found[name] = {"attributes" if plain else "value": data}
                tensors |= own
        return found

    def differences(self, copy: Copy, all_there: bool) -> list[str]:
        """Until `all_there`, what the loops themselves make may be missing, or left from another time."""
        plan, found = self._plan, []
        made_later = (
            {name for names in plan.kept.values() for name in names} if plan and not all_there else set()
        )
        for path, kept in copy.facts["objects"].items():
            if (own := self.objects.get(path)) is None:
                root = re.split(r"[.\[]", path)[0]
                found += [f"there is no {path}"] * (
                    all_there or root not in {*made_later, *copy.facts["variables"]}
                )
            elif (difference := _difference(path, own, kept)) and path.rpartition(".")[2] not in made_later:
                found.append(difference)
        for path, length in self.lengths.items():
            if (
                copy.facts["lengths"].get(path, length) != length
                and path.rpartition(".")[2] not in made_later
            ):
                found.append(
                    f"{path}.dataset has {length:,} samples, and had {copy.facts['lengths'][path]:,}"
                )
        return found

    def restore(self, copy: Copy) -> None:
        for path, kept in copy.facts["objects"].items():
            if (own := self.objects.get(path)) is not None and not _difference(path, own, kept):
                _load(own, kept, copy.tensors)
        for function, kept in copy.facts["variables"].items():
            if function == "<module>" or function in self._frames:
                self._set_variables(function, kept, copy.tensors)

    def _set_variables(self, function: str, kept: dict[str, Any], tensors: dict[str, Any]) -> None:
        scope, changes = self._scope(function), {}
        for name, data in kept.items():
            old: Any = scope.get(name)
            new = values.decode(data.get("value", data.get("attributes")), tensors)
            if "attributes" in data:
                getattr(old, "__dict__", {}).update(new)
            elif _refilled(old, new) is old and old is not new:
                continue
            elif (
                is_tensor(old)
                and is_tensor(new)
                and old.requires_grad
                and old.is_leaf
                and old.shape == new.shape
            ):
                old.data.copy_(new)
            elif name.startswith("self."):
                setattr(scope["self"], name.removeprefix("self."), new)
            else:
                changes[name] = new
        if function == "<module>":
            self._namespace.update(changes)
        else:
            _set_locals(self._frames[function], changes)


def _refilled(old: Any, new: Any) -> Any:
    """In place where it can be: it may have another name, or be the `log["loss"]` of a pending `append`."""
    if type(old) is not type(new) or not isinstance(old, (list, dict, set, collections.deque)):
        return new
    if isinstance(old, dict):
        new = {key: _refilled(old.get(key), value) for key, value in new.items()}
    elif isinstance(old, list) and len(set(map(id, old))) == len(old):
        new = [*map(_refilled, old, new), *new[len(old) :]]
    old.clear()
    getattr(old, "update" if isinstance(old, (dict, set)) else "extend")(new)
    return old


def _set_locals(frame: types.FrameType, changes: dict[str, Any]) -> None:
    frame.f_locals.update(changes)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        locals_of(frame)  # which empties that copy again


def _is_a_generator(value: Any) -> bool:
    return (
        is_a(value, "torch", "Generator")
        or is_a(value, "numpy", "Generator", "RandomState")
        or type(value) is random.Random
    )


def _is_a_log(value: Any) -> bool:
    """A list that a function may add to, or a dictionary of those. Not settings, and not the data itself."""
    lists = list(value.values()) if isinstance(value, dict) else [value]
    return all(
        type(each) is list and not any(is_tensor(item) and item.dim() for item in each[:1]) for each in lists
    )


def _needs_no_keeping(value: Any) -> bool:
    """It is kept in another way, or is made anew each time."""
    package = str(type(value).__module__).partition(".")[0]
    return (
        callable(value)
        or package in ("torch", "tqdm", "_io", "pathlib", "matplotlib", "datetime", "transformers")
        or isinstance(value, types.ModuleType)
    )


def _sizes(value: Any) -> dict[str, list[int]]:
    if is_a(value, "torch", "Module"):
        return {name: list(each.shape) for name, each in value.state_dict().items() if is_tensor(each)}
    groups: Iterable[dict[str, Any]] = getattr(value, "param_groups", ())
    return {f"group {at}": [each.numel() for each in group["params"]] for at, group in enumerate(groups)}


def _difference(path: str, own: Any, kept: dict[str, Any]) -> str:
    if type(own).__name__ != kept["class"]:
        return f"{path} is a {type(own).__name__}, and was a {kept['class']}"
    now, then = _sizes(own), kept["sizes"]
    name = next((name for name in {**now, **then} if now.get(name) != then.get(name)), None)
    return (
        f"{name} of {path} is {now.get(name, 'absent')}, and was {then.get(name, 'absent')}"[:300]
        if name
        else ""
    )


def _load(own: Any, kept: dict[str, Any], tensors: dict[str, Any]) -> None:
    is_module = is_a(own, "torch", "Module")
    state = own.state_dict()  # it has what could not be kept, and a module's version numbers
    state.update(
        {key: values.decode(data, tensors, placed=not is_module) for key, data in kept["state"].items()}
    )
    own.load_state_dict(state)
    if is_module:
        gradients = values.decode(kept["gradients"], tensors, placed=False)
        for name, weight in own.named_parameters():
            weight.grad = gradients[name].to(weight, copy=True) if name in gradients else None
        for layer, training in zip(own.modules(), kept["training"], strict=False):
            layer.training = training
