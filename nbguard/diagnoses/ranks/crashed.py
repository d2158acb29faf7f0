"""rank-crashed: find which rank failed first, and join that with what each rank's own guard has found.

A rank is one process of a torch.distributed job, and a launcher (such as torchrun) starts them. When one rank
ends, the others lose their connection to it. We call their errors "echoes".
"""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from nbguard.diagnoses.core import cuda_context, dead_scripts, deaths, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, Explain, catalogue, in_a_log
from nbguard.diagnoses.core.failures import Failure
from nbguard.diagnoses.core.rank_names import names
from nbguard.diagnoses.ranks import stuck as rank_stuck
from nbguard.diagnoses.ranks.stuck import SAME_BATCHES, SAME_CALLS, read_its_output
from nbguard.model.code import Error, own_frame
from nbguard.model.evidence import Evidence, Rank
from nbguard.model.exits import signal_name
from nbguard.model.ranks import LOST_CONNECTION
from nbguard.model.report import Finding, Fix, Report
from nbguard.model.units import duration
from nbguard.patterns import waits
from nbguard.patterns.errors import says

_LAUNCHER_SAYS = ("process … terminated with", "ChildFailedError")
_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes")  # gloo's error for tensors of different sizes
_SPAWN_SAYS = re.compile(r"process (\d+) terminated with (?:signal (\w+)|exit code (-?\d+))")
_ELASTIC_SAYS = re.compile(r"exitcode *: (-?\d+) \(pid: (\d+)\)")
_WAITS = ("cell-stuck", "gpu-stuck")
_WAITED_S = 5.0  # in a collective, before a remote rank's error counts as the cause
_MOST_LAST_SEEN = 8
_ALONE_FIRST = " first. One process is easier to debug than several"
_LESS_MEMORY = Fix(
    "It printed no reason, as happens when the system kills it for lack of memory. "
    "Each process holds its own copy of the dataset, so try fewer ranks or workers"
)
_SAME_SHAPES = Fix(
    "The ranks sent different amounts of data. Check that each makes this call, with the same shape"
)
_MORE_TIME = Fix(
    "If it was only slow, as when it validates or saves, give init_process_group a longer timeout"
)


def _diagnose(evidence: Evidence, explain: Explain, mine: list[Finding]) -> list[Finding]:
    """Return the findings of the ranks' own guards, and the one about the job as a whole.

    If a rank's own finding explains its death, or why the others wait, the job's finding is folded into it.
    `mine` has the alarms of this process, if it is a rank that sees the others.
    """
    ranks = (*evidence.distributed.ranks, *evidence.distributed.remote)
    own = [*mine, *_findings_of(ranks)]
    verdict = _verdict_of_a_reader(evidence.distributed.ranks)
    trouble = _first_failure(evidence, explain, only_if_seen=verdict is not None)
    if verdict and trouble is None:
        return [verdict, *(each for each in own if each.code not in (verdict.code, *_WAITS))]
    trouble = trouble or rank_stuck.diagnose(evidence, tuple(mine))
    in_a_collective = [bool(rank.place.collective) for rank in ranks if rank.alive]
    if place := evidence.distributed.place:
        in_a_collective.append(bool(place.collective))
    alarm = trouble is not None and trouble.alarm
    # A collective on the GPU may be waiting for a rank that is at work.
    if any(in_a_collective) and (alarm or not all(in_a_collective)):
        # rank-stuck tells of these waits, with both sides.
        own = [finding for finding in own if finding.code not in _WAITS]
    if trouble is None:
        return own
    if not alarm:
        return [*own, trouble]
    causes = [
        each for each in own if each.alarm and (each.severity == "error" or each.code == "worker-stuck")
    ]
    if not causes:
        return [trouble, *own]
    root = replace(causes[0], evidence=(*causes[0].evidence, f"Also: {trouble.title}"), stop=trouble.stop)
    if causes[0] in mine:
        root = replace(root, stop=causes[0].stop or trouble.stop)
    return [root, *(each for each in own if each not in causes)]


