"""Start and end the guards of one shell, and decide where their reports go.

A *plain* cell is one with no guard of the user's. It gets a silent one, which only keeps the flight record.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbguard.agent.facts import describe
from nbguard.children.shipping import shipper
from nbguard.companion.kernel_stderr import KernelStderr
from nbguard.guarding.child_guard import Quiet, follow_forks
from nbguard.guarding.guard import Guard
from nbguard.guarding.resources import Resources
from nbguard.hooks.installer import Installer
from nbguard.logs.tracebacks import unwrap
from nbguard.model.code import Error
from nbguard.model.report import Report
from nbguard.notebook import compat, identity, transform
from nbguard.notebook.card import Card
from nbguard.notebook.cells import Cells
from nbguard.notebook.config import NbGuard, in_kernel
from nbguard.notebook.iopub import IoPub
from nbguard.probes.sources import Sources
from nbguard.run import current
from nbguard.run.cell_context import CellContext
from nbguard.run.interrupts import Interrupts, uninterrupted
from nbguard.run.options import Options
from nbguard.views.console import Console


class Session:
    def __init__(
        self,
        shell: Any,
        config: NbGuard | None = None,
        stderr: KernelStderr | None = None,
        plan: Callable[[], Any] = lambda: None,
    ) -> None:
        self.shell = shell
        self._plan = plan
        self.config = config or NbGuard(parent=shell)
        self.last: Report | None = None  # what `%nbguard report` shows
        self.failure: Error | None = None  # the error of a plain cell that has run since that report
        self.in_kernel = in_kernel(shell)
        self.resources = Resources()
        self._stderr = stderr or compat.stderr_of(shell)
        if self.in_kernel:
            self.resources = Resources(
                self._stderr,
                functools.partial(identity.owner_of, shell),
                lambda: identity.notebook_of(shell),
            )
        self._hooks = Installer()
        follow_forks(self._hooks)
        self.cells = Cells(shell)
        self._guard: Guard | None = None
        self._surface: Card | Console | None = None
        self._iopub = IoPub(shell.kernel) if self.in_kernel else None
        self._interrupts = Interrupts()
        self._plain_cell: str | None = None  # the source of the running cell, if it has no guard

    def _context(self, cell: str, plain: bool = False) -> CellContext:
        self.cells.note_start(cell)
        return CellContext(
            namespace=self.shell.user_ns,
            cell=transform.body_of(cell),
            whole_cell=identity.whole_cell(self.shell, cell),
            cell_id=identity.cell_id_of(self.shell),
            kernel=identity.kernel_session_of(self.shell),
            rerun_of=identity.finding_before_rerun(self.shell),
            known_cells=self.cells,
            cells=functools.partial(self.cells.unsaved, cell),
            leaving=lambda: bool(self.shell.exit_now),
            in_vs_code=functools.partial(identity.in_vs_code, self.shell),
            plain=plain,
            name=identity.notebook_of(self.shell),
            folder=Path(self.shell.starting_dir),
            plan=self._plan,
            earlier_cells=functools.partial(identity.cells_before, self.shell, cell),
            execution=self.shell.execution_count,
            system_root=Path(self.config.system_root),
        )

    @uninterrupted
    def record(self, cell: str | None) -> None:
        """Keep the flight record of a cell that has no guard, or with None, stop."""
        meanwhile = Interrupts()
        meanwhile.take()
        try:
            self._plain_cell = cell
            self._stop_recording()
            self._resume_recording()
        finally:
            if meanwhile.give_back() and cell is not None:
                meanwhile.resend_later()

    def _stop_recording(self) -> None:
        if current.recording:
            current.recording.finish(None)

    def _resume_recording(self) -> None:
        on_main = threading.current_thread() is threading.main_thread()
        if self._plain_cell is not None and on_main and not (current.guard or current.recording):
            context = self._context(self._plain_cell, plain=True)
            Guard(Options(observe=True), context, self.resources, Quiet()).start()

    @uninterrupted  # half a set-up or tear-down would leave descriptor 2 redirected
    def begin(self, options: Options, cell: str, always: bool) -> Guard:
        """Start a guard. Where one is running already, give it these options instead."""
        guard: Guard | None = current.guard
        if guard is None:
            card = None
            if self._iopub:
                card = Card(self.shell, self._iopub, cell, always, self._stderr)
                self._surface = card
            else:
                self._surface = Console(always)
            self._interrupts = Interrupts()
            self._interrupts.take()
            self._stop_recording()
            guard = self._guard = Guard(options, self._context(cell), self.resources, self._surface)
            self._interrupts.on_arrival = guard.note_interrupt
            guard.start()
            if card:
                tap = guard.scene.tap
                card.trains = lambda: bool(tap.tracks)  # our own object
                card.open(guard.report)
        guard.configure(options)
        if always and self._surface and guard is self._guard:
            self._surface.always = True
            sys.stdout.flush()
            guard.publish()
        return guard

    @uninterrupted
    def end(self, error: BaseException | None) -> bool:
        """End the guard. Return whether an interrupt came meanwhile, and was held back."""
        meanwhile = Interrupts()
        meanwhile.take()  # in case the cell has put its own handler in place of ours
        try:
            self._finish(error)
            self._resume_recording()  # a `with` block may have ended in mid-cell
        finally:
            owed = meanwhile.give_back() | self._interrupts.give_back()
        return owed

    def _finish(self, error: BaseException | None) -> None:
        guard = self._guard
        surface = self._surface
        self._guard = None
        self._surface = None
        if guard is None or surface is None:
            return
        report = guard.finish(error)
        # nbclient and papermill take no input, and nothing will be there to answer a button.
        has_panel = bool(report.alarms) and self.in_kernel and compat.takes_input(self.shell)
        if isinstance(surface, Card):
            surface.close(report, has_panel and not compat.captures_displays(self.shell))
        if surface.shown or (report.error and not self._last_names_a_cause()):
            self.last = report
            self.failure = None
        if has_panel:
            self.show_panel(report)

    def _last_names_a_cause(self) -> bool:
        return bool(self.last and self.last.alarms)

    def note_failure(self, error: Exception) -> None:
        """Keep a plain cell's error for `%nbguard report`. A typo must not replace a report with a cause."""
        if not self._last_names_a_cause():
            self.failure = Sources(self.cells).error(unwrap(describe(error)))

    def show_panel(self, report: Report) -> None:
        with contextlib.suppress(ImportError, OSError):  # the card is enough; only the buttons are lost
            from nbguard.notebook.panel import show_panel

            show_panel(self.shell, report)

    def close(self) -> None:
        self.record(None)
        self.end(None)
        self.resources.close()
        shipper.stop()
        self._hooks.remove()
        if self._iopub:
            self._iopub.close()
