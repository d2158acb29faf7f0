"""What each difference from a saved run means, and whether that run goes on."""

from __future__ import annotations

import difflib
import enum
import functools
from dataclasses import dataclass, field

import torch

from nbguard.checkpoint.identity import wording
from nbguard.checkpoint.identity.compare import ABSENT, Aspect, Comparison, Difference
from nbguard.checkpoint.identity.inputs import Inputs, Today, clock_value, variable_key
from nbguard.checkpoint.identity.leftovers import Leftovers
from nbguard.checkpoint.position.sites import Line
from nbguard.checkpoint.state import converters, secrets
from nbguard.checkpoint.state.nodes import NUMERIC, PRIMITIVES, Attribute, Graph, Kind, Ref, Token, Value
from nbguard.checkpoint.state.paths import path_to
from nbguard.checkpoint.state.scopes import RANDOM

_LOADING = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "persistent_workers",
    "timeout",
    "_DataLoader__multiprocessing_context",
)
_TRANSIENT = ("grad", "_iterator", "_IterableDataset_len_called")
_OWN, _WHOLE = 0, 1  # the two hashes of a variable's origin


class Meaning(enum.Enum):
    LENGTH = enum.auto()  # it was raised
    CODE = enum.auto()  # of the loop
    LOADING = enum.auto()
    STRING = enum.auto()  # with no edit
    DATA = enum.auto()  # with no edit
    OTHER = enum.auto()  # another experiment, or it cannot be told


@dataclass
class Verdict:
    comparison: Comparison
    changes: dict[str, Meaning] = field(default_factory=dict)  # by their words
    kept_data: set[int] = field(default_factory=set)  # nodes that get the saved run's starting value
    kept_names: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)  # why the copy cannot be loaded at all
    rates: dict[int, float] = field(default_factory=dict)  # by today's node: how many times higher its lr is

    def words_for(self, *meanings: Meaning) -> list[str]:
        return [words for words, meaning in self.changes.items() if meaning in meanings]

    def obstacles(self, is_finished: bool) -> list[str]:
        """The changes that make it another run."""
        if is_finished:
            return self.words_for(Meaning.OTHER) + self.words_for(
                Meaning.CODE, Meaning.LOADING, Meaning.STRING, Meaning.DATA
            )
        return self.words_for(Meaning.OTHER) + self.misfits


