"""All that is known about one code, and the discovery of every such declaration."""

from __future__ import annotations

import enum
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from nbguard import diagnoses
from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.error_patterns import Phrases
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix, Severity

Explain = Callable[[Failure, Evidence], Finding | None]


class Trait(enum.Flag):
    NONE = 0
    MAY_STOP = enum.auto()  # its watch may end the cell. A failure that is hopeless ends it under any code
    NEEDS_RESTART = enum.auto()  # when it comes of an error that ends the CUDA context
    RECOVERABLE = enum.auto()  # new workers cure it
    SHORTAGE = enum.auto()  # so do fewer workers and less prefetch
    TAINTS = enum.auto()  # its samples must never be loaded in the kernel
    STALL = enum.auto()  # a wait, which the next batch ends
    POLLS = enum.auto()  # the cell moves about while it waits, so a stop must land wherever it is
    SLOW = enum.auto()  # its note is about speed
    HELD = enum.auto()  # the user's variables may hold what runs out, and are worth a search
    ALWAYS_FATAL = enum.auto()  # its words explain a death even with no exit status


@dataclass(frozen=True)
class Diagnosis:
    """A family of codes may share its functions."""

    code: str
    rank: int  # a cause has a lower one than the symptoms that it can produce
    section: str  # of the manual
    manual: str
    phrases: Phrases = ()  # by which an error shows it. A log is searched for these and no others
    details: Phrases = ()  # other words that it reads, which a log's line breaks must not hide
    explain: Explain | None = None  # for a failure whose text has one of the phrases
    infer: Explain | None = None  # for every failure, from facts other than its text
    watch: Callable[[Evidence], Iterable[Finding]] | None = None  # for trouble that has raised nothing
    review: Callable[[list[Finding], Evidence, Explain], list[Finding]] | None = None  # of all that was found
    traits: Trait = Trait.NONE
    lapsed: str = ""  # the note that stays of a forecast that did not come true


@functools.cache
def catalogue() -> dict[str, Diagnosis]:
    """By code, in order of rank: each one that a module of `nbguard.diagnoses` holds."""
    names = [each.name for each in pkgutil.iter_modules(diagnoses.__path__, f"{diagnoses.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    found = sorted((each for each in values if isinstance(each, Diagnosis)), key=lambda each: each.rank)
    return {each.code: each for each in found}


def has(finding: Finding, trait: Trait) -> bool:
    """A stored finding may have a newer release's code."""
    return finding.code in catalogue() and trait in catalogue()[finding.code].traits


def order(finding: Finding) -> tuple[int, float]:
    """Of the notes, one that tells of a recovery comes first."""
    tier = 0 if finding.severity == "error" else 1 if finding.alarm else 2 if finding.repaired else 3
    return tier, catalogue()[finding.code].rank if finding.code in catalogue() else float("inf")


def in_a_log(code: str, title: str, explanation: str, *fixes: Fix, severity: Severity = "error") -> Explain:
    """For a failure that a live guard knows from facts, and a log only from its words."""
    guard = Fix("Run it again in a guarded cell, which names the line and the sample", "%%guarded_train")

    def explain(failure: Failure, evidence: Evidence) -> Finding | None:
        if not failure.logged or failure.error is None:
            return None
        lines = [wording.headline(failure.error), *wording.whereabouts(failure.error.frames)[:1]]
        return replace(failure.finding(code, title, explanation, lines, [*fixes, guard]), severity=severity)

    return explain
