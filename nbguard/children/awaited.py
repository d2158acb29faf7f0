"""What a thread is waiting for, read from the library's frames beneath the user's line.

Their `f_locals` keep nothing alive here: each of these frames only waits, and holds its variables anyway.
"""

from __future__ import annotations

import sys
import threading
import traceback
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nbguard.probes.sources import origin_of


@dataclass
class Awaited:
    """It holds the user's objects, so it must not outlast the tick."""

    condition: Any = None  # of `threading`
    thread: Any = None  # that it joins
    result: Any = None  # of a Pool's job
    queue: Any = None  # of the Pool that it is terminating
    processes: tuple[int, ...] = ()  # the pids of those that it joins
    channel: Any = None  # one of multiprocessing's queues, pipes or events
    package: str = ""  # a library that polls its pool
    command: Any = None  # a Popen, or pexpect's like of it
    has_keyboard: bool = False  # Colab shows a box that types into that command
    has_limit: bool = False  # it ends by itself

    @property
    def endless(self) -> bool:
        """A library that polls its pool notices a death by itself."""
        return not (self.has_limit or self.package)

    def includes(self, future: Any) -> bool:
        conditions = [future._condition, *(waiter.event._cond for waiter in list(future._waiters))]
        return any(each is self.condition for each in conditions)


def beneath(thread: int) -> list[FrameType]:
    """From the innermost frame up to the user's own."""
    top = sys._current_frames().get(thread)
    frames = []
    for frame, _ in traceback.walk_stack(top) if top else ():
        if origin_of(frame.f_code.co_filename) == "user":
            break
        frames.append(frame)
    return frames


def awaited_by(thread: int) -> Awaited:
    found = Awaited()
    for frame in beneath(thread):
        module = str(frame.f_globals.get("__name__")).replace("multiprocess.", "multiprocessing.")
        match module, frame.f_code.co_name:
            case "threading", "wait" if found.condition is None:
                found.condition = _self(frame, found)
            case "threading", "join":
                found.thread = _self(frame, found)
            case "multiprocessing.pool", "wait" | "next":
                found.result = _self(frame, found)
            case "multiprocessing.pool", "_terminate_pool":
                found.queue = frame.f_locals.get("inqueue")
            case "multiprocessing.process", "join":
                found.processes = (getattr(_self(frame, found)._popen, "pid", 0),)
            case "torch.multiprocessing.spawn", "join" if not found.processes:
                launch = _self(frame, found)
                ranks = [launch.processes[rank] for rank in list(launch.sentinels.values())]
                found.processes = tuple(rank._popen.pid for rank in ranks if found.endless)
            case "multiprocessing.queues" | "multiprocessing.connection", "get" | "join" | "recv":
                found.channel = _self(frame, found)
            case "multiprocessing.synchronize", "wait":
                found.channel = _self(frame, found)
            case "datasets.utils.py_utils", "iflatmap_unordered":
                found.package = "multiprocess"
                found.channel = None
                found.has_limit = False  # it waits again and again
            case "joblib.parallel", "_retrieve" | "retrieve":
                found.package = "joblib"
                found.has_limit = False
            case "subprocess", "wait" | "communicate":
                found.command = _self(frame, found)
            case "IPython.utils._process_posix", "system":
                found.command = frame.f_locals.get("child")
            case "google.colab._system_commands", "_monitor_process":
                found.command = frame.f_locals.get("p")
                found.has_keyboard = True
            case "IPython.utils._process_common", "process_handler":
                found.command = frame.f_locals.get("p")
    return found


def _self(frame: FrameType, found: Awaited) -> Any:
    variables = frame.f_locals
    found.has_limit |= variables.get("timeout") is not None
    return variables.get("self")


def working_threads(thread: int) -> list[int]:
    """That thread, or else those whose work it waits for: one that it joins, or a thread pool's."""
    awaited = awaited_by(thread)
    if awaited.thread is not None:
        return [awaited.thread.ident or thread]
    found = []
    others = [each.ident for each in threading.enumerate() if each is not threading.current_thread()]
    for ident in filter(None, others if awaited.condition is not None else ()):
        top = sys._current_frames().get(ident)
        for frame, _ in traceback.walk_stack(top) if top else ():
            if (
                frame.f_globals.get("__name__") == "concurrent.futures.thread"
                and frame.f_code.co_name == "run"
            ):
                future = getattr(frame.f_locals.get("self"), "future", None)
                found += [ident] if future is not None and awaited.includes(future) else []
    return found or [thread]