def _verdict_of_a_reader(ranks: tuple[Rank, ...]) -> Finding | None:
    """Return the first alarm of a rank that this process has started, and that sees the whole job."""
    readers = [rank for rank in ranks if rank.place.sees_the_job and not (rank.death or rank.evidence.freeze)]
    reader = max(readers, key=lambda rank: rank.began, default=None)
    if reader is None or not reader.report.alarms:
        return None
    finding = reader.report.alarms[0]
    if not (
        finding.code.startswith("rank-") or finding.code == "worker-stuck" or finding.severity == "error"
    ):
        return None
    # A rank cannot stop itself inside a collective.
    must_be_ended = reader.alive and reader.place.collective and finding.stop == "timeout"
    return replace(_for_the_cell(reader, finding), stop="timeout" if must_be_ended else "")


def _findings_of(ranks: tuple[Rank, ...]) -> list[Finding]:
    """Return what each rank's own guard has found, and a finding for each frozen or failed script."""
    found = []
    for rank in ranks:
        for finding in rank.report.findings:
            if rank.remote:
                if finding.code in catalogue():
                    found.append(_for_the_cell(rank, replace(finding, fixes=(read_its_output(rank),))))
            elif finding.code != "rank-stuck" or finding.alarm or rank.place.sees_the_job:
                found.append(_for_the_cell(rank, finding))
    found += filter(None, map(_frozen_script, ranks))
    found += filter(None, map(_failed_script, ranks))
    return found


def _for_the_cell(rank: Rank, finding: Finding) -> Finding:
    """Adapt a rank's finding to the cell's card. Its loaders are not the kernel's, and it stops itself."""
    # The kernel's magics cannot reach a rank's variables.
    fixes = [fix for fix in finding.fixes if fix.kind != "restart" and not fix.code.startswith("%nbguard")]
    if finding.rank is None and not finding.code.startswith("rank-"):
        finding = replace(finding, title=f"{rank.name}: {finding.title}", rank=rank.place.rank)
    return replace(
        finding,
        loader=None,
        worker=None,
        stop="",
        restart=False,
        fixes=tuple(fixes) or finding.fixes,
    )


def _launchers_word(rank: Rank, cell_error: Error | None) -> str:
    """Return how the rank ended, if a launcher has called that a failure and did not cause it. Else ""."""
    message = cell_error.message if cell_error else ""
    if said := _SPAWN_SAYS.search(message):
        number, signal_said, code_said = said.groups()
        if number == str(rank.place.rank):
            return signal_said or f"exit code {code_said}"
    code = rank.exit_code
    for code_said, pid in _ELASTIC_SAYS.findall(message):
        if int(pid) == rank.pid and not rank.remote:
            code = int(code_said)
            break
    if not code or code == -signal.SIGTERM:
        return ""
    return signal_name(code) or f"exit code {code}"


def _aborted_waiting(rank: Rank, last_words: tuple[str, ...]) -> Error | None:
    """Return an error for a rank that NCCL's watchdog has aborted, or None for any other rank.

    That watchdog raises nothing. It aborts the rank that waited, not the one that was absent.
    """
    death = rank.death
    call = rank.place.collective
    if death is None or death.signal != "SIGABRT":
        return None
    frames = call.frames if call else death.frames
    words = [line for line in last_words if says(line, rank_stuck.RANK_STUCK.phrases)]
    if named := [line for line in words if re.search(r"\bRank \d+\]", line)]:
        words = [line for line in named if f"Rank {rank.place.rank}]" in line]
    if words:
        return Error("", words[0].removeprefix("  what():").strip(), frames)
    # `!torchrun` keeps its ranks' words from us.
    if not last_words and call and rank.place.nccl and call.seconds >= waits.BLOCKED_S:
        return Error("", "It was aborted while it waited", frames)
    return None


