"""kernel-frozen, kernel-crashed and kernel-killed: the kernel has stopped answering, or has died.

These findings are made outside the kernel. They replace all others, which are then out of date. A dead
kernel's last words are the last lines that it printed.
"""

from __future__ import annotations

import re
from dataclasses import replace

from nbguard.diagnoses.core import cell_fixes, deaths, import_crashes, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, Explain, has, in_a_log
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Error, Frame, Frames, own_frame
from nbguard.model.evidence import Ending, Evidence, Freeze, Host, Loader
from nbguard.model.process import Death
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted, duration, size
from nbguard.model.waits import LastSeen
from nbguard.patterns import waits
from nbguard.patterns.errors import says

FROZEN_S = 10.0  # a kernel that has been silent for this long counts as frozen
_HOLDS_THE_GIL = (
    "When native code waits while it holds Python's global lock (the GIL), no Python thread in the kernel "
    "can run, and no output can get out."
)
_CRASHES = (0xC0000005, 0xC000001D, 0xC00000FD, 0xC0000409, 0xC0000374)  # Windows' exit codes
_SIGNALS_IN_LOGS = (
    (("Illegal instruction", "3221225501"), "SIGILL"),
    (("Floating point exception", "Floating-point exception"), "SIGFPE"),
    (("Bus error",), "SIGBUS"),
)
_ASSERT = re.compile(r"\.cuh?:\d+: Assertion")
_KILLED = re.compile(r"^(?:.*: line \d+: +\d+ )?Killed\b")


def _frozen(freeze: Freeze, evidence: Evidence) -> Finding:
    kernel = evidence.kernel
    frames = kernel.subject.frames if kernel.subject else ()
    own = own_frame(frames)
    length = duration(freeze.seconds)
    lines = wording.whereabouts(frames) or ["Its stack could not be read"]
    lines += _progress(evidence.loaders)
    on_disk = kernel.subject is not None and waits.kind_of(kernel.subject) is waits.Activity.DISK
    if kernel.stopped:
        fix = Fix(f"If it was not paused on purpose, run this in a terminal: kill -CONT {kernel.pid}")
        return Finding("kernel-frozen", "note", f"The kernel has been paused for {length}", (), (fix,))
    if on_disk or kernel.still_for < (evidence.limits.glimpse or FROZEN_S):
        title = f"The kernel has been inside one long call for {length}, and cannot report meanwhile"
        fix = Fix("Wait, if this is expected: loading a large pickle looks like this")
        lines.insert(0, f"It is {waits.doing(kernel)}")
        return Finding("kernel-frozen", "note", title, tuple(lines), (fix,), excerpt=wording.excerpt(frames))
    return Finding(
        "kernel-frozen",
        "warning",
        f"The kernel has been frozen for {length}{wording.at_place(own)}",
        (*lines, f"It is {waits.doing(kernel)}, and has done no work in that time"),
        (
            Fix(
                "Restart the kernel. An interrupt rarely works here, and the variables cannot be saved",
                kind="restart",
            ),
            _unfreeze(own),
        ),
        _HOLDS_THE_GIL,
        excerpt=wording.excerpt(frames),
    )


def _unfreeze(own: Frame | None) -> Fix:
    return Fix(
        f"Update the library that is called at {own.place if own else 'that moment'}, or run that call in "
        "another process, where a time limit can end it"
    )


def _progress(loaders: tuple[Loader, ...]) -> list[str]:
    if not loaders:
        return []
    loader = loaders[0]
    of_total = f" of {loader.total:,}" if loader.total else ""
    return [
        f"The loop had reached batch {loader.batch:,}{of_total}, in epoch {loader.own_epoch or loader.epoch}"
    ]


def _memory_trend(host: Host) -> list[str]:
    gauge = host.gauge("memory")
    if gauge is None:
        return []
    line = f"Memory in use was last {size(gauge.used)}, of {size(gauge.limit)} for {gauge.scope}"
    first = gauge.history[0] if gauge.history else None
    if first and gauge.used - first.used > gauge.limit / 50:
        line += f", up from {size(first.used)} earlier in the run"
    return [line]


def _last_line(seen: LastSeen | None) -> list[str]:
    if seen is None:
        return []
    own = own_frame(seen.frames)
    if own is None:
        return []
    return [
        f"Last seen, {duration(seen.ago)} before the end, at {own.quoted}",
        *wording.whereabouts(seen.frames)[1:],
    ]


def _review_freeze(findings: list[Finding], evidence: Evidence, explain: Explain) -> list[Finding]:
    if evidence.freeze and not evidence.ending:
        return [_frozen(evidence.freeze, evidence)]
    return findings


