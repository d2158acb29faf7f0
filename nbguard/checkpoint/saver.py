"""Take a checkpoint ("copy") of one training loop, and write it to disk.

A copy holds only what differs from the *baseline*, the state when the loop began. The baseline is written
once, with the first copy, in a file called the *start*.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbguard.checkpoint import caveats, weights
from nbguard.checkpoint.context import Context
from nbguard.checkpoint.identity.inputs import Today
from nbguard.checkpoint.position.levels import Level, Position, place_in_words
from nbguard.checkpoint.state import changes, converters, tensors
from nbguard.checkpoint.state.atoms import LONGEST_BYTES
from nbguard.checkpoint.state.baseline import Baseline
from nbguard.checkpoint.state.changes import ChangeWalk
from nbguard.checkpoint.state.nodes import FINGERPRINTED, NUMERIC, Graph, Kind
from nbguard.checkpoint.state.scopes import RANDOM, Scopes
from nbguard.checkpoint.state.walk import Variable
from nbguard.checkpoint.status import Caveat
from nbguard.checkpoint.storage import copies, disk, files
from nbguard.checkpoint.storage.copies import START_SUFFIX, Copy, Start
from nbguard.checkpoint.storage.facts import Facts
from nbguard.checkpoint.storage.runs import COPY_SUFFIX, CopyEntry, Run, StageEntry, losses_file
from nbguard.log import logger

KEPT_DATA_LIMIT = 64 * 10**6  # bytes of unchanged data that a start may hold
# Each copy repeats up to so many bytes of a model's unchanged weights, so that the model loads whole.
_FROZEN_LIMIT = 64 * 10**6
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class _Job:
    """All that the writer needs to write one copy."""

    name: str
    copy: Copy
    start: Start | None  # with the stage's first copy
    is_end: bool
    named: dict[str, Any] = field(default_factory=dict)  # models' weights, by their names in the file
    trained: list[Any] = field(default_factory=list)  # weights, which must not hold NaN
    unchecked: dict[int, Any] = field(default_factory=dict)  # frozen weights for the writer to check, by node
    own: str = ""  # the name of a trainer's own checkpoint

    def detach(self) -> None:
        """Replace the live tensors by copies, so that the training can go on."""
        clones: dict[int, Any] = {}
        originals = []  # held, so that no id is reused

        def clone(value: Any) -> Any:
            if id(value) not in clones:
                originals.append(value)
                clones[id(value)] = tensors.host_copy(value)
            return clones[id(value)]

        graphs = [self.copy.changes]
        if self.start:
            graphs.append(self.start.kept)
        for graph in graphs:
            for number, node in graph.nodes.items():
                if node.data is not None:
                    graph.nodes[number] = replace(node, data=clone(node.data))
        self.named = {name: clone(each) for name, each in self.named.items()}
        self.trained = list(map(clone, self.trained))


class Saver:
    def __init__(
        self, context: Context, today: Today, entry: StageEntry, run_to_write: Callable[[], Run]
    ) -> None:
        self.baseline = Baseline(today.walk)
        self.entry = entry
        self._context = context
        self._run_to_write = run_to_write
        self._inputs = today.inputs
        self.read = today.reads.nodes  # the nodes that the loop can read
        self._related = today.related_variables()
        self._start_files: dict[Path, str] = {}  # by the folder of the run
        # Weights that are infinite from the start are so on purpose, as a mask is.
        self._refuses_infinity = context.cell.keeps_only_finite and not any(
            weights.holds_infinity(tensors.plain(each))
            for each in today.trained_weights()
            if tensors.has_plain_values(each)
        )

    @property
    def _start_file(self) -> str:
        """The name of the start's file, or "" if it is still to be written or someone has deleted it."""
        run = self._run_to_write()
        name = self._start_files.get(run.folder)
        if name and run.path(name).exists():
            return name
        return ""

    def save(self, scopes: Scopes, path: list[Level], at_once: bool, is_end: bool = False) -> None:
        """Take a copy. `path` has the running loops, outermost first.

        With `at_once` the live tensors are written in this thread, which needs no second copy of them in
        memory.
        """
        self._context.writer.wait()
        began = time.monotonic()
        found, walk = changes.capture(self.baseline, scopes, check_later=not at_once)
        said = caveats.find(walk, self.read, path)
        for subject, text in said.items():
            self._context.status.caveat(subject, text)
        facts = self._facts(place_in_words(path, self._context.step), walk)
        facts = replace(facts, caveats=tuple(said.values()), has_random_workers=Caveat.WORKERS in said)
        position = [self._position_of(level, level is path[-1], is_end) for level in path]
        job = self._job(Copy(facts, found.graph, position, self._gone(walk)), walk, is_end)
        job.named = self._named(scopes, walk)
        job.trained = [
            node.data for number, node in found.graph.nodes.items() if tensors.is_weight(walk.objects[number])
        ]
        job.unchecked = found.unchecked
        if at_once:
            self._write(job, began, pause=0.0)
        else:
            job.detach()
            pause = time.monotonic() - began
            self._context.writer.submit_copy(functools.partial(self._write, job, began, pause))

    def save_own(
        self,
        scopes: Scopes,
        facts: Facts,
        position: Position,
        trained: list[Any],
        write: Callable[[Path], None],
    ) -> None:
        """Take a copy for a trainer.

        `write` makes the trainer's own checkpoint, and ours adds the random state.
        """
        self._context.writer.wait()
        began = time.monotonic()
        walk = None
        if not self._start_file:
            _, walk = changes.capture(self.baseline, scopes, check_later=False)
        random_state, _ = changes.capture(self.baseline, {RANDOM: scopes[RANDOM]}, check_later=False)
        nodes = self.baseline.graph.nodes
        # The trainer's checkpoint replaces the trained weights and the buffers.
        theirs = {
            number
            for number in self._inputs.weights
            if number in self._inputs.optimized or "Parameter" not in nodes[number].type
        }
        copy = Copy(facts, random_state.graph, [position], gone=theirs)
        job = self._job(copy, walk, is_end=position.exit is not None)
        job.trained = trained
        job.own = f"{job.name}.trainer"
        self._write(job, began, pause=0.0, write_own=write)

    def _facts(self, place: str, walk: ChangeWalk) -> Facts:
        devices = {
            node.facts.get("device", "cpu") for node in walk.graph.nodes.values() if node.kind is Kind.TENSOR
        }
        return replace(self._context.facts(place), is_on_a_gpu=bool(devices - {"cpu", "meta"}))

    def _job(self, copy: Copy, walk: ChangeWalk | None, is_end: bool) -> _Job:
        run = self._run_to_write()
        start = None
        if walk and not self._start_file:
            start = Start(self._inputs, self._kept_data(walk))
        job = _Job(run.new_name(), copy, start, is_end)
        if not is_end:
            file = job.name + COPY_SUFFIX
            self._context.losses.begin(run.path(losses_file(file)), run.path(file))
        return job

    def _position_of(self, level: Level, is_innermost: bool, is_end: bool) -> Position:
        """Return a loop's position, with its marks cut down to what has changed."""
        position = level.position(is_innermost, is_end)
        if position.entry:
            position.entry = changes.only_changed(position.entry, self.baseline)
        if position.turn:
            position.turn = changes.only_changed(position.turn, self.baseline)
        for name, ending in position.endings.items():
            position.endings[name] = replace(ending, mark=changes.only_changed(ending.mark, self.baseline))
        return position

    def _gone(self, walk: ChangeWalk) -> set[int]:
        """Return the baseline's tensors and other data that no variable leads to any more."""
        nodes = self.baseline.graph.nodes
        return {
            number for number in nodes.keys() - walk.graph.nodes.keys() if nodes[number].kind in FINGERPRINTED
        }

    def _kept_data(self, walk: ChangeWalk) -> Graph:
        """Return the unchanged data for the start: whole variables, smallest first, up to the limit."""
        members: dict[Variable, dict[int, Any]] = collections.defaultdict(dict)
        sizes: collections.Counter[Variable] = collections.Counter()
        for number, node in self.baseline.graph.nodes.items():
            owner = self.baseline.owners.get(number)
            if node.kind not in FINGERPRINTED or owner is None or owner not in self._related:
                continue
            if (
                number in self.baseline.overwritten
                or number not in walk.objects
                or number in self._inputs.optimized
            ):
                continue
            value = walk.objects[number]
            if node.kind in NUMERIC:
                size = tensors.size_of(value) if tensors.has_plain_values(value) else 0
            elif number in self.baseline.changed or converters.is_random(node):
                continue
            elif converters.for_value(value) is converters.BYTE_ARRAY and len(value) <= LONGEST_BYTES:
                continue  # it may be a key
            else:
                size = node.facts["size"]
            members[owner][number] = value
            sizes[owner] += size
        kept: dict[int, Any] = {}
        room = KEPT_DATA_LIMIT
        for owner in sorted(members, key=sizes.__getitem__):
            room -= sizes[owner]
            if room >= 0:
                kept |= members[owner]
        return changes.values_of(self.baseline, kept)

    def _named(self, scopes: Scopes, walk: ChangeWalk) -> dict[str, Any]:
        """Return the weights of each model that has changed, under names such as `model/0.weight`."""
        named: dict[str, Any] = {}
        for path, model in weights.models_in(scopes).items():
            changed = {}
            frozen = {}
            for name, weight in weights.weights_of(model, f"{path}/").items():
                node = walk.graph.nodes.get(walk.numbers.get(id(weight), -1))
                if node and node.kind is Kind.TENSOR and files.can_be_named(weight):
                    if node.data is None:
                        frozen[name] = tensors.plain(weight)
                    else:
                        changed[name] = node.data
            named |= changed
            if changed and sum(map(tensors.size_of, frozen.values())) <= _FROZEN_LIMIT:
                named |= frozen
        return named

    def _write(
        self, job: _Job, began: float, pause: float, write_own: Callable[[Path], None] | None = None
    ) -> None:
        """Write the copy, or tell the card why not, and set when the next is due.

        `pause` is how long the training waited for a copy that is written in the background, and otherwise 0.
        """
        context = self._context
        cpu = time.thread_time()
        nodes = self.baseline.graph.nodes
        try:
            written = {
                number
                for number, value in job.unchecked.items()
                if tensors.digest_of(value) != nodes[number].digest
            }
            if written:
                self.baseline.overwritten |= written
                return  # a copy is still due, and the next will hold them
            if any(map(weights.holds_nan, job.trained)):
                context.note_unwritten(self._run_to_write(), "the weights contain NaN", is_full=False)
            elif self._refuses_infinity and any(map(weights.holds_infinity, job.trained)):
                context.note_unwritten(self._run_to_write(), "the weights contain inf", is_full=False)
            else:
                self._write_files(job, write_own)
        except Exception as error:
            logger.debug("A checkpoint was not written", exc_info=True)
            with contextlib.suppress(OSError):
                self._run_to_write().delete_unlisted()
            is_full = getattr(error, "errno", 0) in _NO_ROOM
            context.note_unwritten(self._run_to_write(), f"{type(error).__name__}: {error}", is_full)
        if pause > 0:  # in the background only the writer's CPU time counts
            cpu_spent = time.thread_time() - cpu
            cost = pause + cpu_spent
        else:
            cost = time.monotonic() - began
        context.writer.longest_s = max(context.writer.longest_s, time.monotonic() - began)
        context.writer.due_at = began + context.writer.interval(cost)

    def _write_files(self, job: _Job, write_own: Callable[[Path], None] | None) -> None:
        run = self._run_to_write()
        run.create()
        if job.start:
            start_file = job.name + START_SUFFIX
            copies.write_start(run.path(start_file), job.start, self.baseline.secrets)
        else:
            start_file = self._start_files[run.folder]
        if write_own:
            with disk.replacing(run.path(job.own)) as draft:
                write_own(draft)
        file = job.name + COPY_SUFFIX
        copies.write_copy(run.path(file), job.copy, job.named, self.baseline.secrets)
        facts = job.copy.facts
        size = sum(disk.size_of(run.path(name)) for name in (file, start_file, job.own) if name)
        entry = CopyEntry(
            file=file,
            start=start_file,
            step=facts.step,
            place=facts.place,
            at=facts.at,
            is_end=job.is_end,
            size=size,
            own=job.own,
        )
        run.add(self.entry, entry)
        self._start_files[run.folder] = start_file
        self._context.note_copy(run, facts)