def _through_the_store(evidence: Evidence) -> list[Rank]:
    """Return this rank and the remote ones, if this one has lost them or waits for them. Else return none."""
    place = evidence.distributed.place
    error = evidence.error
    if place is None or not evidence.distributed.remote:
        return []
    if error:
        gave_up = says(error.text, rank_stuck.RANK_STUCK.phrases)
        is_affected = bool(gave_up or LOST_CONNECTION.search(error.text))
    else:
        is_affected = place.collective is not None and place.collective.seconds >= _WAITED_S
    return (
        [Rank(evidence.kernel.pid, evidence, Report()), *evidence.distributed.remote] if is_affected else []
    )


def _first_failure(evidence: Evidence, explain: Explain, only_if_seen: bool) -> Finding | None:
    """Return a finding for the rank that failed first, or that gave up waiting for the others.

    With `only_if_seen`, nothing is concluded from a wait or an echo, whose cause may be on another machine.
    """
    ranks = sorted((*evidence.distributed.ranks, *_through_the_store(evidence)), key=lambda rank: rank.at)
    echoes = []
    gave_up = []  # each rank whose collective timed out, with its error
    with_own_error = set()
    for rank in ranks:
        error = rank.evidence.error
        if error is None or rank.place.rank is None:
            continue
        is_echo = LOST_CONNECTION.search(error.text)
        if is_echo:
            echoes.append(rank)
        if says(error.text, rank_stuck.RANK_STUCK.phrases):
            gave_up.append((rank, error))
        elif not is_echo:
            with_own_error.add(id(rank))
    for rank in ranks:
        if error := _aborted_waiting(rank, evidence.stderr.last_words):
            gave_up.append((rank, error))

    failed = []
    for rank in ranks:
        signal_received = rank.death.signal if rank.death else ""
        if gave_up and signal_received == "SIGABRT":
            continue  # once NCCL's watchdog has fired, it aborts the other ranks too
        if id(rank) in with_own_error or signal_received or rank.report.state == "stopped":
            failed.append(rank)
    if gave_up and not failed:
        return None if only_if_seen else _gave_up_waiting(gave_up, ranks)
    if not failed:
        failed = [rank for rank in ranks if not rank.evidence.error and _launchers_word(rank, evidence.error)]
    if only_if_seen and not failed:
        return None
    # A launcher ends the others with a signal, so being gone is a failure only if another rank echoes it.
    if not failed and echoes:
        failed = [rank for rank in ranks if rank.death]
        if failed and failed[0].remote:
            return _gone(failed, echoes)
    if failed and (failed[0].place.rank is not None or failed[0].death):
        return _crashed(failed[0], [rank for rank in echoes if rank is not failed[0]], evidence, explain)

    done = [rank for rank in ranks if rank.report.state == "finished"]
    echo = echoes[0].evidence.error if echoes else None
    if echo and done:
        return _absence(f"{names(done)} had finished while {echoes[0].name.lower()} still needed it", echo)
    return None


def _last_seen(ranks: Sequence[Rank]) -> list[str]:
    lines = []
    for rank in ranks[:_MOST_LAST_SEEN]:
        subject = rank.evidence.kernel.subject
        if subject and (own := own_frame(subject.frames)):
            lines.append(f"{rank.name} was last seen at {own.quoted}")
    return lines


def _gone(dead: list[Rank], echoes: list[Rank]) -> Finding:
    """Make the finding for remote ranks that ended with no last word.

    When one dies, torchrun ends the others on its node, and nothing here shows which was first.
    """
    lines = _last_seen(dead)
    lines.append(f"{names(echoes)} then lost the connection, which is only a result of this")
    return Finding(
        "rank-crashed",
        "error",
        f"{names(dead)} died, or can no longer be reached",
        tuple(lines),
        (read_its_output(dead[0]),),
        "A rank leaves no message when it crashes, or when the system kills it for lack of memory.",
    )


def _gave_up_waiting(gave_up: list[tuple[Rank, Error]], ranks: list[Rank]) -> Finding:
    """Make the finding for the first rank whose collective timed out, and name those that never came."""
    first, error = gave_up[0]
    absent = []
    waiters = {id(waiter) for waiter, _ in gave_up}
    for rank in ranks:
        waited = rank.place.collective or id(rank) in waiters
        in_this_job = rank.place.rank is not None and rank.at >= first.began
        if in_this_job and not waited and not rank.evidence.error:
            absent.append(rank)
    whom = names(absent).lower() if absent else "the other ranks"
    return _absence(f"{first.name} gave up waiting for {whom}", error, absent)


