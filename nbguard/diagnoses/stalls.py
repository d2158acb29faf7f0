"""Long waits: worker-stuck, cell-stuck, and slow-loader's note of one late batch.

A process is "blocked" if nothing that could end its wait is running. That is reported much sooner than a
process that is only slow.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import child_stalls, stuck, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, Explain, has, in_a_log
from nbguard.diagnoses.core.failures import cell_waits_for
from nbguard.model.code import Frame, own_frame
from nbguard.model.evidence import Evidence, Loader, Wait, Worker
from nbguard.model.process import Process
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted, duration
from nbguard.patterns import waits

_CODES = ("worker-stuck", "cell-stuck", "slow-loader")
# A blocked rank leaves this much time to the cell's guard, which can tell who waits for that rank.
_HEAD_START_S = 5.0
# Ending or replacing workers happens inside a wait, but is no wait for a batch.
_CHORES = ("_shutdown_workers", "_replace_workers", "_excused")


def watch(evidence: Evidence) -> Iterator[Finding]:
    for loader in evidence.loaders:
        if loader.wait and (finding := _long_wait(loader, loader.wait, evidence)):
            yield finding
    in_loader = any(loader.wait and loader.wait.by_cell for loader in evidence.loaders)
    if in_loader or evidence.gpu.wait:
        return
    if finding := child_stalls.find(evidence) or _blocked_cell(evidence):
        yield finding


def _awaited_worker(loader: Loader, wait: Wait, kernel: Process) -> tuple[Worker | None, bool]:
    """Return the worker that holds the loop up (None if the kernel does), and whether the wait is blocked."""
    suspects = [worker for id_ in wait.workers for worker in loader.workers if worker.id == id_]
    if not suspects:
        return None, wait.by_cell and waits.is_blocked(kernel)
    held = [
        each for each in suspects if waits.is_blocked(each.process, waits.neighbours(each, loader, kernel))
    ]
    if not held:
        return suspects[0], False
    # The worker that the loop needs may only be queueing behind one that was stopped in mid-write.
    worker = next((each for each in loader.workers if each.process.stopped), held[0])
    return worker, len(held) == len(suspects)


def _is_a_chore(frame: Frame) -> bool:
    """Return whether the frame ends or replaces workers, as a stop of the cell does too."""
    return frame.function in _CHORES or frame.within("/nbguard/actions/stopper.py")


def _long_wait(loader: Loader, wait: Wait, evidence: Evidence) -> Finding | None:
    """Return a finding if the loop has waited too long for this loader's next batch."""
    limits = evidence.limits
    kernel = evidence.kernel
    if wait.seconds < waits.BUSY_S and any(map(_is_a_chore, wait.frames)):
        return None
    past_timeout = stuck.is_past_timeout(wait.seconds, limits)
    if any(lost.blocking for lost in loader.lost) and not (limits.timeout and past_timeout):
        return None  # batch-lost tells of this wait

    worker, blocked = _awaited_worker(loader, wait, kernel)
    process = worker.process if worker else kernel
    own_timeout = loader.error is not None and "DataLoader timed out" in loader.error.message
    timed_out = past_timeout and not own_timeout and cell_waits_for(loader, kernel)
    overdue = wait.seconds >= max(waits.BUSY_S, waits.TIMES_USUAL * wait.usual)
    if blocked and min(process.still_for, wait.seconds) >= stuck.blocked_limit(limits):
        overdue = True
    if not (overdue or timed_out or own_timeout):
        late_after = limits.glimpse or max(waits.BLOCKED_S, waits.TIMES_USUAL * wait.usual)
        if wait.seconds >= late_after and not blocked:
            return _slow_batch(loader, wait, worker, process)
        return None

    if worker:
        finding = _stuck_worker(loader, wait, worker, blocked, evidence.cell)
    else:
        finding = _stuck_cell(evidence, wait.seconds, blocked, loader)
    if timed_out:
        return stuck.timed_out(finding, limits)
    return replace(finding, severity="error") if own_timeout else finding


def _fixes_for_fork(loader: Loader, process: Process, cell: str) -> list[Fix]:
    spawn = wording.with_settings(
        loader,
        "Spawn the workers instead of forking them (outside a guarded cell, the dataset's class must "
        "then be in a .py file)",
        multiprocessing_context='"spawn"',
        persistent_workers=True,
    )
    return [stuck.before_forking(process), replace(spawn, kind="spawn"), wording.workers_zero(cell, loader)]


