"""The action behind `--checkpoint` and `--resume`. It starts and ends the `Keeper`, which does the work."""

from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from nbguard.actions import slurm
from nbguard.actions.action import Action, Findings
from nbguard.checkpoint.position import hook
from nbguard.checkpoint.trainers import patches
from nbguard.hooks.installer import Installer
from nbguard.log import logger
from nbguard.model.checkpoint import Checkpoint
from nbguard.model.evidence import Evidence
from nbguard.model.report import Report, State
from nbguard.run import interrupts
from nbguard.run.options import Options

if TYPE_CHECKING:
    from nbguard.actions.termination import Termination
    from nbguard.checkpoint.keeper import Keeper
    from nbguard.checkpoint.position.plan import Plan

_BOUNDARY_S = 2.0  # that an interrupt waits for the end of the step


class KeepCheckpoints(Action):
    name = "checkpointing"
    _keeper: Keeper | None = None
    _options: Options | None = None  # those that the keeper was made with
    _plan: Plan | None = None
    _job_end: slurm.JobEnd | None = None
    _termination: Termination | None = None
    _interrupted_at = 0.0
    _warned_of_memory = False
    _told: object = None  # what the record has of the checkpoints

    def begin(self) -> None:
        """Start keeping checkpoints if the options ask for it.

        A refusal to resume is raised into the cell.
        """
        options = self.scene.options
        context = self.scene.context
        is_a_whole_child = context.program is not None and not context.one_block
        if not options.keeps_checkpoints or is_a_whole_child:
            return
        if self._keeper:
            if options == self._options or self._keeper.has_trained:
                return
            self._close(finished=False)  # `auto` has made it, and the cell has flags of its own
        self._options = options
        self._keeper = keeper = self._make_keeper()
        self._undo = contextlib.ExitStack()
        self.scene.checkpoint = keeper.context.status.read
        self._undo.callback(keeper.plan.undo)
        self.scene.keeper = keeper
        with keeper.context.undisturbed():
            keeper.context.attempt(keeper.plan.reach_functions)
        trainer_hooks = Installer()
        self._undo.callback(trainer_hooks.remove)
        patches.install(keeper, trainer_hooks)
        self.scene.plan = keeper.plan
        hook.loops = keeper.loops
        interrupts.postpone = self._postpones
        self.scene.tap.after_backward = keeper.after_backward
        if slurm.is_a_job():
            self._prepare_for_the_jobs_end(keeper)

    def _prepare_for_the_jobs_end(self, keeper: Keeper) -> None:
        from nbguard.actions.termination import Termination

        self._job_end = slurm.JobEnd(time.time())
        self._termination = Termination(keeper)
        keeper.context.on_training = self._termination.take
        self._undo.callback(self._termination.give_back)

    def _await_signals(self) -> None:
        """Let a signal that has waited for a copy arrive here, between two steps."""
        if self._termination:
            self._termination.await_owed()
        interrupts.await_owed()

    def _make_keeper(self) -> Keeper:
        from nbguard.checkpoint.cell import Cell
        from nbguard.checkpoint.context import Context
        from nbguard.checkpoint.keeper import Keeper
        from nbguard.checkpoint.position.plan import Plan
        from nbguard.checkpoint.status import Status
        from nbguard.checkpoint.storage import disk, store

        options = self.scene.options
        context = self.scene.context
        root = context.folder / store.DEFAULT_FOLDER
        folder_flag = ""
        if options.checkpoint_dir:
            root = Path(options.checkpoint_dir).expanduser().absolute()
            folder_flag = f' --checkpoint-dir "{options.checkpoint_dir}"'
        disk.check_mounted(root)
        store.used_roots[root] = None
        if options.resume_from:
            store.Store(root).find(options.resume_from)  # a wrong name is refused before the cell runs
        cell = Cell(
            namespace=context.namespace,
            resume=options.resume,
            resume_from=options.resume_from,
            every=options.checkpoint_every,
            workers=options.workers,
            keeps_only_finite=options.stop_on_nan,
            notebook=context.name,
            id=context.cell_id,
            source=context.cell,
            block=options.block,
            execution=context.execution,
            earlier_cells=context.earlier_cells,
        )
        if self._plan is None:
            self._plan = context.plan() or Plan(context.namespace)
        status = Status(options.resume_from, folder_flag)
        keepers_context = Context(cell, status, self._note_fault, self._await_signals)
        return Keeper(keepers_context, store.Store(root), self._plan)

    def _note_fault(self, error: Exception) -> None:
        logger.warning("The checkpointing failed", exc_info=error)
        self.scene.faults.notify(f"nbguard's {self.name} is off; the run goes on. ({error!r})")

    def configure(self) -> None:
        """Close the keeper if it was for a `with` block inside another guard, and that block has ended."""
        if self._keeper and self._keeper.context.cell.block and not self.scene.options.block:
            self._close(finished=sys.exc_info()[1] is None)

    def _postpones(self) -> bool:
        """Whether to put off an interrupt.

        It waits a little for the end of the step, and then for as long as the checkpoint takes.
        """
        keeper = self._keeper
        now = time.monotonic()
        if keeper is None:
            return False
        context = keeper.context
        if not interrupts.is_owed():  # else this is another try of the same interrupt
            self._interrupted_at = now
            context.is_urgent |= keeper.can_copy_soon
        is_waiting = context.is_urgent and keeper.can_copy_soon and now - self._interrupted_at < _BOUNDARY_S
        return context.is_working or is_waiting

    def _news(self, checkpoint: Checkpoint | None) -> object:
        """Return a value that changes when the record needs to hear of the checkpoints again."""
        if checkpoint is None:
            return None
        return checkpoint.at, checkpoint.mismatch

    def is_pending(self) -> bool:
        """Ask for an assessment after each checkpoint, since a post-mortem knows only what is recorded."""
        keeper = self._keeper
        if (
            keeper
            and self._job_end
            and self._job_end.wants_a_copy(time.time(), keeper.context.writer.longest_s)
        ):
            keeper.context.is_urgent = True
        if self._termination and self._termination.is_owed:
            return True
        return keeper is not None and self._news(keeper.context.status.read()) != self._told

    def consider(self, findings: Findings, evidence: Evidence, state: State) -> Findings:
        if keeper := self._keeper:
            self._told = self._news(evidence.training.checkpoint)
            place = evidence.distributed.place
            is_in_a_group = place is not None and place.rank is not None
            if is_in_a_group or (evidence.distributed.ranks and not keeper.context.steps_here):
                keeper.refuse_ranks()
            is_short_of_memory = any(each.code == "out-of-memory" and each.forecast for each in findings)
            if is_short_of_memory and not self._warned_of_memory:
                self._warned_of_memory = True
                keeper.context.is_urgent = True
        return findings

    def act(self, report: Report, evidence: Evidence) -> None:
        if self._termination and report.checkpoint:
            self._termination.recorded_notes = report.checkpoint.notes

    def end(self, error: BaseException | None) -> None:
        self._close(finished=error is None)
        self._plan = None

    def _close(self, finished: bool) -> None:
        if keeper := self._keeper:
            try:
                with keeper.context.undisturbed():
                    keeper.close(finished)
            finally:
                hook.loops = hook.Passive()
                interrupts.postpone = bool
                self.scene.tap.after_backward = None
                self.scene.plan = None
                self.scene.keeper = None
                self._undo.close()
                self._keeper = None
                self._termination = None
