"""All that is known about one code, and the discovery of every such declaration."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from nbguard import diagnoses
from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix, Severity
from nbguard.model.traits import Trait
from nbguard.patterns.errors import Phrases

Explain = Callable[[Failure, Evidence], Finding | None]


@dataclass(frozen=True)
class Diagnosis:
    """A family of codes may share its functions."""

    code: str
    priority: int  # a cause has a lower one than the symptoms that it can produce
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
    """By code, in order of priority: each one that a module of `nbguard.diagnoses` holds."""
    names = [each.name for each in pkgutil.iter_modules(diagnoses.__path__, f"{diagnoses.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    found = sorted((each for each in values if isinstance(each, Diagnosis)), key=lambda each: each.priority)
    return {each.code: each for each in found}


def manual_entry(code: str) -> str:
    """Return the manual's paragraph about a code, as plain text. Raise LookupError for an unknown one."""
    diagnosis = catalogue().get(code.strip("[]`").lower())
    if diagnosis is None:
        raise LookupError(
            f"No finding has the code {code[:60]!r}. The codes are: {', '.join(sorted(catalogue()))}."
        )
    without_links = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", diagnosis.manual)
    return f"{diagnosis.code}\n\n{textwrap.fill(' '.join(without_links.split()), 100)}"


def traits_of(finding: Finding) -> Trait:
    """Return the traits of its code. A stored finding may have a newer release's code, which has none."""
    diagnosis = catalogue().get(finding.code)
    return diagnosis.traits if diagnosis else Trait.NONE


def has(finding: Finding, trait: Trait) -> bool:
    return trait in traits_of(finding)


def _tier(finding: Finding) -> int:
    """Errors come first, then warnings. Of the notes, one that tells of a recovery comes first."""
    if finding.severity == "error":
        return 0
    if finding.alarm:
        return 1
    return 2 if finding.repaired else 3


def order(finding: Finding) -> tuple[int, float]:
    """Return the key by which findings are sorted on the card."""
    diagnosis = catalogue().get(finding.code)
    return _tier(finding), diagnosis.priority if diagnosis else float("inf")


def in_a_log(code: str, title: str, explanation: str, *fixes: Fix, severity: Severity = "error") -> Explain:
    """For a failure that a live guard knows from facts, and a log only from its words."""
    guard = Fix("Run it again in a guarded cell, which names the line and the sample", "%%guarded_train")

    def explain(failure: Failure, evidence: Evidence) -> Finding | None:
        if not failure.logged or failure.error is None:
            return None
        lines = [wording.headline(failure.error), *wording.whereabouts(failure.error.frames)[:1]]
        return replace(failure.finding(code, title, explanation, lines, [*fixes, guard]), severity=severity)

    return explain
