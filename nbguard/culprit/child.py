"""Run a scan in a process that is killed afterwards, so that no sample is ever fetched in the kernel."""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import stat
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from typing import IO

from nbguard.culprit.scan import Job, Scanned, scan

FORK_DEADLINE_S, SPAWN_DEADLINE_S = 10.0, 40.0
_MOST_SENT = 2 * 2**30  # bytes of a pickled dataset
_LAUNCH = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import nbguard.culprit.child as "
    "c; c.main()"
)


class Unfinished(Exception):
    """Its message says why, as the end of a sentence."""


def scanned(job: Job) -> Generator[Scanned]:
    """Results as they come. Closing the iterator ends the child."""
    forks = sys.platform == "linux"
    seconds = FORK_DEADLINE_S if forks else SPAWN_DEADLINE_S
    deadline = time.monotonic() + seconds
    results: queue.SimpleQueue[object] = queue.SimpleQueue()
    with (_forked if forks else _spawned)(job) as pipe:
        threading.Thread(target=_receive, args=(pipe, results), name="nbguard-culprit", daemon=True).start()
        while True:
            try:
                result = results.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                raise Unfinished(f"reading the samples again took over {seconds:.0f} s") from None
            if not isinstance(result, Scanned):
                break
            yield result
    if result:
        raise Unfinished(result)


def _receive(pipe: IO[bytes], results: queue.SimpleQueue[object]) -> None:
    with pipe, contextlib.suppress(Exception):
        while True:
            results.put(pickle.load(pipe))
    results.put("reading the samples again crashed the process that did it")


def _serve(job: Job, descriptor: int) -> None:
    sys.stdout = sys.stderr = silence = open(os.devnull, "w")  # noqa: SIM115
    for standard in (1, 2):
        os.dup2(silence.fileno(), standard)
    with open(descriptor, "wb") as pipe:
        try:
            for result in scan(job):
                pipe.write(pickle.dumps(result))
                pipe.flush()
            pickle.dump("", pipe)
        except BaseException as error:
            pickle.dump(f"reading the samples again raised {type(error).__name__}: {error}"[:300], pipe)


@contextlib.contextmanager
def _forked(job: Job) -> Iterator[IO[bytes]]:
    if sys.platform == "win32":
        raise NotImplementedError
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the deadline is for
        pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            _unshare_files()
            _serve(job, writing)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        yield os.fdopen(reading, "rb")  # the thread that reads it closes it
    finally:
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def _unshare_files() -> None:
    """Fork shares each open file's position, and moving one would corrupt the kernel's next read."""
    if sys.platform != "linux":
        return
    import fcntl

    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                written = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
                own = os.open(os.devnull if written else f"/proc/self/fd/{descriptor}", os.O_WRONLY * written)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


class _Capped(bytearray):
    def write(self, data: bytes) -> None:
        if len(self) + memoryview(data).nbytes > _MOST_SENT:
            raise MemoryError("it is over 2 GiB")
        self.extend(data)


@contextlib.contextmanager
def _spawned(job: Job) -> Iterator[IO[bytes]]:
    """Not through multiprocessing, which would run the user's main script again."""
    import cloudpickle

    payload = _Capped(pickle.dumps(sys.path))
    try:
        cloudpickle.dump(job, payload)
    except Exception as error:
        raise Unfinished(f"the dataset cannot be copied to another process ({error})") from None
    child = subprocess.Popen(
        [sys.executable, "-c", _LAUNCH],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )

    def send() -> None:
        with contextlib.suppress(OSError), child.stdin or contextlib.nullcontext() as pipe:
            if pipe:
                pipe.write(payload)

    threading.Thread(target=send, name="nbguard-culprit", daemon=True).start()
    try:
        assert child.stdout
        yield child.stdout
    finally:
        child.kill()
        child.wait()


def main() -> None:
    descriptor = os.dup(1)
    os.dup2(2, 1)  # importing the dataset's module may print
    _serve(pickle.load(sys.stdin.buffer), descriptor)
    os._exit(0)
