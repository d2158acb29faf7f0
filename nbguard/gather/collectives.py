"""In a rank, find which rank it is, how long it has been in one collective, and which ranks that needs.

gloo's waits sleep and NCCL's spin, so CPU use does not tell whether a wait goes on. It goes on for as long
as the call's frame is the same one.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import traceback
from dataclasses import replace
from types import FrameType

from nbguard.agent.facts import frames_from
from nbguard.agent.frames import FrameTimer
from nbguard.gather.cell_thread import CellObserver
from nbguard.gather.gpu_waits import GpuWaitObserver
from nbguard.gather.gpus import cuda_in_use
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.model.evidence import Evidence
from nbguard.model.process import Process
from nbguard.model.ranks import JOINING, ON_THE_GPU, Collective, Place
from nbguard.patterns import waits
from nbguard.run.scene import Scene

_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed"
_PICKLING = ("_object_to_tensor", "_tensor_to_object")  # inside a collective, but waiting for nobody
_ASYNCHRONOUS = "an asynchronous collective"
_POLLING = re.compile(r"\s*while not .*\.is_completed\(\)")


class PlaceObserver(Observer):
    """Finds the `Place` of a process that a guard has started, or that is one rank of several."""

    name = "collective observer"
    needs = (CellObserver, GpuWaitObserver)

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._is_child = scene.context.program is not None
        self._place = Place(
            program=scene.context.program or "",
            one_block=scene.context.one_block,
            by_torchrun="TORCHELASTIC_RUN_ID" in os.environ,
        )
        self._delivered = 0
        self._last: Collective | None = None
        self._usual = 0.0
        self._timer = FrameTimer()
        self._polling_at_batch = -1  # the batches delivered when the loop over `is_completed()` began
        self._polling_since = 0.0

    def poll(self, poll: Poll) -> None:
        """Ask for an assessment while no batch comes, since only an assessment times a collective."""
        before = self._delivered
        self._delivered = self.scene.progress.delivered
        poll.wary |= self._is_child
        poll.news |= self._is_child and before == self._delivered

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        if known := _rank_and_world(self.scene.thread):
            rank, world = known
            self._place = replace(self._place, rank=rank, world=world)
        if not (self._is_child or self._place.world > 1):
            return evidence
        place = self._place
        if place.rank is not None and not moment.final:
            place = self._with_collective(place, moment.now, evidence)
        return replace(evidence, distributed=replace(evidence.distributed, place=place))

    def _with_collective(self, place: Place, now: float, evidence: Evidence) -> Place:
        top = self.scene.top_frame()
        last = self._last
        self._last = self._collective(top, now, evidence) if top else None
        if last and last.name != JOINING:
            goes_on = self._last is not None and self._last.seconds >= last.seconds
            if not goes_on:
                self._usual = max(self._usual, last.seconds)
        if top is None or self._last is None:
            return place
        outermost_call = next(reversed(_calls(top)), top)
        frames = self.scene.sources.frames(frames_from(outermost_call))
        collective = replace(self._last, usual=self._usual, frames=frames)
        return replace(place, collective=collective, nccl=_may_be_nccl())

    def _collective(self, top: FrameType, now: float, evidence: Evidence) -> Collective | None:
        """Return the collective that the cell's thread is in, if any. `top` is its innermost frame."""
        if calls := _calls(top):
            call = calls[-1]
            if calls[0].f_code.co_name in _PICKLING:
                self._timer = FrameTimer()
                return None
            needs, group = _partners(call)
            return Collective(call.f_code.co_name, self._timer.age(call, now), needs=needs, group=group)
        if _module(top) == _DDP:
            return Collective("DistributedDataParallel", self._timer.age(top, now))
        if _polls(top):
            if self._last is None or self._polling_at_batch != evidence.delivered:
                self._polling_at_batch = evidence.delivered
                self._polling_since = now
            return Collective(_ASYNCHRONOUS, now - self._polling_since)
        if collective := _native_wait(top, evidence.kernel):
            return collective
        if evidence.gpu.wait:
            return Collective(ON_THE_GPU, evidence.gpu.wait.seconds)
        return None