def _review_death(findings: list[Finding], evidence: Evidence, explain: Explain) -> list[Finding]:
    if evidence.ending:
        return [_post_mortem(evidence.ending, evidence, explain)]
    return findings


def _has_status(death: Death) -> bool:
    return bool(death.signal) or death.exit_code is not None


def _telling_words(ending: Ending) -> tuple[str, ...]:
    """Return the kernel's last words, unless it was killed from outside and so they say nothing of why."""
    return () if deaths.from_outside(ending.death) else ending.last_words


def _post_mortem(ending: Ending, evidence: Evidence, explain: Explain) -> Finding:
    """Return the most specific cause that the death shows, with the facts of the death under it."""
    cause = _specific_cause(ending, evidence, explain) or _general_cause(ending)
    words = _telling_words(ending)
    # The facts of the death quote the last words in full.
    lines = [line for line in cause.evidence if not any(line in word for word in words)]
    lines += _facts_of_death(ending, evidence)
    fixes = list(cause.fixes)
    if not ending.guarded:
        summary = "Load nbguard first, to learn the line and the last output next time"
        fixes.append(Fix(summary, "%load_ext nbguard"))
    fixes += _resuming(evidence)
    excerpt = cause.excerpt or wording.excerpt(_last_stack(ending))
    return replace(cause, severity="error", evidence=tuple(lines), fixes=tuple(fixes), excerpt=excerpt)


def _last_stack(ending: Ending) -> Frames:
    """Return where the kernel crashed or was frozen, or else where it was last seen."""
    last_seen = ending.last_seen.frames if ending.last_seen else ()
    return ending.death.frames or ending.frozen_at or last_seen


def _specific_cause(ending: Ending, evidence: Evidence, explain: Explain) -> Finding | None:
    """Give the last words to the other diagnoses as if they were an error, and return what they find."""
    words = _telling_words(ending)
    loader = None
    if evidence.loaders:
        # A fix can name none of the variables that died with the kernel.
        loader = replace(evidence.loaders[0], name="", data="", settings=())
    asserts = tuple(line for line in words if _ASSERT.search(line))
    failure = Failure(loader, Error("", "\n".join(words), ending.death.frames))
    cause = explain(failure, replace(evidence, gpu=replace(evidence.gpu, asserts=asserts)))
    # A kill can follow any words, so without the status they prove only what is always fatal.
    if cause and (_has_status(ending.death) or has(cause, Trait.ALWAYS_FATAL)):
        return replace(cause, title=f"The kernel died. {cause.title}", loader=None)
    return None


def _general_cause(ending: Ending) -> Finding:
    death = ending.death
    faulted = death.signal and not deaths.from_outside(death)
    if faulted or (_has_status(death) and _telling_words(ending)):
        return _crashed(ending)
    if ending.silent_for >= FROZEN_S and (ending.frozen_at or death.signal != "SIGKILL"):
        return _froze(ending)
    if _has_status(death):
        return _killed(ending)
    return _unknown(ending)


def _facts_of_death(ending: Ending, evidence: Evidence) -> list[str]:
    death = ending.death
    seen = ending.last_seen
    status = deaths.manner(death) if _has_status(death) else "an exit status that is unknown"
    lines = [f"The kernel (pid {evidence.kernel.pid}) ended with {status}"]
    lines += [f"Last words: {line}" for line in _telling_words(ending)]
    lines += wording.whereabouts(death.frames or ending.frozen_at) or _last_line(seen)
    lines += _progress(evidence.loaders)
    if seen and seen.rss and not death.frames:
        lines.append(f"The kernel then held {size(seen.rss)} of memory")
    lines += _memory_trend(evidence.host)
    if ending.silent_for >= FROZEN_S:
        lines.append(f"It had not answered for {duration(ending.silent_for)} before that")
    lines += [f"Warning at the time: {title}" for title in ending.warnings]
    return lines


def _resuming(evidence: Evidence) -> list[Fix]:
    """Return a fix that resumes from the checkpoint, or else one that suggests keeping checkpoints."""
    kept = evidence.training.checkpoint
    if kept and kept.at:
        saved = f"A checkpoint holds {duration(kept.work)} of training, up to {kept.place}."
        return [cell_fixes.resuming(evidence, kept.flags, saved)]
    if evidence.loaders and evidence.cell and not kept:
        return [
            Fix("To lose at most a minute of training next time, add --checkpoint to the cell's first line")
        ]
    return []


def _crashed(ending: Ending) -> Finding:
    own = own_frame(ending.death.frames)
    how = f" with {ending.death.signal}" if ending.death.signal else ""
    why, fixes = deaths.likely_cause(ending.death, ending.last_words)
    where = import_crashes.while_loading(ending.death) or wording.at_place(own)
    lines = tuple(import_crashes.lines(ending.death))
    return Finding("kernel-crashed", "error", f"The kernel crashed{how}{where}", lines, fixes, why)


