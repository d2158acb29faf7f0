"""rank-stuck: which ranks wait in a collective, for whom, and whether those can still come.

A rank is one process of a torch.distributed job. A collective is a call that needs the other ranks. A rank is
"in sight" if this guard can read its record, or its status in the job's store. The latter is a "remote" rank.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from nbguard.diagnoses.core import stuck, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, in_a_log
from nbguard.diagnoses.core.rank_names import MOST_NAMED, names, numbers
from nbguard.model.code import Excerpt, own_frame
from nbguard.model.evidence import Evidence, Rank
from nbguard.model.ranks import JOINING, ON_THE_GPU, Collective, Recorded, Remote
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
_UNREACHABLE = (
    "A rank stops answering when it is killed or suspended, or when its machine or network is down."
)
_PLURALS = {"is": "are", "has": "have", "waits": "wait"}
_START_ALL = Fix("Start world_size processes, each with its own rank and all with the same address and port")
_SETTLED_S = 5.0  # a rank's wait, stillness or end counts only once it has lasted this long
_LAG_S = 2.5  # a rank's record may be this far behind, and so still show a wait that is over
_WHOLE_JOB = "0"  # the name of the default process group


class _Party(NamedTuple):
    """The living ranks that are inside the same call. Each is judged once, however many they are."""

    ranks: list[Rank]
    first: Rank  # the one that has got furthest
    call: Collective  # as that one makes it
    awaited: list[Rank]


def diagnose(evidence: Evidence, own: tuple[Finding, ...] = ()) -> Finding | None:
    """Return a finding if some rank has waited too long in a collective. `own` is about this process."""
    ranks = _one_job(evidence, own)
    waiters = []
    outside = []
    for rank in ranks:
        if rank.alive and (call := rank.place.collective):
            waiters.append((rank, call))
        else:
            outside.append(rank)
    if not waiters:
        return None
    longest, call = max(waiters, key=lambda waiter: waiter[1].seconds)
    timed_out = stuck.is_past_timeout(call.seconds, evidence.limits)
    overdue = call.seconds >= max(waits.BLOCKED_S, waits.TIMES_USUAL * call.usual)
    # A terminal prints a finding once, so a stuck worker's has to say at once who waits for it.
    has_a_cause = bool(evidence.distributed.remote) and any(map(_has_a_stuck_worker, outside))
    if not (timed_out or overdue or has_a_cause):
        return None
    parent_waits = evidence.distributed.awaits_children_for > _LAG_S
    reasons = {_number(rank): _why_absent(rank, len(ranks), parent_waits) for rank in outside}
    # One rank that can still move may be about to release all the others.
    if all(reasons.values()) and all(_is_settled(*waiter) for waiter in waiters):
        parties = _parties(waiters, ranks)
        if all(party.awaited for party in parties):
            finding = _stuck(ranks, parties, reasons)
            return replace(finding, severity="error", stop="timeout") if timed_out else finding
    return _held_up(longest, call, ranks) or _out_of_sight(longest, call, ranks)


def _number(rank: Rank) -> int:
    return rank.place.rank or 0


def _one_job(evidence: Evidence, own: tuple[Finding, ...]) -> list[Rank]:
    """Return the ranks of the running job in order, with this process if it is one.

    Return none if several jobs run at once and their ranks cannot be told apart.
    """
    ranks = [rank for rank in evidence.distributed.ranks if rank.place.rank is not None]
    # An earlier launch in the same cell has left ranks with the same numbers.
    began = min((rank.began for rank in ranks if rank.alive), default=0.0)
    ranks = [rank for rank in ranks if rank.alive or rank.at >= began]
    if evidence.distributed.place and evidence.distributed.place.rank is not None:
        ranks.append(Rank(evidence.kernel.pid, evidence, Report(own)))
    by_record = set(map(_number, ranks))
    if len(by_record) < len(ranks):
        return []
    ranks += [rank for rank in evidence.distributed.remote if _number(rank) not in by_record]
    return sorted(ranks, key=_number)


def _is_settled(rank: Rank, call: Collective) -> bool:
    return call.seconds >= _SETTLED_S and rank.age <= _LAG_S


def _parties(waiters: list[tuple[Rank, Collective]], ranks: list[Rank]) -> list[_Party]:
    alike: dict[object, list[tuple[Rank, Collective]]] = {}
    for rank, call in waiters:
        alone = _number(rank) if call.name.startswith(("send", "recv")) else None
        likeness = call.name, call.group, call.needs, alone, rank.place.recorded, _gpu_is_overdue(rank)
        alike.setdefault(likeness, []).append((rank, call))
    by_number = {_number(rank): rank for rank in ranks}
    parties = []
    for members in alike.values():
        first, call = max(members, key=lambda member: (_batches(member[0]), member[1].seconds))
        parties.append(_Party([rank for rank, _ in members], first, call, _awaited(first, call, by_number)))
    return parties


def is_frozen(rank: Rank) -> bool:
    process = rank.evidence.kernel
    on_disk = process.subject is not None and waits.kind_of(process.subject) is waits.Activity.DISK
    return rank.evidence.freeze is not None and process.still_for >= waits.BLOCKED_S and not on_disk


def _has_a_stuck_worker(rank: Rank) -> bool:
    return any(finding.code == "worker-stuck" for finding in rank.report.alarms)


def _why_absent(rank: Rank, in_sight: int, parent_waits: bool) -> str:
    """Return why this rank will never come to the collective, in words that follow its name.

    Return "" if it may yet come, as one does that is validating or saving a checkpoint. `parent_waits` means
    that the cell which started the ranks does nothing but wait for them.
    """
    process = rank.evidence.kernel
    remote = rank.remote
    if not rank.alive or rank.report.state != "running":
        has_only_left_its_block = rank.alive and rank.place.one_block
        if rank.age < _SETTLED_S or has_only_left_its_block:
            return ""
        return "has ended"
    if remote and remote.ping == "unanswered":
        return "has stopped answering"
    if remote and rank.age > _LAG_S:
        return ""
    if process.stopped:
        return f"is {waits.doing(process)}"
    if rank.evidence.freeze:
        # Some of torch's own calls hold the GIL while they wait, perhaps for a rank that is out of sight.
        if is_frozen(rank) and in_sight >= rank.place.world:
            return "is frozen in a call that holds the GIL"
        return ""
    if _has_a_stuck_worker(rank):
        return "waits for a stuck worker"
    if remote:
        is_blocked = remote.blocked
    else:  # the cell that started it may be about to put something in its queue
        is_blocked = waits.is_blocked_for_good(process, parent_waits or rank.place.by_torchrun)
    return "is blocked" if is_blocked and process.still_for >= _SETTLED_S else ""


def _needed(rank: Rank, call: Collective) -> list[int]:
    """Return the numbers of the other ranks that take part in the call."""
    taking_part = call.needs or range(rank.place.world)
    return [number for number in taking_part if number != rank.place.rank]


def _awaited(rank: Rank, call: Collective, ranks: dict[int, Rank]) -> list[Rank]:
    """Return the ranks in sight that this call needs, and that are not making the call that would answer it.

    If all are making it, but none uses any CPU, return them all.
    """
    needed = _needed(rank, call)
    partners = [ranks[number] for number in needed if number in ranks]
    all_seen = len(partners) == len(needed)
    any_will_do = call.name.startswith("recv") and not call.needs
    if any_will_do and not all_seen:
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
    if _differ(rank.place.recorded, other.place.recorded):
        return False
    if not (call.group and answer.group):  # NCCL's calls return at once, and the wait comes later
        overdue = _gpu_is_overdue(rank) or _gpu_is_overdue(other)
        only_one_on_the_gpu = (call.name == ON_THE_GPU) != (answer.name == ON_THE_GPU)
        return not (overdue and only_one_on_the_gpu)
    if call.name[:4] in ("send", "recv"):
        opposite = {call.name[:4], answer.name[:4]} == {"send", "recv"}
        return opposite and (not answer.needs or rank.place.rank in answer.needs)
    return (call.name, call.group) == (answer.name, answer.group)


def _gpu_is_overdue(rank: Rank) -> bool:
    return any(finding.code == "gpu-stuck" for finding in rank.report.alarms)


def _differ(one: Recorded | None, other: Recorded | None) -> bool:
    """Return whether the Flight Recorder shows two ranks making different calls at the same turn."""
    if one is None or other is None or one.is_over or other.is_over:
        return False
    if not (one.group == other.group == _WHOLE_JOB and one.number == other.number):
        return False
    return one.name != other.name or (one.name == "all_reduce" and one.shapes != other.shapes)


def _batches(rank: Rank) -> int:
    return sum(loader.delivered for loader in rank.evidence.loaders)


def _stuck(ranks: list[Rank], parties: list[_Party], reasons: dict[int, str]) -> Finding:
    """Make the finding for a job in which no rank can move.

    By a rank's number, `reasons` has why each of those that are in no collective will not come.
    """

    def how_telling(party: _Party) -> tuple[bool, int, float]:
        """Prefer ranks that wait for one which is in no collective, and then those that got furthest."""
        for_an_outsider = any(_number(each) in reasons for each in party.awaited)
        return for_an_outsider, _batches(party.first), party.call.seconds

    _, _, call, awaited = max(parties, key=how_telling)
    missing = [rank for rank in awaited if _number(rank) in reasons] or awaited
    missing_numbers = set(map(_number, missing))
    in_this_call: set[int] = set()
    for party in parties:
        if (party.call.name, party.call.group) == (call.name, call.group):
            in_this_call.update(map(_number, party.ranks))
    waiting_numbers = in_this_call - missing_numbers
    waiting = [rank for rank in ranks if _number(rank) in waiting_numbers]
    length = duration(call.seconds)
    if missing_numbers <= in_this_call:
        in_order = [rank for rank in ranks if _number(rank) in in_this_call]
        title = f"{names(in_order)} have waited for each other in {call.name} for {length}"
    elif all(map(_is_unreachable, missing)):
        title = (
            f"{names(missing)} stopped answering, and {names(waiting).lower()} waited {length} in {call.name}"
        )
    else:
        title = f"{names(missing)} never came to {call.name}, where {names(waiting).lower()} waited {length}"

    lines = [f"{names(waiting)}: {line}" for line in wording.whereabouts(call.frames)[:1]]
    named = waiting_numbers | missing_numbers
    others = [rank for rank in ranks if _number(rank) not in named]
    lines += _folded([*missing, *others], lambda rank: _where(rank, reasons.get(_number(rank), ""), call))
    lines += [f"torch's Flight Recorder: {line}" for line in _folded(ranks, _recorded)]
    counts_are_old = any(rank.evidence.freeze or rank.death or _is_unreachable(rank) for rank in ranks)
    uneven = not counts_are_old and len({_batches(rank) for rank in ranks}) > 1
    if uneven:
        counts = _folded(ranks, lambda rank: f"has had {_batches(rank):,}")
        lines.append(f"Batches so far: {', '.join(counts).lower()}")
    return Finding(
        "rank-stuck",
        "warning",
        title,
        tuple(lines),
        _fixes(missing[0], call, uneven),
        _UNREACHABLE if _is_unreachable(missing[0]) else SAME_CALLS,
        excerpt=_held_at(missing[0]) or wording.excerpt(call.frames),
    )


def _held_at(rank: Rank) -> Excerpt | None:
    """Return the line that keeps a rank away, unless it has ended, is silent, or is in another collective."""
    subject = rank.evidence.kernel.subject
    if subject is None or not rank.alive or rank.place.collective or _is_unreachable(rank):
        return None
    return wording.excerpt(subject.frames)


def _is_unreachable(rank: Rank) -> bool:
    return rank.remote is not None and rank.remote.ping == "unanswered"


def _folded(ranks: list[Rank], describe: Callable[[Rank], str]) -> list[str]:
    """Return a line for each set of ranks that have the same description, unless that is empty.

    A description follows one rank's name, so it begins with a verb such as "is".
    """
    alike: dict[str, list[Rank]] = {}
    for rank in ranks:
        if words := describe(rank):
            alike.setdefault(words, []).append(rank)
    lines = []
    for words, same in list(alike.items())[:MOST_NAMED]:
        verb, _, rest = words.partition(" ")
        lines.append(f"{names(same)} {_PLURALS[verb] if len(same) > 1 else verb} {rest}")
    return lines


def _where(rank: Rank, reason: str, awaited: Collective) -> str:
    """Return what a rank is doing instead of making the `awaited` call, in words that follow its name."""
    call = rank.place.collective
    if call and not reason:
        elsewhere = call.name == awaited.name and call.group != awaited.group
        reason = f"is in {call.name} of another group" if elsewhere else f"is in {call.name}"
    at = call or rank.evidence.kernel.subject
    own = own_frame(at.frames) if at and rank.alive else None
    if own is None:
        return reason
    if rank.remote and rank.remote.silent_for:
        return f"{reason}, last seen at {own.quoted}"
    return f"{reason}, at {own.quoted}"


def _recorded(rank: Rank) -> str:
    recorded = rank.place.recorded
    if recorded is None:
        return ""
    verb = "has finished" if recorded.is_over else "is in"
    group = "" if recorded.group == _WHOLE_JOB else f" of group {recorded.group}"
    shapes = f" with shape {recorded.shapes}" if recorded.shapes else ""
    return f"{verb} collective {recorded.number:,}{group}, {recorded.name}{shapes}"


def read_its_output(rank: Rank) -> Fix:
    """Return the advice for a remote rank, whose own output has more than its status."""
    host = rank.remote.host if rank.remote else "its machine"
    return Fix(f"Read what rank {rank.place.rank} and its launcher last printed, on {host}")


def _fixes(missing: Rank, call: Collective, uneven: bool) -> tuple[Fix, ...]:
    process = missing.evidence.kernel
    if missing.alive and process.stopped:
        return (Fix(f"Let {missing.name.lower()} continue. In a terminal, run: kill -CONT {missing.pid}"),)
    if missing.remote and _is_unreachable(missing):
        check = f"Check that {missing.remote.host} is up and can be reached, and that its ranks still run"
        return Fix(check), read_its_output(missing)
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


def _held_up(rank: Rank, call: Collective, ranks: list[Rank]) -> Finding | None:
    """Return a note if the call has waited long for remote ranks that may yet come.

    It comes sooner for one that is silent, where no ping can tell whether its process still runs.
    """
    needed = set(_needed(rank, call))
    late = [each for each in ranks if _number(each) in needed and not each.place.collective]
    if not any(each.remote for each in late):
        return None
    if call.seconds < max(waits.BUSY_S, waits.TIMES_USUAL * call.usual):
        late = [each for each in late if each.remote and _may_be_gone(each.remote)]
    if not late:
        return None
    lines = _folded(late, lambda each: _where(each, _why_late(each), call))
    return Finding(
        "rank-stuck",
        "note",
        f"{rank.name} has waited {duration(call.seconds)} in {call.name} for {names(late).lower()}",
        (*wording.whereabouts(call.frames)[:1], *lines),
        (Fix("Wait, if this is expected"), read_its_output(late[0])),
        SAME_CALLS,
        excerpt=wording.excerpt(call.frames),
    )


def _may_be_gone(remote: Remote) -> bool:
    return remote.silent_for >= waits.BLOCKED_S and remote.ping != "answered"


def _why_late(rank: Rank) -> str:
    if rank.report.state != "running":
        return "has left the guard"
    if rank.remote and rank.remote.ping == "answered":
        return "is in a long call that holds the GIL"
    if rank.remote and rank.remote.silent_for:
        return "is silent (dead, cut off, or in a long call that holds the GIL)"
    return "is still running"


def _out_of_sight(rank: Rank, call: Collective, ranks: list[Rank]) -> Finding | None:
    """Return a note if the call has waited long for ranks that cannot be seen from here.

    It is only a note, since a rank on another machine may be validating.
    """
    seen = {each.place.rank for each in ranks}
    unseen = [number for number in _needed(rank, call) if number not in seen]
    if not unseen or call.seconds < max(waits.BUSY_S, waits.TIMES_USUAL * call.usual):
        return None
    why = ": not started, not this far yet, or on another machine" if call.name == JOINING else ""
    look = Fix(f"Wait, if this is expected. If not, read what {numbers(unseen).lower()} last printed")
    return Finding(
        "rank-stuck",
        "note",
        f"{rank.name} has waited {duration(call.seconds)} in {call.name} for the other ranks",
        (*wording.whereabouts(call.frames)[:1], f"{numbers(unseen)} cannot be seen from here{why}"),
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
    the cell is still at work. Ranks on other machines are seen through the job's store, and one of
    those may also have stopped answering. Where a rank is out of sight (with no guard, or not yet at
    `init_process_group`), a wait for it gets only a note, after 60 s. With NCCL, a wait in `backward()` or
    `.item()` counts only once it is long enough for `gpu-stuck`. Two jobs that run at once in one cell get no
    verdict.""",
    phrases=("collective operation timeout", "ms for recv operation", "ms for send operation"),
    explain=in_a_log(
        "rank-stuck", "A rank waited in a collective that another rank never joined", SAME_CALLS, SAME_BATCHES
    ),
    traits=Trait.MAY_STOP | Trait.STALL,
)
