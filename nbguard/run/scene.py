"""The scene: the objects and the state that all observers and actions of one guard share."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from nbguard.companion.relay import StderrRelay
from nbguard.loader.progress import Progress
from nbguard.loader.tap import Tap
from nbguard.model.checkpoint import Checkpoint
from nbguard.model.report import Stop
from nbguard.nodes.link import Link
from nbguard.probes.memory import memory_probe
from nbguard.probes.sources import Sources, origin_of
from nbguard.record.flight import FlightRecord
from nbguard.run.cell_context import CellContext, Surface
from nbguard.run.clock import RunClock
from nbguard.run.fault_isolation import FaultIsolation
from nbguard.run.options import Options

_TELLING_FRAMES = 8  # enough to tell one position from another
_SIGKILL = 9  # the module `signal` lacks it on Windows
_SIGTERM = 15


@dataclass
class Scene:
    options: Options
    context: CellContext
    surface: Surface
    faults: FaultIsolation
    tap: Tap  # our wrappers on torch's loaders. Code that only reads from them uses `progress`
    sources: Sources
    record: FlightRecord | None
    relay: StderrRelay | None
    between_steps: Callable[[Callable[[], object]], threading.Event]  # queues work for the loop's thread
    thread: int = field(default_factory=threading.get_ident)  # the cell's
    native_thread: int = field(default_factory=threading.get_native_id)
    clock: RunClock = field(default_factory=RunClock)
    running: bool = True
    interrupted_at: float | None = None  # by time.monotonic
    stop_asked_at: float | None = None  # when the user last pressed Stop, by time.monotonic
    stopped_at: int | None = None  # the batches that had been delivered at the latest stop
    ended_by_us: set[int] = field(default_factory=set)  # the pids that nbguard ended, which are no news
    signalled: dict[int, int] = field(default_factory=dict)  # pid to the cell's signal; pid 0 means any
    checkpoint: Callable[[], Checkpoint | None] = field(default=lambda: None)
    block_options: frozenset[str] = frozenset()  # the names of those that `nbguard.guard()` blocks have set
    plan: Any = None  # of the loops, while checkpoints are kept
    keeper: Any = None  # of the checkpoints, meanwhile
    stop: Stop | None = None  # why the cell was last stopped
    # Stops the cell wherever it is. The arguments are those of `Stopper.fire`.
    stop_in_place: Callable[[Callable[[FrameType | None], bool], Callable[[], str]], None] = field(
        default=lambda still_wanted, deliver: None
    )
    stacks_wanted_by: set[object] = field(default_factory=set)  # the requests for every process's stack
    link: Link | None = None  # to the store of the job that this process is a rank of

    @property
    def progress(self) -> Progress:
        return self.tap

    @functools.cached_property
    def oom_kills_before(self) -> int:
        """The system's count of out-of-memory kills, as of the first time that this is read."""
        return memory_probe(self.context.system_root).oom_kills() or 0

    def has_signalled(self, pid: int, exit_code: int | None) -> bool:
        """Whether the cell may have sent the signal that ended this process."""
        sent = self.signalled
        ended_by = -(exit_code or 0)
        if ended_by == sent.get(pid):
            return True
        return 0 in sent and ended_by in (sent[0], _SIGKILL, _SIGTERM)

    def top_frame(self) -> FrameType | None:
        """Return the innermost frame of the cell's thread."""
        return sys._current_frames().get(self.thread)

    def position(self, frame: FrameType | None = None) -> object:
        """Return a value that changes whenever the cell's thread moves.

        It covers several frames, since many different waits end in one line of `threading`.
        """
        frame = frame or self.top_frame()
        if frame is None:
            return ()
        callers = itertools.islice(traceback.walk_stack(frame), _TELLING_FRAMES)
        return tuple((id(each.f_code), each.f_lasti) for each, _ in callers)


def user_frames(error: BaseException | None) -> list[FrameType]:
    """Return the frames of the user's code and its libraries, outermost first.

    They are the error's, or with no error, this thread's.
    """
    if error:
        steps = list(traceback.walk_tb(error.__traceback__))
    else:
        steps = list(traceback.walk_stack(sys._getframe(1)))
        steps.reverse()
    return [frame for frame, _ in steps if origin_of(frame.f_code.co_filename) != "runtime"]
