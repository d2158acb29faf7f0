"""Run the rules on a log."""

from __future__ import annotations

from dataclasses import replace
from typing import IO

from nbguard import rules
from nbguard.logs import excerpts, pasted, story
from nbguard.model.code import Error
from nbguard.model.report import Report
from nbguard.probes.sources import origin_of, short_name


def explain(file: IO[bytes]) -> Report:
    """Raises FormatError for what is no text. A report that a notebook stores knows more than its text."""
    stored: list[Report] = []
    errors = excerpts.errors_in(pasted.pieces(file, stored))
    if alarmed := [report for report in stored if report.alarms]:
        return alarmed[0]
    findings = rules.diagnose(story.evidence_of(list(map(_labelled, errors)))) if errors else ()
    return Report(findings, "explained")


def _labelled(error: Error) -> Error:
    """The log's paths are another machine's, so no file is opened."""
    return replace(
        error,
        frames=tuple(replace(f, origin=origin_of(f.file), label=short_name(f.file)) for f in error.frames),
    )
