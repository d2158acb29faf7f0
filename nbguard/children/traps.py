"""How a guard reaches the Python processes that its cell starts.

An environment variable names the kernel's record, and a `sitecustomize` or a fork hook calls
`await_training` in the child. That only lays traps: most children are pip, a pool or a DataLoader's
worker, and nothing more happens in them. One that joins a process group or iterates a DataLoader gets
a guard of its own. Every child imports this module, so it imports little.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer
from nbguard.hooks.process import SITE_FOLDER

if TYPE_CHECKING:
    from nbguard.probes.cell_text import KnownCells

VARIABLE = registry.RECORD_VARIABLE.name

_traps = Installer()
_start_guard: Callable[[], object] = object
cells: KnownCells | None = None  # a forked child runs the kernel's cells


def announce(record: str, hooks: Installer) -> None:
    """Set the variables that lead child processes to this record."""
    hooks.install(registry.RECORD_VARIABLE, record)
    hooks.install(registry.PYTHON_PATH, SITE_FOLDER)


def is_launched_by_us() -> bool:
    """Return whether this process is a rank that `nbguard torchrun` has started."""
    return registry.TORCHRUN_VARIABLE.name in os.environ and "RANK" in os.environ


def await_training(start_guard: Callable[[], None]) -> None:
    """Call `start_guard` when this process first iterates a loader or joins a process group."""
    global _start_guard
    if _traps or not (VARIABLE in os.environ or is_launched_by_us()):
        return
    _start_guard = start_guard
    _traps.install(registry.FIRST_LOADER, _wrap_iter, _ignore)
    _traps.install(registry.FIRST_PROCESS_GROUP, _wrap_joining, _ignore)
    _traps.install(registry.RANK_FAILURE, _wrap_failure, _ignore)


def _ignore(error: Exception) -> None:
    """Ignore that this torch lacks the function, since the child has nobody to tell."""


def _wrap_failure(stock: Any) -> Any:
    """Note each rank's failure. A killed rank can say nothing, and only torchrun knows that it went first."""

    def __post_init__(failure: Any) -> None:
        stock(failure)
        with contextlib.suppress(Exception):
            from nbguard.record.flight import note_exit

            note_exit(os.environ[VARIABLE], failure.pid, failure.exitcode)

    return __post_init__


def _too_early(process: object, arguments: tuple[object, ...]) -> bool:
    """Return whether it is too early for a guard, because this child is still importing the main script.

    Such a child does not yet know whether it is a worker. To start workers there is an error, and a
    forkserver must report that itself, since it has no agent.
    """
    starts_workers = any(getattr(loader, "num_workers", 0) for loader in arguments[:1])
    spawned = "--multiprocessing-fork" in sys.orig_argv
    return hasattr(process, "_inheriting") and (spawned or not starts_workers)


def _spring(arguments: tuple[object, ...]) -> None:
    """Remove the traps and start the guard, unless it is too soon for one."""
    processes = sys.modules.get("multiprocessing")
    process = processes.current_process() if processes else None
    if _too_early(process, arguments):
        return
    _traps.remove()
    with contextlib.suppress(Exception):
        if not (process and process.daemon):
            _start_guard()


def _wrap_joining(stock: Any) -> Any:
    def join(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        _spring(args)
        return stock(*args, **kwargs)

    return join


def _wrap_iter(stock: Any) -> Any:
    def __iter__(loader: Any) -> object:
        __tracebackhide__ = True
        loaders = sys.modules["torch.utils.data.dataloader"].DataLoader
        was_outermost = getattr(loaders.__iter__, "func", None) is __iter__
        _spring((loader,))
        if was_outermost and not _traps:  # so that the new guard's own wrapper sees this call too
            return loaders.__iter__(loader)
        return stock(loader)

    return __iter__
