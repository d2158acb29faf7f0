"""Find a pool's worker, a Process or a command that the cell waits for, and that is itself blocked."""

from __future__ import annotations

from dataclasses import replace

from nbguard.diagnoses.core import stuck, wording, worker_groups
from nbguard.diagnoses.core.worker_groups import waiting_lines
from nbguard.model.children import ChildWorker, Script, WorkerGroup
from nbguard.model.code import Thread, own_frame
from nbguard.model.evidence import Evidence
from nbguard.model.process import Process
from nbguard.model.report import Finding, Fix
from nbguard.model.units import duration
from nbguard.patterns import waits

# The files in which a pool's own threads run.
_POOLS_OWN = ("/pool.py", "/futures/process.py", "/loky/", "/queues.py")
_ONE_THREAD = Fix(
    "Begin the function that they run with torch.set_num_threads(1), and for OpenCV with cv2.setNumThreads(0)"
)
_SPAWN_THE_POOL = Fix(
    'Or spawn them instead of forking, with multiprocessing.get_context("spawn"). Outside a guarded cell, '
    "the function that they run must then be in a .py file"
)
_DRAIN = Fix("Take every item from the queue with get() first, and call join() only after that")


def find(evidence: Evidence) -> Finding | None:
    """Return a finding for the first blocked child that the cell waits for.

    A wait that has a timeout of its own ends by itself, so it is left out.
    """
    awaited = [group for group in evidence.waits.worker_groups if group.awaited and not group.has_limit]
    found = [_blocked_member(group, evidence) for group in awaited]
    script = evidence.waits.script
    if script and not script.has_limit:
        found.append(_blocked_script(script, evidence))
    return next(filter(None, found), None)


def _serves_a_pool(thread: Thread) -> bool:
    if any(frame.origin == "user" for frame in thread.frames):
        return False
    return any(frame.within(*_POOLS_OWN) for frame in thread.frames)


def _bystanders(kernel: Process, except_pids: set[int]) -> list[Process]:
    """Return the kernel's other children, and the kernel with its other threads, which might end the wait."""
    found = [child for child in kernel.children if child.pid not in except_pids]
    threads = [thread for thread in kernel.threads if thread.role == "other" and thread.frames]
    threads = [thread for thread in threads if not _serves_a_pool(thread)]
    if threads:
        found.append(replace(kernel, threads=tuple(threads)))
    return found


def _blocked_member(group: WorkerGroup, evidence: Evidence) -> Finding | None:
    guarded = {rank.pid for rank in evidence.distributed.ranks}  # their own guards report on these
    living = [each for each in group.workers if not each.death]
    bystanders = _bystanders(evidence.kernel, {each.process.pid for each in living})

    def is_blocked(member: ChildWorker) -> bool:
        siblings = [each.process for each in living if each is not member]
        return waits.is_blocked(member.process, [*siblings, *bystanders])

    blocked = [each for each in living if each.process.pid not in guarded and is_blocked(each)]
    if not blocked:
        return None
    member = next((each for each in blocked if each.awaited), None)
    if member is None:
        # With none of them needed in particular, any that is at work may yet end the wait.
        if len(blocked) < len(living) or _others_could_send(group, evidence.kernel):
            return None
        member = blocked[0]
    seconds = min(member.process.still_for, group.awaited_for)
    finding = _stuck_member(group, member, seconds)
    return stuck.judged(finding, seconds, stuck.blocked_limit(evidence.limits), evidence.limits)


def _others_could_send(group: WorkerGroup, kernel: Process) -> bool:
    """Return whether something other than the listed members could still end the cell's wait."""
    if group.kind == "process":
        return not waits.is_blocked(kernel)
    living = [each for each in group.workers if not each.death]
    return group.size > len(living) and not group.only_job


