"""The fix that saves the live training state after a cell has been ended."""

from __future__ import annotations

import dis
import inspect
import itertools
import secrets
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from nbguard.actions.action import Action
from nbguard.agent.objects import Node, is_a
from nbguard.loader.variables import nested, variables
from nbguard.model.report import Fix, Report
from nbguard.run import current
from nbguard.run.scene import user_frames

_MOST = 32
_A_PEEK = 10  # batches; a cell that takes no more is only looking at the data
_STATEFUL = ("Module", "Optimizer", "LRScheduler", "_LRScheduler", "ReduceLROnPlateau", "GradScaler")


class OfferSave(Action):
    name = "save cell"

    def conclude(self, report: Report, error: BaseException | None) -> Report:
        if self.scene.tap.delivered > _A_PEEK:  # so the notebook has moved on from any earlier stop
            current.held_for_saving.clear()
        if not (
            error
            and self.scene.context.cell
            and report.findings
            and (report.alarms or report.state == "stopped")
        ):
            return report
        root, *rest = report.findings
        fix = None if root.restart else _save_fix(self.scene.context.namespace, user_frames(error))
        return replace(report, findings=(replace(root, fixes=(*root.fixes, fix)), *rest)) if fix else report


def _save_fix(namespace: dict[str, Any], frames: Sequence[FrameType]) -> Fix | None:
    """`frames` are the error's. What only they can reach is held, since the next error replaces them."""
    names = list(variables(namespace, frames))
    local = _stateful(nested(each for each in reversed(names) if each.local))
    # In `model = fit()`, the global is still the run before's.
    outdated = {name for frame in frames for name in _about_to_assign(frame)} if local else set()
    named = _stateful(nested(each for each in names if not each.local and each.name not in outdated))
    found = local | {key: node for key, node in named.items() if node.evaluable or key not in local}
    layers = {id(layer) for node in found.values() for layer in _layers(node.value)[1:]}
    run, held, entries = secrets.token_hex(3), {}, {}
    for key, node in itertools.islice(((k, n) for k, n in found.items() if k not in layers), _MOST):
        names_free = (node.path + f" ({count})" * (count > 1) for count in itertools.count(1))
        name = next(name for name in names_free if name not in entries)
        entries[name] = node.path
        if not (node is named.get(key) and node.evaluable):
            held[name], entries[name] = node.value, f"nbguard.stopped_run({_quoted(run)})[{_quoted(name)}]"
    if not entries:
        return None
    if held:
        current.held_for_saving[:] = held.values()
        current.stopped_runs[run] = {name: weakref.ref(value) for name, value in held.items()}
    code = "\n".join(
        [
            "def _save(state):",
            "    import os, time, torch",
            "",
            '    path = os.path.abspath(time.strftime("checkpoint-%Y%m%d-%H%M%S.pt"))',
            "    torch.save(state, path)",
            '    print("Saved", ", ".join(state), "to", path)',
            "",
            *["import nbguard  # it holds the variables of the function that was stopped", ""] * bool(held),
            "_save({",
            *(f"    {_quoted(name)}: {value}.state_dict()," for name, value in sorted(entries.items())),
            "})",
        ]
    )
    return Fix("Your variables are intact. To save the training so far", code, code, "save")


def _quoted(text: str) -> str:
    return f'"{text}"' if text.isprintable() and not {'"', "\\"} & set(text) else repr(text)


def _stateful(nodes: Iterable[Node]) -> dict[int, Node]:
    """By id: models that have weights, optimizers, schedulers and scalers."""
    return {
        id(node.value): node
        for node in nodes
        if is_a(node.value, "torch", *_STATEFUL)
        and (not (layers := _layers(node.value)) or any(vars(each).get("_parameters") for each in layers))
    }


def _layers(module: Any) -> list[Any]:
    """A model, and then all of its parts. Anything else has none."""
    layers, seen = [module] * is_a(module, "torch", "Module"), {id(module)}
    for each in layers:
        inner = [m for m in vars(each).get("_modules", {}).values() if m is not None and id(m) not in seen]
        seen.update(map(id, inner))
        layers += inner
    return layers


def _about_to_assign(frame: FrameType) -> list[str]:
    """The globals that would have taken the result of the call that this frame was making."""
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return []
    rest = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    storing = itertools.takewhile(
        lambda each: each.opname.startswith(("STORE_", "UNPACK_", "EXTENDED")), rest
    )
    return [each.argval for each in storing if each.opname in ("STORE_NAME", "STORE_GLOBAL")]
