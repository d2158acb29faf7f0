"""A log's errors as the Evidence that a guard would have gathered, so that the same rules apply."""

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
_SENDING = ("_feed", "reduce_tensor")  # a paste may lack the first
_UNKNOWN = -1  # a worker's number


def _in(error: Error, *functions: str) -> bool:
    return any(frame.function in functions for frame in error.frames)


def _death(error: Error) -> Worker | None:
    if match := _DIED.search(error.message):
        name = next(
            (name for word, name in _SIGNALS.items() if (match[2] or "").lower().startswith(word)), ""
        )
        return Worker(
            _UNKNOWN, Process(int(match[1])), death=Death(int(match[3]) if match[3] else None, name)
        )
    bare = not error.frames and "(built-in)" in error.message
    if "__main__" in error.message and (bare or _in(error, "spawn_main", "_main", "_serve_one")):
        return Worker(_UNKNOWN, Process(0), "starting", death=Death(1, error=error))
    return None


def evidence_of(errors: list[Error]) -> Evidence:
    workers = [worker for error in errors if (worker := _death(error))]
    # "exited unexpectedly" only repeats a death that another line tells more of.
    workers = [worker for worker in workers if worker.death != Death(None)] or workers[:1]
    lost = [LostBatch(None, None, error=error) for error in errors if _in(error, *_SENDING)]
    asserts = [match[0][1:].strip()[:300] for error in errors if (match := _ASSERT.search(error.message))]
    rest = [_as_sent(error) for error in errors if not _WORKER_FAULT.search(error.message)]
    rest = [error for error in rest if not _in(error, *_SENDING)] or [Error("", "")]
    loader = Loader(
        0, "YourDataset", num_workers=1, start_method="spawn", workers=tuple(workers), lost=tuple(lost)
    )
    return Evidence(
        loaders=(loader,), logged=tuple(rest), gpu=GpuState(asserts=tuple(dict.fromkeys(asserts)))
    )


def _as_sent(error: Error) -> Error:
    """Pickling for a new worker, where a paste has lost the frame that the rule goes by."""
    starting = _in(error, "_Popen", "_get_iterator") or any(f.within("/popen_") for f in error.frames)
    if "pickl" in error.text.lower() and starting:
        return replace(error, frames=(*error.frames, Frame("/multiprocessing/reduction.py", 0, "dump")))
    return error
