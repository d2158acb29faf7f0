"""Look after one cell's checkpoints, from the cell's start to its end.

The keeper is made before the cell runs, so it must not import torch: the cell may set environment variables
first. The modules that need torch are imported when a *stage* begins, which is an outermost loop that trains.
"""

from __future__ import annotations

import sys
import time
from threading import get_ident
from typing import TYPE_CHECKING, Any

from nbguard.checkpoint.context import Context
from nbguard.checkpoint.loops import Loops
from nbguard.checkpoint.position.plan import Plan
from nbguard.checkpoint.position.sites import Site
from nbguard.checkpoint.status import Caveat, Note
from nbguard.checkpoint.storage.store import Store
from nbguard.log import optional

if TYPE_CHECKING:
    from nbguard.checkpoint.lineage import Lineage
    from nbguard.checkpoint.stage import Stage
    from nbguard.checkpoint.unreached import Unreached

_RANKS = "nbguard keeps no checkpoint of ranks or scripts yet. Have rank 0 call torch.save."
_THREAD = "The training runs in another thread, so nbguard keeps no checkpoint of it."
# The starts and ends of repeated stages may take so many seconds, plus this share of the cell's time.
_FREE_S = 2.0
_SHARE = 0.02


class Keeper:
    def __init__(self, context: Context, store: Store, plan: Plan) -> None:
        self.context = context
        self.plan = plan
        self.loops = Loops(context, self._begin_stage)
        self.is_in_a_trainer = False
        self._store = store
        self._thread = get_ident()
        self._began = time.monotonic()
        self._lineage: Lineage | None = None
        self._unreached: Unreached | None = None

    @property
    def lineage(self) -> Lineage:
        """The run that the cell's stages belong to. The first use imports torch."""
        if self._lineage is None:
            from nbguard.checkpoint.lineage import Lineage

            self._lineage = Lineage(self.context, self._store, self.plan.site_keys)
        return self._lineage

    @property
    def has_trained(self) -> bool:
        return self._lineage is not None

    @property
    def can_copy_soon(self) -> bool:
        """Whether a step is running, whose end may allow a copy."""
        return self.context.is_open and (
            self.loops.is_in_a_step or self.is_in_a_trainer or bool(self._unreached)
        )

    @property
    def is_training(self) -> bool:
        """Whether a training is under way that can have a copy, though maybe only after an evaluation."""
        stage = self.loops.stage
        is_in_a_stage = stage is not None and not stage.way_back
        return self.context.is_open and (is_in_a_stage or self.is_in_a_trainer or bool(self._unreached))

    def refuse_ranks(self) -> None:
        self.context.refuse(_RANKS)

    def _is_a_rank(self) -> bool:
        """Return whether this process is one of several ranks, and if so switch checkpointing off."""
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            self.refuse_ranks()
            return True
        return False

    def _begin_stage(self, site: Site, occurrence: int) -> Stage | None:
        """Begin a stage for an outermost loop.

        `occurrence` counts the earlier runs of that loop in this cell.

        Return None if it gets no checkpoints. Thousands of short loops cannot each have one, and a loop that
        has none runs again on a resume.
        """
        __tracebackhide__ = True
        if self.is_in_a_trainer or self._is_a_rank():
            return None
        began = time.monotonic()
        is_affordable = self.context.overhead <= _FREE_S + _SHARE * (began - self._began)
        if occurrence and not is_affordable and not self.lineage.has_saved(site.key, occurrence):
            return None
        self._unreached = None
        stage = self.context.attempt(lambda: self.lineage.begin_stage(site, occurrence))
        if occurrence:
            self.context.overhead += time.monotonic() - began
        return stage

    def after_backward(self, loss: Any) -> None:
        """Count a step, and pass its loss on if that is being recorded or checked."""
        __tracebackhide__ = True
        context = self.context
        if not context.is_open or not hasattr(loss, "numel"):  # a list comes from a checkpointed layer
            return
        if self.loops.path or self.is_in_a_trainer:
            stage = self.loops.stage
            if not (stage and stage.way_back):
                context.steps_here += 1
                if context.losses.open or context.check:
                    context.attempt(lambda: context.see_loss(loss))
        elif get_ident() != self._thread:
            context.status.caveat(Caveat.THREAD, _THREAD)
        elif self._unreached or not self._is_a_rank():
            context.steps_here += 1
            context.attempt(self._step_out_of_reach)

    def _step_out_of_reach(self) -> None:
        """Handle a backward() that no rewritten loop is around."""
        if self._unreached is None:
            from nbguard.checkpoint.unreached import Unreached

            self._unreached = Unreached(self.context, self.lineage)
        self._unreached.after_backward()

    def close(self, finished: bool) -> None:
        context = self.context
        if self._unreached and finished:
            context.attempt(self._unreached.finish)
        context.stop_watching_losses()
        context.writer.close()
        if self._lineage:
            with optional("Closing the run"):
                self._lineage.close(finished and context.is_open)
        elif context.cell.resume_from and finished and context.is_open:
            context.status.note(Note.START, "This cell trained nothing, so nothing was resumed.")
        if finished:
            context.cell.note_finished()
        context.is_open = False
        self.loops.stage = None
        self._unreached = None
        self._lineage = None
