"""The words of an alert.

A message leaves the machine, so it is built from a few chosen parts of a report. Evidence, stderr and the
text of an exception are never among them, since any of those can quote a sample.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from nbguard.model.report import Finding, Report
from nbguard.views import status
from nbguard.views.redact import redact
from nbguard.views.text import printable

Event = Literal[
    "finished", "failed", "stopped", "died", "frozen", "stuck", "warning", "cleared", "silent", "test"
]
HANGS = ("frozen", "stuck")
ENDS = ("finished", "failed", "stopped", "died")

_LONGEST_NAME = 80  # characters
_LONGEST_LINE = 240
_MOST_REDACTED = 4000
_HEADLINES: dict[Event, str] = {
    "finished": "finished",
    "failed": "failed",
    "stopped": "was stopped",
    "died": "died",
    "frozen": "is frozen",
    "stuck": "is stuck",
    "warning": "needs attention",
    "cleared": "is running again",
}
# The titles of these findings can quote a sample's value or its file, so they get fixed words.
PLAIN_TITLES = {
    "bad-sample": "A sample could not be loaded, or does not fit in a batch",
    "index-out-of-range": "An index is out of range for an embedding",
    "label-out-of-range": "A label is out of range for the loss",
    "bce-out-of-range": "The loss was given a value that is not between 0 and 1",
}
# The titles of these can end in a value, or in the item of a pool's worker. They are cut where that begins.
_ITEM = re.compile(r" on (?!sample \d+\b)")
CUT_TITLES = {
    "loss-not-finite": re.compile(r", (?=.* holds )"),
    "worker-stuck": _ITEM,
    "worker-killed": _ITEM,
    "worker-crashed": _ITEM,
}
_AT = re.compile(r"At (.+?, line \d+(?:, in [\w.<>]+)?)(?:: (.*))?")
_LITERAL = re.compile(r"""(["'])(?:\\.|(?!\1).)*(?:\1|$)""")


@dataclass(frozen=True)
class Subject:
    """What a message is about."""

    notebook: str  # or the script
    cell: str = ""  # such as "Cell In[3]"


@dataclass(frozen=True)
class Message:
    event: Event
    title: str
    lines: tuple[str, ...] = ()
    elapsed: float = 0  # how long the cell had run

    @property
    def body(self) -> str:
        return "\n".join(self.lines) or self.title


TEST = Message("test", "nbguard: this is a test", ("Alerts about your training will arrive here.",))


def compose(event: Event, subject: Subject, report: Report, remark: str = "") -> Message:
    """Return the message for an event, from the cell's report at that moment."""
    title = f"{_name(subject)} {_HEADLINES[event]}"
    if subject.cell:
        title = f"{_name(subject)}: {subject.cell} {_HEADLINES[event]}"
    lines = [remark]
    if event != "cleared":
        lines += _cause(report)
    lines.append(_progress(report, is_over=event in ENDS))
    return Message(event, title, _cleaned(lines), report.elapsed)


def no_longer_heard_from(subject: Subject, report: Report, within: str) -> Message:
    """Return the message that a service sends by itself, if the machine vanishes."""
    lines = [
        f"A cell was running, and its machine has now been silent for up to {within}.",
        "It may have been shut down or recycled, gone to sleep, or lost its network.",
    ]
    if progress := _progress(report, is_over=True):
        lines.append(f"Last heard at: {progress}")
    return Message("silent", f"{_name(subject)} is no longer heard from", _cleaned(lines))


def _name(subject: Subject) -> str:
    file = re.split(r"[\\/]", subject.notebook)[-1]
    return _clean(file, _LONGEST_NAME)


def _cause(report: Report) -> list[str]:
    """Return the lines that say what went wrong, and where."""
    lines = []
    place = ""
    if finding := next((each for each in report.findings if each.alarm or each.stop), None):
        lines.append(f"{_title(finding)} [{finding.code}]")
        if len(finding.samples) == 1:
            lines.append(f"The sample's index is {finding.samples[0]}.")
        if finding.excerpt:
            place = _quote(finding.excerpt.place, finding.excerpt.source)
    if report.error:
        headline, _, where = report.error.partition("\n")
        kind = headline.partition(":")[0]
        if re.fullmatch(r"[\w.]+", kind):
            lines.append(f"The error is {kind}.")
        if not place and (match := _AT.fullmatch(where)):
            place = _quote(match[1], match[2] or "")
    return [*lines, place]


def _title(finding: Finding) -> str:
    if finding.code in PLAIN_TITLES:
        return PLAIN_TITLES[finding.code]
    if finding.code in CUT_TITLES:
        return CUT_TITLES[finding.code].split(finding.title)[0]
    return finding.title


def _quote(place: str, source: str) -> str:
    """Return a place with its line of code, without that line's strings and comment."""
    code = _LITERAL.sub('"…"', source).partition("#")[0].strip()
    return f"At {place}: {code}" if code else f"At {place}"


def _progress(report: Report, is_over: bool) -> str:
    """Return the status line's figures, which include the age of the checkpoint."""
    if report.ranks and not (report.progress and report.progress.counts):
        first = report.ranks[0]
        report = replace(report, progress=first.progress, loaders=first.loaders or report.loaders)
    if is_over and report.progress:
        report = replace(report, progress=replace(report.progress, left=None, evaluation_left=None))
    loaders = tuple(replace(loader, rate=0, wait_share=0) for loader in report.loaders)
    return " · ".join(status.figures(replace(report, loaders=loaders, gpus=(), memory=(), noise=0)))


def _cleaned(lines: list[str]) -> tuple[str, ...]:
    return tuple(_clean(line, _LONGEST_LINE) for line in lines if line)


def _clean(text: str, longest: int) -> str:
    """Return text as one redacted line, in which a chat finds no name to call, such as @everyone."""
    line = " ".join(redact(printable(text[:_MOST_REDACTED])).split())
    line = re.sub(r"@(?=\S)", "@\N{ZERO WIDTH SPACE}", line)
    return line if len(line) <= longest else f"{line[: longest - 1]}…"
