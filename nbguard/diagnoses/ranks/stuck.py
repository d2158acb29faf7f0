"""rank-stuck: which ranks wait in a collective, for whom, and whether those can still come.

A rank is one process of a torch.distributed job. A collective is a call that needs the other ranks. A rank is
"in sight" if this guard can read its record.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from nbguard.diagnoses.core import stuck, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, in_a_log
from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence, Rank
from nbguard.model.ranks import JOINING, ON_THE_GPU, Collective
from nbguard.model.report import Finding, Fix, Report
from nbguard.model.traits import Trait
from nbguard.model.units import duration
from nbguard.patterns import waits

SAME_CALLS = "Every rank must make the same collective calls, in the same order."
SAME_BATCHES = Fix(
    "Give every rank the same number of batches, with DistributedSampler's drop_last=True, or put the loop "
    'under "with ddp_model.join():", so that DDP makes up the difference'
)
_NOT_UNDER_IF = Fix('Do not put a collective call, or a backward pass, under "if rank == 0"')
_PAIR_UP = Fix(
    "Have one side send while the other receives, or begin both with dist.isend and dist.irecv and "
    "then wait for them"
)
_START_ALL = Fix("Start world_size processes, each with its own rank and all with the same address and port")
_SETTLED_S = 5.0  # a rank's wait, stillness or end counts only once it has lasted this long
_LAG_S = 2.5  # a rank's record may be this far behind, and so still show a wait that is over
_MOST_NAMED = 8  # the most ranks that a message lists


class _Waiter(NamedTuple):
    """A living rank, and the collective that it is inside."""

    rank: Rank
    call: Collective


def names(ranks: list[Rank]) -> str:
    return ranks[0].name if len(ranks) == 1 else _numbers([rank.place.rank or 0 for rank in ranks])


def _numbers(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _MOST_NAMED} more" if len(numbers) > _MOST_NAMED else ""
    noun = "Ranks" if len(numbers) > 1 else "Rank"
    return f"{noun} {', '.join(map(str, numbers[:_MOST_NAMED]))}{more}"


def diagnose(evidence: Evidence) -> Finding | None:
    """Return a finding if some rank has waited too long in a collective."""
    ranks = _one_job(evidence)
    waiters = []
    outside = []
    for rank in ranks:
        if rank.alive and rank.place.collective:
            waiters.append(_Waiter(rank, rank.place.collective))
        else:
            outside.append(rank)
    if not waiters:
        return None
    waiters.sort(key=lambda waiter: -waiter.call.seconds)
    longest = waiters[0]
    timed_out = stuck.is_past_timeout(longest.call.seconds, evidence.limits)
    if not timed_out and longest.call.seconds < max(waits.BLOCKED_S, waits.TIMES_USUAL * longest.call.usual):
        return None
    parent_waits = evidence.distributed.awaits_children_for > _LAG_S
    reasons = {rank.pid: _why_absent(rank, len(ranks), parent_waits) for rank in outside}
    awaited = {rank.pid: _awaited(rank, call, ranks) for rank, call in waiters}
    # One rank that can still move may be about to release all the others.
    if all(reasons.values()) and all(awaited.values()):
        finding = _stuck(ranks, waiters, awaited, reasons)
        return replace(finding, severity="error", stop="timeout") if timed_out else finding
    return _out_of_sight(longest.rank, longest.call, ranks)


def _one_job(evidence: Evidence) -> list[Rank]:
    """Return the ranks of the running job in order, with this process if it is one.

    Return none if several jobs run at once and their ranks cannot be told apart.
    """
    ranks = [rank for rank in evidence.distributed.ranks if rank.place.rank is not None]
    # An earlier launch in the same cell has left ranks with the same numbers.
    began = min((rank.began for rank in ranks if rank.alive), default=0.0)
    ranks = [rank for rank in ranks if rank.alive or rank.at >= began]
    if evidence.distributed.place and evidence.distributed.place.rank is not None:
        ranks.append(Rank(evidence.kernel.pid, evidence, Report()))
    distinct = len({rank.place.rank for rank in ranks}) == len(ranks)
    return sorted(ranks, key=lambda rank: rank.place.rank or 0) if distinct else []


def is_frozen(rank: Rank) -> bool:
    process = rank.evidence.kernel
    on_disk = process.subject is not None and waits.kind_of(process.subject) is waits.Activity.DISK
    return rank.evidence.freeze is not None and process.still_for >= waits.BLOCKED_S and not on_disk


def _why_absent(rank: Rank, in_sight: int, parent_waits: bool) -> str:
    """Return why this rank will never come to the collective, in words that follow its name.

    Return "" if it may yet come, as one does that is validating or saving a checkpoint. `parent_waits` means
    that the cell which started the ranks does nothing but wait for them.
    """
    process = rank.evidence.kernel
    subject = process.subject
    if not rank.alive or rank.report.state != "running":
        has_only_left_its_block = rank.alive and rank.place.one_block
        if rank.age < _SETTLED_S or has_only_left_its_block:
            return ""
        return "has ended"
    if process.stopped:
        return f"is {waits.doing(process)}"
    if rank.evidence.freeze:
        # Some of torch's own calls hold the GIL while they wait, perhaps for a rank that is out of sight.
        if is_frozen(rank) and in_sight >= rank.place.world:
            return "is frozen in a call that holds the GIL"
        return ""
    if any(finding.code == "worker-stuck" for finding in rank.report.alarms):
        return "waits for a stuck worker"
    if process.still_for < _SETTLED_S or subject is None or not waits.is_blocked(process):
        return ""
    if waits.is_private(subject) or parent_waits:
        return "is blocked"
    return ""  # the cell that started it may be about to put something in its queue


def _needed(rank: Rank, call: Collective) -> list[int]:
    """Return the numbers of the other ranks that take part in the call."""
    taking_part = call.needs or range(rank.place.world)
    return [number for number in taking_part if number != rank.place.rank]


def _awaited(rank: Rank, call: Collective, ranks: list[Rank]) -> list[Rank]:
    """Return the ranks in sight that this call needs, and that are not making the call that would answer it.

    If all are making it, but none uses any CPU, return them all.
    """
    needed = _needed(rank, call)
    partners = [other for other in ranks if other.place.rank in needed]
    all_seen = len(partners) == len(needed)
    any_will_do = call.name.startswith("recv") and not call.needs
    if call.seconds < _SETTLED_S or rank.age > _LAG_S or (any_will_do and not all_seen):
        return []
    absent = [other for other in partners if not _answers(other, rank, call)]
    if absent:
        return absent
    # Calls that match move data, which takes CPU time. Joining may sleep in a slow name lookup instead.
    asleep = all(map(_is_asleep, (rank, *partners)))
    return partners if all_seen and asleep and call.name != JOINING else []


def _is_asleep(rank: Rank) -> bool:
    process = rank.evidence.kernel
    return not rank.place.nccl and all(each.still_for >= _SETTLED_S for each in (process, *process.children))


def _answers(other: Rank, rank: Rank, call: Collective) -> bool:
    """Return whether `other` is making the call that answers this one.

    Return True too if that cannot be told.
    """
    answer = other.place.collective if other.alive else None
    if answer is None:
        return False
    if not (call.group and answer.group):  # NCCL's calls return at once, and the wait comes later
        overdue = any(f.code == "gpu-stuck" for each in (rank, other) for f in each.report.alarms)
        only_one_on_the_gpu = (call.name == ON_THE_GPU) != (answer.name == ON_THE_GPU)
        return not (overdue and only_one_on_the_gpu)
    if call.name[:4] in ("send", "recv"):
        opposite = {call.name[:4], answer.name[:4]} == {"send", "recv"}
        return opposite and rank.place.rank in _needed(other, answer)
    return (call.name, call.group) == (answer.name, answer.group)


def _batches(rank: Rank) -> int:
    return sum(loader.delivered for loader in rank.evidence.loaders)


def _stuck(
    ranks: list[Rank], waiters: list[_Waiter], awaited: dict[int, list[Rank]], reasons: dict[int, str]
) -> Finding:
    """Make the finding for a job in which no rank can move.

    By pid, `awaited` has the ranks that each waiter waits for, and `reasons` has why each of the others is in
    no collective.
    """

    def how_telling(waiter: _Waiter) -> tuple[bool, int]:
        """Prefer a rank that waits for one which is in no collective, and then the one that got furthest."""
        return any(each.pid in reasons for each in awaited[waiter.rank.pid]), _batches(waiter.rank)

    first, call = max(waiters, key=how_telling)
    missing = [rank for rank in awaited[first.pid] if rank.pid in reasons] or awaited[first.pid]
    in_this_call = [rank for rank, other in waiters if (other.name, other.group) == (call.name, call.group)]
    waiting = [rank for rank in ranks if rank in in_this_call and rank not in missing]
    length = duration(call.seconds)
    if all(rank in in_this_call for rank in missing):
        in_order = [rank for rank in ranks if rank in in_this_call]
        title = f"{names(in_order)} have waited for each other in {call.name} for {length}"
    else:
        title = f"{names(missing)} never came to {call.name}, where {names(waiting).lower()} waited {length}"

    lines = [f"{names(waiting)}: {line}" for line in wording.whereabouts(call.frames)[:1]]
    others = [rank for rank in ranks if rank not in waiting and rank not in missing]
    lines += [_where(rank, reasons.get(rank.pid, ""), call) for rank in (*missing, *others)[:_MOST_NAMED]]
    counts_are_old = any(rank.evidence.freeze or rank.death for rank in ranks)
    uneven = not counts_are_old and len({_batches(rank) for rank in ranks}) > 1
    if uneven:
        counts = (f"{rank.name.lower()} has had {_batches(rank):,}" for rank in ranks[:_MOST_NAMED])
        lines.append(f"Batches so far: {', '.join(counts)}")
    return Finding(
        "rank-stuck",
        "warning",
        title,
        tuple(lines),
        _fixes(missing[0], call, uneven),
        SAME_CALLS,
        excerpt=wording.excerpt(call.frames),
    )


def _where(rank: Rank, reason: str, awaited: Collective) -> str:
    """Return a line that says what a rank is doing instead of making the `awaited` call."""
    call = rank.place.collective
    if call and not reason:
        elsewhere = call.name == awaited.name and call.group != awaited.group
        reason = f"is in {call.name} of another group" if elsewhere else f"is in {call.name}"
    at = call or rank.evidence.kernel.subject
    own = own_frame(at.frames) if at and rank.alive else None
    return f"{rank.name} {reason}" + (f", at {own.quoted}" if own else "")


def _fixes(missing: Rank, call: Collective, uneven: bool) -> tuple[Fix, ...]:
    process = missing.evidence.kernel
    if missing.alive and process.stopped:
        return (Fix(f"Let {missing.name.lower()} continue. In a terminal, run: kill -CONT {missing.pid}"),)
    if call.name.startswith(("send", "recv")):
        fixes = [_PAIR_UP]
    elif uneven:
        fixes = [SAME_BATCHES, _NOT_UNDER_IF]
    else:
        fixes = [_NOT_UNDER_IF, SAME_BATCHES]
    own = own_frame(process.subject.frames) if process.subject else None
    if own and missing.alive and not missing.place.collective:
        ran_out = any(loader.total and loader.batch == loader.total for loader in missing.evidence.loaders)
        look = Fix(f"Look at {own.place}, and find out what should end the wait of {missing.name.lower()}")
        if uneven and ran_out:
            fixes.append(look)
        else:
            fixes.insert(0, look)
    return tuple(fixes)


def _out_of_sight(rank: Rank, call: Collective, ranks: list[Rank]) -> Finding | None:
    """Return a note if the call has waited long for ranks that cannot be seen from here.

    It is only a note, since a rank on another machine may be validating.
    """
    seen = {each.place.rank for each in ranks}
    unseen = [number for number in _needed(rank, call) if number not in seen]
    if not unseen or call.seconds < max(waits.BUSY_S, waits.TIMES_USUAL * call.usual):
        return None
    why = ": not started, not this far yet, or on another machine" if call.name == JOINING else ""
    look = Fix(f"Wait, if this is expected. If not, read what {_numbers(unseen).lower()} last printed")
    return Finding(
        "rank-stuck",
        "note",
        f"{rank.name} has waited {duration(call.seconds)} in {call.name} for the other ranks",
        (*wording.whereabouts(call.frames)[:1], f"{_numbers(unseen)} cannot be seen from here{why}"),
        (_START_ALL, look) if call.name == JOINING else (look, _NOT_UNDER_IF, SAME_BATCHES),
        SAME_CALLS,
        excerpt=wording.excerpt(call.frames),
    )


RANK_STUCK = Diagnosis(
    "rank-stuck",
    priority=250,
    section="Ranks",
    manual="""A rank has waited 10 s, or 5 x usual, in a collective or in DDP's `backward()`, and no rank
    can move. Each of the others is blocked, stopped, frozen, gone, or waits in another call or another group.
    The finding gives each one's line. Every rank must make the same calls in the same order, so give each the
    same number of batches. The finding also explains a collective that has timed out, or whose waiting rank
    NCCL has aborted.

    A rank that validates or saves a checkpoint is healthy. So is one that waits on a shared queue while
    the cell is still at work. Where a rank is out of sight (on another machine, or not yet at
    `init_process_group`), a wait for it gets only a note, after 60 s. With NCCL, a wait in `backward()` or
    `.item()` counts only once it is long enough for `gpu-stuck`. Two jobs that run at once in one cell get no
    verdict.""",
    phrases=("collective operation timeout", "ms for recv operation", "ms for send operation"),
    explain=in_a_log(
        "rank-stuck", "A rank waited in a collective that another rank never joined", SAME_CALLS, SAME_BATCHES
    ),
    traits=Trait.MAY_STOP | Trait.STALL,
)
