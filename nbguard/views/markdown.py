"""A report as Markdown, to paste in a forum."""

from __future__ import annotations

import re

from nbguard.model.report import Report
from nbguard.views.redact import redact
from nbguard.views.text import printable, status_line


def _prose(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&|~$#!@])", r"\\\1", " ".join(printable(redact(text)).split()))


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def render(report: Report) -> str:
    blocks = []
    for finding in report.findings:
        blocks += [
            f"### {_prose(finding.title)}",
            f"nbguard {finding.severity} `{finding.code}`. {_prose(finding.explanation)}".strip(),
        ]
        if finding.evidence:
            blocks.append(fenced(printable(redact("\n".join(finding.evidence)))))
        for fix in finding.fixes:
            if fix.action != "save":
                blocks.append(f"**Suggested:** {_prose(fix.summary)}")
                blocks += [fenced(printable(redact(fix.code)), "python")] if fix.code else []
    if report.error:
        known = any(finding.severity == "error" for finding in report.findings)
        blocks.append("The cell ended with this error" + (":" if known else ", which has no known cause:"))
        blocks.append(fenced(printable(redact(report.error))))
    elif not report.findings:
        well = report.state in ("finished", "running") and not report.where
        blocks.append("nbguard found nothing wrong." if well else "There is no known cause.")
    loaders = [
        f"{loader.dataset}: {len(loader.workers)} workers {loader.start_method}".strip()
        for loader in report.loaders
    ]
    facts = [status_line(report), report.where, *loaders, report.environment, *report.notices]
    blocks.append(fenced(printable(redact("\n".join(filter(None, facts))))))
    return "\n\n".join(blocks) + "\n"
