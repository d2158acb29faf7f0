"""The death of a pool's worker or a Process, under the codes of a loader's workers."""

from __future__ import annotations

from nbguard.diagnoses.core import crews, deaths, wording
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.children import Crew, Helper
from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence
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


def waiting_lines(crew: Crew) -> list[str]:
    own = own_frame(crew.awaited)
    return [f"The cell waits for it at {own.quoted}"] if own else []


def explain(failure: Failure, crew: Crew, helper: Helper, evidence: Evidence) -> Finding:
    death = helper.death or Death(None)
    who = crews.who(crew, helper)
    frames = death.error.frames if death.error else death.frames
    interrupted = crews.by_an_interrupt(helper) and not evidence.glimpse
    then = _CONSEQUENCES[crew.kind]
    then *= crew.kind != "process" or failure.hopeless
    lines = [f"{helper.name} (pid {helper.process.pid}) ended with {deaths.manner(death)}"] * bool(
        helper.process.pid
    )
    lines += [wording.headline(death.error)] if death.error else []
    lines += crews.task_lines(helper) + (wording.whereabouts(frames) if own_frame(frames) else [])
    lines += ["That was before this cell began"] * helper.earlier + waiting_lines(crew)
    if interrupted or deaths.from_outside(death):
        how = "was ended by your interrupt" if interrupted else f"was killed by {death.signal}"
        fix = (
            Fix("Make a new pool, and give it the work again")
            if interrupted or helper.signalled
            else deaths.FIND_THE_SENDER
        )
        lines += ["The cell itself sent that signal"] * helper.signalled
        return failure.finding("worker-killed", f"{who} {how}{crews.on_item(helper)}", then, lines, [fix])
    verb, why, fixes = _crash(crew, helper, death)
    fixes += [_USE_AN_EXECUTOR] * (crew.kind == "pool" and helper.phase != "init")
    return failure.finding("worker-crashed", f"{who} {verb}", f"{why} {then}".strip(), lines, fixes)


def _crash(crew: Crew, helper: Helper, death: Death) -> tuple[str, str, list[Fix]]:
    error = death.error
    on = crews.on_item(helper)
    own = own_frame(error.frames if error else death.frames)
    there = own.place if own else "that error"
    if death.signal:
        why, fixes = deaths.likely_cause(death)
        item = [
            Fix(f"Look at {helper.item}, or leave it out. Do not try it in the kernel, which would crash too")
        ]
        return f"crashed with {death.signal}{on}", why, [*item * bool(helper.item), *fixes]
    if helper.phase in ("starting", "init") and error:
        doing = "in its initializer" if helper.phase == "init" else "as it started"
        return f"failed {doing}, with {error.kind}", "Each new worker does the same.", [Fix(f"Mend {there}")]
    if error and error.kind != "SystemExit" and crew.kind == "process":
        return (
            f"failed with {error.kind}",
            "",
            [Fix(f"Mend {there}"), Fix("Give the wait a time limit: timeout=60")],
        )
    if error and error.kind != "SystemExit" and not helper.function:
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
