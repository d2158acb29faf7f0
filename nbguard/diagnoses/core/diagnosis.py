"""The `Diagnosis` class, which declares one kind of finding, and the catalogue of all such declarations.

A finding's code, such as "disk-full", says which diagnosis it belongs to.
"""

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
    """All that is known about one code. Related diagnoses may share their functions."""

    code: str
    priority: int  # a cause has a lower number than the symptoms that it can produce
    section: str  # its heading in docs/findings.md
    manual: str  # its paragraph there
    phrases: Phrases = ()  # the words that show it in an error. A log is searched for these and no others
    details: Phrases = ()  # other words that it reads, which a log's line breaks must not hide
    explain: Explain | None = None  # called for a failure whose text has one of the phrases
    infer: Explain | None = None  # called for every failure, to go by facts other than its text
    watch: Callable[[Evidence], Iterable[Finding]] | None = None  # looks for trouble that has raised no error
    # Called last, with all that was found. It returns the findings to keep.
    review: Callable[[list[Finding], Evidence, Explain], list[Finding]] | None = None
    traits: Trait = Trait.NONE
    lapsed: str = ""  # the title of the note that replaces a forecast which did not come true


@functools.cache
def catalogue() -> dict[str, Diagnosis]:
    """Return each Diagnosis that a module of `nbguard.diagnoses` holds, by code and in order of priority."""
    found: list[Diagnosis] = []
    for listed in pkgutil.iter_modules(diagnoses.__path__, f"{diagnoses.__name__}."):
        module = importlib.import_module(listed.name)
        found += [value for value in vars(module).values() if isinstance(value, Diagnosis)]
    found.sort(key=lambda each: each.priority)
    return {each.code: each for each in found}


def manual_entry(code: str) -> str:
    """Return the manual's paragraph about a code, as plain text. Raise LookupError for an unknown one."""
    diagnosis = catalogue().get(code.strip("[]`").lower())
    if diagnosis is None:
        raise LookupError(
            f"No finding has the code {code[:60]!r}. The codes are: {', '.join(sorted(catalogue()))}."
        )
    without_links = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", diagnosis.manual)
    plain = " ".join(without_links.replace("`", "").split())
    return f"{diagnosis.code}\n\n{textwrap.fill(plain, 100)}"


def traits_of(finding: Finding) -> Trait:
    """Return the traits of its code. A stored finding may have a newer release's code, which has none."""
    diagnosis = catalogue().get(finding.code)
    return diagnosis.traits if diagnosis else Trait.NONE


def has(finding: Finding, trait: Trait) -> bool:
    return trait in traits_of(finding)


def _tier(finding: Finding) -> int:
    """Return 0 for an error, 1 for a warning, 2 for a note that tells of a recovery, and 3 for any other."""
    if finding.severity == "error":
        return 0
    if finding.alarm:
        return 1
    return 2 if finding.repaired else 3


def priority_of(finding: Finding) -> float:
    """Return the priority of its code. A newer release's code comes last."""
    diagnosis = catalogue().get(finding.code)
    return diagnosis.priority if diagnosis else float("inf")


def order(finding: Finding) -> tuple[int, float]:
    """Return the key by which findings are sorted on the card."""
    return _tier(finding), priority_of(finding)


def in_a_log(code: str, title: str, explanation: str, *fixes: Fix, severity: Severity = "error") -> Explain:
    """Return an `explain` function that gives this finding for an error in a pasted log, and for no other.

    It is for a failure that a live guard knows from facts, but that a log shows only by its words.
    """
    guard = Fix("Run it again in a guarded cell, which names the line and the sample", "%%guarded_train")

    def explain(failure: Failure, evidence: Evidence) -> Finding | None:
        if not failure.logged or failure.error is None:
            return None
        lines = [wording.headline(failure.error), *wording.whereabouts(failure.error.frames)[:1]]
        finding = failure.finding(code, title, explanation, lines, [*fixes, guard], at=failure.error.frames)
        return replace(finding, severity=severity)

    return explain
