"""How today's training differs from a saved run."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from nbguard.checkpoint.identity.compare import Comparison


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
