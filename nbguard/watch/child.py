"""The guard of a rank or a script that a guarded cell has started. It lasts as long as the process."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbguard.model import codec
from nbguard.model.report import Report
from nbguard.record import layout
from nbguard.record.reading import Record
from nbguard.watch import current
from nbguard.watch.guard import Guard
from nbguard.watch.options import Options
from nbguard.watch.setting import Setting
from nbguard.watch.station import Station


class _Silent:
    """The cell's guard reads this one's record, and does the talking."""

    wants_report = True

    def show(self, report: Report) -> None: ...

    def print_hidden(self, text: str) -> None: ...


def guard_this_process(folder: str, cell_label: Callable[[str], str] | None) -> None:
    parent = Record(Path(folder))
    if current.guard or not parent.running or threading.current_thread() is not threading.main_thread():
        return
    program = "" if cell_label else os.path.basename(sys.argv[0])
    setting = Setting(
        vars(sys.modules["__main__"]), cell_label=cell_label or (lambda file: ""), program=program
    )
    station = Station(within=Path(folder, layout.RANKS))
    guard = Guard(codec.decode(Options, parent.options), setting, station, _Silent())
    guard.start()
    pid, stock_exit, stock_hook = os.getpid(), sys.exit, sys.excepthook
    handled: list[BaseException | None] = [None]

    def finish(error: BaseException | None = None) -> None:
        if os.getpid() == pid:
            error = error or sys.exc_info()[1]
            guard.finish(
                handled.pop() if handled and (error is None or isinstance(error, SystemExit)) else error
            )

    def exit(status: Any = None) -> Any:
        # torch's launcher catches the error, and then exits from inside its handler.
        handled[:] = [sys.exc_info()[1] if status else None]
        stock_exit(status)

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        stock_hook(kind, error, traceback)
        finish(error)

    sys.exit, sys.excepthook = exit, excepthook
    atexit.register(finish)
    multiprocessing.util.Finalize(None, finish, exitpriority=100)  # a forked child runs no atexit
