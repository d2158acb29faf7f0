"""Run a job in a process that is killed afterwards, so that no sample is ever fetched in the kernel."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import queue
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import psutil

from nbguard.culprit import isolation
from nbguard.culprit.samples import Unreadable
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.loader.recent import Source

FORK_DEADLINE_S = 10.0
SPAWN_DEADLINE_S = 40.0
_MOST_SENT = 2 * 2**30  # bytes of a pickled dataset
_LAUNCH = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import nbguard.culprit.child as "
    "c; c.main()"
)
_CANCELLED = "you interrupted the search"

Job = Callable[[], Iterator[Any]]  # it gives anything but text


def run(
    job: Job, source: Source, cancelled: Callable[[], bool], enough_s: float | None = None
) -> tuple[list[Any], str]:
    """Its results, and why there are no more, if it did not finish. `enough_s` counts from the first."""
    forks = sys.platform == "linux"
    seconds = FORK_DEADLINE_S if forks else SPAWN_DEADLINE_S
    deadline = time.monotonic() + seconds
    results: list[Any] = []
    inbox = queue.Queue[object]()  # a SimpleQueue waits for ever if a signal's handler outlasts its timeout
    try:
        with _forked(job, source) if forks else _spawned(job, source, cancelled) as pipe:
            threading.Thread(target=_receive, args=(pipe, inbox), name="nbguard-culprit", daemon=True).start()
            while not cancelled() and time.monotonic() < deadline:
                with contextlib.suppress(queue.Empty):
                    if isinstance(result := inbox.get(timeout=0.05), str):
                        return results, result
                    if enough_s and not results:
                        deadline = time.monotonic() + enough_s
                    results.append(result)
    except Unreadable as reason:
        return results, str(reason)
    return results, _CANCELLED if cancelled() else f"reading the samples again took over {seconds:.0f} s"


def _receive(pipe: IO[bytes], results: queue.Queue[object]) -> None:
    with pipe, contextlib.suppress(Exception):
        while True:
            results.put(pickle.load(pipe))
    results.put("reading the samples again crashed the process that did it")


def pose_as_worker(source: Source) -> None:
    import torch
    from torch.utils.data._utils import worker

    torch.set_num_threads(1)  # a thread pool does not survive fork
    torch.set_grad_enabled(False)
    random.seed()
    if source.num_workers:
        info = worker.WorkerInfo(id=0, num_workers=source.num_workers, seed=0, dataset=source.dataset)
        install_for_good(registry.SEARCH_STATE, worker, "_worker_info", info)
        if source.init_fn:
            source.init_fn(0)


def _serve(job: Job, source: Source, descriptor: int) -> None:
    nowhere = isolation.silence_streams()
    for standard in (1, 2):
        install_for_good(registry.SEARCH_DESCRIPTORS, standard, nowhere)
    with open(descriptor, "wb") as pipe:
        try:
            pose_as_worker(source)
            for result in job():
                pipe.write(pickle.dumps(result))
                pipe.flush()
            pickle.dump("", pipe)
        except BaseException as error:
            pickle.dump(_reason(error), pipe)


def _reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.EBADF, errno.ENOTSOCK):
        return isolation.CONNECTION
    if isinstance(error, Unreadable):
        return str(error)
    return f"reading the samples again raised {type(error).__name__}: {error}".partition("\n")[0][:300]


@contextlib.contextmanager
def _forked(job: Job, source: Source) -> Iterator[IO[bytes]]:
    if sys.platform == "win32":
        raise NotImplementedError
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the deadline is for
        pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            isolation.unshare_descriptors(but=writing)
            isolation.unshare_memory()
            isolation.refuse_local_connections()
            _serve(job, source, writing)
        finally:
            os._exit(0)
    os.close(writing)
    child = None
    try:
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(pid)
        yield os.fdopen(reading, "rb")  # the thread that reads it closes it
    finally:
        # A handler of SIGCHLD may have reaped it, and its pid may be another process's by now.
        if child and child.is_running():
            _end_with_its_group(child)


def _end_with_its_group(child: psutil.Process) -> None:
    if sys.platform == "win32":
        raise NotImplementedError
    with contextlib.suppress(OSError):  # it may not have made its group yet
        os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(psutil.Error):
        child.kill()
        child.wait()


class _Capped(bytearray):
    cancelled: Callable[[], bool]

    def write(self, data: bytes) -> None:
        if self.cancelled():
            raise InterruptedError(_CANCELLED)
        if len(self) + memoryview(data).nbytes > _MOST_SENT:
            raise MemoryError("it is over 2 GiB")
        self.extend(data)


@contextlib.contextmanager
def _spawned(job: Job, source: Source, cancelled: Callable[[], bool]) -> Iterator[IO[bytes]]:
    """Not through multiprocessing, which would run the user's main script again."""
    import cloudpickle

    payload = _Capped(pickle.dumps(sys.path))
    payload.cancelled = cancelled
    try:
        cloudpickle.dump((job, source), payload)
    except Exception as error:
        raise Unreadable(f"the dataset cannot be copied to another process ({error})") from None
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
    install_for_good(registry.SEARCH_DESCRIPTORS, 1, 2)  # importing the dataset's module may print
    isolation.refuse_local_connections()
    job, source = pickle.load(sys.stdin.buffer)
    _serve(job, source, descriptor)
    os._exit(0)
