"""rank-stuck and rank-crashed, and what each rank's own guard has found."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from nbguard.model.code import Error, own_frame
from nbguard.model.evidence import Evidence, Rank
from nbguard.model.ranks import Collective
from nbguard.model.report import Finding, Fix
from nbguard.model.units import duration
from nbguard.rules import stalls, waits, wording
from nbguard.rules.failures import Failure

Explainers = Iterable[Callable[[Failure, Evidence], Finding | None]]

SAME_CALLS = "Every rank must make the same collective calls, in the same order."
SAME_BATCHES = Fix(
    "Give every rank the same number of batches, or let DDP make up the difference",
    "DistributedSampler(dataset, drop_last=True)\n\nwith ddp_model.join():  # or this, around the loop",
)
_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited|Read error|Write error"
    r"|Socket closed"
)
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|collective operation timeout")
_LAUNCHER_SAYS = re.compile(r"process (\d+) terminated with (?:signal (\w+)|exit code (-?\d+))")
_PAIRED = {"send", "recv", "send_object_list", "recv_object_list"}
_SETTLED_S = 5.0


def diagnose(evidence: Evidence, explainers: Explainers) -> list[Finding]:
    """With one root cause: a rank's own finding explains its death, and why the others wait."""
    ranks = evidence.ranks
    own = [_of(rank, finding) for rank in ranks for finding in rank.report.findings]
    trouble = _first_failure(evidence, explainers) or _stuck(evidence)
    if any(rank.place.collective for rank in ranks):  # rank-stuck will tell of it, with both sides
        own = [finding for finding in own if finding.code not in ("cell-stuck", "gpu-stuck")]
    if trouble is None:
        return own
    causes = [f for f in own if f.alarm and (f.severity == "error" or f.code == "worker-stuck")]
    rest = [f for f in own if f not in causes]
    if not causes:
        return [trouble, *rest]
    return [
        replace(causes[0], evidence=(*causes[0].evidence, f"Also: {trouble.title}"), stop=trouble.stop),
        *rest,
    ]


def _of(rank: Rank, finding: Finding) -> Finding:
    """Its loaders are not the kernel's, and it stops itself."""
    return replace(
        finding,
        title=f"{rank.name}: {finding.title}",
        loader=None,
        worker=None,
        stop="",
        restart=False,
        fixes=tuple(fix for fix in finding.fixes if not fix.summary.startswith("Restart the kernel"))
        or finding.fixes,
    )


def _names(ranks: list[Rank]) -> str:
    return ranks[0].name if len(ranks) == 1 else f"Ranks {', '.join(str(rank.place.rank) for rank in ranks)}"


def _first_failure(evidence: Evidence, explainers: Explainers) -> Finding | None:
    ranks = sorted(evidence.ranks, key=lambda rank: rank.at)
    raised = [
        (rank, error) for rank in ranks if (error := rank.evidence.error) and rank.place.rank is not None
    ]
    echoes = [rank for rank, error in raised if _ECHO.search(error.text)]
    late = [(rank, error) for rank, error in raised if _TIMED_OUT.search(error.text)]
    said = _LAUNCHER_SAYS.search(evidence.error.message) if evidence.error else None
    errors = {rank.pid: error for rank, error in raised if rank not in echoes and (rank, error) not in late}
    failed = [
        rank
        for rank in ranks
        if rank.pid in errors or (rank.death and rank.death.signal) or rank.report.state == "stopped"
    ]
    if late and not failed:
        rank, error = late[0]
        return _absence(f"{rank.name} gave up waiting for the other ranks", error)
    # A launcher ends the others with a signal, so being gone is a failure only with a witness.
    vanished = [rank for rank in ranks if rank.death and (echoes or said)]
    failed = failed or [rank for rank in vanished if said and str(rank.place.rank) == said[1]] or vanished
    if failed and (failed[0].place.rank is not None or failed[0].death):
        manner = (said[2] or f"exit code {said[3]}") if said and str(failed[0].place.rank) == said[1] else ""
        return _crashed(
            failed[0], manner, [rank for rank in echoes if rank is not failed[0]], evidence, explainers
        )
    if (
        echoes
        and (done := [rank for rank in ranks if rank.report.state == "finished"])
        and echoes[0].evidence.error
    ):
        return _absence(
            f"{_names(done)} had finished while {echoes[0].name.lower()} still needed it",
            echoes[0].evidence.error,
        )
    return None


def _absence(title: str, error: Error) -> Finding:
    lines = (*wording.whereabouts(error.frames), wording.headline(error))
    return Finding("rank-stuck", "error", title, lines, (SAME_BATCHES,), SAME_CALLS)


