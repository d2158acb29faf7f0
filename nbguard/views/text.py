"""A report as plain text."""

from __future__ import annotations

import re
import textwrap

from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Report
from nbguard.views import status

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove the escape codes that would restyle or rewrite a terminal, and escape invalid Unicode."""
    return _CONTROL.sub("", text).encode("utf-8", "backslashreplace").decode()


def status_line(report: Report) -> str:
    dots = "".join(status.DOTS[worker.health] for worker in status.workers(report))
    parts = [f"nbguard: {status.verdict(report)}", *status.figures(report)]
    if dots:
        parts.append(f"workers {dots}")
    return printable(" · ".join(parts))


def finding_text(finding: Finding) -> str:
    lines = [f"{finding.severity.upper()} [{finding.code}] {finding.title}"]
    if finding.alarm:
        lines += textwrap.wrap(finding.explanation, 100, initial_indent="  ", subsequent_indent="  ")
    lines += [f"  - {line}" for line in finding.evidence]
    fixes = finding.fixes if finding.alarm else finding.fixes[:1]
    for number, fix in enumerate(fixes, 1):
        lines.append(f"  {number}. {fix.summary}")
        if fix.code and finding.alarm:
            lines.append(textwrap.indent(fix.code, " " * 7))
    return printable("\n".join(lines))


def render(report: Report) -> str:
    header = "\n  ".join([status_line(report), *status.further_lines(report)])
    blocks = [printable(header), *map(finding_text, report.findings), *map(printable, report.notices)]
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
