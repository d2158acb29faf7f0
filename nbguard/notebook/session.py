"""Guards in one shell: which cell each belongs to, and where its output goes."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbguard.model.report import Report
from nbguard.notebook import identity, transform
from nbguard.notebook.card import Card, terminal_descriptor
from nbguard.notebook.config import NbGuard, in_kernel
from nbguard.views.console import Console
from nbguard.watch import current
from nbguard.watch.guard import Guard
from nbguard.watch.options import Options
from nbguard.watch.setting import Setting
from nbguard.watch.station import Station


@contextlib.contextmanager
def _interrupts_held(deliver: bool) -> Iterator[None]:
    """An interrupt half way through setting up or tearing down would leave descriptor 2 astray."""
    former = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(former):
        yield
        return
    arrived: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, former)
    if arrived and deliver:
        former(*arrived[0])


class Session:
    def __init__(self, shell: Any, config: NbGuard | None = None) -> None:
        self.shell = shell
        self.config = config or NbGuard(parent=shell)
        self.last: Report | None = None
        self.in_kernel = in_kernel(shell)
        self.station = Station()
        if self.in_kernel:
            terminal = terminal_descriptor(shell.kernel)
            self.station = Station(terminal, identity.notebook_of(shell), identity.kernel_id_of(shell))
        self._cells = identity.Cells(shell)
        self._guard: Guard | None = None
        self._surface: Card | Console | None = None
        self._undo = contextlib.ExitStack()

    def begin(self, options: Options, cell: str, always: bool) -> Guard:
        """Start a guard. Where one is running already, give it these options instead."""
        guard = current.guard
        if guard is None:
            self._surface = Card(self.shell, always) if self.in_kernel else Console(always)
            setting = Setting(
                self.shell.user_ns,
                transform.body_of(cell),
                identity.cell_id_of(self.shell),
                self._cells.label,
                functools.partial(self._cells.unsaved, cell),
                lambda: bool(self.shell.exit_now),
                system_root=Path(self.config.system_root),
            )
            with _interrupts_held(deliver=True):
                guard = self._guard = Guard(options, setting, self.station, self._surface)
                self._watch_clear_output()
                guard.start()
            guard.stamp_interrupts(True)
        guard.options = options
        if always and self._surface and guard is self._guard:
            self._surface.always = True
            sys.stdout.flush()
            guard.publish()
        return guard

    def end(self, error: BaseException | None) -> None:
        guard, surface, self._guard, self._surface = self._guard, self._surface, None, None
        if guard is None or surface is None:
            return
        guard.stamp_interrupts(False)
        with _interrupts_held(deliver=False):
            self._undo.close()
            report = guard.finish(error)
        if surface.shown:
            self.last = report
        # nbclient and papermill take no input, and nothing will be there to answer a button.
        if report.alarms and self.in_kernel and getattr(self.shell.kernel, "_allow_stdin", True):
            self.show_panel(report)

    def show_panel(self, report: Report) -> None:
        with contextlib.suppress(ImportError, OSError):  # the card has all that the panel has, bar buttons
            from nbguard.notebook.panel import show_panel

            show_panel(self.shell, report)

    def close(self) -> None:
        self.end(None)
        self.station.close()

    def _watch_clear_output(self) -> None:
        card, publisher = self._surface, self.shell.display_pub
        if not isinstance(card, Card) or "clear_output" in vars(publisher):
            return
        stock = publisher.clear_output

        def clear_output(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            card.on_clear_output()

        publisher.clear_output = clear_output
        self._undo.callback(vars(publisher).pop, "clear_output", None)
