"""Find the line or the small loop that the cell is in, once no batch or step has come for a while."""

from __future__ import annotations

import contextlib
import os
import time
import traceback
from dataclasses import replace
from typing import NamedTuple

import psutil

from nbguard.agent.facts import frames_from
from nbguard.gather.cell_thread import CellObserver
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.model.code import Thread, own_frame
from nbguard.model.evidence import Evidence
from nbguard.model.process import Process
from nbguard.model.waits import Whereabouts
from nbguard.patterns import waits
from nbguard.probes import proc, threads
from nbguard.probes.sources import origin_of
from nbguard.run.scene import Scene

_FEW_LINES = 6
_READING = 256 * 1024  # bytes a second


_Line = tuple[str, int]  # a file and a line number


class _Usage(NamedTuple):
    at: float
    cpu: float  # seconds
    read: int  # bytes


def _usage(thread: int) -> tuple[float, int]:
    """Return a thread's seconds of CPU and bytes read.

    Where the system does not say, use the process's CPU.
    """
    with contextlib.suppress(OSError, IndexError, ValueError):
        return proc.stat(os.getpid(), thread).cpu, int(proc.read(os.getpid(), "io", thread).split()[1])
    with contextlib.suppress(psutil.Error, OSError, StopIteration):
        return next(t.user_time + t.system_time for t in psutil.Process().threads() if t.id == thread), 0
    return time.process_time(), 0


class WhereaboutsObserver(Observer):
    name = "whereabouts observer"
    needs = (CellObserver,)
    in_every_cell = True

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._moves = 0
        self._quiet_since = 0.0
        self._lines: dict[_Line, float] = {}  # the latest few of the user's, each with when it was last seen
        self._few_since = 0.0  # since when the cell has been seen on those lines only
        self._usage: _Usage | None = None
        self._cpu_percent = 0.0
        self._bytes_a_second = 0.0

    def poll(self, poll: Poll) -> None:
        scene = self.scene
        now = self.scene.clock.elapsed  # which goes on at `input()`
        if scene.progress.moves != self._moves:
            self._moves = scene.progress.moves
            self._quiet_since = now
            self._few_since = now
            self._lines = {}
            self._usage = None
            return
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(scene.top_frame()))
        here = next(((file, line) for file, line in stack if origin_of(file) == "user"), None)
        if here:
            self._lines.pop(here, None)
            self._lines[here] = now
        if len(self._lines) > _FEW_LINES:
            oldest = next(iter(self._lines))
            self._few_since = self._lines.pop(oldest)

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        scene = self.scene
        now = self.scene.clock.elapsed
        is_quiet = scene.progress.moves == self._moves and now > self._quiet_since + 1
        if moment.final or not is_quiet or not self._lines:
            return evidence
        self._measure_usage(now)
        compiled = frames_from(scene.top_frame())
        frames = scene.sources.frames(compiled)
        subject = threads.with_wait(os.getpid(), Thread("", frames, "subject", scene.native_thread))
        own = own_frame(frames)
        line = compiled[frames.index(own)].line if own else 0
        seconds, loop = self._stay((own.file if own else "", line), now)
        if own:  # the notebook may number a cell's lines differently from Python
            loop = tuple(number + own.line - line for number in loop)
        where = Whereabouts(
            Process(os.getpid(), cpu_percent=self._cpu_percent, threads=(subject,)),
            quiet_for=now - self._quiet_since,
            seconds=seconds,
            loop=loop,
            reading=self._bytes_a_second > _READING,
        )
        return replace(evidence, waits=replace(evidence.waits, where=where))

    def _measure_usage(self, now: float) -> None:
        before = self._usage
        if before and now - before.at < 0.9:
            return
        self._usage = after = _Usage(now, *_usage(self.scene.native_thread))
        if before:
            seconds = after.at - before.at
            self._cpu_percent = round(100 * (after.cpu - before.cpu) / seconds)
            self._bytes_a_second = (after.read - before.read) / seconds

    def _stay(self, here: _Line, now: float) -> tuple[float, tuple[int, ...]]:
        """Return how long the cell has been at this line or in a loop around it, and that loop's lines."""
        seen = dict(self._lines)

        def seconds_within(lines: set[_Line]) -> float:
            """Return the time since the cell was last seen anywhere else."""
            elsewhere = [at for line, at in seen.items() if line not in lines]
            return now - max([self._few_since, *elsewhere])

        at_line = seconds_within({here})
        recent = {line for line, at in seen.items() if now - at < waits.BLOCKED_S}
        moves_among_few = at_line < waits.BLOCKED_S / 2 <= now - self._few_since
        if not (moves_among_few and recent.issuperset(list(seen)[-2:])):
            return at_line, ()
        this_file, _ = here
        loop = {number for file, number in {here, *recent} if file == this_file}
        return seconds_within(recent), tuple(sorted(loop))
