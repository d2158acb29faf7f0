"""Turn a log's errors into the Evidence that a guard would have gathered, so that the same rules apply."""

from __future__ import annotations

import re
from dataclasses import replace

from nbguard.model.code import Error, Frame
from nbguard.model.evidence import Evidence, Loader, LostBatch, Worker
from nbguard.model.gpu import GpuState
from nbguard.model.process import Death, Process

_DIED = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? ?(\d{1,10})[^)]*\) ?(?:is killed by signal: ?([A-Za-z/ ]+)"
    r"|exited unexpectedly(?: with exit code (\d{1,9}))?)"
)
_SIGNALS = {
    "killed": "SIGKILL",
    "bus": "SIGBUS",
    "segmentation": "SIGSEGV",
    "abort": "SIGABRT",
    "terminated": "SIGTERM",
    "floating": "SIGFPE",
    "illegal": "SIGILL",
    "hangup": "SIGHUP",
    "interrupt": "SIGINT",
}
_ASSERT = re.compile(r"\] ?Assertion ?[`'\"]?.*")
_WORKER_FAULT = re.compile(r"Unexpected segmentation fault encountered in worker")
_SENDING = ("_feed", "reduce_tensor")  # functions that send a batch; a paste may lack the first
_UNKNOWN = -1  # in place of a worker's number


def _in(error: Error, *functions: str) -> bool:
    return any(frame.function in functions for frame in error.frames)


def _dead_worker(error: Error) -> Worker | None:
    """Return the worker whose death this error reports, if it reports one."""
    if match := _DIED.search(error.message):
        pid, description, code = match.groups("")
        signal = next((name for word, name in _SIGNALS.items() if description.lower().startswith(word)), "")
        exit_code = int(code) if code else None
        return Worker(_UNKNOWN, Process(int(pid)), death=Death(exit_code, signal))
    bare = not error.frames and "(built-in)" in error.message
    if "__main__" in error.message and (bare or _in(error, "spawn_main", "_main", "_serve_one")):
        return Worker(_UNKNOWN, Process(0), "starting", death=Death(1, error=error))
    return None


def evidence_of(errors: list[Error]) -> Evidence:
    dead = [worker for worker in map(_dead_worker, errors) if worker]
    # "exited unexpectedly" gives no cause, so it counts only if no other line gives one.
    workers = [worker for worker in dead if worker.death != Death(None)]
    if not workers:
        workers = dead[:1]
    lost = [LostBatch(None, None, error=error) for error in errors if _in(error, *_SENDING)]
    asserts = []
    logged = []
    for error in errors:
        if match := _ASSERT.search(error.message):
            asserts.append(match[0].removeprefix("]").strip()[:300])
        if not _WORKER_FAULT.search(error.message) and not _in(error, *_SENDING):
            logged.append(_with_pickling_frame(error))
    if not logged:
        logged.append(Error("", ""))
    loader = Loader(0, "", num_workers=1, start_method="spawn", workers=tuple(workers), lost=tuple(lost))
    gpu = GpuState(asserts=tuple(dict.fromkeys(asserts)))
    return Evidence(loaders=(loader,), logged=tuple(logged), gpu=gpu)


def _with_pickling_frame(error: Error) -> Error:
    """Add the frame by which a failure to pickle for a new worker is known. A paste may lack it."""
    starting = _in(error, "_Popen", "_get_iterator") or any(f.within("/popen_") for f in error.frames)
    if "pickl" in error.text.lower() and starting:
        return replace(error, frames=(*error.frames, Frame("/multiprocessing/reduction.py", 0, "dump")))
    return error
