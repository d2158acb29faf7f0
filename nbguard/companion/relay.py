"""The kernel's side of the stderr relay. `nbguard.companion.main` has the picture."""

from __future__ import annotations

import codecs
import contextlib
import importlib.machinery
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from nbguard.companion import main
from nbguard.companion.kernel_stderr import KernelStderr, identity
from nbguard.record import layout
from nbguard.record.ring import RingFile

_LAUNCH = "import sys; sys.path += sys.argv[3:]; "
_LAUNCH += "from nbguard.companion.main import main; main(*sys.argv[1:3])"
_END_S = 2.0  # the longest that a cell waits for the companion
_FLUSH_S = 0.05  # the same for a cell with no guard, whose text arrives later if not by then
_PAUSE_S, _LASTING_S, _TRIES = 0.2, 10.0, 4  # before a companion is replaced; and when to give that up
_MOST_READ = 128 * 1024  # bytes a tick; of a flood, only the newest are looked at


class StderrRelay:
    """One for each kernel. Descriptor 2 is changed only from `begin` or `overhear` to `end`."""

    def __init__(self, ring: RingFile, stderr: KernelStderr | None) -> None:
        """With no `stderr`, it is in plain sight already, and is left alone."""
        self._ring, self._stderr = ring, stderr
        # The kernel keeps the reading end too, so no writer gets SIGPIPE if the companion dies.
        self._source, self.pipe = os.pipe()
        # A copy of the user's own redirect would keep that file or pipe open after they have closed it.
        terminal = stderr.terminal if stderr else 2
        self._terminal = os.dup(terminal) if self.captures or not stderr or terminal != 2 else _nowhere()
        self._former = os.dup(2 if self.captures else self._terminal)
        self._leads_back, self._flushes = self.captures, 0
        self._saved: int | None = None
        self._guards, self._open = 0, False
        self._cursor: int | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.skipped = 0  # bytes of this guard's that came too fast to read
        self.replaced = self._failures = 0  # companions that died; and early deaths in a row
        self._closed, self._restoring = threading.Event(), False
        self.companion, self.has_companion = self._launch(), True
        self._standby = threading.Thread(target=self._stand_by, name="nbguard-standby", daemon=True)
        self._standby.start()

    @property
    def captures(self) -> bool:
        """Not while the user has sent descriptor 2 somewhere of their own."""
        return self._stderr is not None and identity(2) in (self._stderr.usual, identity(self.pipe))

    def _launch(self) -> subprocess.Popen[bytes] | None:
        package_root = str(Path(__file__).parents[2])
        binding = importlib.machinery.PathFinder.find_spec("pynvml")
        folders = [package_root, *([str(Path(binding.origin).parent)] if binding and binding.origin else [])]
        # On Windows a virtual environment's python.exe is only a launcher for this one.
        python = (
            getattr(sys, "_base_executable", sys.executable) if sys.platform == "win32" else sys.executable
        )
        try:
            return subprocess.Popen(
                [python, "-I", "-S", "-c", _LAUNCH, self._ring.path, str(os.getpid()), *folders],
                stdin=self._source,
                stdout=self._former,
                stderr=self._terminal,
                cwd=package_root,
                start_new_session=True,  # Jupyter interrupts and kills the kernel's whole group
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError:
            return None

    def _stand_by(self) -> None:
        while self.companion:
            began = time.monotonic()
            _keep_running(self.companion)
            self._failures = (self._failures + 1) * (time.monotonic() - began < _LASTING_S)
            asked, self._restoring = self._restoring, False
            # The pause lets a kernel that is shutting down, and ends its children, see that it has none.
            if self._closed.wait(_PAUSE_S) or self._failures >= _TRIES:
                break
            with contextlib.suppress(OSError):
                self._ring.restore()
            self.companion = self._launch()
            self.replaced += bool(self.companion) and not asked
        self.has_companion = False
        terminal, former = main.sink(self._terminal), main.sink(self._former)
        with contextlib.suppress(OSError):
            main.Pump(self._source, self._ring, terminal, former).run()
        for descriptor in (self._source, self._terminal, self._former):
            os.close(descriptor)

    def restore(self) -> None:
        """The record's files are new, so the companion must make way for one that opens them."""
        self._restoring = True
        if self.has_companion:
            os.write(self.pipe, main.QUIT)

    def begin(self) -> None:
        self._open = True
        self._guards = self._ring.words[layout.BEGUN] + 1
        self._cursor, self.skipped = None, 0
        os.write(self.pipe, main.BEGIN)
        self._divert()
        if self._guards == 1:  # a cell can die sooner than a companion can start, and then has no witness
            self._await(layout.BEGUN, self._guards)

    def overhear(self) -> int:
        """Until `end`, text goes through the ring to where it went before. Gives the ring's cursor."""
        if not self._flushes:
            self.flush(_END_S)
        if self._leads_back:
            self._divert()
        return self._ring.written

    def flush(self, patience: float = _FLUSH_S) -> None:
        self._flushes = self._ring.words[layout.PASSED_ON] + 1
        os.write(self.pipe, main.FLUSH)
        self._await(layout.PASSED_ON, self._flushes, patience)

    def _divert(self) -> None:
        if self.captures:
            self._saved = os.dup(2)
            _point_console_at(self._terminal)
            os.dup2(self.pipe, 2)

    def read(self) -> str:
        words = self._ring.words
        if self._cursor is None:
            if words[layout.BEGUN] < self._guards:
                return ""
            self._cursor = words[layout.BEGIN_AT]
        if self._cursor == self._ring.written:
            return ""
        data, end = self._ring.read(max(self._cursor, self._ring.written - _MOST_READ))
        self.skipped += end - self._cursor - len(data)
        self._cursor = end
        if words[layout.ENDED] >= self._guards:  # what follows has taken the other route
            data = data[: max(0, len(data) - (end - words[layout.END_AT]))]
        return self._decoder.decode(data)

    def end(self) -> None:
        """Restore descriptor 2."""
        saved, self._saved = self._saved, None
        if saved is not None:
            if identity(2) == identity(self.pipe):  # else the cell has had its own plans for it
                os.dup2(saved, 2)
            os.close(saved)
            _point_console_at(2)
        if self._open:
            self._open = False
            os.write(self.pipe, main.END)

    def catch_up(self) -> None:
        """After this, `read` has everything that was written before `end`."""
        self._await(layout.ENDED, self._guards)

    def _await(self, word: int, count: int, patience: float = _END_S) -> None:
        deadline = time.monotonic() + patience
        while self._ring.words[word] < count and time.monotonic() < deadline:
            time.sleep(0.00005)

    def close(self) -> None:
        """End the companion. The standby thread serves any worker that still holds the pipe."""
        self.end()
        self._closed.set()
        if self.companion and self.companion.poll() is None:
            os.write(self.pipe, main.QUIT)
        os.close(self.pipe)
        self._standby.join(0.5)


def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def _keep_running(process: subprocess.Popen[bytes]) -> None:
    """Until it ends. While it is suspended the pipe fills, and then every write to stderr blocks."""
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            psutil.Process(process.pid).resume()
        with contextlib.suppress(ChildProcessError, subprocess.TimeoutExpired):
            if sys.platform == "linux":
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            else:
                process.wait(1)


def _point_console_at(descriptor: int) -> None:
    """On Windows, a stream that was opened on a console fails once its descriptor is a pipe."""
    buffer = getattr(sys.__stderr__, "buffer", None)
    raw: Any = getattr(buffer, "raw", buffer)  # under PYTHONUNBUFFERED there is nothing between
    if type(raw).__name__ == "_WindowsConsoleIO":
        with contextlib.suppress(OSError, ValueError):
            raw.__init__(descriptor, "w", closefd=False)
