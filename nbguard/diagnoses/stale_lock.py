"""stale-lock: the cell polls a lock file that nobody is going to release."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbguard.diagnoses.core import stuck, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence
from nbguard.model.process import Process
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import duration
from nbguard.model.waits import LockWait
from nbguard.patterns import waits

# A build on another machine, which cannot be seen from here, may hold a lock for this long.
_LONGEST_BUILD_S = 3600.0


@dataclass(frozen=True)
class _StuckHolder:
    """A process that holds the lock, and is not going to release it."""

    description: str
    seconds: float  # for which it has done nothing
    fix: Fix


def _delete(lock: LockWait) -> Fix:
    command = f'del "{lock.path}"' if re.match(r"\w:|\\\\", lock.path) else f"rm {shlex.quote(lock.path)}"
    first = "If no other machine is using it, delete" if lock.shared_disk else "Delete"
    if any(frame.within("/cpp_extension.py") for frame in lock.frames):
        then = "restart the kernel, in which torch now thinks that the build is done"
    else:
        then = "run the cell again"
    return Fix(
        f"{first} the lock file: stop the cell and run this code. Then {then}. "
        f"A terminal can delete it too: {command}",
        f"import pathlib\npathlib.Path({lock.path!r}).unlink(missing_ok=True)",
    )


def _is_idle_kernel(holder: Process) -> bool:
    """Return whether its main thread is in its event loop, and it has no child at work."""
    main = next((thread for thread in holder.threads if thread.native_id == holder.pid), None)
    return (
        main is not None
        and bool(re.search("epoll|ep_poll", main.wchan))
        and not any(map(waits.could_act, holder.children))
    )


def _kernel_could_release(kernel: Process, seconds: float) -> bool:
    """Return whether a signal, or a thread that is not itself waiting for a lock file, could release it."""
    if not kernel.threads or kernel.expects_signal:
        return True
    others = []
    for thread in kernel.threads:
        polling = any(frame.within("/filelock/", "/file_baton.py") for frame in thread.frames)
        if thread.role == "other" and thread.frames and not polling:
            others.append(thread)
    return bool(others) and waits.could_act(replace(kernel, threads=tuple(others), still_for=seconds))


def _stuck_holder(lock: LockWait, holder: Process, kernel: Process) -> _StuckHolder | None:
    """Describe the lock's holder, or return None while it may yet release the lock."""
    if lock.holder_is == "this-kernel":
        if _kernel_could_release(kernel, lock.seconds):
            return None
        if lock.by_existence:
            fix = _delete(lock)
        else:
            fix = Fix(
                "Stop the cell, and call release() on the lock that an earlier run took, "
                "or restart the kernel"
            )
        return _StuckHolder("this kernel itself, which took it earlier", lock.seconds, fix)
    if lock.holder_is == "a-kernel" and _is_idle_kernel(holder):
        fix = Fix("Shut that kernel down, from the list of running kernels")
        return _StuckHolder(f"another kernel (pid {holder.pid}), which is idle", holder.still_for, fix)
    if any(map(waits.could_act, (holder, *holder.children))):
        return None
    state = "stopped" if holder.stopped else "itself blocked"
    fix = Fix(f"End that process, if you do not need it. In a terminal, run: kill -9 {holder.pid}")
    return _StuckHolder(f"{holder.name} (pid {holder.pid}), which is {state}", holder.still_for, fix)


def _finding(lock: LockWait, holder: _StuckHolder | None, runner: str) -> Finding:
    title = f"{runner} has waited {duration(lock.seconds)} for a lock file that "
    why = "A lock file tells other programs to wait for a build or a download. "
    if holder:
        who = holder.description
        title += "is not being released"
        why += "The program that holds it is doing nothing."
        fixes = [holder.fix]
        if lock.by_existence and holder.fix != _delete(lock):
            fixes.append(_delete(lock))
    else:
        who = "nobody on this machine" if lock.shared_disk else "nobody"
        title += f"{who} holds"
        why += "A program that was interrupted leaves the file behind."
        fixes = [_delete(lock)]
    file = f"{lock.path}, made {duration(lock.age)} ago" if lock.by_existence else lock.path
    lines = (f"The file is {file}", f"It is held by {who}", *wording.whereabouts(lock.frames))
    return Finding(
        "stale-lock", "warning", title, lines, tuple(fixes), why, excerpt=wording.excerpt(lock.frames)
    )


def _watch(evidence: Evidence) -> Iterator[Finding]:
    if (lock := evidence.waits.lock) is None:
        return
    seconds = lock.seconds
    holder = None
    if lock.holder:
        holder = _stuck_holder(lock, lock.holder, evidence.kernel)
        if holder is None:
            return
        seconds = min(seconds, holder.seconds)
    finding = _finding(lock, holder, wording.runner(evidence.cell, evidence.limits))
    warn_after = stuck.blocked_limit(evidence.limits)
    if lock.shared_disk and not lock.holder and lock.age < _LONGEST_BUILD_S:
        if seconds >= warn_after:
            yield replace(finding, severity="note")
    elif judged := stuck.judged(finding, seconds, warn_after, evidence.limits):
        yield judged


STALE_LOCK = Diagnosis(
    "stale-lock",
    priority=291,
    section="Commands, locks and the network",
    manual="""The cell waits for a lock file of torch's extension builds, of `filelock` or of a Hugging Face
    cache. Nobody holds it, or its holder is blocked, an idle kernel, or this kernel. The finding has the
    command that clears it, which nbguard never runs. On a network disk another machine may hold it, so a
    file that is under an hour old is only a note.""",
    watch=_watch,
    traits=Trait.MAY_STOP | Trait.STALL | Trait.POLLS,
)
