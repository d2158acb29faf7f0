"""What the stages of one cell share: the writer, the count of steps, the loss check and the status.

A stage is one outermost loop that trains, and a copy is one checkpoint of it.
"""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from nbguard.checkpoint.cell import Cell
from nbguard.checkpoint.errors import CheckpointError
from nbguard.checkpoint.loss_check import LossCheck, LossRecorder
from nbguard.checkpoint.status import Note, Status
from nbguard.checkpoint.storage.facts import Facts
from nbguard.checkpoint.storage.runs import Run
from nbguard.checkpoint.storage.writer import Writer
from nbguard.hooks import registry
from nbguard.hooks.installer import installed
from nbguard.patterns.errors import is_a_workers_death

T = TypeVar("T")


class Halt(Protocol):
    """A stop of the training that waits for a copy to be taken first."""

    def is_ready(self) -> bool:
        """Whether the training may be stopped at this boundary. It may be in mid-accumulation."""

    def carry_out(self) -> None:
        """Raise the exception that stops it."""


class Context:
    def __init__(
        self,
        cell: Cell,
        status: Status,
        on_fault: Callable[[Exception], None],
        await_interrupt: Callable[[], None],
    ) -> None:
        self.cell = cell
        self.status = status
        self.writer = Writer(cell.every)
        self.losses = LossRecorder()
        self.check: LossCheck | None = None
        self.steps_here = 0  # the calls of backward() in this kernel
        self.restored = 0  # stages that had finished, and were not repeated
        self.overhead = 0.0  # seconds that the starts and ends of stages have taken
        self.is_open = True  # false once checkpointing has ended, failed or been refused
        self.is_urgent = False  # a copy is wanted between the next two turns, with no second copy in memory
        self.is_working = False  # a copy is being taken or loaded, which an interrupt must not cut short
        self.has_a_bad_loss = False  # copies wait while the latest loss is not finite, if that was asked for
        self.halt: Halt | None = None
        self.halt_at = math.inf  # when the time limit ends, by time.monotonic
        self.await_interrupt = await_interrupt
        self.on_training: Callable[[], None] = lambda: None  # called when a stage begins
        self.on_mismatch: Callable[[], None] = lambda: None  # called when the loss check fails
        self._on_fault = on_fault
        self._step_offset = 0  # makes `step` go on from the saved run's
        self._work_offset = -time.monotonic()  # plus time.monotonic(), the seconds of training so far

    @property
    def step(self) -> int:
        return self._step_offset + self.steps_here

    @property
    def due_at(self) -> float:
        """When the next copy is to be taken, by time.monotonic."""
        if self.is_urgent:
            return 0
        if self.has_a_bad_loss:
            return math.inf
        if self.halt and self.ready_halt():
            return 0
        return self.writer.due_at

    def ready_halt(self) -> Halt | None:
        """Return the stop that is to follow a copy which is taken now, if there is one."""
        halt = self.halt
        return halt if halt and halt.is_ready() else None

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Return the result of `work`, or None if checkpointing is off or `work` fails.

        A fault of ours ends the checkpoints, and never the training. A refusal to resume is raised again.
        """
        __tracebackhide__ = True
        if not self.is_open:
            return None
        try:
            return work()
        except CheckpointError:
            self.refuse("The checkpoint could not be used, so the cell was not resumed.")
            raise
        except Exception as error:
            if is_a_workers_death(error):
                raise
            self.is_open = False
            self._on_fault(error)
            return None

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Run a block with interrupts put off, and without garbage collection.

        Collection would double the time of a walk over the user's objects.
        """
        was_working = self.is_working
        self.is_working = True
        try:
            with installed(registry.NO_COLLECTION):
                yield
        finally:
            self.is_working = was_working

    def refuse(self, why: str) -> None:
        """Switch checkpointing off, and show only `why` on the card."""
        self.is_open = False
        self.status.only(why)

    def see_loss(self, loss: Any) -> None:
        """Record one step's loss, and compare it with the saved run's.

        Reading a loss waits for the GPU, so this is called only for the few steps after a copy.
        """
        if loss.numel() != 1 or (loss.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()):
            self.stop_watching_losses()
            return
        value = float(loss.detach().item())
        if self.cell.keeps_only_finite and not math.isfinite(value):
            self.losses.open = {}  # a run that resumes once the cause is fixed is meant to differ here
        for job in self.losses.jobs_for(value):
            self.writer.submit(job)
        if self.check:
            self.check.see(value, self.step)
            if self.check.is_done:
                self._end_check()

    def check_losses(self, check: LossCheck) -> None:
        if not check.is_done:
            self.check = check

    def stop_watching_losses(self) -> None:
        self.losses.open = {}
        self._end_check()

    def _end_check(self) -> None:
        check = self.check
        self.check = None
        if check:
            self.status.note(Note.CHECK, check.in_words())
            if check.mismatch:
                self.status.set(mismatch=check.mismatch)
                self.writer.wait()
                self.on_mismatch()

    def facts(self, place: str) -> Facts:
        """Return the facts to store with a copy that is taken now."""
        return Facts(
            step=self.step,
            place=place,
            work=self._work_offset + time.monotonic(),
            at=time.time(),
            threads=sys.modules["torch"].get_num_threads(),
            workers=self.cell.workers,
        )

    def note_copy(self, run: Run, facts: Facts) -> None:
        """Tell the card of the latest copy, and remove the notes that it makes untrue."""
        self.status.note(Note.WRITE, "")
        self.status.note(Note.NOTHING_SAVED, "")
        self.status.set(
            run=run.name,
            folder=str(run.folder),
            no_room="",
            step=facts.step,
            place=facts.place,
            work=round(facts.work, 1),
            at=facts.at,
        )

    def note_unwritten(self, run: Run, why: str, is_full: bool) -> None:
        self.status.note(
            Note.WRITE, f"The latest checkpoint was not written, since {why}. Any earlier one is kept."
        )
        self.status.set(no_room=why if is_full else "", folder=str(run.folder))

    def note_resumed(self, run: Run, facts: Facts, is_over: bool) -> None:
        """Go on counting steps and time from a copy. `is_over` says that its stage had finished."""
        now = time.monotonic()
        self._step_offset = facts.step - self.steps_here
        self._work_offset = facts.work - now
        self.writer.due_at = now + self.writer.interval(0)
        self.note_copy(run, facts)
        self.status.set(resumed_at=facts.step)
        if is_over:
            self.restored += 1
            if self.restored == 1:
                loops = "One finished training was"
            else:
                loops = f"{self.restored} finished trainings were"
            self.status.note(Note.RESTORED, f"{loops} restored from the checkpoint, and not repeated.")
