"""What every observer and action of one guard shares."""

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
from nbguard.probes.memory import memory_probe
from nbguard.probes.sources import Sources, origin_of
from nbguard.record.flight import FlightRecord
from nbguard.run.cell_context import CellContext, Surface
from nbguard.run.clock import RunClock
from nbguard.run.fault_isolation import FaultIsolation
from nbguard.run.options import Options

_TELLING_FRAMES = 8


@dataclass
class Scene:
    options: Options
    context: CellContext
    surface: Surface
    faults: FaultIsolation
    tap: Tap  # for those that install or steer it. The others read `progress`
    sources: Sources
    record: FlightRecord | None
    relay: StderrRelay | None
    between_steps: Callable[[Callable[[], object]], threading.Event]  # has the looping thread do it
    thread: int = field(default_factory=threading.get_ident)  # the cell's
    native_thread: int = field(default_factory=threading.get_native_id)
    clock: RunClock = field(default_factory=RunClock)
    running: bool = True
    interrupted_at: float | None = None  # by time.monotonic
    stopped_at: int | None = None  # the batches that had been delivered at the latest stop
    ended_by_us: set[int] = field(default_factory=set)  # processes, so their deaths are no news
    signalled: dict[int, int] = field(default_factory=dict)  # by the cell. Pid 0 stands for any
    checkpoint: Callable[[], Checkpoint | None] = field(default=lambda: None)
    plan: Any = None  # of the loops, while checkpoints are kept
    stacks_wanted_by: set[object] = field(default_factory=set)

    @property
    def progress(self) -> Progress:
        return self.tap

    @functools.cached_property
    def oom_kills_before(self) -> int:
        return memory_probe(self.context.system_root).oom_kills() or 0

    def has_signalled(self, pid: int, exit_code: int | None) -> bool:
        """Whether the cell may have sent the signal that ended this process."""
        sent = self.signalled
        return -(exit_code or 0) == sent.get(pid) or (0 in sent and -(exit_code or 0) in (sent[0], 9, 15))

    def top_frame(self) -> FrameType | None:
        return sys._current_frames().get(self.thread)

    def position(self, frame: FrameType | None = None) -> object:
        """Changes whenever the cell's thread moves. Many different waits end in one line of `threading`."""
        frame = frame or self.top_frame()
        callers = itertools.islice(traceback.walk_stack(frame), _TELLING_FRAMES) if frame else ()
        return tuple((id(each.f_code), each.f_lasti) for each, _ in callers)


def user_frames(error: BaseException | None) -> list[FrameType]:
    """The user's and their libraries' frames, outermost first: the error's, or else this thread's."""
    steps = (
        traceback.walk_tb(error.__traceback__) if error else [*traceback.walk_stack(sys._getframe(1))][::-1]
    )
    return [frame for frame, _ in steps if origin_of(frame.f_code.co_filename) != "runtime"]
