"""Explain the death of a pool's worker or of a Process.

The findings have the same codes as for a DataLoader's workers: worker-crashed and worker-killed.
"""

from __future__ import annotations

from nbguard.diagnoses.core import deaths, import_crashes, wording, worker_groups
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.children import ChildWorker, WorkerGroup
from nbguard.model.code import own_frame
from nbguard.model.evidence import Limits
from nbguard.model.process import Death
from nbguard.model.report import Finding, Fix

_CONSEQUENCES = {
    "pool": "A Pool replaces a worker that has died, but never answers the task that it had.",
    "executor": "When one worker dies, the pool gives up all of its tasks, and does not say why.",
    "process": "Nothing is left that could send what the cell is waiting for.",
}
_USE_AN_EXECUTOR = Fix(
    "To get an error in place of a hang, use concurrent.futures.ProcessPoolExecutor instead of a Pool"
)


def explain(failure: Failure, group: WorkerGroup, member: ChildWorker, limits: Limits) -> Finding:
    death = member.death or Death(None)
    who = worker_groups.who(group, member)
    frames = death.error.frames if death.error else death.frames
    interrupted = worker_groups.by_an_interrupt(member) and not limits.glimpse
    consequence = ""
    if group.kind != "process" or failure.hopeless:
        consequence = _CONSEQUENCES[group.kind]
    lines = []
    if member.process.pid:
        lines.append(f"{member.name} (pid {member.process.pid}) ended with {deaths.manner(death)}")
    if death.error:
        lines.append(wording.headline(death.error))
    lines += worker_groups.task_lines(member)
    if own_frame(frames):
        lines += wording.whereabouts(frames)
    if member.earlier:
        lines.append("That was before this cell began")
    lines += worker_groups.waiting_lines(group)
    if interrupted or deaths.from_outside(death):
        how = "was ended by your interrupt" if interrupted else f"was killed by {death.signal}"
        if interrupted or member.signalled:
            fix = Fix("Make a new pool, and give it the work again")
        else:
            fix = deaths.FIND_THE_SENDER
        if member.signalled:
            lines.append("The cell itself sent that signal")
        title = f"{who} {how}{worker_groups.on_item(member)}"
        return failure.finding("worker-killed", title, consequence, lines, [fix])
    verb, why, fixes = _crash(group, member, death)
    if group.kind == "pool" and member.phase != "init":
        fixes.append(_USE_AN_EXECUTOR)
    why = f"{why} {consequence}".strip()
    return failure.finding("worker-crashed", f"{who} {verb}", why, lines, fixes, at=frames)


def _crash(group: WorkerGroup, member: ChildWorker, death: Death) -> tuple[str, str, list[Fix]]:
    """Return what the member did (in words that follow its name), an explanation, and the fixes."""
    error = death.error
    on = worker_groups.on_item(member)
    own = own_frame(error.frames if error else death.frames)
    there = own.place if own else "that error"
    if death.signal:
        why, fixes = deaths.likely_cause(death)
        loading = import_crashes.while_loading(death)
        if member.item and not loading:
            look = (
                f"Look at {member.item}, or leave it out. Do not try it in the kernel, which would crash too"
            )
            fixes = (Fix(look), *fixes)
        return f"crashed with {death.signal}{loading or on}", why, list(fixes)
    if member.phase in ("starting", "init") and error:
        doing = "in its initializer" if member.phase == "init" else "as it started"
        return f"failed {doing}, with {error.kind}", "Each new worker does the same.", [Fix(f"Fix {there}")]
    if error and error.kind != "SystemExit" and group.kind == "process":
        return (
            f"failed with {error.kind}",
            "",
            [Fix(f"Fix {there}"), Fix("Give the wait a time limit: timeout=60")],
        )
    if error and error.kind != "SystemExit" and not member.function:
        fix = Fix("Give the pool only plain values, and functions and classes that a worker can import")
        return f"could not load its task: {error.kind}", "", [fix]
    if death.exit_code is None and error is None:
        return (
            "has died, and its task is lost",
            "",
            [Fix("Run it in a guarded cell, which names the item and the line", "%%guarded_train")],
        )
    return (
        f"exited by itself{on}",
        "",
        [Fix("Raise an exception instead of calling exit(), so that it reaches you")],
    )
