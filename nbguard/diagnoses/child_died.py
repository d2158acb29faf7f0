"""child-died: a command or a Process of the cell's was ended by a signal or by an exception."""

from __future__ import annotations

from nbguard.diagnoses.core import dead_scripts, deaths, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, Explain
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.children import DeadChild
from nbguard.model.code import Error
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix


def _raised(failure: Failure, child: DeadChild, error: Error) -> Finding | None:
    if not error.frames or error.frames[0].file in ("<string>", "<stdin>"):
        return None  # `python -c` is often only a check of whether something works
    lines = [wording.headline(error), *wording.whereabouts(error.frames)]
    if child.site:
        lines.append(f"It was started at {child.site.quoted}")
    title = f"{child.command} failed with {error.kind}"
    return failure.finding(
        "child-died", title, deaths.CELL_GOES_ON, lines, [deaths.READ_THE_TRACEBACK], at=error.frames
    )


def _explain(failure: Failure, evidence: Evidence) -> Finding | None:
    if (child := failure.child) is None:
        return None
    death = child.death
    if death.error:
        return _raised(failure, child, death.error)
    started_at = (child.site,) if child.site else ()
    killed = deaths.from_outside(child.death)
    who = f"Process {child.pid}" if child.pid else "It"
    lines = [f"{who} ended with {deaths.manner(death)}"]
    lines += wording.whereabouts(death.frames)
    if not killed:
        lines += [f"Last words: {line}" for line in child.last_words]
    if child.site:
        lines.append(f"It was started at {child.site.quoted}")
    lines += dead_scripts.last_lines(dead_scripts.rank_of(child, evidence.distributed.ranks))
    if not killed:
        why, fixes = deaths.likely_cause(death, child.last_words)
        if "python" in child.command and not death.frames:
            fixes = (*fixes, Fix("To learn the line, run it with python -X faulthandler"))
        title = f"{child.command} crashed with {death.signal}"
        return failure.finding("child-died", title, why, lines, fixes, at=death.frames or started_at)
    if death.signal == "SIGKILL" and child.oom_kills == 0:
        lines.append("The system recorded no kill for lack of memory")
    return failure.finding(
        "child-died",
        f"{child.command} was killed by {death.signal} before it had finished",
        "The cell did not send that signal, and a signal does not say who did.",
        lines,
        [deaths.FIND_THE_SENDER],
        at=started_at,
    )


def _review(findings: list[Finding], evidence: Evidence, explain: Explain) -> list[Finding]:
    """Drop child-died if the script's own guard has reported rank-crashed, which knows more.

    Otherwise drop a script's slow-loader note, since its speed no longer matters.
    """
    if not any(each.code == "child-died" for each in findings):
        return findings
    if any(each.code == "rank-crashed" for each in findings):
        return [each for each in findings if each.code != "child-died"]
    return [each for each in findings if each.code != "slow-loader" or each.loader is not None]


CHILD_DIED = Diagnosis(
    "child-died",
    priority=275,
    section="Commands, locks and the network",
    manual="""A signal ended a command that the cell started (`!python train.py`, `subprocess`, `os.system`),
    or a `Process`. A `!` script that ends with a Python traceback gets this code too, unless its error has a
    code of its own. One that the cell ended itself, SIGPIPE and an ordinary exit status are no finding. Where
    the system's counter shows a kill for lack of memory, the code is `out-of-memory`.""",
    infer=_explain,
    review=_review,
)
