"""--checkpoint and --resume, as one of a guard's actions."""

from __future__ import annotations

import functools
import re
import time
from dataclasses import replace
from pathlib import Path

from nbguard.actions.action import Action, Findings
from nbguard.checkpoint import hook, rewrite
from nbguard.checkpoint.keeper import Keeper
from nbguard.checkpoint.runs import DEFAULT_FOLDER, Shelf
from nbguard.model.evidence import Evidence
from nbguard.model.report import State
from nbguard.run import interrupts

_BOUNDARY_S = 2.0  # that an interrupt waits for the end of the step
_OWN_RESUMING = {
    "transformers": "The Trainer resumes by itself: call trainer.train(resume_from_checkpoint=True).",
    "lightning": 'Lightning resumes by itself: call trainer.fit(..., ckpt_path="last").',
}
_RANKS = "nbguard keeps no checkpoint of ranks or scripts yet. Have rank 0 call torch.save."


class KeepCheckpoints(Action):
    name = "checkpointing"
    _keeper: Keeper | None = None
    _interrupted_at = 0.0
    _warned_of_memory = _told_of_a_copy = False

    def begin(self) -> None:
        """A refusal to resume is raised from here, into the cell."""
        scene, options = self.scene, self.scene.options
        context = scene.context
        if (
            self._keeper
            or not options.keeps_checkpoints
            or (context.program is not None and not context.one_block)
        ):
            return
        root = (
            Path(options.checkpoint_dir).expanduser().absolute()
            if options.checkpoint_dir
            else context.folder / DEFAULT_FOLDER
        )
        plan = context.plan() or rewrite.Plan(context.namespace)
        plan.mention(set(re.findall(r"\w+", context.cell) or context.namespace))  # a script's has no source
        careful = functools.partial(scene.faults.run, self.name, "copy")
        shelf = Shelf(root, context.name, context.cell_id, context.cell)
        self._keeper = keeper = Keeper(
            shelf, plan, context.namespace, scene.tap, options.resume, options.checkpoint_every, careful
        )
        flags = "--resume" + f' --checkpoint-dir "{options.checkpoint_dir}"' * bool(options.checkpoint_dir)
        plan.reach_functions()
        hook.nbguard_loops = keeper.loops
        interrupts.postpone, self._plan = self._postpones, plan
        scene.checkpoint = lambda: replace(keeper.status, flags=flags)
        if keeper.is_resuming:
            scene.tap.at_next_batch(self._between_batches)

    def _postpones(self) -> bool:
        """An interrupt waits a little, for a copy to be taken at the end of the step."""
        keeper, now = self._keeper, time.monotonic()
        if (
            keeper is None
            or not keeper.loops.open
            or not keeper.loops.path
            or keeper.loops.fetching
            or keeper.is_resuming
        ):
            return False
        if now - self._interrupted_at > 2 * _BOUNDARY_S:
            self._interrupted_at, keeper.wanted = now, "at once"
        return (bool(keeper.wanted) or keeper.copying) and now - self._interrupted_at < _BOUNDARY_S

    def _between_batches(self) -> None:
        if (keeper := self._keeper) and keeper.loops.open:
            if trainer := self.scene.tap.latest.trainer():
                keeper.refuse(
                    _OWN_RESUMING["transformers" if hasattr(trainer, "args") else "lightning"]
                    + " nbguard keeps no checkpoint of it."
                )
            else:
                keeper.between_batches()

    def is_pending(self) -> bool:
        if (
            (keeper := self._keeper)
            and not keeper.loops.used
            and (keeper.is_due or self.scene.tap.latest.trainer())
        ):
            self.scene.tap.at_next_batch(self._between_batches)
        # A post-mortem offers to resume only if the record knows of a copy.
        return bool(keeper and not self._told_of_a_copy and keeper.status.at)

    def consider(self, findings: Findings, evidence: Evidence, state: State) -> Findings:
        if keeper := self._keeper:
            self._told_of_a_copy = bool(evidence.checkpoint and evidence.checkpoint.at)
            in_a_group = evidence.place is not None and evidence.place.rank is not None
            if in_a_group or (evidence.ranks and not keeper.loops.used):
                keeper.refuse(_RANKS)
            if not self._warned_of_memory and any(
                each.code == "out-of-memory" and each.forecast for each in findings
            ):
                self._warned_of_memory, keeper.wanted = True, "at once"
        return findings

    def end(self, error: BaseException | None) -> None:
        if keeper := self._keeper:
            interrupts.postpone = bool
            hook.nbguard_loops = hook.Passive
            self._plan.undo()
            if any(track.trainer() for track in self.scene.tap.tracks):
                self._between_batches()
            keeper.close(finished=error is None)