class Judge:
    def __init__(
        self, saved: Inputs, copy: Graph, gone: set[int], today: Today, leftovers: Leftovers | None
    ) -> None:
        """`copy` is what the saved run had changed, and `gone` the nodes of its start that it had let go."""
        self._saved = saved
        self._copy = copy
        self._gone = gone
        self._today = today
        self._leftovers = leftovers
        self._old = saved.graph.nodes
        self._new = today.walk.graph.nodes
        self.verdict = Verdict(Comparison(saved, today, leftovers))
        self._judge_seed()
        self._judge_loop()
        differences = self.verdict.comparison.differences
        for difference in differences:
            if difference.is_read:
                self._judge(difference)
        self._keep_related_data([each for each in differences if not each.is_read])
        self._check_fit()

    def _add(self, meaning: Meaning, words: str) -> None:
        self.verdict.changes.setdefault(words, meaning)

    def _judge_seed(self) -> None:
        saved, today = self._saved, self._today.inputs
        if saved.seed != today.seed:
            before, now = ("not set" if seed is None else seed for seed in (saved.seed, today.seed))
            self._add(Meaning.OTHER, f"the seed: {before}, now {now}")
        elif saved.seed_origin != today.seed_origin and self._has_another_random_state():
            self._add(Meaning.OTHER, "the seed is set in another way")

    def _has_another_random_state(self) -> bool:
        return any(
            self._saved.owners.get(each.old, "").startswith(RANDOM)
            for each in self.verdict.comparison.differences
        )

    def _judge_loop(self) -> None:
        before, now = self._saved.site, self._today.inputs.site
        self._add_edits(list(before.lines), list(now.lines))
        dropped = sorted(
            set(self._saved.objects_read) - set(self._today.inputs.objects_read) - set(before.assigns)
        )
        added = sorted(
            set(self._today.inputs.objects_read) - set(self._saved.objects_read) - set(now.assigns)
        )
        if dropped and added:
            self._add(Meaning.OTHER, f"the loop used {dropped[0]}, and now uses {added[0]}")
        if len(before.length_numbers) != len(now.length_numbers):
            return
        for old, new in zip(before.length_numbers, now.length_numbers, strict=True):
            if old != new:
                self._add(
                    Meaning.LENGTH if new > old else Meaning.OTHER, f"the loop's length: {old}, now {new}"
                )

    def _add_edits(self, before: list[Line], now: list[Line]) -> bool:
        matcher = difflib.SequenceMatcher(None, before, now, autojunk=False)
        edits = [each for each in matcher.get_opcodes() if each[0] != "equal"]
        for _, old_start, old_end, new_start, new_end in edits:
            self._add(Meaning.CODE, wording.edit(before[old_start:old_end], now[new_start:new_end]))
        return bool(edits)

    def _variables_of(self, difference: Difference) -> tuple[str, str]:
        for name, number in self._saved.graph.roots.items():
            if number == difference.old:
                key = variable_key((name, difference.key.name))
                return key, key
        return self._saved.owners[difference.old], self._today.inputs.owners[difference.new]

    def _origins(self, difference: Difference, depth: int) -> tuple[str, str]:
        old, new = self._variables_of(difference)
        return self._saved.origins.get(old, ["", ""])[depth], self._today.inputs.origins.get(new, ["", ""])[
            depth
        ]

    def _is_unedited(self, difference: Difference) -> bool:
        before, now = self._origins(difference, _WHOLE)
        return bool(before) and before == now

    def _judge(self, difference: Difference) -> None:
        node = self._new[difference.new]
        if difference.aspect is Aspect.CODE:
            self._judge_code(difference)
        elif difference.aspect is Aspect.ENTRY:
            self._judge_entry(difference)
        elif difference.aspect is Aspect.SHAPE:
            self._add(Meaning.OTHER, self._words(difference))
        elif converters.is_random(node):
            before, now = self._origins(difference, _WHOLE)
            if before != now:  # else the copy has its state, wherever it has got to
                self._add(Meaning.OTHER, f"the random generator {self._path(difference)} was edited")
        elif (
            difference.old in self._saved.weights or self._old[difference.old].digest in self._weight_digests
        ):
            self._judge_weights(difference)
        else:
            self._judge_data(difference)

    @functools.cached_property
    def _weight_digests(self) -> set[str]:
        """A copy of the weights, such as the best ones so far, has one of these."""
        return {self._old[number].digest for number in self._saved.weights}

    def _path(self, difference: Difference) -> str:
        return path_to(self._today.walk, difference.new, difference.key)

    def _words(self, difference: Difference) -> str:
        return wording.difference(difference, self._saved.graph, self._today.walk)

    def _variable(self, difference: Difference) -> str:
        return self._variables_of(difference)[1].rpartition("/")[2]

    def _judge_code(self, difference: Difference) -> None:
        before, now = self._old[difference.old].facts, self._new[difference.new].facts
        name = now.get("name", "")
        if not (before.get("trains") and now.get("trains")):
            self._add(
                Meaning.OTHER,
                f"the code of {wording.function_name(self._today.walk, difference.new)} was edited",
            )
        elif not self._add_edits(self._saved.code.get(name, []), self._today.inputs.code.get(name, [])):
            self._add(Meaning.CODE, f"the code of {name}() was edited")

    def _judge_weights(self, difference: Difference) -> None:
        name = self._variable(difference)
        before, now = self._origins(difference, _OWN)
        is_seeded = (
            self._saved.seed is not None and self._variables_of(difference)[0] not in self._saved.unseeded
        )
        if self._leftovers and self._leftovers.is_same_weight(self._today.walk.objects[difference.new]):
            self._add(Meaning.OTHER, f"the weights of {name} were changed after the run had stopped")
        elif is_seeded or before != now or self._saved.trained_by != self._today.inputs.trained_by:
            self._add(Meaning.OTHER, f"{name} starts from other weights")
        elif not self._is_replaced(difference.old):  # frozen weights that were made at random
            self._keep(difference)

    def _is_replaced(self, number: int) -> bool:
        """Whether its starting value no longer matters."""
        node = self._copy.nodes.get(number)
        return number in self._gone or (
            node is not None and (node.kind not in NUMERIC or node.data is not None)
        )

    def _judge_data(self, difference: Difference) -> None:
        if not self._is_unedited(difference):
            self._add(Meaning.OTHER, f"{self._path(difference)} has other values")
        elif self._is_replaced(difference.old):
            self._add(Meaning.DATA, f"{self._variable(difference)} has other values")
        else:
            self._keep(difference)

    def _keep(self, difference: Difference) -> None:
        name = self._variable(difference)
        self._add(Meaning.DATA, f"{name} has other values")
        self.verdict.kept_data.add(difference.old)
        if name not in self.verdict.kept_names:
            self.verdict.kept_names.append(name)

    def _keep_related_data(self, unread: list[Difference]) -> None:
        """The other half of a random split is not read by the training, but must match it."""
        walk = self._today.walk
        steps: set[str] = set()
        for number in self.verdict.kept_data:
            if origin := self._today.origin_of(walk.owners[self.verdict.comparison.pairs[number]]):
                steps |= origin.steps
        for difference in unread if steps else ():
            node = self._new[difference.new]
            is_random = converters.is_random(node)
            if (
                difference.aspect is Aspect.CONTENT
                and not is_random
                and not self._is_replaced(difference.old)
            ):
                origin = self._today.origin_of(walk.owners[difference.new])
                if origin and origin.steps & steps and self._is_unedited(difference):
                    self._keep(difference)

    def _judge_entry(self, difference: Difference) -> None:
        before, now = difference.old_value, difference.new_value
        name = difference.key.name if isinstance(difference.key, Attribute) else difference.key
        owner = self._today.walk.objects[difference.new]
        if self._is_incidental(difference, name):
            return
        if name == "lr" and type(before) is float and type(now) is float and before:
            self.verdict.rates[difference.new] = now / before
        if issubclass(type(owner), torch.utils.data.DataLoader) and name in _LOADING:
            meaning = Meaning.LOADING
        elif self._is_a_raised_length(name, before, now):
            meaning = Meaning.LENGTH
        elif _is_text(before) and _is_text(now) and self._is_unedited(difference):
            meaning = Meaning.STRING
        else:
            meaning = Meaning.OTHER
        self._add(meaning, self._words(difference))

    def _is_incidental(self, difference: Difference, name: Value) -> bool:
        before, now = difference.old_value, difference.new_value
        if isinstance(difference.key, Attribute) and name in _TRANSIENT:
            return True
        # A variable that only one has is left from an earlier run, or is new with an edit of the code.
        is_left_over = before == ABSENT or (now == ABSENT and name in self._saved.site.assigns)
        if is_left_over and self._new[difference.new].kind is Kind.SCOPE:
            return True
        for value, nodes in ((before, self._old), (now, self._new)):
            if type(value) is Ref and nodes[value].kind is Kind.OPAQUE:
                return True
        if name == "training" and difference.old in self._copy.nodes:  # the loop sets it itself
            return True
        was_a_time = _is_among(before, self._saved.clocks.get(difference.old, []))
        return was_a_time and _is_among(now, self._today.inputs.clocks.get(difference.new, []))

    @functools.cached_property
    def _names_in_functions(self) -> set[str]:
        return self._today.names_that_count()

    def _is_a_raised_length(self, name: Value, before: Value, now: Value) -> bool:
        if not (type(before) in (int, float) and type(now) in (int, float) and now > before):
            return False
        is_the_length = name in self._saved.site.length_names and name in self._today.inputs.site.length_names
        return is_the_length and name not in self._names_in_functions

    def _check_fit(self) -> None:
        """The trained weights must be the same in number and in shape."""
        pairs = self.verdict.comparison.pairs
        misfits = self.verdict.misfits
        trained = {
            number for number in self._saved.weights if number in self._copy.nodes
        } | self._saved.optimized
        for difference in self.verdict.comparison.differences:
            if difference.aspect is Aspect.SHAPE and difference.old in trained:
                if self._old[difference.old].facts.get("shape") != self._new[difference.new].facts.get(
                    "shape"
                ):
                    misfits.append(self._words(difference))
            elif difference.is_read and self._has_lost_its_state(difference):
                misfits.append(self._words(difference))
        for number in sorted(trained - pairs.keys())[:1]:
            name = self._saved.owners[number].rpartition("/")[2]
            misfits.append(f"the copy has weights of {name} that this cell does not have")
        for number in sorted(
            self._today.inputs.optimized - {pairs.get(each) for each in self._saved.optimized}
        )[:1]:
            misfits.append(f"the copy lacks {path_to(self._today.walk, number)}")

    def _has_lost_its_state(self, difference: Difference) -> bool:
        """Whether an object that the training had changed is gone, or is of another class."""
        before = difference.old_value
        if type(before) is not Ref or self._old[before].kind is not Kind.OBJECT:
            return False
        if self._is_incidental(difference, getattr(difference.key, "name", difference.key)):
            return False
        seen = set(self.verdict.comparison.pairs)
        pending = [before]
        while pending:
            number = pending.pop()
            if number not in seen:
                seen.add(number)
                pending += self._old[number].refs()
                # A layer that was only switched between training and evaluation has nothing to lose.
                if number in self._copy.nodes and "training" not in self._old[number].attributes:
                    return True
        return False


def _is_text(value: Value) -> bool:
    return type(value) is str or (type(value) is Token and value.kind in (secrets.HASH, "path", "bytes"))


def _is_among(value: Value, times: list[float | int | str]) -> bool:
    is_a_date = type(value) is Token and value.kind in ("date", "datetime")
    return (type(value) in PRIMITIVES or is_a_date) and clock_value(value) in times