def _stuck_worker(loader: Loader, wait: Wait, worker: Worker, blocked: bool, cell: str) -> Finding:
    process = worker.process
    frames = process.subject.frames if process.subject else ()
    fork_reason = ""
    if blocked and loader.start_method == "fork":
        fork_reason = stuck.fork_reason(process, worker.held_at_fork, first=not worker.delivered)

    lines = wording.whereabouts(frames) or ["Its stack could not be read"]
    lines += wording.worker_samples(loader, worker)
    lines.append(f"Worker {worker.id} (pid {process.pid}) is {waits.doing(process)}")
    if fork_reason:
        lines.append(fork_reason)
        fixes = _fixes_for_fork(loader, process, cell)
    elif process.stopped:
        fixes = [Fix(f"Let the worker continue. In a terminal, run: kill -CONT {process.pid}")]
    else:
        own = own_frame(frames)
        fixes = [stuck.look_at(own.place if own else wording.loading_method(loader), process, blocked)]

    why = "A worker is a helper process that loads batches. "
    if blocked:
        event = f"Worker {worker.id} is stuck"
        why += "This one is waiting, and nothing that could end its wait is running."
    else:
        event = f"Worker {worker.id} has delivered nothing"
        why += "This one may still finish, but it has taken far longer than any batch before."
    if len(worker.samples) == 1:
        event += f" on sample {worker.samples[0]}"
    return Finding(
        "worker-stuck",
        "warning",
        title=f"{event}: the loop has waited {duration(wait.seconds)} for its batch",
        evidence=tuple(lines),
        fixes=tuple(fixes),
        explanation=why,
        samples=worker.samples,
        loader=loader.key,
        worker=worker.id,
        event=event,
        excerpt=wording.excerpt(frames),
    )


def _blocked_cell(evidence: Evidence) -> Finding | None:
    """Return a finding if the cell has been blocked for too long outside any loader."""
    kernel = evidence.kernel
    limits = evidence.limits
    place = evidence.distributed.place
    timeout = limits.timeout
    if place:
        if place.collective:
            return None  # rank-stuck tells of this wait
        # A rank cannot see its siblings or its parent, so only a lock of its own proves anything.
        has_unseen_relatives = place.rank is not None or not place.one_block
        if has_unseen_relatives and not (kernel.subject and waits.is_private(kernel.subject)):
            return None
        started_by_a_cell = place.rank is not None and not (place.one_block or evidence.cell)
        if timeout is not None and started_by_a_cell:
            timeout = max(timeout, _HEAD_START_S) + _HEAD_START_S
    timed_out = timeout is not None and kernel.still_for >= timeout
    overdue = kernel.still_for >= stuck.blocked_limit(limits)
    if not (timed_out or overdue) or not waits.is_blocked(kernel):
        return None
    finding = _stuck_cell(evidence, kernel.still_for, blocked=True)
    return stuck.timed_out(finding, limits) if timed_out else finding


def _who_else_waits(kernel: Process) -> list[str]:
    """Return lines about the threads and children of a blocked kernel, none of which can release it."""
    lines = []
    for thread in kernel.threads:
        if thread.role == "other" and (own := own_frame(thread.frames)):
            lines.append(f"Thread {thread.name} is waiting too, at {own.quoted}")
    lines = lines[:3]
    if kernel.children:
        lines.append(f"Also waiting: {counted(len(kernel.children), 'child process', 'child processes')}")
    return lines or ["No other thread of yours is alive to release it"]


