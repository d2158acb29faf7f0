"""Divide a finding into what a view shows first, and what comes after and is quieter."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from nbguard.model.code import Excerpt
from nbguard.model.report import Finding, Fix


class Row(NamedTuple):
    """One line of an excerpt."""

    number: str  # as wide as the widest of its excerpt
    text: str
    is_the_line: bool


def recommended(finding: Finding) -> list[tuple[int, Fix]]:
    """Return the first fix and the steps that go with it, each with its index."""
    return [(index, fix) for index, fix in enumerate(finding.fixes) if index == 0 or fix.follows]


def other_fixes(finding: Finding) -> list[tuple[int, Fix]]:
    return [(index, fix) for index, fix in enumerate(finding.fixes) if index > 0 and not fix.follows]


def rows(excerpt: Excerpt) -> list[Row]:
    """Return the lines of an excerpt, without the indentation that they share."""
    lines = textwrap.dedent("\n".join(excerpt.lines).expandtabs(4)).split("\n")
    width = len(str(excerpt.first_line + len(lines) - 1))
    numbered = enumerate(lines, excerpt.first_line)
    return [Row(str(number).rjust(width), text, number == excerpt.line) for number, text in numbered]


def evidence_beside_the_excerpt(finding: Finding) -> list[str]:
    """Return the evidence, without quoting again the line that the excerpt shows."""
    excerpt = finding.excerpt
    if excerpt is None:
        return list(finding.evidence)
    quoted = f"{excerpt.place}: {excerpt.source}"
    return [line.replace(quoted, excerpt.place) for line in finding.evidence if line != f"At {quoted}"]
