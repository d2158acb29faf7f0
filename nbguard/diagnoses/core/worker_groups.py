"""Which deaths of a pool's workers matter, which of them leave a wait that can never end, and their words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nbguard.model.children import ChildWorker, WorkerGroup
from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence
from nbguard.patterns import waits
from nbguard.patterns.errors import BROKEN_POOL

_FAILED_STARTS = 6
_MOST_FAILED_STARTS = 48
_SETTLE_S = 0.3  # for a message that was already on its way


def had_work(group: WorkerGroup, member: ChildWorker) -> bool:
    return member.phase == "loading" or (member.phase == "unknown" and group.kind != "pool")


def _is_hopeless(group: WorkerGroup, member: ChildWorker, evidence: Evidence) -> bool:
    """An executor notices a death by itself. A Pool replaces the worker, and never answers its task."""
    if not (group.awaited and group.endless) or group.kind == "executor":
        return False
    if group.kind == "process":
        kernel = evidence.kernel
        alone = replace(kernel, threads=tuple(thread for thread in kernel.threads if thread.frames))
        settled = group.for_a_message and min(group.awaited_for, kernel.still_for) >= _SETTLE_S
        return settled and waits.is_blocked(alone)
    if member.phase in ("starting", "init"):
        return group.failed_starts >= min(_MOST_FAILED_STARTS, max(_FAILED_STARTS, 3 * group.size))
    had_its_task = member.phase == "loading" and group.only_job and not member.earlier
    return member.awaited or had_its_task or group.quiet


def losses(group: WorkerGroup, evidence: Evidence) -> Iterator[tuple[ChildWorker, bool]]:
    """Each dead one that is worth telling of, and whether it leaves the cell without hope."""
    dead = [member for member in group.workers if member.death]
    # One that had a task is the likelier cause of a wait, and a recent one likelier than an old one.
    dead.sort(key=lambda each: (not each.awaited, each.earlier, each.signalled, not had_work(group, each)))
    broken = evidence.error is not None and evidence.error.kind in BROKEN_POOL
    for member in dead:
        hopeless = _is_hopeless(group, member, evidence) and (member is dead[0] or not member.earlier)
        # An executor that has lost one worker ends the others.
        unasked = not (member.signalled or by_an_interrupt(member)) or (broken and member is dead[0])
        matters = had_work(group, member) or broken or member.phase in ("starting", "init")
        if hopeless or (unasked and matters and not member.earlier):
            yield member, hopeless


def by_an_interrupt(member: ChildWorker) -> bool:
    """Jupyter's interrupt reaches the kernel's children too."""
    death = member.death
    if death is None or death.error:
        return death is not None and death.error is not None and "KeyboardInterrupt" in death.error.full_text
    return death.signal in ("SIGINT", "STATUS_CONTROL_C_EXIT") or (
        member.phase == "starting" and not death.signal
    )


def who(group: WorkerGroup, member: ChildWorker) -> str:
    return member.name if group.kind == "process" else "A pool's worker"


def on_item(member: ChildWorker) -> str:
    return f" on {member.item}" if member.item else ""


def task_lines(member: ChildWorker) -> list[str]:
    return [f"It was running {member.function}{on_item(member)}"] if member.function else []


def waiting_lines(group: WorkerGroup) -> list[str]:
    own = own_frame(group.awaited)
    return [f"The cell waits for it at {own.quoted}"] if own else []
