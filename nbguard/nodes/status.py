"""The status that a rank puts into the job's store, and how a reader turns it into evidence.

Anybody who can reach the store can write to it. So a status has no pid, no fix and no time of day, and what
is read is cut to size and made printable before it is used.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbguard.model import codec
from nbguard.model.code import Error, Frame, Frames, Thread
from nbguard.model.codec import FormatError
from nbguard.model.evidence import Distributed, Evidence, Loader, Rank
from nbguard.model.process import Process
from nbguard.model.progress import Count, Progress
from nbguard.model.ranks import Collective, Place, Recorded, Remote
from nbguard.model.report import Finding, LoaderStatus, Report, Severity, State

FORMAT = 1
MOST_BYTES = 8192
MOST_ITEMS = 64  # in any list
MOST_ALARMS = 3
MOST_LINES = 4  # of an alarm's evidence
_LONGEST_TEXT = 240
_LARGEST_NUMBER = 10**12
_DEEPEST = 5
_NOT_IN_A_HOST = re.compile(r"[^A-Za-z0-9._-]|^-")


@dataclass(frozen=True)
class Line:
    """A line of the user's code."""

    file: str
    number: int
    function: str = ""
    source: str = ""


@dataclass(frozen=True)
class Call:
    """The collective that a rank is inside."""

    name: str
    seconds: float
    usual: float = 0
    needs: tuple[int, ...] = ()  # empty if all ranks take part, or if the call does not say
    group: str = ""


@dataclass(frozen=True)
class Alarm:
    """A warning or an error from the rank's own guard."""

    code: str
    severity: Severity
    title: str
    evidence: tuple[str, ...] = ()


@dataclass(frozen=True)
class Status:
    rank: int
    host: str
    node: str = ""  # torchrun's number for its node, since one host may run several
    state: State = "running"
    one_block: bool = False
    nccl: bool = False
    alerts: bool = False  # it is rank 0, and its machine has addresses for alerts
    steps: int = 0
    delivered: int = 0  # batches from all its loaders
    epoch: int = 0
    batch: int = 0
    total: int | None = None
    still_for: float = 0
    blocked: bool = False
    line: Line | None = None
    call: Call | None = None
    recorded: Recorded | None = None
    error_kind: str = ""
    error_message: str = ""
    alarms: tuple[Alarm, ...] = ()


def dumps(status: Status, redact: Callable[[str], str]) -> bytes:
    """Return what to store. Each text goes through `redact` before it is cut short."""
    fewer_words = tuple(replace(alarm, evidence=()) for alarm in status.alarms[:1])
    for version in (status, replace(status, alarms=fewer_words), Status(status.rank, status.host)):
        value = {"format": FORMAT, **_bounded(codec.encode(version), redact)}
        data = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
        if len(data) <= MOST_BYTES:
            break
    return data


def loads(data: bytes) -> Status:
    """Return the status in these bytes, or raise FormatError."""
    if len(data) > MOST_BYTES:
        raise FormatError(f"A rank's status has {len(data):,} bytes, and the limit is {MOST_BYTES:,}.")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        raise FormatError("A rank's status is not JSON.") from None
    codec.check_version(value, "format", FORMAT, "rank's status")
    status = codec.decode(Status, _bounded(value, str))
    return replace(status, host=host_name(status.host))


def host_name(text: str) -> str:
    """Return the text with only the characters that a host's name can have."""
    return _NOT_IN_A_HOST.sub("_", text[:64]) or "unknown"


def _bounded(value: Any, redact: Callable[[str], str], depth: int = 0) -> Any:
    """Return a JSON value with short printable texts, short lists, and numbers of a sane size."""
    if depth > _DEEPEST:
        return None
    if isinstance(value, dict):
        return {key: _bounded(each, redact, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_bounded(each, redact, depth + 1) for each in value[:MOST_ITEMS]]
    if isinstance(value, str) and value:
        text = redact(value[:MOST_BYTES])[:_LONGEST_TEXT]
        if text.isprintable():
            return text
        return "".join(each if each.isprintable() else " " for each in text)
    if isinstance(value, (int, float)) and not 0 <= value <= _LARGEST_NUMBER:
        return 0
    return value


def as_rank(status: Status, world: int, nearby: bool) -> Rank:
    """Return the status in the form that the diagnoses read. Its pid is 0, which names no process."""
    frames = _frames(status.line)
    collective = None
    if call := status.call:
        collective = Collective(call.name, call.seconds, call.usual, frames, call.needs, call.group)
    place = Place(
        rank=status.rank,
        world=world,
        collective=collective,
        nccl=status.nccl,
        one_block=status.one_block,
        recorded=status.recorded,
    )
    evidence = Evidence(
        kernel=Process(0, still_for=status.still_for, threads=(Thread("MainThread", frames, "subject"),)),
        loaders=(Loader(0, "", batch=status.batch, total=status.total, delivered=status.delivered),),
        distributed=Distributed(place),
        error=Error(status.error_kind, status.error_message, frames) if status.error_kind else None,
    )
    loader = LoaderStatus(0, "", "", status.epoch, status.batch, status.total)
    findings = tuple(
        Finding(alarm.code, alarm.severity, alarm.title, alarm.evidence[:MOST_LINES], ())
        for alarm in status.alarms[:MOST_ALARMS]
        if alarm.severity in ("warning", "error")
    )
    report = Report(findings, status.state)
    if status.epoch:
        report = replace(report, loaders=(loader,))
    elif status.steps:
        report = replace(report, progress=Progress(counts=(Count("step", status.steps),), steps=status.steps))
    remote = Remote(status.host, nearby, status.blocked, status.alerts)
    return Rank(0, evidence, report, remote=remote)


def _frames(line: Line | None) -> Frames:
    if line is None:
        return ()
    return (Frame(line.file, line.number, line.function, line.source, "user"),)
