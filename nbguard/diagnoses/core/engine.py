"""Run every diagnosis, each apart from the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbguard.diagnoses.core import cuda_context
from nbguard.diagnoses.core.diagnosis import catalogue, has, order
from nbguard.diagnoses.core.failures import Failure, root_failures
from nbguard.log import logger
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding
from nbguard.model.traits import Trait
from nbguard.patterns.errors import says

# Takes a name, a step, a call, and what to give if that call fails.
Attempt = Callable[[str, str, Callable[[], Any], Any], Any]


def _logged(name: str, step: str, call: Callable[[], Any], fallback: Any) -> Any:
    try:
        return call()
    except Exception:
        logger.warning("The %s failed in its %s", name, step, exc_info=True)
        return fallback


def diagnose(evidence: Evidence, attempt: Attempt = _logged) -> tuple[Finding, ...]:
    """At most one finding for each code, the root cause first."""
    explain = functools.partial(_explain, attempt)
    found = []
    if not (evidence.ending or evidence.freeze):  # else all but that is out of date
        found = root_failures(evidence, explain, order)
        for name, watch in _distinct("watch"):
            seen = attempt(name, "watch", functools.partial(_watched, watch, evidence), ())
            found += [each if has(each, Trait.MAY_STOP) else replace(each, stop="") for each in seen]
    for name, review in _distinct("review"):
        found = attempt(name, "review", functools.partial(review, found, evidence, explain), found)
    findings: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: (order(finding), not finding.stop)):
        findings.setdefault(finding.code, finding)
    return tuple(findings.values())


def _watched(watch: Any, evidence: Evidence) -> list[Finding]:
    return list(watch(evidence))


def _distinct(step: str) -> Iterator[tuple[str, Any]]:
    """A function that a family shares runs once, under its first member's name."""
    codes: dict[Any, str] = {}
    for each in catalogue().values():
        if function := getattr(each, step):
            codes.setdefault(function, each.code)
    return ((f"{code} diagnosis", function) for function, code in codes.items())


def _explain(attempt: Attempt, failure: Failure, evidence: Evidence) -> Finding | None:
    """Of the diagnoses that recognise it, the one that ranks first."""
    worded = [each for each in catalogue().values() if each.explain and says(failure.text, each.phrases)]
    calls = [(f"{each.code} diagnosis", "explain", each.explain) for each in worded]
    calls += [(name, "infer", infer) for name, infer in _distinct("infer")]
    tried = (
        attempt(name, step, functools.partial(f, failure, evidence), None) for name, step, f in calls if f
    )
    finding: Finding | None = min(filter(None, tried), key=lambda each: order(each)[1], default=None)
    if finding and has(finding, Trait.NEEDS_RESTART) and not finding.restart:
        return cuda_context.with_restart(finding, failure, evidence)
    return finding
