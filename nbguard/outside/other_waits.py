"""Waits outside a DataLoader, as far as they can be seen from another process."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from dataclasses import replace
from typing import Any

import psutil

from nbguard.model.children import ChildWorker, GroupKind, Script, WorkerGroup
from nbguard.model.code import Frames, own_frame
from nbguard.model.codec import FormatError
from nbguard.model.evidence import Evidence
from nbguard.model.process import Death, Process
from nbguard.model.waits import LockWait, SocketWait, Whereabouts
from nbguard.patterns import waits
from nbguard.probes import sockets, threads
from nbguard.probes.lock_files import LockProbe
from nbguard.record import reading
from nbguard.record.place import default_root

_FRESH_S = 2.0


def own_account(pid: int, evidence: Evidence) -> Evidence:
    """A kernel that has loaded nbguard has been watching the cell from within, and for longer."""
    for folder in reading.folders(default_root()):
        with contextlib.suppress(FormatError), reading.explained(folder):
            record = reading.Record(folder) if folder.name.startswith(f"{pid}-") else None
            if (
                record
                and record.in_a_cell
                and time.time() - record.heartbeat < _FRESH_S
                and (own := record.evidence).where
            ):
                kernel = own.kernel if own.kernel.threads and not evidence.loaders else evidence.kernel
                kernel = kernel if kernel.threads else own.where.subject
                return replace(
                    evidence,
                    kernel=kernel,
                    cell=own.cell,
                    where=own.where,
                    lock=own.lock,
                    socket=own.socket,
                    script=own.script,
                    worker_groups=own.worker_groups,
                )
    return evidence


def with_other_waits(
    evidence: Evidence, before: Process, helping: list[Process], variables: dict[str, Any]
) -> Evidence:
    """`before` is the kernel as it was when the look began, and `helping` has multiprocessing's children."""
    kernel = evidence.kernel
    seconds = evidence.glimpse
    frames = kernel.threads[0].frames
    earlier = before.threads[0].frames
    own = own_frame(frames)
    stayed = own is not None and any((f.file, f.line) == (own.file, own.line) for f in earlier)
    cell = replace(kernel, threads=kernel.threads[:1])
    evidence = replace(evidence, where=Whereabouts(cell, seconds, seconds if stayed else 0))
    busy = [each for each in helping if not _is_idle(each)]
    evidence = replace(evidence, kernel=replace(kernel, children=(*kernel.children, *busy)))
    if not stayed:
        return evidence
    return replace(
        evidence,
        worker_groups=_groups(kernel, helping, seconds),
        script=_script(kernel, seconds),
        lock=_lock(kernel, variables, seconds),
        socket=_socket(kernel, seconds),
    )


def _beneath(frames: Frames, *parts: str) -> bool:
    users = [at for at, frame in enumerate(frames) if frame.origin == "user"]
    return any(frame.within(*parts) for frame in frames[users[-1] if users else 0 :])


def _is_idle(member: Process) -> bool:
    """It is a pool's worker, at its queue of tasks."""
    functions = [frame.function for frame in member.threads[0].frames]
    return any(
        pair
        in (
            ("worker", "get"),
            ("worker", "get_task"),
            ("_process_worker", "get"),
            ("_process_worker", "get_task"),
        )
        for pair in itertools.pairwise(functions)
    )


def _groups(kernel: Process, helping: list[Process], seconds: float) -> tuple[WorkerGroup, ...]:
    subject = kernel.threads[0]
    kinds: tuple[tuple[GroupKind, tuple[str, ...]], ...] = (
        ("pool", ("/multiprocessing/pool.py", "/multiprocess/pool.py", "/datasets/utils/py_utils.py")),
        ("executor", ("/concurrent/futures/", "/joblib/parallel.py")),
        ("process", ("/multiprocessing/process.py",)),
    )
    kind = next((kind for kind, files in kinds if _beneath(subject.frames, *files)), None)
    if kind is None or not helping:
        return ()
    workers = tuple(ChildWorker(f"Process {p.pid}", p, "loading") for p in helping if not _is_idle(p))
    lost = kind == "pool" and not workers and all(p.still_for >= seconds for p in (kernel, *helping))
    lost = lost and waits.is_blocked(kernel)
    workers = (ChildWorker("A worker", Process(0), "loading", death=Death(None)),) if lost else workers
    return (WorkerGroup(kind, "", workers, subject.frames, seconds, endless=lost, only_job=True, quiet=lost),)


def _script(kernel: Process, seconds: float) -> Script | None:
    frames = kernel.threads[0].frames
    asking = [p for p in kernel.children for thread in p.threads if threads.reads_a_terminal(p.pid, thread)]
    if not (kernel.children and _beneath(frames, "/IPython/utils/_process_", "/subprocess.py")):
        return None
    with contextlib.suppress(psutil.Error):
        first, *rest = psutil.Process((asking or kernel.children)[0].pid).cmdline()
        command = " ".join([os.path.basename(first), *rest])[:160]
        return Script(command, kernel.children, frames, asking[0].pid if asking else 0, seconds=seconds)
    return None


def _lock(kernel: Process, variables: dict[str, Any], seconds: float) -> LockWait | None:
    frames = kernel.threads[0].frames
    baton = _beneath(frames, "/file_baton.py") and "build_directory" in variables
    path = os.path.join(variables["build_directory"], "lock") if baton else variables.get("lock_filename")
    with contextlib.suppress(psutil.Error):
        if path:
            probe = LockProbe(os.path.join(psutil.Process(kernel.pid).cwd(), path), baton, kernel.pid)
            if (lock := probe.observe(0, seconds)) and lock.holder:
                for at in range(1, 5):  # the holder needs a look of its own
                    time.sleep(seconds / 4)
                    lock = probe.observe(seconds * at / 4, seconds)
            return lock and replace(lock, frames=frames)
    return None


def _socket(kernel: Process, seconds: float) -> SocketWait | None:
    frames = kernel.threads[0].frames
    reading_one = bool(frames) and frames[-1].within("/socket.py", "/ssl.py", "/httpcore")
    found = (
        sockets.outgoing(kernel.pid, unless_serving=False)
        if reading_one and kernel.still_for >= seconds
        else []
    )
    peers = " or ".join(dict.fromkeys(each.peer for each in found[:3]))
    return SocketWait(peers, seconds, frames) if peers else None
