"""A report as plain text."""

from __future__ import annotations

import re
import textwrap

from nbguard.model.code import Excerpt
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix, Report
from nbguard.views import layout, status

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove the escape codes that would restyle or rewrite a terminal, and escape invalid Unicode."""
    return _CONTROL.sub("", text).encode("utf-8", "backslashreplace").decode()


def status_line(report: Report, noun: str = "cell") -> str:
    parts = [f"nbguard: {status.verdict(report, noun)}", *status.figures(report)]
    if groups := status.worker_groups(report.loaders):
        parts.append(status.workers_in_words(groups))
    return printable(" · ".join(parts))


def finding_text(finding: Finding) -> str:
    lines = [f"{finding.severity.upper()} [{finding.code}] {finding.title}"]
    if finding.excerpt and finding.alarm:
        lines += _excerpt_lines(finding.excerpt)
    for number, (_, fix) in enumerate(layout.recommended(finding)):
        lines += _fix_lines("  And: " if number else "  Fix: ", fix)
    if finding.alarm:
        lines += textwrap.wrap(finding.explanation, 100, initial_indent="  Why: ", subsequent_indent=" " * 7)
    lines += [f"  - {line}" for line in finding.evidence]
    others = layout.other_fixes(finding)
    if others and finding.alarm:
        lines.append("  What else you can do:")
        for _, fix in others:
            lines += _fix_lines("  - ", fix)
    return printable("\n".join(lines))


def _excerpt_lines(excerpt: Excerpt) -> list[str]:
    lines = [f"  {excerpt.place}"]
    for row in layout.rows(excerpt):
        marker = ">" if row.is_the_line else " "
        lines.append(f"  {marker} {row.number} | {row.text}".rstrip())
    return lines


def _fix_lines(lead: str, fix: Fix) -> list[str]:
    lines = [lead + fix.summary]
    if fix.code:
        lines.append(textwrap.indent(fix.code, " " * 7))
    return lines


def render(report: Report) -> str:
    header = "\n  ".join([status_line(report), *status.further_lines(report)])
    blocks = [printable(header), *map(finding_text, report.findings), *map(printable, report.notices)]
    if report.printed:
        blocks.append(printable("\n  ".join([status.PRINTED, *report.printed])))
    return "\n\n".join(blocks)


def stacks(evidence: Evidence) -> str:
    """Return the stacks of the kernel and of each live worker, from the first frame outside the runtime."""
    processes = [(f"Kernel (pid {evidence.kernel.pid})", evidence.kernel)]
    processes += [
        (
            f"Worker {worker.id} of {loader.name or loader.dataset or 'a loader'} (pid {worker.process.pid})",
            worker.process,
        )
        for loader in evidence.loaders
        for worker in loader.workers
        if not worker.ended
    ]
    lines = []
    for heading, process in processes:
        frames = process.subject.frames if process.subject else ()
        start = next((at for at, frame in enumerate(frames) if frame.origin != "runtime"), 0)
        lines.append(f"{heading}:" if frames else f"{heading}: its stack could not be read")
        lines += [f"  {frame.quoted}" for frame in frames[start:]]
    return printable("\n".join(lines))
