"""Decide which run a cell's checkpoints go to: a saved one, a new one, or a branch of a saved one.

A run is a folder with the checkpoints ("copies") of a cell's stages, and a stage is one outermost loop that
trains. A branch is a new run that begins with the earlier stages of another.
"""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable
from dataclasses import replace

from nbguard.checkpoint import format1
from nbguard.checkpoint.context import Context
from nbguard.checkpoint.errors import CheckpointError
from nbguard.checkpoint.identity import provenance
from nbguard.checkpoint.identity.inputs import Today
from nbguard.checkpoint.identity.leftovers import Leftovers, history
from nbguard.checkpoint.matching import Match, Matcher
from nbguard.checkpoint.position.sites import Site
from nbguard.checkpoint.resumption import FromCopy, Resumption
from nbguard.checkpoint.saver import Saver
from nbguard.checkpoint.stage import Stage
from nbguard.checkpoint.state import baseline, class_cache, scopes
from nbguard.checkpoint.status import Note
from nbguard.checkpoint.storage import disk
from nbguard.checkpoint.storage.runs import Index, Run, StageEntry
from nbguard.checkpoint.storage.store import Store
from nbguard.log import optional
from nbguard.model.units import counted, size

CLUTTER_LIMIT = 10**9  # bytes of other runs, above which the card speaks of them
_LEFTOVERS_KEPT = 4  # unfinished runs for which this process remembers the state that they left


