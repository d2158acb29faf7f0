"""How far a cell's loops have come, and how long they will still take."""

from __future__ import annotations

from dataclasses import dataclass

from nbguard.model.code import Frame


@dataclass(frozen=True)
class Count:
    """One loop's place, such as "epoch 3 of 40"."""

    unit: str
    number: int  # from 1
    total: int | None = None


@dataclass(frozen=True)
class TimeLeft:
    seconds: float  # rounded to what the rate supports
    words: str  # such as "about 2 h 10 min left"


@dataclass(frozen=True)
class LongTurn:
    """One turn of a loop, such as an episode, that has gone on far longer than the earlier ones."""

    unit: str
    seconds: float
    usual_seconds: float
    turns: int = 0  # of the loop inside it that has no known end; 0 if they cannot be counted
    usual_turns: int = 0


@dataclass(frozen=True)
class Progress:
    """Where the training is. Whatever is not known for sure is left out."""

    counts: tuple[Count, ...] = ()  # the outermost loop is first
    steps: int = 0  # of optimizers in this cell, or calls of backward() where there is no optimizer
    loss: float | None = None  # the latest that backward() was given
    left: TimeLeft | None = None
    evaluation: Count | None = None  # set while a loader's batches are used without training
    evaluation_left: TimeLeft | None = None
    long_turn: LongTurn | None = None
    curve: tuple[float, ...] = ()  # the mean loss in each of a few equal parts of the run so far

    @property
    def share_done(self) -> float | None:
        """How much of the outermost loop is done, from 0 to 1, if its total is known."""
        share = None
        for count in reversed(self.counts):
            if not count.total:
                share = None
                continue
            is_innermost = count is self.counts[-1] and self.evaluation is None
            of_this_turn = 1.0 if is_innermost else (share or 0.0)
            share = min(1.0, max(0.0, (count.number - 1 + of_this_turn) / count.total))
        return share


@dataclass(frozen=True)
class Overrun:
    """A `for` loop that has gone past the length of its dataset."""

    site: Frame
    dataset: str  # its class
    name: str  # the expression that the loop goes over
    length: int  # what `__len__` gives
    reached: int  # samples of a dataset that is indexed, or else steps
    seconds: float  # since it was first seen past that length
    may_end_early: bool = False  # it has a `break`, a `return` or a `raise`
    loader: int | None = None  # the key of the loader, if there is one
    batches: int = 0  # how many that length would give, over all workers
    is_indexed: bool = False  # it has no `__iter__`, so only an IndexError ends the loop


@dataclass(frozen=True)
class Hotspot:
    """Where the time goes in a cell that has had no batch and no step for a while."""

    function: Frame | None = None  # the innermost function that most sampled stacks are in
    loop: Frame | None = None  # the loop that `count` is of
    count: Count | None = None
    left: TimeLeft | None = None