def _froze(ending: Ending) -> Finding:
    own = own_frame(ending.frozen_at)
    title = f"The kernel was frozen{wording.at_place(own)} until it was restarted or ended"
    return Finding("kernel-frozen", "error", title, (), (_unfreeze(own),), _HOLDS_THE_GIL)


def _unknown(ending: Ending) -> Finding:
    lines = []
    fixes = [Fix("Read Jupyter's log, in the terminal that started it")]
    if ending.oom_kills:
        fixes.insert(0, Fix("Memory may have run out: shut down other kernels, and hold less data at once"))
        kills = counted(ending.oom_kills, "kill")
        lines.append(f"The system recorded {kills} for lack of memory, of this process or another")
    else:
        fixes.append(deaths.FIND_THE_SENDER)
    return Finding(
        "kernel-killed",
        "error",
        "The kernel died, and the cause is unknown",
        tuple(lines),
        tuple(fixes),
        "The program that started the kernel took its exit status before nbguard could read it, so a "
        "crash cannot be told from a kill.",
    )


def _killed(ending: Ending) -> Finding:
    death = ending.death
    if death.exit_code is not None and not death.signal:
        title = f"The kernel ended with exit code {death.exit_code}, and printed no reason"
        fix = Fix("Look for a call of os._exit(), or for a program that ended it, such as Task Manager")
    else:
        how = f" by {death.signal}" if death.signal else ""
        title = f"The kernel was killed{how}, and nothing shows why"
        fix = deaths.FIND_THE_SENDER
    return Finding(
        "kernel-killed",
        "error",
        title,
        ("The system recorded no kill for lack of memory",) if ending.oom_kills == 0 else (),
        (fix,),
        "It did not crash, and printed nothing at the end. "
        "If you ended it yourself, there is nothing to fix.",
    )


def _crashed_in_a_log(failure: Failure, evidence: Evidence) -> Finding | None:
    name = next((name for words, name in _SIGNALS_IN_LOGS if says(failure.text, words)), "")
    said = tuple(error.text for error in evidence.logged)
    why, fixes = deaths.likely_cause(Death(None, name), said)
    return in_a_log("kernel-crashed", "The process crashed in native code", why, *fixes)(failure, evidence)


def _killed_in_a_log(failure: Failure, evidence: Evidence) -> Finding | None:
    """Explain a log that says that the process was killed.

    The shell's one word, "Killed", counts only at a log's very end, so it is not among the phrases.
    """
    explain = in_a_log(
        "kernel-killed",
        "The process died, and the log does not show why",
        "A lack of memory is a common cause, but this text does not prove it.",
        deaths.CHECK_THE_MEMORY,
        deaths.FIND_THE_SENDER,
    )
    told = _KILLED.search(failure.text) or says(failure.text, KERNEL_KILLED.phrases)
    return explain(failure, evidence) if told else None


KERNEL_CRASHED = Diagnosis(
    "kernel-crashed",
    priority=260,
    section="Kernel",
    manual="""The kernel died with a fault or with last words. The finding has the signal, those words,
    your line and the batch. SIGILL, SIGFPE, SIGBUS, Qt with no screen, an assertion in Metal and a damaged
    heap each get their own likely cause. A crash in an import names the package that was loading, and the
    torch that it was built for if the package says.""",
    phrases=(
        "Segmentation fault",
        "terminate called",
        "(core dumped)",
        *(f"Fatal Python error: {name}" for name in ("Aborted", "Bus error", "Illegal", "Floating")),
        "no Qt platform plugin could be initialized",
        *deaths.METAL,
        *(f"Windows fatal exception: {name}" for name in ("access violation", "stack overflow")),
        *(str(code) for status in _CRASHES for code in (status, status - 2**32)),
    ),
    explain=_crashed_in_a_log,
    review=_review_death,
)


KERNEL_KILLED = Diagnosis(
    "kernel-killed",
    priority=280,
    section="Kernel",
    manual="""The kernel died with neither, or its exit status is [unknown](outside.md#with-no-sidebar). A
    kill leaves no stack, so the finding has the line and the memory that the watchdog saw last.""",
    phrases=("restarting kernel (",),
    infer=_killed_in_a_log,
    review=_review_death,
)


KERNEL_FROZEN = Diagnosis(
    "kernel-frozen",
    priority=290,
    section="Kernel",
    manual="""Native code waits while it holds the GIL, so nothing in the kernel can run. Only the
    [sidebar or the command line](outside.md) can show this. It is a note while the kernel still computes.""",
    review=_review_freeze,
    traits=Trait.SLOW,
)
