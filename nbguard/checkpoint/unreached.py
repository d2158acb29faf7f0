"""A training whose loop cannot be rewritten. Its weights are kept, but not its place in the loop."""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

from nbguard.checkpoint.context import Context
from nbguard.checkpoint.lineage import Lineage
from nbguard.checkpoint.position.sites import Site
from nbguard.checkpoint.saver import Saver
from nbguard.checkpoint.state import scopes
from nbguard.checkpoint.status import Caveat, Note
from nbguard.probes.sources import origin_of

SITE = Site("out of reach", title="(a loop that nbguard cannot follow)")
_FEWEST_STEPS = 2  # a single backward() is a test, and no training


class _Explanation(NamedTuple):
    reason: str  # why the loop cannot be followed
    cure: str


_IN_A_BLOCK = _Explanation(
    reason="The loop is directly in the with block",
    cure="move the loop into a function that is defined above the with statement, "
    "and call that function in the block",
)
_IN_A_LIBRARY = _Explanation(
    reason="The loop is inside a library",
    cure="write the loop over the epochs in your own cell or file, "
    "with backward() in it or in a function of yours",
)
_ELSEWHERE = _Explanation(
    reason="nbguard cannot follow this loop",
    cure="write it as a plain for loop that calls backward(), "
    "and not as a generator, a comprehension, an async function or a callback",
)


class Unreached:
    """Saves and loads such a training just after a backward(), where weights and gradients agree."""

    def __init__(self, context: Context, lineage: Lineage) -> None:
        self._context = context
        self._reason, self._cure = self._explain()
        self._first_step = context.steps_here
        self._saver: Saver | None = None
        self._lineage = lineage
        runs = [run for run in lineage.runs if context.cell.is_the_cell_of(run)]
        if any(stage.site != SITE.key for run in runs for stage in run.index.stages):
            return  # it comes before or after loops that can be resumed, and just runs again
        today = lineage.look(SITE)
        match = lineage.forced_match(today, 0)
        self._saver, resumption = lineage.prepare(today, 0, match)
        resumption = lineage.in_format_1(SITE, match, resumption)
        if resumption.way_back:
            resumption.arrive()
        elif runs and context.cell.resume:
            run = max(runs, key=lambda each: each.index.at)
            context.status.note(
                Note.START,
                f"This run starts from the beginning, since the saved run {run.name} does not have "
                "its place in the loop. To start from its weights and repeat every step, "
                f"use {context.cell.flags_to_resume_from(run.name)}",
            )

    def _explain(self) -> _Explanation:
        frame = sys._getframe()
        while frame.f_back and origin_of(frame.f_code.co_filename) != "user":
            if origin_of(frame.f_code.co_filename) == "library":
                return _IN_A_LIBRARY
            frame = frame.f_back
        return _IN_A_BLOCK if self._context.cell.block else _ELSEWHERE

    def after_backward(self) -> None:
        context = self._context
        if context.halt and not context.has_a_bad_loss:
            context.halt = None  # the stop is left to the loop's next turn, since this is in mid-step
            context.is_urgent = True
        if time.monotonic() >= context.due_at and (context.is_urgent or not context.writer.is_busy):
            self._save(at_once=context.is_urgent, is_end=False)

    def finish(self) -> None:
        if self._context.steps_here - self._first_step + 1 >= _FEWEST_STEPS:
            self._save(at_once=True, is_end=True)

    def _save(self, at_once: bool, is_end: bool) -> None:
        context = self._context
        if self._saver is None:
            context.is_urgent = False
            return
        context.status.caveat(
            Caveat.POSITION,
            f"{self._reason}, so a checkpoint has the weights but not the place in the loop, and --resume "
            f"will start from the beginning. To make it resume: {self._cure}.",
        )
        context.status.offer(self._lineage.run_to_write().name)
        with context.undisturbed():
            context.is_urgent = False
            self._saver.save(scopes.running(context.cell.namespace), [], at_once, is_end)
            context.losses.open = {}
