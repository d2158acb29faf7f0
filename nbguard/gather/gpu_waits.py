"""Time the cell's thread inside one CUDA synchronisation.

Such a wait spins a core, and the GPU reads 100% whether it works or hangs, so neither is progress.
Nor does finding the thread on the same line each time prove a hang: a loop may spend nearly all of
its time there. The proof is the same frame of `synchronize`, or that no bytecode has run.
"""

from __future__ import annotations

import ctypes
import itertools
import linecache
import re
import sys
import threading
import traceback
from dataclasses import replace
from types import FrameType

from nbguard.agent.facts import frames_from, python_threads
from nbguard.agent.frames import FrameTimer
from nbguard.gather.gpus import GpuObserver, cuda_in_use
from nbguard.gather.observer import Moment, Observer
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import GpuState, GpuWait
from nbguard.run.scene import Scene

_EXPLICIT = re.compile(r"cuda\.synchronize\(|_cuda_synchronize\(|accelerator\.synchronize\(")
_IMPLICIT = re.compile(r"\.(item|cpu|tolist|numpy|cuda|to|synchronize|nonzero|backward)\(|run_backward\(")
_COMPILERS = ("/torch/_inductor/", "/torch/_dynamo/", "/triton/")
_AFTER_S = 2.0  # of one step, before a closer look

_unmoved: set[bool] = set()  # the interpreter holds its address, so it lives for ever


def _mark_main_thread() -> None:
    """Have the interpreter empty `_unmoved` as soon as the main thread runs any bytecode."""
    if not _unmoved:
        _unmoved.add(True)
        if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PySet_Clear, ctypes.py_object(_unmoved)):
            _unmoved.clear()


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


class GpuWaitObserver(Observer):
    name = "GPU wait observer"
    needs = (GpuObserver,)

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._progress = 0
        self._progress_at = 0.0
        self._longest = 0.0
        self._timer = FrameTimer()
        self._backward_at: object = None
        self._since: float | None = None

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        wait = None if moment.final else self._time(moment.now, evidence.delivered, evidence.gpu)
        return (
            replace(evidence, gpu=replace(evidence.gpu, wait=wait)) if wait != evidence.gpu.wait else evidence
        )

    def _time(self, now: float, progress: int, gpu: GpuState) -> GpuWait | None:
        if progress != self._progress:
            if self._progress:  # the time before the first batch is no step
                self._longest = max(self._longest, now - self._progress_at)
            self._progress = progress
            self._progress_at = now
        top = self.scene.top_frame() if now - self._progress_at >= _AFTER_S else None
        waiting, same = self._waiting(top, gpu, now) if top and "torch" in sys.modules else (False, False)
        if self._since is not None and not same:
            self._longest = max(self._longest, now - self._since)
            self._since = None
        if not waiting:
            return None
        self._since = now if self._since is None else self._since
        return GpuWait(now - self._since, self._longest, self.scene.sources.frames(frames_from(top)))

    def _waiting(self, top: FrameType, gpu: GpuState, now: float) -> tuple[bool, bool]:
        """Whether it is in a synchronisation, and whether that is the one that it was in before."""
        stack = [frame for frame, _ in traceback.walk_stack(top)][:6]
        calls = [inner for inner, outer in itertools.pairwise(stack) if _EXPLICIT.search(_line(outer))]
        if calls:
            return True, self._timer.age(calls[-1], now) > 0
        on_gpu = cuda_in_use() or bool(gpu.devices)
        alone = [each for each in gpu.devices if each.users and all(user.ours for user in each.users)]
        flat_out = any((each.utilisation or 0) >= 95 for each in alone)
        # Work that hangs keeps its GPU busy. An idle one is waiting for the CPU, which may be compiling.
        idle = bool(gpu.devices) and all(each.utilisation == 0 for each in gpu.devices)
        implicit = on_gpu and not idle and (flat_out or _IMPLICIT.search(_line(top)))
        likely = _EXPLICIT.search(_line(top)) or implicit
        if not likely or self.scene.thread != threading.main_thread().ident or self._backward_runs():
            return False, False
        same = bool(_unmoved)
        _mark_main_thread()
        return True, same

    def _backward_runs(self) -> bool:
        """For a GPU, autograd has a thread of its own. The first pass of a compiled model compiles there."""
        others = [t.frames for ident, t in python_threads().items() if ident != self.scene.thread]
        # The thread that reads the compilers' answers is there for good.
        others = [frames for frames in others if not frames[-1].within("/_inductor/compile_worker/")]
        backward = [frames for frames in others if any(f.within("/torch/autograd/") for f in frames)]
        moved = backward != self._backward_at
        self._backward_at = backward
        return bool(backward and moved) or any(f.within(*_COMPILERS) for frames in others for f in frames)
