"""Answer the routes' questions about kernels, from their flight records.

Everything here may read the disk, so it runs in a thread and not on the server's loop.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from nbguard.logs.fold import RepeatFolder
from nbguard.model import codec
from nbguard.model.kernel import KernelStatus
from nbguard.model.report import Report
from nbguard.outside import inspection
from nbguard.outside.postmortem import without_record
from nbguard.outside.status_reader import StatusReader
from nbguard.probes import pyspy
from nbguard.record import layout, mailbox, reading
from nbguard.record.files import read_json
from nbguard.record.mailbox import Reply
from nbguard.record.place import default_root
from nbguard.record.reading import Record
from nbguard.server import accounts, details
from nbguard.server.accounts import Account
from nbguard.server.kernel_processes import Managed
from nbguard.views import markdown, text

_OUTPUT_BYTES = 16 * 1024


class _Found(NamedTuple):
    """A kernel's status, and the record that it was read from, if there is one."""

    status: KernelStatus
    folder: Path | None


class KernelService:
    def __init__(self) -> None:
        self._reader = StatusReader()
        self._lock = threading.Lock()
        self._owners: dict[Path, tuple[str, float]] = {}  # each record's kernel id, and when it was made
        self._deaths: dict[Path, KernelStatus | None] = {}  # records of ended processes; None for a restart

    def statuses(self, kernels: Iterable[Managed]) -> list[KernelStatus]:
        with self._lock:
            self._index()
            return [self._status(kernel).status for kernel in kernels]

    def _find(self, kernel: Managed) -> _Found:
        with self._lock:
            self._index()
            return self._status(kernel)

    def _index(self) -> None:
        """Note which records exist, and whose they are."""
        owners = {}
        for folder in reading.folders(default_root()):
            if folder in self._owners:
                owners[folder] = self._owners[folder]
            else:
                with contextlib.suppress(OSError):
                    owners[folder] = _kernel_id(folder), (folder / layout.OWNER).stat().st_mtime
        self._owners = owners
        self._deaths = {folder: status for folder, status in self._deaths.items() if folder in owners}

    def _records_of(self, kernel: Managed) -> list[tuple[float, Path]]:
        """Return the time and folder of each record that this kernel has made, oldest first."""
        return sorted(
            (at, folder)
            for folder, (kernel_id, at) in self._owners.items()
            if kernel_id == kernel.id or (not kernel_id and folder.name.startswith(f"{kernel.pid}-"))
        )

    def _status(self, kernel: Managed) -> _Found:
        """Return the status of the present process, or the last one's death until the new one is used."""
        records = self._records_of(kernel)
        ended = kernel.last_exit
        since = max(kernel.born - 1, ended.at if ended else 0)
        # A process may have begun and died within that second's margin.
        fresh = (folder for at, folder in reversed(records) if at >= since and not self._deaths.get(folder))
        folder = next(fresh, None)
        if not ended:
            self._dismiss(older for at, older in records if at < since)
        status = self._reader.look(folder) if folder else None
        death = self._death(kernel)
        if status is None and death and ended and not ended.left_behind:
            status, folder = death
        if status is None:
            status = KernelStatus(kernel.pid, "not-guarded" if kernel.pid else "remote", idle=True)
        idle = status.idle and not kernel.busy_for
        death_run = death.status.run if death else ""
        return _Found(replace(status, kernel_id=kernel.id, idle=idle, death=death_run), folder)

    def _death(self, kernel: Managed) -> _Found | None:
        """Return the report on the death of the kernel's last process, if that died unexpectedly."""
        if (ended := kernel.last_exit) is None:
            return None
        made = reversed(self._records_of(kernel))
        folder = next((folder for at, folder in made if ended.born - 1 <= at < ended.at), None)
        if folder and folder not in self._deaths:
            self._deaths[folder] = self._reader.look(folder, ended.code, unasked=True)
        status = self._deaths[folder] if folder else None
        if status is None or status.state != "died":
            run = f"{ended.pid}-exit"
            report = replace(without_record(ended.pid, ended.code, ended.oom_kills), run=run)
            status = KernelStatus(ended.pid, "died", run=run, report=report)
        age = round(time.time() - ended.at, 1)
        return _Found(replace(status, age=age, cell_id=status.cell_id or ended.cell_id), folder)

    def account(self, kernels: Iterable[Managed], run: str, shown: Report | None) -> Account:
        """Find out what has become of a run, which may be an earlier server's.

        `shown` is the report that its cell shows now.
        """
        with self._lock:
            self._index()
            for kernel in kernels:
                death = self._death(kernel)
                if death and death.status.run == run and kernel.last_exit:
                    return accounts.of_status(death.status, death.folder, kernel.last_exit.source)
            folder = default_root() / run.rpartition(".")[0]
            if folder not in self._owners:
                return accounts.unknown(shown)
            status = self._reader.look(folder)
            if status and status.run == run and status.state != "not-guarded":
                return accounts.of_status(status, folder)
            return accounts.of_outcome(folder, run) or accounts.unknown(shown)

    def _dismiss(self, folders: Iterable[Path]) -> None:
        """Mark the records of processes that the user has restarted, so that none is shown as a crash."""
        for folder in folders:
            if folder not in self._deaths:
                self._deaths[folder] = None
                with contextlib.suppress(OSError, ValueError):
                    if not (record := Record(folder)).alive(time.time()):
                        record.mark_seen()

    def detail(self, kernel: Managed) -> dict[str, Any]:
        status, folder = self._find(kernel)
        with self._lock:
            death = self._death(kernel)
        output = ""
        if folder:
            with contextlib.suppress(OSError, ValueError):
                folded = RepeatFolder()
                stderr, _ = Record(folder).stderr(most=_OUTPUT_BYTES)
                output = folded.feed(stderr, now=0) + folded.finish(now=0)
        return details.to_json(status, output, death.status if death else None)

    def command(self, kernel: Managed, name: str, run: str) -> Reply:
        status, folder = self._find(kernel)
        if folder is None or status.run != run or status.state in ("not-guarded", "died", "unreadable"):
            return Reply(text="That cell has already ended.")
        number = int(run.rpartition(".")[2])
        try:
            reply = mailbox.send(folder, number, name)
        except (OSError, codec.FormatError) as error:
            return Reply(acknowledged=False, text=f"The kernel's mailbox cannot be used: {error}")
        if not reply.acknowledged and name == "stacks":
            with contextlib.suppress(pyspy.Unavailable):
                _, evidence = inspection.inspect(status.pid, seconds=0.1)
                return Reply(done=True, text=text.stacks(evidence))
        return reply if reply.text else replace(reply, text="The kernel does not answer.")

    def inspect(self, kernel: Managed, notebook: Path | None) -> dict[str, Any]:
        """Diagnose a kernel from its stacks. Raise `pyspy.Unavailable` if they cannot be read."""
        if not kernel.pid:
            raise pyspy.Unavailable(
                "This kernel runs on another machine, so its stacks cannot be read from here."
            )
        pid = _interpreter(kernel.pid)
        if idle := inspection.idle_report(pid):
            return {"idle": True, "report": idle.to_json(), "stacks": "", "markdown": ""}
        report, evidence = inspection.inspect(pid, notebook)
        return {
            "idle": False,
            "report": report.to_json(),
            "stacks": text.stacks(evidence),
            "markdown": markdown.render(report),
        }

    def mark_seen(self, kernel: Managed) -> None:
        """Note that the death is shown in its cell, so that the next `%load_ext` does not show it again."""
        with self._lock:
            self._index()
            status, folder = self._death(kernel) or self._status(kernel)
        if folder and status.state == "died":
            with contextlib.suppress(OSError, ValueError):
                Record(folder).mark_seen()


def _kernel_id(folder: Path) -> str:
    """Read only the record's kernel id, so that a newer or damaged record still finds its kernel."""
    with contextlib.suppress(ValueError):
        return str((read_json(folder / layout.OWNER) or {}).get("kernel_id", ""))
    return ""


def _interpreter(pid: int) -> int:
    """Return the pid of the kernel's Python.

    The server's child may be only a launcher: `conda run`, or a virtual environment's on Windows.
    """
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        while process.num_threads() < 4:  # a kernel has more
            children = process.children()
            if len(children) != 1:
                break
            process = children[0]
        return process.pid
    return pid
