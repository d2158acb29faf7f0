"""Which deaths of a pool's workers matter, which of them leave a wait that can never end, and their words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import waits
from nbguard.model.children import Crew, Helper
from nbguard.model.evidence import Evidence

BROKEN = ("BrokenProcessPool", "TerminatedWorkerError")
_FAILED_STARTS = 6
_MOST_FAILED_STARTS = 48
_SETTLE_S = 0.3  # for a message that was already on its way


def had_work(crew: Crew, helper: Helper) -> bool:
    return helper.phase == "loading" or (helper.phase == "unknown" and crew.kind != "pool")


def _is_hopeless(crew: Crew, helper: Helper, evidence: Evidence) -> bool:
    """An executor notices a death by itself. A Pool replaces the worker, and never answers its task."""
    if not (crew.awaited and crew.endless) or crew.kind == "executor":
        return False
    if crew.kind == "process":
        kernel = evidence.kernel
        alone = replace(kernel, threads=tuple(thread for thread in kernel.threads if thread.frames))
        settled = crew.for_a_message and min(crew.awaited_for, kernel.still_for) >= _SETTLE_S
        return settled and waits.is_blocked(alone)
    if helper.phase in ("starting", "init"):
        return crew.failed_starts >= min(_MOST_FAILED_STARTS, max(_FAILED_STARTS, 3 * crew.size))
    had_its_task = helper.phase == "loading" and crew.only_job and not helper.earlier
    return helper.awaited or had_its_task or crew.quiet


def losses(crew: Crew, evidence: Evidence) -> Iterator[tuple[Helper, bool]]:
    """Each dead one that is worth telling of, and whether it leaves the cell without hope."""
    dead = [helper for helper in crew.helpers if helper.death]
    # One that had a task is the likelier cause of a wait, and a recent one likelier than an old one.
    dead.sort(key=lambda each: (not each.awaited, each.earlier, each.signalled, not had_work(crew, each)))
    broken = evidence.error is not None and evidence.error.kind in BROKEN
    for helper in dead:
        hopeless = _is_hopeless(crew, helper, evidence) and (helper is dead[0] or not helper.earlier)
        # An executor that has lost one worker ends the others.
        unasked = not (helper.signalled or by_an_interrupt(helper)) or (broken and helper is dead[0])
        matters = had_work(crew, helper) or broken or helper.phase in ("starting", "init")
        if hopeless or (unasked and matters and not helper.earlier):
            yield helper, hopeless


def by_an_interrupt(helper: Helper) -> bool:
    """Jupyter's interrupt reaches the kernel's children too."""
    death = helper.death
    if death is None or death.error:
        return death is not None and death.error is not None and "KeyboardInterrupt" in death.error.full_text
    return death.signal in ("SIGINT", "STATUS_CONTROL_C_EXIT") or (
        helper.phase == "starting" and not death.signal
    )


def who(crew: Crew, helper: Helper) -> str:
    return helper.name if crew.kind == "process" else "A pool's worker"


def on_item(helper: Helper) -> str:
    return f" on {helper.item}" if helper.item else ""


def task_lines(helper: Helper) -> list[str]:
    return [f"It was running {helper.function}{on_item(helper)}"] if helper.function else []