def _crashed(
    rank: Rank, manner: str, echoes: list[Rank], evidence: Evidence, explainers: Explainers
) -> Finding:
    error, death = rank.evidence.error, rank.death
    frames = error.frames if error else death.frames if death else ()
    manner = error.kind if error else (death and death.signal) or manner
    words = evidence.last_words if death and death.signal == "SIGABRT" else ()
    lines = [wording.headline(error)] if error else [f"Last words: {line}" for line in words]
    lines += wording.whereabouts(frames)
    lines += [f"{_names(echoes)} then lost the connection, which only echoes this"] if echoes else []
    own = own_frame(frames)
    title = f"{rank.name} {'failed' if error else 'died'}{f' with {manner}' if manner else ''}"
    last = Failure(None, Error("", "\n".join(words), frames), of_a_rank=True)
    if words and (cause := next(filter(None, (explain(last, evidence) for explain in explainers)), None)):
        return replace(
            cause,
            title=f"{title}. {cause.title}",
            evidence=tuple(dict.fromkeys([*cause.evidence, *lines[len(words) :]])),
        )
    return Finding(
        "rank-crashed",
        "error",
        title + (f" at {own.place}" if own else ""),
        tuple(lines),
        (
            Fix(
                f"Mend {'that line' if own else 'that rank'} first. One process is easier to debug "
                "than several"
            ),
        ),
        "This was the first failure. When one rank ends, the others fail or are ended too.",
    )


def _why_absent(rank: Rank, awaited: Collective) -> str:
    """Empty if it may yet come, as a rank does that is validating or saving a checkpoint."""
    kernel, collective = rank.evidence.kernel, rank.place.collective
    if not rank.alive or rank.report.state != "running":
        return "has ended"
    if collective:
        same = collective.name == awaited.name or {collective.name, awaited.name} <= _PAIRED
        return (
            ""
            if same or collective.seconds < _SETTLED_S or not collective.name.isidentifier()
            else f"is in {collective.name}"
        )
    if any(finding.code == "worker-stuck" for finding in rank.report.alarms):
        return "waits for a stuck worker"
    return "is blocked" if kernel.still_for >= _SETTLED_S and waits.is_blocked(kernel) else ""


def _stuck(evidence: Evidence) -> Finding | None:
    ranks = [rank for rank in evidence.ranks if rank.place.rank is not None]
    # An earlier launch in the same cell has left ranks with the same numbers.
    ranks = list({rank.place.rank: rank for rank in sorted(ranks, key=lambda rank: rank.at)}.values())
    inside = [(rank, rank.place.collective) for rank in ranks if rank.alive and rank.place.collective]
    if not inside:
        return None
    awaited = max((collective for _, collective in inside), key=lambda collective: collective.seconds)
    timed_out = evidence.timeout is not None and awaited.seconds >= evidence.timeout
    if not timed_out and awaited.seconds < max(stalls.BLOCKED_S, stalls.TIMES_USUAL * awaited.usual):
        return None
    absent = {rank.pid: why for rank in ranks if (why := _why_absent(rank, awaited))}
    waiting = [
        rank for rank, collective in inside if rank.pid not in absent and collective.seconds >= _SETTLED_S
    ]
    if not absent or not waiting or len(absent) + len(waiting) < len(ranks):
        return None
    missing = [rank for rank in ranks if rank.pid in absent]
    lines = [f"{_names(waiting)}: {line}" for line in wording.whereabouts(awaited.frames)[:1]]
    for rank in missing[:4]:
        where = rank.place.collective or rank.evidence.kernel.subject
        own = own_frame(where.frames) if where and rank.alive else None
        lines.append(f"{rank.name} {absent[rank.pid]}" + (f", at {own.quoted}" if own else ""))
    counts = {rank.name: sum(loader.delivered for loader in rank.evidence.loaders) for rank in ranks}
    if len(set(counts.values())) > 1:
        lines.append(
            "Batches so far: "
            + ", ".join(f"{name.lower()} has had {count:,}" for name, count in sorted(counts.items())[:8])
        )
    return Finding(
        "rank-stuck",
        "error" if timed_out else "warning",
        f"{_names(missing)} never came to {awaited.name}, where {_names(waiting).lower()} waited "
        f"{duration(awaited.seconds)}",
        tuple(lines),
        (SAME_BATCHES, Fix("Do not put a collective call, or a backward pass, under `if rank == 0`")),
        SAME_CALLS,
        stop="timeout" if timed_out else "",
    )