def _absence(title: str, error: Error, absent: Sequence[Rank] = ()) -> Finding:
    """Make the rank-stuck finding for a collective that failed because other ranks did not come."""
    lines = [*wording.whereabouts(error.frames), wording.headline(error)]
    lines += _last_seen(absent)
    fixes = (SAME_BATCHES, _MORE_TIME) if absent else (SAME_BATCHES,)
    return Finding(
        "rank-stuck", "error", title, tuple(lines), fixes, SAME_CALLS, excerpt=wording.excerpt(error.frames)
    )


def _frozen_script(rank: Rank) -> Finding | None:
    """Return a finding for a plain script that is frozen.

    A rank gets none, since some of torch.distributed's calls hold the GIL while they wait.
    """
    process = rank.evidence.kernel
    if rank.place.rank is not None or not rank_stuck.is_frozen(rank):
        return None
    frames = process.subject.frames if process.subject else ()
    return Finding(
        "cell-stuck",
        "warning",
        f"{rank.name} has been frozen for {duration(process.still_for)}",
        (*wording.whereabouts(frames), f"It is {waits.doing(process)}, and has done no work in that time"),
        (Fix("Interrupt the cell, and update the library that is called there"),),
        "A call into native code holds Python's global lock (the GIL), and has not returned.",
        excerpt=wording.excerpt(frames),
    )


def _failed_script(rank: Rank) -> Finding | None:
    """Return a finding for a plain script that an exception has ended, if its own guard knows no cause."""
    error = rank.evidence.error
    place = rank.place
    if error is None or place.rank is not None or place.one_block:
        return None
    # A Process that the cell has started has the kernel's program, or none.
    if not place.program.endswith(".py") or place.program == "ipykernel_launcher.py":
        return None
    if rank.report.state != "failed" or any(each.severity == "error" for each in rank.report.findings):
        return None
    title = f"{rank.name} failed with {error.kind}{wording.at_place(own_frame(error.frames))}"
    lines = (wording.headline(error), *wording.whereabouts(error.frames))
    return Finding(
        "rank-crashed",
        "error",
        title,
        lines,
        (deaths.READ_THE_TRACEBACK,),
        deaths.CELL_GOES_ON,
        excerpt=wording.excerpt(error.frames),
    )


def _what_happened(rank: Rank, cell_error: Error | None) -> tuple[str, str]:
    """Return a verb for how the rank ended, and the error, signal or exit code with which it did."""
    if rank.death:
        verb = "died"
    elif rank.report.state == "stopped":
        verb = "was stopped"
    else:
        verb = "failed"
    if rank.evidence.error:
        return verb, rank.evidence.error.kind
    if rank.death and rank.death.signal:
        return verb, rank.death.signal
    return verb, _launchers_word(rank, cell_error)


