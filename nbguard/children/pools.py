"""The process pools that are running, found by their threads, so that nothing has to keep them."""

from __future__ import annotations

import itertools
import sys
import threading
import types
from dataclasses import dataclass, field
from typing import Any

from nbguard.agent.objects import is_a
from nbguard.children.awaited import Awaited
from nbguard.model.children import CrewKind

_MOST_PENDING = 1024  # of an executor's futures, to look among for those that are awaited
_RESTING = {"_handle_tasks", "_send", "_send_bytes", "_recv", "_recv_bytes", "select", "_exhaustive_wait"}
_MANAGER = "_ExecutorManagerThread"


@dataclass
class RunningPool:
    kind: CrewKind
    queue: Any  # of tasks
    jobs: dict[int, Any]  # results or work items that are not yet complete
    processes: list[Any]
    size: int
    threads: list[threading.Thread] = field(default_factory=list)

    def awaited_jobs(self, awaited: Awaited) -> list[int] | None:
        """None if the cell does not wait for this pool."""
        jobs = list(itertools.islice(self.jobs.copy().items(), _MOST_PENDING))
        if awaited.queue is self.queue or awaited.thread in self.threads:
            return [job for job, _ in jobs]
        if self.kind == "pool":
            job = getattr(awaited.result, "_job", -1)
            return [job] if job in self.jobs and self.jobs.get(job) is awaited.result else None
        return [job for job, item in jobs if awaited.includes(item.future)] or None

    @property
    def at_rest(self) -> bool:
        """Its own threads wait for work or for a worker, and run none of the user's code."""
        frames = sys._current_frames()
        try:
            tops = [frames[thread.ident].f_code.co_name for thread in self.threads if thread.ident in frames]
        finally:
            frames.clear()
        return self.kind == "pool" and set(tops) <= _RESTING


def _function(thread: threading.Thread) -> str:
    target = vars(thread).get("_target")
    target = target.__func__ if type(target) is types.MethodType else target
    ours = type(target) is types.FunctionType and str(target.__module__).startswith("multiprocess")
    return str(getattr(target, "__name__", "")) if ours else ""


def running_pools() -> list[RunningPool]:
    pools, threads = [], threading.enumerate()
    handlers = [(t, name, vars(t).get("_args", ())) for t in threads if (name := _function(t))]
    for _, name, arguments in handlers:
        if name == "_handle_workers" and arguments and hasattr(arguments[6], "_reader"):  # else a ThreadPool
            jobs, _, _, _, size, processes, queue = arguments[:7]
            own = [thread for thread, _, given in handlers if any(each is jobs for each in given)]
            pools.append(RunningPool("pool", queue, jobs, list(processes), size, own))
    for thread in threads:
        if (
            is_a(thread, "concurrent", _MANAGER)
            or is_a(thread, "joblib", _MANAGER)
            or is_a(thread, "loky", _MANAGER)
        ):
            state = vars(thread)
            processes = list(state["processes"].values())
            pools.append(
                RunningPool(
                    "executor",
                    state["call_queue"],
                    state["pending_work_items"],
                    processes,
                    len(processes),
                    [thread],
                )
            )
    return pools
