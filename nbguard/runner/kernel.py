"""One kernel of a run: its process, and what its flight record tells from outside."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from jupyter_client.manager import AsyncKernelManager

from nbguard.log import logger, optional
from nbguard.model.report import Report
from nbguard.outside import postmortem
from nbguard.outside.status_reader import StatusReader
from nbguard.record import layout, mailbox, reading
from nbguard.record.place import default_root
from nbguard.record.reading import Record
from nbguard.record.ring import RingFile
from nbguard.runner.family import Family
from nbguard.runner.files import Source
from nbguard.runner.outcome import BadUsage

_DEFAULT = "python3"
_LAST_PIECES = 8  # of what the process itself prints
_PIECE_BYTES = 2048
_WITNESS_S = 2.0  # for the companion to write down a death
_Channel: Any = AsyncKernelClient.class_traits()["iopub_channel_class"].default_value


class _FairChannel(_Channel):  # type: ignore[misc]
    """Lets the other tasks run before each message. Otherwise a flood of output would keep out the limits."""

    async def get_msg(self, timeout: float | None = None) -> Any:
        await asyncio.sleep(0)
        return await super().get_msg(timeout)


def kernel_name(source: Source) -> str:
    """Return the name of the notebook's kernel. Refuse one that is not installed, or is not for Python."""
    name = str(source.notebook.metadata.get("kernelspec", {}).get("name") or _DEFAULT)
    specs = KernelSpecManager(log=logger)
    try:
        language = specs.get_kernel_spec(name).language
    except NoSuchKernel:
        installed = ", ".join(sorted(specs.find_kernel_specs())) or "none"
        raise BadUsage(
            f"The notebook's kernel {name!r} is not installed here. These are: {installed}. Choose one of "
            "them in Jupyter and save the notebook, or add the kernel with: python -m ipykernel install "
            "--user --name NAME"
        ) from None
    except (OSError, ValueError) as error:
        raise BadUsage(f"The description of the kernel {name!r} cannot be read: {error}") from None
    if language and not language.lower().startswith("python"):
        raise BadUsage(f"The notebook's kernel {name!r} is for {language}, and nbguard needs Python.")
    return name


class Kernel:
    def __init__(self, name: str, notebook: Path, family: Family) -> None:
        self.name = name
        self.manager: Any = AsyncKernelManager(kernel_name=name, log=logger)
        self.client: Any = None
        self.pid = 0
        self._notebook = notebook
        self._family = family
        self._process: Any = None
        self._printed: collections.deque[bytes] = collections.deque(maxlen=_LAST_PIECES)
        self._folder: Path | None = None  # of its record
        self._reader = StatusReader()
        self._asking: threading.Thread | None = None

    async def start(self) -> None:
        """Start it as JupyterLab does, in the notebook's folder and with the notebook's name."""
        variables = os.environ | self._family.variables | {"JPY_SESSION_NAME": str(self._notebook)}
        source, sink = os.pipe()
        threading.Thread(target=self._drain, args=[source], daemon=True).start()
        try:
            await self.manager.start_kernel(
                cwd=str(self._notebook.parent),
                env=variables,
                stdout=sink,
                stderr=sink,
                extra_arguments=["--HistoryManager.hist_file=:memory:"] if self._is_ipykernel() else [],
            )
        except OSError as error:
            raise BadUsage(f"The notebook's kernel {self.name!r} cannot be started: {error}") from None
        finally:
            os.close(sink)
        self._process = getattr(self.manager.provisioner, "process", None)
        if self._process:
            self.pid = self._process.pid
            self._family.add(self.pid)
        self.client = self.manager.client(iopub_channel_class=_FairChannel)
        self.client.start_channels()
        self.client.allow_stdin = False  # only now, since starting the channels turns it on

    def _is_ipykernel(self) -> bool:
        return "ipykernel_launcher" in self.manager.kernel_spec.argv

    def _drain(self, source: int) -> None:
        with contextlib.suppress(OSError), open(source, "rb", buffering=0) as pipe:
            while piece := pipe.read(_PIECE_BYTES):
                self._printed.append(piece)

    @property
    def last_words(self) -> str:
        lines = b"".join(self._printed.copy()).decode("utf-8", "replace").strip().splitlines()
        return "\n".join(lines[-_LAST_PIECES:])

    @property
    def exit_code(self) -> int | None:
        code: int | None = self._process.poll() if self._process else None
        return code

    def record(self) -> Record | None:
        """Return its flight record, if it has one now. Reloading nbguard makes a new one."""
        if self._folder:
            with contextlib.suppress(OSError, ValueError):
                return Record(self._folder)
        kernel_id = Path(self.manager.connection_file).stem.removeprefix("kernel-")
        for folder in reading.folders(default_root()):
            with contextlib.suppress(OSError, ValueError):
                record = Record(folder)
                if record.owner.kernel_id == kernel_id and record.owner.here:
                    self._folder = folder
                    return record
        return None

    def options(self) -> dict[str, Any]:
        """Return the options that the latest cell's guard began with."""
        with contextlib.suppress(OSError, ValueError):
            if record := self.record():
                return record.options
        return {}

    def look(self) -> tuple[Report | None, float]:
        """Return the report on its latest guard, even if it is frozen, and how long it has been silent."""
        with optional("Reading the kernel's record"):
            if record := self.record():
                self._note_companion(record)
                status = self._reader.look(record.folder)
                if status and status.state != "died":
                    return status.report, status.age
        return None, 0.0

    def _note_companion(self, record: Record) -> None:
        with contextlib.suppress(OSError, ValueError):
            ring = RingFile(str(record.folder / layout.STDERR), writable=False)
            with contextlib.closing(ring):
                if pid := ring.words[layout.COMPANION]:
                    self._family.note_companion(pid)

    def follow_children(self) -> None:
        self._family.follow()

    def ask(self, command: str) -> None:
        """Send a command to its running guard, without waiting for the answer."""
        record = self.record()
        if record and not (self._asking and self._asking.is_alive()):
            self._asking = threading.Thread(target=_send, args=[record, command], daemon=True)
            self._asking.start()

    async def interrupt(self) -> None:
        with contextlib.suppress(RuntimeError, OSError):  # it has gone
            await self.manager.interrupt_kernel()

    async def kill(self) -> None:
        with contextlib.suppress(RuntimeError, OSError):
            await self.manager.signal_kernel(signal.SIGTERM if sys.platform == "win32" else signal.SIGKILL)

    def post_mortem(self) -> Report:
        """Return the report on its death, and keep the next kernel from showing that again."""
        with optional("Explaining the kernel's death"):
            deadline = time.monotonic() + _WITNESS_S
            while (record := self.record()) and not record.end and time.monotonic() < deadline:
                time.sleep(0.05)
            if record:
                record.mark_seen()
                if report := postmortem.post_mortem(record, self.exit_code, unasked=True):
                    return report
        return postmortem.without_record(self.pid, self.exit_code, None)

    async def close(self, patience_s: float) -> None:
        """End it, and all that it has started. It has so long to end by itself."""
        self.manager.shutdown_wait_time = patience_s
        self._family.follow()
        if record := self.record():
            self._note_companion(record)
            record.mark_seen()
        try:
            if self.manager.has_kernel:
                with optional("Shutting the kernel down"):
                    await self.manager.shutdown_kernel(now=not patience_s)
        finally:
            if self.client:
                self.client.stop_channels()
            self.manager.cleanup_connection_file()
            self._family.end_workers()


def _send(record: Record, command: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        if record.running:
            mailbox.send(record.folder, record.counters[layout.RUN], command)
