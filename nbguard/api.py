"""`nbguard.guard()`, for scripts and libraries."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from nbguard.children import traps
from nbguard.guarding import child_guard
from nbguard.guarding.guard import Guard
from nbguard.guarding.resources import Resources
from nbguard.hooks.installer import Installer
from nbguard.run import current as process
from nbguard.run import interrupts
from nbguard.run.cell_context import CellContext
from nbguard.run.durations import seconds_in
from nbguard.run.interrupts import uninterrupted
from nbguard.run.options import Options
from nbguard.views import text
from nbguard.views.console import Console


class guard:
    """Watch the DataLoaders that run inside a `with` block, as `%%guarded_train` does for a cell.

    timeout: also stop after this many seconds of waiting for one batch, or of being blocked.
    recover: replace a failed or stuck worker, and go on with the epoch.
    workers: iterate every DataLoader with this many workers.
    observe: report only; never stop or repair.
    notify: send alerts however short the block is, or with False, never. By default, after a minute.
    checkpoint: save checkpoints of the training. Give True, or the folder for them.
    resume: continue from the last checkpoint, if there is one.
    resume_from: continue from the run of this name, whatever has changed since.
    checkpoint_every: the seconds between checkpoints.
    max_time: stop between two steps after this long. Give seconds, or text such as "11h30m".
    stop_on_nan: stop if the loss stays NaN or infinite.

    In a notebook the report is a card, and elsewhere it goes to stderr. Inside another guard, the
    options that are given here apply until the block ends. While another thread's guard runs, only
    `workers` applies, and only to this thread's loaders.
    """

    def __init__(
        self,
        *,
        timeout: float | None = None,
        recover: bool | None = None,
        workers: int | None = None,
        observe: bool | None = None,
        notify: bool | None = None,
        checkpoint: bool | str | os.PathLike[str] | None = None,
        resume: bool | None = None,
        resume_from: str | None = None,
        checkpoint_every: float | None = None,
        max_time: float | str | None = None,
        stop_on_nan: bool | None = None,
    ) -> None:
        Options(timeout, workers, checkpoint_every=checkpoint_every)  # raises now for a bad value
        Options(notify=notify)
        given: dict[str, Any] = {
            "timeout": timeout,
            "workers": workers,
            "observe": observe,
            "recover": recover,
            "notify": notify,
            "resume": resume,
            "resume_from": resume_from,
            "checkpoint_every": checkpoint_every,
            "stop_on_nan": stop_on_nan,
        }
        try:
            given["max_time"] = None if max_time is None else seconds_in(max_time)
        except ValueError as error:
            raise ValueError(f"max_time {error}") from None
        if checkpoint in (None, True, False):
            given["checkpoint"] = checkpoint
        else:
            given["checkpoint_dir"] = str(checkpoint)
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self._guard: Guard | None = None
        self._exit = contextlib.ExitStack()

    @property
    def report(self) -> dict[str, Any]:
        """The report so far, or the final one, as JSON values."""
        return self._started().report.to_json()

    def stacks(self) -> str:
        """Return the stacks of the guarded thread and each live worker, as text. Takes up to 3 seconds."""
        return text.stacks(self._started().stacks())

    def _started(self) -> Guard:
        if self._guard is None:
            raise RuntimeError("This guard has not begun. Use it in a with statement.")
        return self._guard

    def __enter__(self) -> guard:
        try:
            self._enter(sys._getframe(1))
            self._started().scene.block_options |= frozenset(self._given)
            self._started().begin()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def _enter(self, caller: FrameType) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if Options(**self._given).keeps_checkpoints:
            self._given["block"] = _place_of(caller)
        if "max_time" in self._given:
            self._given["timed_from"] = time.monotonic()
        outer = process.guard
        if outer and outer.scene.thread != threading.get_ident():
            self._guard = outer
            self._exit.enter_context(outer.shared_with_this_thread(self._given))
        elif outer:
            self._guard = outer
            self._exit.callback(outer.configure, outer.scene.options)
            outer.configure(replace(outer.scene.options, **self._given))
            surface = outer.scene.surface
            if isinstance(surface, child_guard.Quiet) and not surface.echo:
                surface.echo = Console()
        elif shell is not None and traps.cells is None:  # a forked child has only a copy of the shell
            self._enter_shell(shell)
        else:
            self._enter_script(caller.f_globals)

    @uninterrupted
    def _enter_script(self, namespace: dict[str, Any]) -> None:
        with interrupts.delayed():
            context = CellContext(namespace, one_block=True)
            resources = Resources()
            if parent := child_guard.running_parent():  # so that its card shows this process too
                context, resources = child_guard.under(parent, namespace, one_block=True)
            script = Path(namespace.get("__file__") or "script").absolute()
            context = replace(context, name=script.name, folder=script.parent)
            hooks = Installer()
            self._exit.callback(hooks.remove)
            self._exit.callback(resources.close)
            child_guard.follow_forks(hooks)
            started = self._guard = Guard(Options(**self._given), context, resources, Console())
            self._exit.push(lambda kind, error, traceback: _finish(started, error))
            started.start()

    def _enter_shell(self, shell: Any) -> None:
        from nbguard.notebook.extension import current
        from nbguard.notebook.session import Session

        extension = current()
        if extension:
            session = extension.session
        else:
            session = Session(shell)
            self._exit.callback(session.close)

        def end(kind: object, error: BaseException | None, traceback: object) -> None:
            if session.end(error):  # the cell goes on after the block, so the interrupt is still wanted
                signal.raise_signal(signal.SIGINT)

        self._exit.push(end)
        cell = extension.cell_source if extension else ""
        self._guard = session.begin(session.config.options(**self._given), cell, always=True)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._exit.__exit__(kind, error, traceback)


def _place_of(frame: FrameType) -> str:
    """Name a `with` block by its function, and by which of that function's guards it is.

    An edit elsewhere in the file does not change this name.
    """
    code = frame.f_code
    lines = linecache.getlines(code.co_filename)[: frame.f_lineno]
    name = "<module>"
    if code.co_flags & inspect.CO_OPTIMIZED:
        name = code.co_name
        lines = lines[code.co_firstlineno - 1 :]
    return f"{name} {sum('guard(' in line for line in lines)}"


@uninterrupted
def _finish(started: Guard, error: BaseException | None) -> None:
    """Finish the guard. This returns None, so the block's exception is not swallowed."""
    with interrupts.delayed():
        started.finish(error)
