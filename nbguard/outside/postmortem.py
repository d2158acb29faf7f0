"""Why a kernel died, from its flight record and whatever exit code is known."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace

from nbguard.diagnoses.core.deaths import from_outside
from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.kernel import FROZEN_S
from nbguard.logs.last_words import fault_in, last_words
from nbguard.logs.tracebacks import parse_dump
from nbguard.model.codec import FormatError
from nbguard.model.evidence import Ending, Evidence
from nbguard.model.exits import signal_name
from nbguard.model.process import Death, Process
from nbguard.model.report import Report
from nbguard.outside import recorded_run
from nbguard.record import layout, reading
from nbguard.record.owner import Owner
from nbguard.record.place import default_root
from nbguard.record.reading import End, Record

_FRESH_S = 2.0  # between the last text and the death, for it to count as last words
_GRACE_S = 2.0  # Jupyter waits a little longer than this before it sends SIGTERM
_ASKED_S = 6.0  # between an interrupt and the kill, in a restart: Jupyter waits 5 s at most


def post_mortem(record: Record, exit_code: int | None = None, unasked: bool = False) -> Report | None:
    """None for an ending that is no news. `unasked`: the server knows that nobody asked for it."""
    end = record.end or End()
    exit_code = end.exit_code if exit_code is None else exit_code
    text, heard_at = record.stderr(since=layout.BURST_AT) if record.in_a_cell else ("", 0)
    name, frames = fault_in(record.faults()) or fault_in(text) or ("", ()) if record.in_a_cell else ("", ())
    # Windows has faulthandler report faults that are then handled, so the exit code has the last word.
    death = Death(exit_code, signal_name(exit_code) or name)
    if not from_outside(death):
        death = replace(death, frames=recorded_run.saved_sources(record).frames(frames))
    died_at = end.at or max(record.heartbeat, heard_at)
    kills = None if end.oom_kills is None else max(0, end.oom_kills - record.counters[layout.OOM_KILLS])
    faulted = bool(death.signal) and not from_outside(death)
    if not (unasked or faulted or (record.in_a_cell and (kills or not _asked_for(record, end, died_at)))):
        return None
    silent_for = died_at - record.heartbeat if record.in_a_cell and end.at else 0
    if not (unasked or kills) and death.signal == "SIGTERM" and _GRACE_S <= silent_for < FROZEN_S:
        return None  # it could not hear the request to shut down that came first
    if not (unasked or kills) and silent_for < FROZEN_S and _is_vs_codes_restart(record, death):
        return None
    dump = parse_dump(record.faults()) if silent_for >= FROZEN_S and not death.frames else []
    seen = record.last_seen(died_at) if record.in_a_cell else None
    ending = Ending(
        death,
        last_words(text) if died_at - heard_at < _FRESH_S else (),
        kills,
        silent_for,
        recorded_run.saved_sources(record).frames(dump[-1][1]) if dump else (),
        record.in_a_cell,
        seen and replace(seen, frames=recorded_run.saved_sources(record).frames(seen.frames)),
        tuple(finding.title for finding in record.state.report.alarms) if record.running else (),
    )
    evidence = replace(recorded_run.last_evidence(record), ending=ending)
    gone = tuple(replace(loader, workers=()) for loader in evidence.loaders)
    return recorded_run.report_on(
        record, replace(evidence, loaders=gone), diagnose(evidence), "died", died_at
    )


def _is_vs_codes_restart(record: Record, death: Death) -> bool:
    """It sends SIGTERM with no request first, as a scheduler does, and may take the exit status at once."""
    if not record.counters[layout.IN_VS_CODE]:
        return False
    if death.signal or death.exit_code is not None:
        return death.signal == "SIGTERM"
    return not (record.running and record.state.report.alarms)


def _asked_for(record: Record, end: End, died_at: float) -> bool:
    interrupted = end.interrupted or died_at - record.counters[layout.INTERRUPTED_AT] / 1000 < _ASKED_S
    return interrupted or bool(record.counters[layout.LEAVING])


def without_record(pid: int, exit_code: int | None, oom_kills: int | None) -> Report:
    """For a kernel that has no record."""
    ending = Ending(Death(exit_code, signal_name(exit_code)), oom_kills=oom_kills, guarded=False)
    return Report(diagnose(Evidence(kernel=Process(pid), ending=ending)), "died")


def untold_death(successor: Owner) -> Report | None:
    """The death of this notebook's last kernel, the first time that it is asked for."""
    deaths = []
    for folder in reading.folders(default_root()):
        with contextlib.suppress(FormatError), reading.explained(folder):
            record = Record(folder)
            if record.owner.precedes(successor) and not record.seen and not record.alive(time.time()):
                report = post_mortem(record)
                if record.mark_seen() and report:
                    deaths.append((record.heartbeat, report))
    return max(deaths, key=lambda death: death[0])[1] if deaths else None
