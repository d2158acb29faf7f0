"""Explain why a kernel died, from its flight record and whatever exit code is known."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from nbguard.diagnoses.core.deaths import from_outside
from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.kernel import FROZEN_S
from nbguard.log import optional
from nbguard.logs.last_words import fault_in, last_words
from nbguard.logs.tracebacks import parse_dump
from nbguard.model.code import Frames
from nbguard.model.codec import FormatError
from nbguard.model.evidence import Ending, Evidence
from nbguard.model.exits import signal_name
from nbguard.model.process import Death, Process
from nbguard.model.report import Report
from nbguard.model.waits import LastSeen
from nbguard.outside import recorded_run
from nbguard.patterns import imports
from nbguard.probes import packages
from nbguard.record import layout, reading
from nbguard.record.owner import Owner
from nbguard.record.place import default_root
from nbguard.record.reading import End, Record

_FRESH_S = 2.0  # between the last text and the death, for it to count as last words
_GRACE_S = 2.0  # Jupyter waits a little longer than this before it sends SIGTERM
_ASKED_S = 6.0  # between an interrupt and the kill, in a restart: Jupyter waits 5 s at most


def post_mortem(record: Record, exit_code: int | None = None, unasked: bool = False) -> Report | None:
    """Return the report on a dead kernel, or None if its end is no news, such as a restart.

    `unasked` says that the server knows that nobody asked for the kernel to end.
    """
    end = record.end or End()
    if exit_code is None:
        exit_code = end.exit_code
    text, heard_at = record.stderr(since=layout.BURST_AT) if record.in_a_cell else ("", 0)
    death = _death(record, exit_code, text)
    died_at = end.at or max(record.heartbeat, heard_at)
    kills = None
    if end.oom_kills is not None:
        kills = max(0, end.oom_kills - record.counters[layout.OOM_KILLS])
    crashed = bool(death.signal) and not from_outside(death)
    cut_a_cell_short = record.in_a_cell and (kills or not _asked_for(record, end, died_at))
    if not (unasked or crashed or cut_a_cell_short):
        return None
    silent_for = died_at - record.heartbeat if record.in_a_cell and end.at else 0
    if not (unasked or kills) and _looks_like_a_shutdown(record, death, silent_for):
        return None
    frozen_at: Frames = ()
    if silent_for >= FROZEN_S and not death.frames:
        frozen_at = _last_dump(record)
    ending = Ending(
        death=death,
        last_words=last_words(text) if died_at - heard_at < _FRESH_S else (),
        oom_kills=kills,
        silent_for=silent_for,
        frozen_at=frozen_at,
        guarded=record.in_a_cell,
        last_seen=_last_seen(record, died_at),
        warnings=tuple(finding.title for finding in record.state.report.alarms) if record.running else (),
    )
    evidence = replace(recorded_run.last_evidence(record), ending=ending)
    without_workers = tuple(replace(loader, workers=()) for loader in evidence.loaders)
    shown = replace(evidence, loaders=without_workers)
    report = recorded_run.report_on(record, shown, diagnose(evidence), "died", died_at)
    return replace(report, ended_at=round(died_at, 1))


def _death(record: Record, exit_code: int | None, stderr: str) -> Death:
    """Return how the kernel died, with the stack of its crash if it crashed in a cell."""
    fault = None
    if record.in_a_cell:
        fault = fault_in(record.faults()) or fault_in(stderr)
    name, frames = fault or ("", ())
    # Windows has faulthandler report faults that are then handled, so the exit code has the last word.
    death = Death(exit_code, signal_name(exit_code) or name)
    if from_outside(death):
        return death
    frames = recorded_run.saved_sources(record).frames(frames)
    release = None
    loading = imports.loading(frames)
    if loading and loading.package:
        with optional("Reading a package's version"):
            release = packages.release_of(loading.package, frames)
    return replace(death, frames=frames, importing=release)


def _last_dump(record: Record) -> Frames:
    """Return the last stack that a signal made the kernel write, if any."""
    dump = parse_dump(record.faults())
    if not dump:
        return ()
    _, frames = dump[-1]
    return recorded_run.saved_sources(record).frames(frames)


def _last_seen(record: Record, died_at: float) -> LastSeen | None:
    seen = record.last_seen(died_at) if record.in_a_cell else None
    if seen is None:
        return None
    return replace(seen, frames=recorded_run.saved_sources(record).frames(seen.frames))


def _looks_like_a_shutdown(record: Record, death: Death, silent_for: float) -> bool:
    """Whether the front end seems to have ended the kernel, though the kernel heard no request."""
    if silent_for >= FROZEN_S:
        return False
    if death.signal == "SIGTERM" and silent_for >= _GRACE_S:
        return True  # it could not hear the request to shut down that came first
    return _is_vs_codes_restart(record, death)


def _is_vs_codes_restart(record: Record, death: Death) -> bool:
    """Whether this looks like a restart by VS Code.

    That sends SIGTERM with no request first, as a scheduler does, and may take the exit status at once.
    """
    if not record.counters[layout.IN_VS_CODE]:
        return False
    if death.signal or death.exit_code is not None:
        return death.signal == "SIGTERM"
    return not (record.running and record.state.report.alarms)


def _asked_for(record: Record, end: End, died_at: float) -> bool:
    """Whether the kernel was interrupted or told to shut down just before it died."""
    interrupted = end.interrupted or died_at - record.counters[layout.INTERRUPTED_AT] / 1000 < _ASKED_S
    return interrupted or bool(record.counters[layout.LEAVING])


def without_record(pid: int, exit_code: int | None, oom_kills: int | None) -> Report:
    """Return the report on a dead kernel that has no record."""
    ending = Ending(Death(exit_code, signal_name(exit_code)), oom_kills=oom_kills, guarded=False)
    return Report(diagnose(Evidence(kernel=Process(pid), ending=ending)), "died")


def untold_death(successor: Owner) -> Report | None:
    """Return the report on the death of this notebook's last kernel, the first time that it is asked for."""
    deaths = []
    for folder in reading.folders(default_root()):
        with contextlib.suppress(FormatError), reading.explained(folder):
            record = Record(folder)
            if record.owner.precedes(successor) and not record.seen and not record.alive(time.time()):
                report = post_mortem(record)
                if record.mark_seen() and report:
                    deaths.append((record.heartbeat, report))
    if not deaths:
        return None
    _, latest = max(deaths, key=lambda death: death[0])
    return latest
