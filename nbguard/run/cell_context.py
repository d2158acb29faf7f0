"""What a guard is told of the place where it runs. A script needs only the defaults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from nbguard.hooks.installer import Installer
from nbguard.model.report import Headline, Report
from nbguard.model.usage import OutputUnit
from nbguard.probes.cell_text import KnownCells, StoredCells
from nbguard.record.flight import Cell


class Surface(Protocol):
    """Where a guard's output goes. Both methods are called from the watchdog's thread too."""

    always: bool  # the guard was asked for by name, and reports even a run with no loader and no finding

    def show(self, report: Report) -> None: ...

    def print_hidden(self, text: str) -> None: ...


@dataclass
class Traffic:
    """Counts what a cell has sent to its page."""

    sent: Counter[OutputUnit] = field(default_factory=Counter)
    on_page: Counter[OutputUnit] = field(default_factory=Counter)  # since the cell last cleared its output


@runtime_checkable
class Page(Protocol):
    """A surface in a notebook's page, which also shows the cell's own output."""

    traffic: Traffic

    def watch_senders(self, hooks: Installer, note: Callable[[], None]) -> None:
        """Until `hooks` are removed, call `note` in each thread that starts a message on its way."""

    def last_lines(self, wait: bool) -> tuple[str, ...]:
        """Return the last lines that the cell has printed. With `wait`, those on their way count too."""


@dataclass(frozen=True)
class CellContext:
    namespace: dict[str, Any]
    cell: str = ""  # its source, without the %%guarded_train line
    whole_cell: str = ""  # its source, as the user wrote it
    cell_id: str = ""
    kernel: str = ""  # tells this kernel from the next, to a button
    rerun_of: Headline | None = None  # the finding whose button has run the cell again
    known_cells: KnownCells = field(default_factory=StoredCells)
    # Returns the cells that a stack could point into. Its argument says which files are saved already.
    cells: Callable[[Callable[[str], bool]], Iterable[Cell]] = field(default=lambda saved: ())
    leaving: Callable[[], bool] = field(default=lambda: False)  # whether the kernel is shutting down
    in_vs_code: Callable[[], bool] = field(default=lambda: False)
    program: str | None = None  # set in a process that another guard's cell has started
    one_block: bool = False  # only a `with` block is guarded, and the script may go on after it
    plain: bool = False  # the cell has no guard, so it is only recorded
    name: str = ""  # of the notebook or the script
    folder: Path = Path()  # that the notebook or the script is in
    plan: Callable[[], Any] = field(default=lambda: None)  # of the cell's loops, if they have been rewritten
    earlier_cells: Callable[[], list[str]] = field(default=list)  # their code, in the order in which they ran
    execution: object = None  # tells one run of a cell from the next
    system_root: Path = Path("/")