class Lineage:
    def __init__(self, context: Context, store: Store, site_keys: set[str]) -> None:
        self._context = context
        self._cell = context.cell
        self._store = store
        self._site_keys = site_keys  # of the cell's loops
        self._run: Run | None = None
        self._locked: list[Run] = []
        self._passed: list[StageEntry] = []  # the stages of this cell so far that the run has
        self._title = ""
        self._continues = ""  # the name of the run that a new run goes on from
        self._last_has_failed = False
        self._forced: Run | None = None  # the run that --resume-from names
        if self._cell.resume_from:
            self._forced = store.find(self._cell.resume_from)
        listing = store.list(self._cell.notebook)
        self.runs = listing.runs
        context.on_mismatch = self._branch  # so that the saved run's copies stay
        for folder, why in listing.unreadable.items():
            context.status.note(
                Note.UNREADABLE, f"The run in {folder} cannot be read, so it is left alone: {why}"
            )

    @functools.cached_property
    def _history(self) -> provenance.Origins:
        return provenance.of_history(self._cell.earlier_cells())

    def look(self, site: Site, extra: scopes.Scopes | None = None) -> Today:
        """Describe this kernel as the loop begins.

        `extra` has the loop's variables, if no frame of the user's has them.
        """
        today = Today(self._cell.namespace, site, self._history, extra or {})
        today.inputs.trained_by = history.trainers_of(today.trained_weights())
        return today

    def has_saved(self, site: str, occurrence: int) -> bool:
        run = self._run or self._forced
        return bool(run and run.stage(site, occurrence))

    def _hold(self, run: Run) -> bool:
        """Lock the run until the cell ends. Return whether that succeeded."""
        if run.lock() and run not in self._locked:
            self._locked.append(run)
        return run in self._locked

    def _candidates(self) -> list[Run]:
        """Return the runs that the next stage may resume: those that have had the same earlier stages."""
        runs = []
        for run in self.runs:
            if self._run and run.folder == self._run.folder:
                runs.append(self._run)  # its index is newer than the listed one
            else:
                runs.append(run)
        if self._forced:
            runs = [run for run in runs if run.index.continues == self._forced.name]
        if self._passed:
            runs = [run for run in runs if any(stage.id == self._passed[-1].id for stage in run.index.stages)]
        return runs

    def match(self, today: Today, occurrence: int) -> Match | None:
        """Return the saved stage to resume. If there is none, tell the card why."""
        cell = self._cell
        status = self._context.status
        if not (cell.resume or self._forced):
            self._mention_unfinished_run()
            return None
        matcher = Matcher(cell, today, occurrence, self._site_keys)
        choice = matcher.choose(self._candidates(), self._run)
        if choice.match and self._hold(choice.match.run):
            return choice.match
        if self._forced:
            return self.forced_match(today, occurrence)
        if choice.note:
            status.note(Note.START, choice.note)
        elif not self._passed:
            status.note(
                Note.NOTHING_SAVED,
                "There is no checkpoint of this cell yet, so it starts from the beginning.",
            )
        return None

    def forced_match(self, today: Today, occurrence: int) -> Match | None:
        """Return the stage to resume from the run that --resume-from names, if any.

        A run with none of this cell's loops gives only its last weights.
        """
        run = self._forced
        if run is None:
            return None
        stage = run.stage(today.inputs.site.key, occurrence)
        has_other_loops = not any(each.site in self._site_keys for each in run.index.stages)
        if stage is None and has_other_loops and not self._continues and run.index.stages:
            stage = run.index.stages[-1]
        if not (stage and stage.copies and stage.copies[-1].file):
            return None
        if not self._hold(run):
            raise CheckpointError(
                f"Another kernel is training the run {run.name} now. Nothing has been overwritten."
            )
        return Matcher(self._cell, today, occurrence, self._site_keys).force(run, stage)

    def _mention_unfinished_run(self) -> None:
        runs = [run for run in self.runs if self._cell.is_the_cell_of(run) and not run.index.finished]
        if runs and not self._passed:
            steps = counted(max(run.step for run in runs), "step")
            self._context.status.note(
                Note.START,
                f"This starts from the beginning. An unfinished run's checkpoint, of {steps}, "
                "is kept for --resume.",
            )

    def prepare(
        self,
        today: Today,
        occurrence: int,
        match: Match | None,
        describe: Callable[[Today], None] | None = None,
    ) -> tuple[Saver, Resumption]:
        """Rewind this kernel if it resumes, and settle which run the stage's copies go to.

        `describe` is given the state after the rewind, to add what only the caller knows.
        """
        self._context.on_training()
        site = today.inputs.site
        if not self._title:
            self._title = site.title
            self._mention_clutter()
        entry = StageEntry(id=secrets.token_hex(6), site=site.key, occurrence=occurrence, header=site.header)
        if match is None:
            if self._run and self._run.stage(site.key, occurrence):
                self._branch()
            return self._saver(today, entry), Resumption(self._context)
        if not match.entry.file:  # its end was not kept, so it runs again
            self._run = match.run
            return self._saver(today, replace(entry, id=match.stage.id)), Resumption(self._context)
        resumption = FromCopy(self._context, match, today)
        if describe:
            describe(resumption.today)
        is_another_run = match.is_forced and bool(match.obstacles or not match.copy.position)
        if is_another_run or (resumption.is_extended and match.stage is not match.run.index.stages[-1]):
            if match.is_forced:
                self._continues = match.run.name
            if self._run is None or self._run.folder == match.run.folder:
                self._branch()
        else:
            self._run = match.run
            if not resumption.is_extended:
                entry = replace(entry, id=match.stage.id)
        saver = self._saver(resumption.today, entry)
        saver.baseline.overwritten |= resumption.stale & saver.baseline.addresses.keys()
        return saver, resumption

    def _saver(self, today: Today, entry: StageEntry) -> Saver:
        return Saver(self._context, today, replace(entry, signature=today.signature()), self.run_to_write)

    def begin_stage(self, site: Site, occurrence: int) -> Stage:
        __tracebackhide__ = True
        today = self.look(site)
        match = self.match(today, occurrence)
        saver, resumption = self.prepare(today, occurrence, match)
        return Stage(self._context, saver, self.in_format_1(site, match, resumption), self.end_stage)

    def in_format_1(self, site: Site, match: Match | None, resumption: Resumption) -> Resumption:
        """Return the resumption to use: with no match, it may be one from a run in format 1."""
        if match is None and self._old_resumption:
            return self._old_resumption.for_next_loop(site, resumption)
        return resumption

    @functools.cached_property
    def _old_resumption(self) -> format1.FromFormat1 | None:
        if self._run or not (self._cell.resume or self._forced):
            return None
        run = self._forced or format1.choose(self.runs, self._cell, self._context.status)
        if run is None or run.index.format != 1:
            return None
        self._continues = run.name
        return format1.FromFormat1(self._context, run)

    def _new_index(self) -> Index:
        cell = self._cell
        return Index(
            cell_id=cell.id,
            cell=self._title,
            cell_hash=cell.hash,
            block=cell.block,
            entry=cell.entry,
            continues=self._continues,
        )

    def _branch(self) -> None:
        """Leave the saved run as it is, and start a new one with the stages that the two have in common."""
        source = self._run
        self._run = None
        if source and self._passed:
            run = self.run_to_write()
            run.create()
            passed = [source.stage(each.site, each.occurrence) for each in self._passed]
            run.take_stages(source, [each for each in passed if each])
            run.save(run.index)

    def run_to_write(self) -> Run:
        if self._run is None:
            self._run = self._store.new_run(self._cell.notebook, self._new_index())
            self._locked.append(self._run)
        return self._run

    def end_stage(self, entry: StageEntry, failed: bool) -> None:
        self._context.writer.wait()
        self._last_has_failed = failed
        if self._run and (stage := self._run.stage(entry.site, entry.occurrence)):
            self._passed.append(stage)

    def _mention_clutter(self) -> None:
        """Tell the card if other unfinished runs take much disk space."""
        own = {run.folder for run in self._locked}
        with optional("Measuring the other runs"):
            runs = [
                run for run in self._store.list().runs if run.folder not in own and not run.index.finished
            ]
            total = sum(disk.size_of(run.folder) for run in runs)
            if total > CLUTTER_LIMIT:
                note = (
                    f"Other unfinished runs take {size(total)} of disk space. "
                    "%nbguard runs lists them, and can delete them."
                )
                self._context.status.note(Note.CLUTTER, note)

    def close(self, finished: bool) -> None:
        try:
            self._close(finished and not self._last_has_failed)
        finally:
            for run in self._locked:
                run.unlock()
            class_cache.forget()

    def _close(self, finished: bool) -> None:
        run = self._run
        if self._forced and self._context.status.read().resumed_at is None and finished:
            self._context.status.note(
                Note.START, f"No loop of this cell is in the run {self._forced.name}, so nothing was resumed."
            )
        if run is None or not run.index.stages:
            return
        if finished:
            self._note_finished(run)
        else:
            self._note_unfinished(run)

    def _note_finished(self, run: Run) -> None:
        history.finished.add(run.name)
        history.leftovers.pop(run.name, None)
        if run.index.finished and self._context.restored and not self._context.steps_here:
            self._context.status.note(Note.RESTORED, "")
            self._context.status.note(
                Note.START,
                "This run had finished. Its state is restored from the checkpoint, and nothing was "
                "trained. To train from the beginning, use --checkpoint.",
            )
        run.save(replace(run.index, finished=True, cell_id=self._cell.id, cell_hash=self._cell.hash))

    def _note_unfinished(self, run: Run) -> None:
        """Remember the state that the run leaves behind, so that this kernel can resume it."""
        history.failed_in[run.name] = (self._cell.execution,)
        history.leftovers.pop(run.name, None)  # so that it becomes the newest entry
        history.leftovers[run.name] = Leftovers(baseline.snapshot(scopes.running(self._cell.namespace)))
        for name in list(history.leftovers)[:-_LEFTOVERS_KEPT]:
            del history.leftovers[name]