def _crashed(rank: Rank, echoes: list[Rank], evidence: Evidence, explain: Explain) -> Finding:
    error = rank.evidence.error
    death = rank.death
    end = error or death
    frames = end.frames if end else ()
    verb, manner = _what_happened(rank, evidence.error)
    title = f"{rank.name} {verb} with {manner}" if manner else f"{rank.name} {verb}"
    words = evidence.stderr.last_words if death and death.signal == "SIGABRT" else ()
    lines = [wording.headline(error)] if error else []
    lines += wording.whereabouts(frames)
    if death and not frames:
        lines += dead_scripts.last_lines(rank)
    if echoes:
        lines.append(f"{names(echoes)} then lost the connection, which is only a result of this")

    if words:  # another diagnosis may know them
        cause = explain(Failure(None, Error("", "\n".join(words), frames), of_a_rank=True), evidence)
        if cause:
            all_lines = dict.fromkeys([*cause.evidence, *lines])
            return replace(cause, title=f"{title}. {cause.title}", evidence=tuple(all_lines))
    if not error:
        lines = [*(f"Last words: {line}" for line in words), *lines]

    own = own_frame(frames)
    title += wording.at_place(own)
    finding = Finding("rank-crashed", "error", title, tuple(lines), (), excerpt=wording.excerpt(frames))
    if _MISMATCH.search(" ".join(lines)):
        return replace(finding, fixes=(_SAME_SHAPES, SAME_BATCHES), explanation=SAME_CALLS)
    advice = "Correct that line" if own else "Correct that process"
    why = ""
    if rank.place.rank is not None:
        advice += _ALONE_FIRST
        why = "This was the first failure. When one rank ends, the others fail or are ended too."
    killed = death is not None and not frames and manner in ("", "SIGKILL")
    fixes: tuple[Fix, ...] = (_LESS_MEMORY if killed else Fix(advice),)
    if death and death.signal and not error and not deaths.from_outside(death):
        cause_of_crash, fixes = deaths.likely_cause(death, words)
        why = f"{cause_of_crash} {why}".strip()
    if rank.remote:
        fixes = (*fixes, read_its_output(rank))
    return replace(finding, fixes=fixes, explanation=why)


def _forked_rank(failure: Failure) -> Finding:
    lines = [line for line in failure.text.splitlines() if says(line, cuda_context.AFTER_FORK)]
    return failure.finding(
        "rank-crashed",
        "A forked rank could not use the GPU, because the kernel had used CUDA before the launch",
        "A forked rank is a copy of the kernel, and CUDA does not work in a copy.",
        [lines[0].strip().partition(". To use")[0][:300]],
        [
            Fix(
                "Start a fresh kernel, and keep every use of CUDA inside the function that the ranks run: "
                "even torch.cuda.is_available() before the launch causes this"
            ),
            Fix("Or put the training in a .py file, and start it with torchrun"),
        ],
    )


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    if cuda_context.is_from_a_forked_rank(failure, evidence.distributed.place, evidence.logged):
        return _forked_rank(failure)
    first = Fix("Read the first error that any rank printed")
    died = in_a_log(
        "rank-crashed",
        "One of the training processes died",
        "The other ranks' errors are only a result of that.",
        first,
    )
    return died(failure, evidence) if says(failure.text, _LAUNCHER_SAYS) else None


def _holds_up_the_job(finding: Finding) -> bool:
    return finding.code == "worker-stuck" or (finding.code == "cell-stuck" and not finding.stop)


def review(findings: list[Finding], evidence: Evidence, explain: Explain) -> list[Finding]:
    """Add the findings about the ranks.

    A cell that waits for ranks which have failed or are stuck is not stuck for a reason of its own, so its
    cell-stuck finding is then dropped.
    """
    if evidence.ending or evidence.freeze:
        return findings
    mine = []
    if evidence.distributed.remote:
        mine = [each for each in findings if each.alarm and _holds_up_the_job(each)]
    theirs = _diagnose(evidence, explain, mine)
    findings = [each for each in findings if each not in mine]
    if evidence.distributed.remote and any(each.code == "rank-stuck" for each in theirs):
        findings = [each for each in findings if each.code != "rank-stuck"]  # that one names nobody
    if any(each.severity == "error" or (each.code == "rank-stuck" and each.alarm) for each in theirs):
        findings = [each for each in findings if each.code != "cell-stuck"]
    return [*findings, *theirs]


RANK_CRASHED = Diagnosis(
    "rank-crashed",
    priority=270,
    section="Ranks",
    manual="""A rank raised an error, died, or left with an exit code that its launcher calls a failure.
    The finding gives the first failure; the other ranks' errors only echo it. If that rank's own guard knows
    the cause, the finding has that cause's code instead. A plain script that the cell runs gets this code
    when it crashes or raises an error, and so does a forked rank that finds CUDA already in use.""",
    phrases=(*_LAUNCHER_SAYS, *cuda_context.AFTER_FORK),
    explain=explain,
    review=review,
)
