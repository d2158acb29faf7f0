"""How a guard reaches the Python processes that its cell starts.

An environment variable names the kernel's record, and a `sitecustomize` or a fork hook calls
`await_training` in the child. That only lays traps: most children are pip, a pool or a DataLoader's
worker, and nothing more happens in them. One that joins a process group or iterates a DataLoader gets
a guard of its own. Every child imports this module, so it imports little.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbguard.loader.importhook import WhenImported

VARIABLE = "NBGUARD_RECORD"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")

_undo: list[Callable[[], object]] = []
_start_guard: Callable[[], object] = object
_unguarded_until = 0.0  # by time.monotonic
cell_label: Callable[[str], str] | None = None  # a forked child runs the kernel's cells
next_grace = 0.0  # for the child that is being forked


def announce(record: str) -> Callable[[], None]:
    """Gives the function that takes it back, whatever the cell has done to PYTHONPATH meanwhile."""
    before = {name: os.environ.get(name) for name in (VARIABLE, "PYTHONPATH")}
    path = os.pathsep.join(filter(None, [_SITE, before["PYTHONPATH"]]))
    os.environ.update({VARIABLE: record, "PYTHONPATH": path})

    def withdraw() -> None:
        if (now := os.environ.get("PYTHONPATH")) != path:
            before["PYTHONPATH"] = now and os.pathsep.join(
                part for part in now.split(os.pathsep) if part != _SITE
            )
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    return withdraw


def await_training(start_guard: Callable[[], None], grace: float = 0) -> None:
    """For `grace` seconds, a loader with no workers is not worth a guard."""
    global _start_guard, _unguarded_until
    _unguarded_until = time.monotonic() + grace
    if _undo or VARIABLE not in os.environ:
        return
    _start_guard = start_guard
    hooks = [
        WhenImported("torch.utils.data.dataloader", lambda module: _trap(module.DataLoader, "__iter__")),
        WhenImported("torch.distributed.distributed_c10d", _trap_joining),
        WhenImported("torch.distributed.elastic.multiprocessing.errors", _overhear_launcher),
    ]
    _undo.extend(hook.cancel for hook in hooks)


def _trap_joining(c10d: ModuleType) -> None:
    """`init_process_group` is imported by name everywhere, so the traps are on what it calls."""
    _trap(c10d, "rendezvous")
    _trap(c10d, "_new_process_group_helper")


def _overhear_launcher(errors: ModuleType) -> None:
    """A rank that is killed can say nothing, and only torchrun knows that it was the first to go."""
    failure: Any = getattr(errors, "ProcessFailure", object)
    if (stock := vars(failure).get("__post_init__")) is None:
        return

    def noted(self: Any) -> None:
        stock(self)
        with contextlib.suppress(Exception):
            from nbguard.record.flight import note_exit

            note_exit(os.environ[VARIABLE], self.pid, self.exitcode)

    failure.__post_init__ = noted
    _undo.append(lambda: setattr(failure, "__post_init__", stock))


def _too_early(process: object, arguments: tuple[object, ...]) -> bool:
    """A child that is importing the main script does not yet know whether it is a worker.

    To start workers there is an error. A forkserver must report that itself, since it has no agent.
    """
    doomed = any(getattr(loader, "num_workers", 0) for loader in arguments[:1])
    spawned = "--multiprocessing-fork" in sys.orig_argv
    return hasattr(process, "_inheriting") and (spawned or not doomed)


def _in_grace(arguments: tuple[object, ...]) -> bool:
    alone = any(getattr(loader, "num_workers", None) == 0 for loader in arguments[:1])
    return alone and time.monotonic() < _unguarded_until


def _trap(owner: type | ModuleType, name: str) -> None:
    if (stock := vars(owner).get(name)) is None:
        return

    @functools.wraps(stock)
    def sprung(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        processes = sys.modules.get("multiprocessing")
        process = processes and processes.current_process()
        # With no `_undo`, somebody has wrapped this in turn.
        if not _undo or _too_early(process, args) or _in_grace(args):
            return stock(*args, **kwargs)
        in_place = vars(owner)[name] is sprung
        while _undo:
            _undo.pop()()
        with contextlib.suppress(Exception):
            if not (process and process.daemon):
                _start_guard()
        return (vars(owner)[name] if in_place else stock)(*args, **kwargs)

    setattr(owner, name, sprung)

    def remove() -> None:
        if vars(owner)[name] is sprung:
            setattr(owner, name, stock)

    _undo.append(remove)