def _queue_not_read(group: WorkerGroup, member: ChildWorker, seconds: float) -> Finding:
    who = worker_groups.who(group, member)
    length = duration(seconds)
    line = f"{member.name} (pid {member.process.pid}) has finished its work, and has filled the queue's pipe"
    return Finding(
        "worker-stuck",
        "warning",
        title=f"{who} cannot end until its queue is read, and the cell has waited {length} for it to end",
        evidence=(line, *waiting_lines(group)),
        fixes=(_DRAIN,),
        explanation="A process does not end while anything that it has put on a queue is still on its way.",
        excerpt=wording.excerpt(group.awaited),
    )


def _stuck_member(group: WorkerGroup, member: ChildWorker, seconds: float) -> Finding:
    process = member.process
    frames = process.subject.frames if process.subject else ()
    if any(frame.function == "_finalize_join" for frame in frames):
        return _queue_not_read(group, member, seconds)
    fork_reason = ""
    if group.start_method == "fork":
        fork_reason = stuck.fork_reason(process, member.held_at_fork, first=True)

    lines = wording.whereabouts(frames) or ["Its stack could not be read"]
    lines += worker_groups.task_lines(member)
    lines.append(f"{member.name} (pid {process.pid}) is {waits.doing(process)}")
    if fork_reason:
        lines.append(fork_reason)
    lines += waiting_lines(group)

    if process.stopped:
        fixes = [Fix(f"Let it continue. In a terminal, run: kill -CONT {process.pid}")]
    elif fork_reason:
        fixes = _after_a_fork(group, process)
    else:
        own = own_frame(frames)
        fixes = [stuck.give_a_limit(own.place if own else "that task", blocked=True)]

    who = worker_groups.who(group, member)
    title = f"{who} is stuck{worker_groups.on_item(member)}: the cell has waited {duration(seconds)} for it"
    why = "It is waiting, and nothing that could end its wait is running."
    return Finding(
        "worker-stuck", "warning", title, tuple(lines), tuple(fixes), why, excerpt=wording.excerpt(frames)
    )


def _after_a_fork(group: WorkerGroup, process: Process) -> list[Fix]:
    """Return the fixes for a member that fork has left blocked.

    Unlike a loader's workers, these start with as many native threads as the kernel.
    """
    native = process.subject is not None and waits.in_native_code(process.subject)
    first = _ONE_THREAD if native else stuck.before_forking(process)
    if not any(frame.within("/torch/multiprocessing/spawn.py") for frame in group.awaited):
        return [first, _SPAWN_THE_POOL]
    frames = process.subject.frames if process.subject else ()
    entry = next((frame for frame in frames if frame.origin == "user"), None)
    # torch spawns only what a new process can import.
    if entry is None or entry.label.startswith("Cell"):
        return [first]
    return [first, Fix('Or spawn them instead of forking, with start_method="spawn"')]


def _blocked_script(script: Script, evidence: Evidence) -> Finding | None:
    """Return a finding if the command's processes are all blocked.

    The cell polls for a command's output, so its own wait never looks like a block.
    """
    kernel = evidence.kernel
    if evidence.distributed.ranks or waits.is_blocked(kernel) or not kernel.threads:
        return None
    bystanders = _bystanders(kernel, {process.pid for process in script.processes})
    if any(map(waits.could_act, [*script.processes, *bystanders])):
        return None
    seconds = min(script.seconds, *(process.still_for for process in script.processes))
    last = script.processes[-1]
    main_thread = tuple(replace(thread, role="subject") for thread in last.threads[:1])
    doing = waits.doing(replace(last, threads=main_thread))
    if any(map(stuck.has_filled_its_pipe, script.processes)):
        fix = stuck.READ_THE_PIPE
    else:
        fix = Fix(f"If it is Python, this shows its line, in a terminal: nbguard inspect {last.pid}")
    why = "The cell waits for this command, and nothing that could end the command's own wait is running."
    finding = Finding(
        "cell-stuck",
        "warning",
        title=f"{script.command} has been blocked for {duration(seconds)}",
        evidence=(*wording.whereabouts(script.frames)[:1], f"Process {last.pid} is {doing}"),
        fixes=(fix,),
        explanation=why,
        excerpt=wording.excerpt(script.frames),
    )
    return stuck.judged(finding, seconds, stuck.blocked_limit(evidence.limits), evidence.limits)