def _native_wait(top: FrameType, kernel: Process) -> Collective | None:
    """Return a wait in C++ for work that was begun earlier. Its frame outlasts it, so cannot time it."""
    subject = kernel.subject
    if not (
        subject and kernel.still_for and waits.kind_of(subject) in (waits.Activity.LOCK, waits.Activity.SLEEP)
    ):
        return None
    # For a GPU, other threads do the work of backward(), which may include compiling it.
    others = [frame for thread in kernel.threads if thread is not subject for frame in thread.frames]
    in_backward = _module(top).startswith("torch.autograd")
    if in_backward and not any(frame.within("/torch/autograd/") for frame in others):
        return Collective("the all_reduce of backward()", kernel.still_for)
    if waits.in_native_code(subject) and ".wait()" in subject.frames[-1].source:
        return Collective(_ASYNCHRONOUS, kernel.still_for)
    return None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _calls(top: FrameType) -> list[FrameType]:
    """Return torch.distributed's frames near the top of the stack, innermost first, without decorators."""
    stack = [frame for frame, _ in traceback.walk_stack(top)][:8]
    return [frame for frame in stack if _module(frame) == _C10D and frame.f_code.co_name != "wrapper"]


def _polls(top: FrameType) -> bool:
    """Whether the frame is at `while not work.is_completed():`, or in a body of it that does nothing."""
    at = top.f_lineno or 0
    before, line = (linecache.getline(top.f_code.co_filename, number) for number in (at - 1, at))
    idle = re.match(r"\s*(pass\b|continue\b|(time\.)?sleep\()", line) and before.rstrip().endswith(":")
    return bool(_POLLING.match(before if idle else line))


def _may_be_nccl() -> bool:
    with contextlib.suppress(KeyError, AttributeError, RuntimeError, ValueError):
        return cuda_in_use() and any(
            backend != "gloo" for backend, *_ in sys.modules[_C10D]._world.pg_map.values()
        )
    return True


def _rank_and_world(thread: int) -> tuple[int, int] | None:
    """Return the rank and the world size, from the process group or from the call that is joining it."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        group = sys.modules[_C10D].GroupMember.WORLD
        return group.rank(), group.size()
    if _C10D not in sys.modules:
        return None
    top = sys._current_frames().get(thread)
    if top is None:
        return None
    for frame, _ in traceback.walk_stack(top):
        if frame.f_code.co_name == JOINING and _module(frame) == _C10D:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                return _setting(frame, "rank"), _setting(frame, "world_size")
    return None


def _setting(joining: FrameType, name: str) -> int:
    """Return an argument of `init_process_group`, or the environment variable that stands in for it."""
    given = int(joining.f_locals[name])
    return given if given >= 0 else int(os.environ[name.upper()])


def _partners(call: FrameType) -> tuple[tuple[int, ...], str]:
    """Return the ranks that the call needs and its group's name, or both empty if it does not say."""
    c10d = sys.modules[_C10D]
    code = call.f_code
    if "group" not in code.co_varnames[: code.co_argcount] or code.co_name == "destroy_process_group":
        return (), ""
    try:
        given = call.f_locals  # its arguments, which the caller holds until it returns in any case
        group = given["group"] or c10d.GroupMember.WORLD
        members = tuple(c10d._world.pg_group_ranks[group])
        name = str(c10d._world.pg_names[group])
        if side := {"send": "dst", "recv": "src"}.get(code.co_name[:4]):
            peer = given.get(side)
            within = given.get(f"group_{side}")
            if peer is not None:
                members = (int(peer),)
            elif within is not None:
                members = (members[within],)
            else:
                members = ()
    except (LookupError, AttributeError, TypeError):
        return (), ""
    return members, name
