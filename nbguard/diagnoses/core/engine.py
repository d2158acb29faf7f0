"""Run every diagnosis on the evidence. One that raises an error does not stop the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbguard.diagnoses.core import cell_fixes, cuda_context
from nbguard.diagnoses.core.diagnosis import catalogue, has, order, priority_of
from nbguard.diagnoses.core.failures import Failure, root_failures
from nbguard.log import logger
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding
from nbguard.model.traits import Trait
from nbguard.patterns.errors import says

# Makes one call safely. It takes the diagnosis's name, the step's name, the call, and what to return if the
# call raises an error.
Attempt = Callable[[str, str, Callable[[], Any], Any], Any]


def _logged(name: str, step: str, call: Callable[[], Any], fallback: Any) -> Any:
    try:
        return call()
    except Exception:
        logger.warning("The %s failed in its %s", name, step, exc_info=True)
        return fallback


def diagnose(evidence: Evidence, attempt: Attempt = _logged) -> tuple[Finding, ...]:
    """Return at most one finding for each code, with the root cause first."""
    explain = functools.partial(_explain, attempt)
    found = []
    if not (evidence.ending or evidence.freeze):  # after a death or a freeze, the rest is out of date
        found = root_failures(evidence, explain, order)
        for name, watch in _distinct("watch"):
            seen = attempt(name, "watch", functools.partial(_watched, watch, evidence), ())
            for finding in seen:
                if not has(finding, Trait.MAY_STOP):
                    finding = replace(finding, stop="")
                found.append(finding)
    for name, review in _distinct("review"):
        found = attempt(name, "review", functools.partial(review, found, evidence, explain), found)
    findings: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: (order(finding), not finding.stop)):
        findings.setdefault(finding.code, finding)
    return tuple(cell_fixes.workable(finding, evidence) for finding in findings.values())


def _watched(watch: Any, evidence: Evidence) -> list[Finding]:
    return list(watch(evidence))


def _distinct(step: str) -> Iterator[tuple[str, Any]]:
    """Yield a name and a function for each diagnosis that has this step, such as "watch".

    A function that several diagnoses share comes only once, under the name of the first.
    """
    codes: dict[Any, str] = {}
    for each in catalogue().values():
        if function := getattr(each, step):
            codes.setdefault(function, each.code)
    return ((f"{code} diagnosis", function) for function, code in codes.items())


def _explain(attempt: Attempt, failure: Failure, evidence: Evidence) -> Finding | None:
    """Ask each diagnosis about one failure, and return the finding with the lowest priority number."""
    answers: list[Finding | None] = []
    for diagnosis in catalogue().values():
        if diagnosis.explain and says(failure.text, diagnosis.phrases):
            call = functools.partial(diagnosis.explain, failure, evidence)
            answers.append(attempt(f"{diagnosis.code} diagnosis", "explain", call, None))
    for name, infer in _distinct("infer"):
        answers.append(attempt(name, "infer", functools.partial(infer, failure, evidence), None))
    finding = min(filter(None, answers), key=priority_of, default=None)
    if finding and has(finding, Trait.NEEDS_RESTART) and not finding.restart:
        return cuda_context.with_restart(finding, failure, evidence)
    return finding
