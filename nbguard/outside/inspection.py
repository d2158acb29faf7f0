"""`nbguard inspect`: diagnose a process that has no guard, from two readings of its stacks and its
workers'.

A process's subject is the thread that runs the cell, or the worker's loop. Here it is always the first.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.core.whereabouts import sentence
from nbguard.model.code import Frames, Thread, worker_frames
from nbguard.model.evidence import Evidence, Freeze, Limits, Loader, LostBatch, Wait, Worker
from nbguard.model.process import Death, Process
from nbguard.model.report import Report
from nbguard.outside import readiness
from nbguard.outside.cell_files import sources_for
from nbguard.outside.other_waits import is_idle, waits_of
from nbguard.outside.own_account import is_in_a_cell, with_own_account
from nbguard.patterns import waits
from nbguard.probes import pyspy, threads
from nbguard.probes.processes import ProcessProbe
from nbguard.probes.sources import Sources

LOOK_S = 4.0
NOTHING_RUNS = "Nothing is running. The kernel is idle, and ready for the next cell."
_MOST_CHILDREN = 32
_RETRIES = 6


@dataclass(frozen=True)
class _Sight:
    """One reading of one process's stacks."""

    process: Process
    numbers: dict[str, Any]  # a few of its subject thread's variables


def idle_report(pid: int) -> Report | None:
    """Return a report that says so if the process is a kernel that runs no cell, and else None.

    The kernel is asked only if neither its record nor its stacks show a cell.
    """
    if is_in_a_cell(pid):
        return None
    with contextlib.suppress(pyspy.Unavailable):
        if any(_has(thread.frames, "run_code") for thread in pyspy.dump(pid)):
            return None
    if not readiness.is_ready(pid):
        return None
    return Report(state="inspected", where=NOTHING_RUNS)


def inspect(pid: int, notebook: Path | None = None, seconds: float = LOOK_S) -> tuple[Report, Evidence]:
    """Watch a process for `seconds`, and return the report with its evidence.

    Raise `pyspy.Unavailable`, with the reason, if the process cannot be read.
    """
    try:
        root = psutil.Process(pid)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise pyspy.Unavailable(f"There is no process {pid}.") from None
    try:
        evidence = _watch(root, notebook, seconds)
    except pyspy.Unavailable:
        evidence = with_own_account(Evidence(limits=Limits(glimpse=seconds)), pid)
        if evidence.waits.where is None:
            raise
    else:
        evidence = with_own_account(evidence, pid)
    return Report(
        diagnose(evidence), "inspected", seconds, where=sentence(evidence.waits, evidence.gpu)
    ), evidence


def _watch(root: psutil.Process, notebook: Path | None, seconds: float) -> Evidence:
    pid = root.pid
    before = {pid: _read(pid)} | _read_children(root)
    readings, others = _measure(pid, before, seconds)
    after = {pid: _read(pid)} | _read_children(root)
    files = {f.file for sight in after.values() for thread in sight.process.threads for f in thread.frames}
    sources = sources_for(pid, files, notebook)
    sights = {
        each: _settled(sight, before.get(each), readings.get(each), sources, pid)
        for each, sight in after.items()
    }
    own = sights.pop(pid)
    kernel = replace(own.process, children=others)
    loading = [sight for sight in sights.values() if "_worker_loop" in _functions(sight.process)]
    helping = [sight.process for sight in sights.values() if sight not in loading]
    evidence = _evidence(kernel, loading, _has_dead_child(root), seconds)
    earlier = before[pid].process.threads[0].frames
    found = waits_of(kernel, earlier, helping, own.numbers, seconds)
    busy = [worker for worker in helping if not is_idle(worker)]
    return replace(evidence, kernel=replace(kernel, children=(*kernel.children, *busy)), waits=found)


def _measure(
    root: int, sights: dict[int, _Sight], seconds: float
) -> tuple[dict[int, Process], tuple[Process, ...]]:
    """Measure these processes for `seconds`. Return their last readings, and the root's other children."""
    probes = {}
    for pid, sight in sights.items():
        gil_held = any(thread.holds_gil for thread in sight.process.threads)
        probes[pid] = ProcessProbe(pid, 0.0, _ours(sight.process).__contains__, gil_held=gil_held)
    workers = [pid for pid in sights if pid != root]
    for quarter in range(5):
        if quarter:
            time.sleep(seconds / 4)
        now = seconds * quarter / 4
        # A kernel's own threads answer Jupyter all the while, so its I/O says nothing.
        readings = {pid: probe.observe(now, io=False) for pid, probe in probes.items()}
        others = probes[root].children(now, root, but=workers)
    return readings, others


def _ours(process: Process) -> set[int]:
    """Return the ids of nbguard's own threads, whose work is no sign of life."""
    return {thread.native_id for thread in process.threads if thread.name.startswith("nbguard")}