def _stuck_cell(evidence: Evidence, seconds: float, blocked: bool, loader: Loader | None = None) -> Finding:
    """Make the cell-stuck finding. Pass `loader` if the kernel itself is loading a batch for it."""
    kernel = evidence.kernel
    if loader and loader.wait:
        frames = loader.wait.frames
        samples = loader.wait.samples
    else:
        frames = kernel.subject.frames if kernel.subject else ()
        samples = ()
    own = own_frame(frames)

    lines = [*wording.whereabouts(frames), f"It is {waits.doing(kernel)}"]
    if loader:
        lines += wording.sample_lines(loader, samples)
    if blocked:
        lines += _who_else_waits(kernel)
    for error in evidence.thread_errors[:2]:
        lines.append(f"Earlier, a thread ended with {wording.headline(error)}")
    fixes = [stuck.look_at(own.place if own else "this wait", kernel, blocked)]
    if blocked and evidence.thread_errors:
        there = wording.at_place(own_frame(evidence.thread_errors[0].frames))
        fixes.insert(0, Fix(f"If the cell waits for the thread that ended, fix that thread's error{there}"))
    writer = next(filter(stuck.has_filled_its_pipe, kernel.children), None)
    if blocked and writer:
        lines.append(f"{writer.name} (pid {writer.pid}) has filled its pipe, and waits for it to be read")
        fixes = [stuck.READ_THE_PIPE]

    if blocked:
        state = "blocked"
        why = "It is waiting, and nothing that could end its wait is running. "
        why += "No DataLoader worker is the cause."
    else:
        state = "loading one batch"
        why = "The kernel itself is loading this batch, and it has taken far longer than any before."
    runner = wording.runner(evidence.cell, evidence.limits)
    return Finding(
        "cell-stuck",
        "warning",
        title=f"{runner} has been {state} for {duration(seconds)}{wording.at_place(own)}",
        evidence=tuple(lines),
        fixes=tuple(fixes),
        explanation=why,
        samples=samples,
        loader=loader.key if loader else None,
        excerpt=wording.excerpt(frames),
    )


def _slow_batch(loader: Loader, wait: Wait, worker: Worker | None, process: Process) -> Finding:
    waiting = process.subject if worker else wait
    frames = waiting.frames if waiting else ()
    who = f"Worker {worker.id}" if worker else "The kernel"
    samples = worker.samples if worker else wait.samples
    return Finding(
        "slow-loader",
        "note",
        f"The loop has waited {duration(wait.seconds)} for a batch. {who} is {waits.doing(process)}",
        (*wording.whereabouts(frames), *wording.sample_lines(loader, samples)),
        (
            Fix(
                "Wait, if this is expected. Work that every sample needs is better done once, before the loop"
            ),
        ),
        samples=samples,
        loader=loader.key,
        worker=worker.id if worker else None,
        excerpt=wording.excerpt(frames),
    )


def review(findings: list[Finding], evidence: Evidence, explain: Explain) -> list[Finding]:
    """Drop each wait that another finding explains, and the slow-loader note of a loader that is stuck."""
    # These sets hold loaders' keys, and None for a finding that is about no loader.
    explained: set[int | None] = set()
    stuck_loaders: set[int | None] = set()
    # A command that has raised an error is over, and explains no later wait.
    only_raised = bool(evidence.dead_children) and all(each.death.error for each in evidence.dead_children)
    for finding in findings:
        if finding.code == "child-died" and only_raised:
            continue
        if finding.severity == "error" and finding.code not in _CODES:
            explained |= {finding.loader, None}
        if finding.alarm and has(finding, Trait.POLLS):
            explained.add(None)
        if finding.alarm and finding.code in _CODES and finding.loader is not None:
            stuck_loaders.add(finding.loader)
    return [
        each
        for each in findings
        if not (each.code in _CODES and each.loader in explained)
        if not (each.code == "slow-loader" and each.loader in stuck_loaders)
    ]


WORKER_STUCK = Diagnosis(
    "worker-stuck",
    priority=230,
    section="Loader",
    manual="""A worker is blocked, or has [taken far too long](usage.md#slow-or-stuck). The finding shows
    your line and the sample. It says when fork is the likely cause: fork copies a held lock, but not the
    thread that would release it. A pool's worker or a `Process` gets this code too, as does one that cannot
    end until its queue is read.""",
    phrases=("DataLoader timed out after",),
    explain=in_a_log(
        "worker-stuck",
        "A worker delivered nothing within the loader's timeout",
        "It was stuck or slow, or it dropped its batch. The log does not say which.",
    ),
    watch=watch,
    review=review,
    traits=Trait.MAY_STOP | Trait.RECOVERABLE | Trait.TAINTS | Trait.STALL,
)


CELL_STUCK = Diagnosis(
    "cell-stuck",
    priority=300,
    section="Kernel",
    manual="""The cell itself is blocked, with no thread or child left that could release it, or is
    loading one batch for far too long. If a thread died earlier, its error is shown. A script that the cell
    runs gets this code when it is blocked or frozen, or has filled a pipe that nobody reads.""",
    watch=watch,
    traits=Trait.MAY_STOP | Trait.STALL,
)
