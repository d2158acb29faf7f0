"""The guard of a process that a guarded cell or `nbguard torchrun` has started. It lasts until the exit."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbguard.agent import worker
from nbguard.children import handles, traps
from nbguard.guarding import fault_log, watchdog
from nbguard.guarding.guard import Guard
from nbguard.guarding.resources import Resources
from nbguard.hooks import registry
from nbguard.hooks.installer import Installer, install_for_good
from nbguard.model import codec
from nbguard.model.report import Report
from nbguard.nodes.link import end_links_at_exit
from nbguard.probes.cell_text import StoredCells
from nbguard.record import layout
from nbguard.record.reading import Record
from nbguard.run import current
from nbguard.run.cell_context import CellContext, Surface
from nbguard.run.options import Options
from nbguard.views.console import Console


class Quiet:
    """The output of a child's guard. It shows nothing unless `echo` is set.

    The cell's guard reads this one's record, and reports for it.
    """

    always = True

    def __init__(self) -> None:
        self.echo: Surface | None = None

    def show(self, report: Report) -> None:
        if self.echo:
            self.echo.show(report)

    def print_hidden(self, text: str) -> None: ...


def running_parent() -> Record | None:
    """Return the record of the guard that started this process, if that is still running."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        parent = Record(Path(os.environ[traps.VARIABLE]))
        if parent.running and parent.owner.here:
            return parent
    return None


def under(
    parent: Record, namespace: dict[str, Any], one_block: bool = False
) -> tuple[CellContext, Resources]:
    """Return the context and resources for a guard whose record is kept inside its parent's."""
    program = "" if traps.cells else os.path.basename(sys.argv[0])
    cells = traps.cells or StoredCells()
    context = CellContext(namespace, known_cells=cells, program=program, one_block=one_block)
    return context, Resources(within=parent.folder / layout.RANKS, lean=not one_block)


def _make_guard(parent: Record | None) -> Guard:
    namespace = vars(sys.modules["__main__"])
    if parent:
        options = codec.decode(Options, parent.options)
        options = replace(options, max_time=None, stop_on_nan=False)  # the cell stops all its ranks at once
        return Guard(options, *under(parent, namespace), Quiet())
    script = Path(sys.argv[0]).absolute()
    context = CellContext(namespace, name=script.name, folder=script.parent)
    # torch's excepthook swaps sys.stderr to label each line, and ours have their label already.
    return Guard(Options(), context, Resources(), Console(every_rank=False, stream=sys.stderr))


def guard_this_process() -> None:
    """Guard this process until it exits, if nbguard has started it and it has no guard yet."""
    parent = running_parent()
    if current.guard or threading.current_thread() is not threading.main_thread():
        return
    if not (parent or traps.is_launched_by_us()):
        return
    end_links_at_exit()  # first, so that it runs after the guard's end
    follow_forks(Installer())  # for the rest of its life
    worker.leave_faults()
    guard = _make_guard(parent)
    guard.start()
    pid = os.getpid()
    handled: list[BaseException | None] = [None]  # the error being handled at `sys.exit`, until it is used

    def finish(error: BaseException | None = None) -> None:
        if os.getpid() == pid:
            error = error or sys.exc_info()[1]
            if handled and (error is None or isinstance(error, SystemExit)):
                error = handled.pop()
            guard.finish(error)

    def wrap_exit(stock: Any) -> Any:
        def exit(status: Any = None) -> Any:
            # torch's launcher catches the error, and then exits from inside its handler.
            handled[:] = [sys.exc_info()[1] if status else None]
            stock(status)

        return exit

    def wrap_excepthook(stock: Any) -> Any:
        def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
            stock(kind, error, traceback)
            finish(error)

        return excepthook

    install_for_good(registry.CHILD_EXIT, wrap_exit)
    install_for_good(registry.CHILD_ERROR, wrap_excepthook)
    install_for_good(registry.CHILD_AT_EXIT, finish)
    install_for_good(registry.FORKED_CHILD_AT_EXIT, finish)


def _after_fork() -> None:
    """In a forked child, drop the parent's guard. If the child goes on to train, it gets its own."""
    guard = current.guard
    recording = current.recording
    current.guard = None
    current.recording = None
    fault_log.stand_down()
    handles.forget()
    if recording:
        recording.abandon()
    if guard and guard.abandon():
        traps.cells = guard.scene.context.known_cells
        traps.await_training(guard_this_process)


def follow_forks(hooks: Installer) -> None:
    """Install the hooks that make a fork safe under a guard. Call this before starting one."""
    watchdog.hold_during_forks(hooks)
    hooks.install(registry.FORK_FORGETS_PARENT, "after_in_child", _after_fork)
