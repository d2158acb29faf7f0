"""Which rank failed first, and how that joins with what each rank's own guard has found."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from nbguard.model.code import Error, own_frame
from nbguard.model.evidence import Evidence, Rank
from nbguard.model.report import Finding, Fix
from nbguard.rules import collectives, wording
from nbguard.rules.collectives import SAME_BATCHES, SAME_CALLS, names
from nbguard.rules.failures import Failure

Explainers = Iterable[Callable[[Failure, Evidence], Finding | None]]

_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited|Read error|Write error"
    r"|Socket closed"
)
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|collective operation timeout")
_LAUNCHER_SAYS = re.compile(r"process (\d+) terminated with (?:signal (\w+)|exit code (-?\d+))")


def diagnose(evidence: Evidence, explainers: Explainers) -> list[Finding]:
    """With one root cause: a rank's own finding explains its death, and why the others wait."""
    ranks = evidence.ranks
    own = [_of(rank, f) for rank in ranks for f in rank.report.findings if f.code != "rank-stuck" or f.alarm]
    trouble = _first_failure(evidence, explainers) or collectives.diagnose(evidence)
    inside = [bool(rank.place.collective) for rank in ranks if rank.alive]
    alarm = trouble is not None and trouble.alarm
    # A collective on the GPU may be waiting for a rank that is at work.
    if any(inside) and (alarm or not all(inside)):  # rank-stuck tells of these, with both sides
        own = [finding for finding in own if finding.code not in ("cell-stuck", "gpu-stuck")]
    if trouble is None or not alarm:
        return [*own, *filter(None, [trouble])]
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
        title=finding.title if finding.code.startswith("rank-") else f"{rank.name}: {finding.title}",
        loader=None,
        worker=None,
        stop="",
        restart=False,
        fixes=tuple(fix for fix in finding.fixes if not fix.summary.startswith("Restart the kernel"))
        or finding.fixes,
    )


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
            f"{names(done)} had finished while {echoes[0].name.lower()} still needed it",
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
    lines += [f"{names(echoes)} then lost the connection, which only echoes this"] if echoes else []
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
