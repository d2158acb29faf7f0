"""In a rank: which rank it is, and how long it has been inside one collective.

gloo's waits sleep and NCCL's spin, so CPU use says nothing. A wait goes on while the call's frame is
the same one, which is held so that its identity cannot be reused.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from dataclasses import replace
from types import FrameType

from nbguard.agent.facts import frames_from
from nbguard.model.evidence import Evidence
from nbguard.model.ranks import Collective, Place
from nbguard.rules import waits
from nbguard.watch.loaders import Scene

_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed"


class PlaceObserver:
    def __init__(self, scene: Scene, program: str) -> None:
        self._scene, self._place = scene, Place(program)
        self._frame: FrameType | None = None
        self._since = self._seconds = self._usual = 0.0

    def observe(self, now: float, evidence: Evidence, final: bool) -> Place:
        with contextlib.suppress(KeyError, AttributeError, RuntimeError):
            if self._place.rank is None:
                group = sys.modules[_C10D].GroupMember.WORLD
                self._place = Place(self._place.program, group.rank(), group.size())
        top = None if final or self._place.rank is None else sys._current_frames().get(self._scene.thread)
        frame, name = _collective(top, evidence) if top else (None, "")
        if frame is not self._frame:
            self._frame, self._since, self._usual = frame, now, max(self._usual, self._seconds)
        self._seconds = now - self._since if frame else 0.0
        if frame and not name.isidentifier():  # the frame is the user's own, and outlasts the wait
            waited = evidence.gpu.wait.seconds if evidence.gpu.wait else evidence.kernel.still_for
            self._seconds = min(self._seconds, waited)
        if frame is None:
            return self._place
        frames = self._scene.sources.frames(frames_from(frame))
        return replace(self._place, collective=Collective(name, self._seconds, self._usual, frames))


def _collective(top: FrameType, evidence: Evidence) -> tuple[FrameType | None, str]:
    stack = [frame for frame, _ in traceback.walk_stack(top)][:8]
    if calls := [frame for frame in stack if frame.f_globals.get("__name__") == _C10D]:
        return calls[-1], calls[-1].f_code.co_name
    if top.f_globals.get("__name__") == _DDP:
        return top, "DistributedDataParallel"
    # These wait in C++, for work that was begun earlier.
    subject = evidence.kernel.subject
    asleep = (
        subject is not None and waits.kind_of(subject) in ("lock", "sleep") and evidence.kernel.still_for > 0
    )
    if asleep and top.f_globals.get("__name__", "").startswith("torch.autograd"):
        return top, "the all_reduce of backward()"
    if asleep and subject and waits.in_native_code(subject) and ".wait()" in subject.frames[-1].source:
        return top, "an asynchronous collective"
    return (top, "a collective on the GPU") if evidence.gpu.wait else (None, "")
