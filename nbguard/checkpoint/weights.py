"""The models among the user's variables, with their weights under the names that `load_state_dict` takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nbguard.checkpoint.state import tensors
from nbguard.checkpoint.state.scopes import GLOBALS, FrameScope, Scopes
from nbguard.loader.variables import Variable, layers_of, nested, stateful

_NAN_PIECE = 2**20  # numbers that are checked for NaN at a time, so that the check needs little memory


def find_stateful(variables: Iterable[Variable]) -> dict[str, Any]:
    """Return the models, optimizers, schedulers and scalers by their path, without a model's layers."""
    nodes = stateful(nested(variables)).values()
    layers = {id(layer) for node in nodes for layer in layers_of(node.value)[1:]}
    return {node.path: node.value for node in nodes if id(node.value) not in layers}


def models_in(scopes: Scopes) -> dict[str, Any]:
    """Return the models among the globals and the running functions' variables, by their path."""
    variables = [Variable(name, value) for name, value in scopes[GLOBALS].read().items()]
    for scope in scopes.values():
        if isinstance(scope, FrameScope):
            function = scope.frame.f_code.co_name
            variables += [Variable(f"{function}.{name}", value) for name, value in scope.read().items()]
    return {path: each for path, each in find_stateful(variables).items() if layers_of(each)}


def weights_of(model: Any, prefix: str = "") -> dict[str, Any]:
    """Return the model's `state_dict()`, but with none of its hooks run and none of its tensors converted."""
    parts = vars(model)
    if not isinstance(parts.get("_parameters"), dict):  # TorchScript
        return dict(model.state_dict(prefix=prefix, keep_vars=True))
    unsaved = parts["_non_persistent_buffers_set"]
    own = {**parts["_parameters"], **parts["_buffers"]}
    found = {prefix + name: each for name, each in own.items() if each is not None and name not in unsaved}
    for name, layer in parts["_modules"].items():
        if layer is not None:
            found |= weights_of(layer, f"{prefix}{name}.")
    return found


def holds_infinity(tensor: Any) -> bool:
    if not _can_be_checked(tensor):
        return False
    return any(piece.isinf().any() for piece in tensor.reshape(-1).split(_NAN_PIECE))


def _can_be_checked(tensor: Any) -> bool:
    return tensors.is_tensor(tensor) and tensor.is_floating_point() and tensor.element_size() >= 2


def holds_nan(tensor: Any) -> bool:
    """Return whether the tensor has a NaN. Infinity does not count, since a mask may be -inf on purpose."""
    if not _can_be_checked(tensor):
        return False
    return any(piece.isnan().any() for piece in tensor.reshape(-1).split(_NAN_PIECE))