def _dump(pid: int) -> list[tuple[Thread, dict[str, Any]]]:
    """Read the stacks, and try again without local variables if that fails.

    A busy process changes under one reading in five or so, and most often under one with locals.
    """
    with contextlib.suppress(pyspy.Unavailable):
        return pyspy.dump_with_numbers(pid)
    for _ in range(_RETRIES):
        with contextlib.suppress(pyspy.Torn):
            return pyspy.dump_with_numbers(pid, locals_too=False)
    return pyspy.dump_with_numbers(pid, locals_too=False)


def _subject_first(dumped: tuple[Thread, dict[str, Any]]) -> tuple[bool, bool]:
    """Sort first the thread that runs a cell or a worker, and then the main thread."""
    thread, _ = dumped
    return not _has(thread.frames, "_worker_loop", "run_code", "_launch"), thread.name != "MainThread"


def _read(pid: int) -> _Sight:
    found = _dump(pid)
    if not found:
        raise pyspy.Unavailable(f"Process {pid} has no Python thread.")
    subject, numbers = min(found, key=_subject_first)
    others = tuple(thread for thread, _ in found if thread is not subject)
    # After fork, Python still has the parent's id for the thread that forked.
    if subject.name == "MainThread" or _has(subject.frames, "_worker_loop", "_launch"):
        subject = replace(subject, native_id=pid)
    subject = replace(subject, role="subject", frames=worker_frames(subject.frames))
    return _Sight(Process(pid, threads=(subject, *others)), numbers)


def _read_children(root: psutil.Process) -> dict[int, _Sight]:
    """Read the children that are a DataLoader's workers, or that multiprocessing has started."""
    sights = {}
    with contextlib.suppress(psutil.Error):
        for child in root.children(recursive=True)[:_MOST_CHILDREN]:
            with contextlib.suppress(pyspy.Unavailable):
                sights[child.pid] = _read(child.pid)
    entries = {"_worker_loop", "_bootstrap"}
    return {pid: sight for pid, sight in sights.items() if entries.intersection(_functions(sight.process))}


def _has_dead_child(root: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(child.status() == psutil.STATUS_ZOMBIE for child in root.children())
    return False


def _has(frames: Frames, *functions: str) -> bool:
    return any(frame.function in functions for frame in frames)


def _functions(process: Process) -> list[str]:
    return [frame.function for frame in process.threads[0].frames]


def _settled(
    sight: _Sight, before: _Sight | None, reading: Process | None, sources: Sources, root: int
) -> _Sight:
    """Join a process's two sights and its measurements. It was still only if its stack did not change."""
    process = sight.process
    same = (
        before is not None
        and before.process.threads[0].frames == process.threads[0].frames
        and before.numbers == sight.numbers
    )
    known = [replace(thread, frames=sources.frames(thread.frames)) for thread in process.threads]
    reading = reading or process
    process = replace(
        reading,
        still_for=reading.still_for if same else 0,
        threads=threads.all_threads(process.pid, known, root),
        expects_signal=threads.may_have_alarm(process.pid),
    )
    return _Sight(process, sight.numbers)


def _worker(number: int, sight: _Sight) -> Worker:
    functions = _functions(sight.process)
    sending = any(_has(thread.frames, "dumps", "_send") for thread in sight.process.threads)
    idle = functions[1:2] == ["get"] and not sending
    names = ("__getitems__.idx", "<listcomp>.idx", "fetch.idx")
    samples = tuple(sight.numbers[name] for name in names if name in sight.numbers)[:1]
    number = sight.numbers.get("_worker_loop.worker_id", number)
    return Worker(number, sight.process, "idle" if idle else "loading", samples=samples)


def _evidence(kernel: Process, sights: list[_Sight], dead_child: bool, seconds: float) -> Evidence:
    """Return the evidence of the kernel and its DataLoader. `sights` are that loader's workers."""
    subject: Thread = kernel.threads[0]
    workers = tuple(_worker(number, sight) for number, sight in enumerate(sights))
    evidence = Evidence(kernel=kernel, limits=Limits(glimpse=seconds))
    loader = Loader(0, "", num_workers=len(workers), workers=workers)
    if kernel.still_for < seconds:
        return replace(evidence, loaders=(loader,) if workers else ())
    if subject.holds_gil:
        return replace(evidence, freeze=Freeze(seconds))
    wait = Wait(seconds, frames=subject.frames, workers=tuple(w.id for w in workers if w.phase != "idle"))
    if waits.at_result_queue(subject.frames) and workers:
        # Every worker waits for a task, and the kernel for a result.
        lost = not wait.workers and all(worker.process.still_for >= seconds for worker in workers)
        losses = (LostBatch(None, None, blocking=True),) if lost else ()
        loader = replace(loader, wait=wait, lost=losses)
    elif dead_child and subject.frames[-1].within("popen_spawn") and _has(subject.frames, "_get_iterator"):
        dead = Worker(0, Process(0), "starting", ended=True, death=Death(None))
        loader = replace(loader, wait=wait, workers=(dead,), failed_to_start=True, start_method="spawn")
    return replace(evidence, loaders=(loader,) if loader.workers else ())
