"""Slow or stuck: worker-stuck, cell-stuck and slow-loader."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import waits, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, Explain, Trait, in_a_log
from nbguard.diagnoses.core.failures import cell_waits_for
from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence, Loader, Process, Wait, Worker
from nbguard.model.report import Finding, Fix
from nbguard.model.units import counted, duration

_CODES = ("worker-stuck", "cell-stuck", "slow-loader")
_HEAD_START_S = 5.0  # for the cell's guard, which can tell who waits for a blocked rank
# Ending or replacing workers happens inside a wait, but is no wait for a batch.
_CHORES = ("_shutdown_workers", "_replace_workers", "_excused")
_SLOW_SHARE, _SLOW_AFTER_S, _SLOW_AFTER_BATCHES = 0.5, 10.0, 10


def watch(evidence: Evidence) -> Iterator[Finding]:
    for loader in evidence.loaders:
        if loader.wait and (finding := _long_wait(loader, loader.wait, evidence)):
            yield finding
        elif _is_slow(loader):
            yield _slow_loader(loader, evidence)
    in_loader = any(loader.wait and loader.wait.by_cell for loader in evidence.loaders)
    if not in_loader and not evidence.gpu.wait and (finding := _blocked_cell(evidence)):
        yield finding


def _blocked_limit(evidence: Evidence) -> float:
    return evidence.glimpse or max(waits.BLOCKED_S, waits.TIMES_USUAL * evidence.usual_block)


def _long_wait(loader: Loader, wait: Wait, evidence: Evidence) -> Finding | None:
    if wait.seconds < waits.BUSY_S and any(frame.function in _CHORES for frame in wait.frames):
        return None
    suspects = [worker for id_ in wait.workers for worker in loader.workers if worker.id == id_]
    if any(lost.blocking for lost in loader.lost) and not (
        evidence.timeout and wait.seconds >= evidence.timeout
    ):
        return None
    stuck = [w for w in suspects if waits.is_blocked(w.process, waits.neighbours(w, loader, evidence))]
    # The worker that the loop needs may only be queueing behind one that was stopped in mid-write.
    stopped = [worker for worker in loader.workers if worker.process.stopped]
    worker = next(iter(stopped if stuck else suspects), None) or next(iter(stuck), None)
    process = worker.process if worker else evidence.kernel
    blocked = len(stuck) == len(suspects) if worker else wait.by_cell and waits.is_blocked(process)
    own_timeout = loader.error is not None and "DataLoader timed out" in loader.error.message
    timed_out = evidence.timeout is not None and wait.seconds >= evidence.timeout
    timed_out = timed_out and not own_timeout and cell_waits_for(loader, evidence)
    overdue = wait.seconds >= max(waits.BUSY_S, waits.TIMES_USUAL * wait.usual)
    if blocked and min(process.still_for, wait.seconds) >= _blocked_limit(evidence):
        overdue = True
    if not (overdue or timed_out or own_timeout):
        late = wait.seconds >= (evidence.glimpse or max(waits.BLOCKED_S, waits.TIMES_USUAL * wait.usual))
        return _slow_batch(loader, wait, worker, process, evidence) if late and not blocked else None
    if worker:
        finding = _stuck_worker(loader, wait, worker, blocked, evidence)
    else:
        finding = _stuck_cell(evidence, wait.seconds, blocked, loader)
    if timed_out:
        return _timed_out(finding, evidence)
    return replace(finding, severity="error") if own_timeout else finding


def _timed_out(finding: Finding, evidence: Evidence) -> Finding:
    line = f"That is past the --timeout of {duration(evidence.timeout or 0)}"
    return replace(finding, severity="error", stop="timeout", evidence=(*finding.evidence, line))


def _fork_reason(loader: Loader, worker: Worker) -> str:
    subject = worker.process.subject
    if loader.start_method != "fork" or subject is None or not subject.frames or subject.private is False:
        return ""
    if waits.kind_of(subject) != "lock":
        return ""
    top = subject.frames[-1]
    for path in worker.held_at_fork:
        name = re.findall(r"\w+", path)[-1]
        if re.search(rf"\b{name}\b", top.source):
            return (
                f"{path} was already locked when this worker was forked, and its holder stayed in the kernel"
            )
    if waits.in_native_code(subject):
        return (
            "It waits inside native code, and fork is the likely cause: a thread pool (OpenMP, OpenCV, BLAS) "
            "that the kernel had used is copied without its threads"
        )
    pool = any(frame.within("/concurrent/futures/") for frame in subject.frames)
    if not worker.delivered and (pool or (top.origin != "user" and not top.within("/threading.py"))):
        return "It blocked on its first batch, so fork is the likely cause: fork copies locks but not threads"
    return ""


def _stuck_worker(loader: Loader, wait: Wait, worker: Worker, blocked: bool, evidence: Evidence) -> Finding:
    process = worker.process
    frames = process.subject.frames if process.subject else ()
    own, fork = own_frame(frames), _fork_reason(loader, worker) if blocked else ""
    lines = wording.whereabouts(frames) or ["Its stack could not be read"]
    lines += wording.worker_samples(loader, worker)
    lines += [f"Worker {worker.id} (pid {process.pid}) is {waits.doing(process)}", *([fork] if fork else [])]
    there = own.place if own else wording.loading_method(loader)
    if fork:
        fixes = [
            wording.with_settings(
                loader,
                "Spawn the workers instead of forking them (outside a guarded cell, the dataset's class must "
                "then be in a .py file)",
                multiprocessing_context='"spawn"',
                persistent_workers=True,
            ),
            wording.workers_zero(evidence, loader),
        ]
        if own and waits.in_native_code(process.subject or process.threads[0]):
            fixes.insert(0, _ONE_THREAD)
        else:
            fixes.insert(0, Fix("Finish or pause background threads before the loop starts its workers"))
    elif process.stopped:
        fixes = [Fix(f"Let the worker continue: run `kill -CONT {process.pid}` in a terminal")]
    else:
        fixes = [_give_a_limit(there, blocked)]
    on = f" on sample {worker.samples[0]}" if len(worker.samples) == 1 else ""
    state = "is stuck" if blocked else "has delivered nothing"
    return Finding(
        "worker-stuck",
        "warning",
        f"Worker {worker.id} {state}{on}: the loop has waited {duration(wait.seconds)} for its batch",
        tuple(lines),
        tuple(fixes),
        "A worker is a helper process that loads batches. "
        + (
            "This one is waiting, and nothing that could end its wait is running."
            if blocked
            else "This one may still finish, but it has taken far longer than any batch before."
        ),
        worker.samples,
        loader.key,
        worker.id,
    )


_ONE_THREAD = Fix(
    "Keep native code to one thread in workers: never raise torch.set_num_threads in the dataset, and for "
    "OpenCV call cv2.setNumThreads(0)"
)


def _give_a_limit(there: str, blocked: bool) -> Fix:
    question = "what should end the wait" if blocked else "why it takes so long"
    return Fix(
        f"Look at {there}, and find out {question}. A time limit turns a hang into an error: locks, "
        "queues and requests all take timeout=60"
    )


def _blocked_cell(evidence: Evidence) -> Finding | None:
    kernel, place = evidence.kernel, evidence.place
    # A rank cannot see its siblings or its parent, so only a lock of its own proves anything.
    dependent = place is not None and (place.rank is not None or not place.one_block)
    if (place and place.collective) or (
        dependent and not (kernel.subject and waits.is_private(kernel.subject))
    ):
        return None
    timed_out = evidence.timeout is not None and kernel.still_for >= evidence.timeout
    if place and place.rank is not None and not (place.one_block or evidence.cell):
        timed_out = (
            timed_out and kernel.still_for >= max(evidence.timeout or 0, _HEAD_START_S) + _HEAD_START_S
        )
    if not (timed_out or kernel.still_for >= _blocked_limit(evidence)) or not waits.is_blocked(kernel):
        return None
    finding = _stuck_cell(evidence, kernel.still_for, blocked=True)
    return _timed_out(finding, evidence) if timed_out else finding


def _stuck_cell(evidence: Evidence, seconds: float, blocked: bool, loader: Loader | None = None) -> Finding:
    kernel, wait = evidence.kernel, loader.wait if loader else None
    frames = wait.frames if wait else kernel.subject.frames if kernel.subject else ()
    own, samples = own_frame(frames), wait.samples if wait else ()
    lines = [*wording.whereabouts(frames), f"It is {waits.doing(kernel)}"]
    lines += wording.sample_lines(loader, samples) if loader else []
    others = [(t, own_frame(t.frames)) for t in kernel.threads if t.role == "other" and blocked]
    others = [(thread, frame) for thread, frame in others if frame]
    lines += [f"Thread {t.name} is waiting too, at {frame.quoted}" for t, frame in others[:3] if frame]
    if blocked and not others and not kernel.children:
        lines.append("No other thread of yours is alive to release it")
    if blocked and kernel.children:
        lines.append(f"Also waiting: {counted(len(kernel.children), 'child process', 'child processes')}")
    lines += [
        f"Earlier, a thread ended with {wording.headline(error)}" for error in evidence.thread_errors[:2]
    ]
    where, state = f" at {own.place}" if own else "", "blocked" if blocked else "loading one batch"
    return Finding(
        "cell-stuck",
        "warning",
        f"{wording.runner(evidence)} has been {state} for {duration(seconds)}{where}",
        tuple(lines),
        (_give_a_limit(own.place if own else "this wait", blocked),),
        "It is waiting, and nothing that could end its wait is running. No DataLoader worker is to blame."
        if blocked
        else "The kernel itself is loading this batch, and it has taken far longer than any before.",
        samples,
        loader.key if loader else None,
    )


def _slow_batch(
    loader: Loader, wait: Wait, worker: Worker | None, process: Process, evidence: Evidence
) -> Finding:
    frames = (process.subject.frames if process.subject else ()) if worker else wait.frames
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
    )


def _is_slow(loader: Loader) -> bool:
    """Batch after batch. One hang, or a slow start, is no reason to speed a dataset up."""
    active = loader.active_for - loader.stalled_for
    waited = loader.active_for * loader.wait_share - loader.stalled_for
    return (
        active > _SLOW_AFTER_S and waited > _SLOW_SHARE * active and loader.delivered >= _SLOW_AFTER_BATCHES
    )


def _slow_loader(loader: Loader, evidence: Evidence) -> Finding:
    fixes = [
        Fix(f"Do less in {wording.loading_method(loader)}: decode or download once, and save the result")
    ]
    more = max(2, loader.num_workers * 2)
    if not loader.iterable and more <= evidence.cores:
        fixes.insert(0, wording.with_workers(evidence, more, f"Try {more} workers"))
    return Finding(
        "slow-loader",
        "note",
        f"The loop spends {loader.wait_share:.0%} of its time waiting for data",
        (f"{counted(loader.num_workers, 'worker')}, {loader.rate:.1f} batches a second",),
        tuple(fixes),
        loader=loader.key,
    )


def review(findings: list[Finding], evidence: Evidence, explain: Explain) -> list[Finding]:
    """A wait that a failure explains is not a finding of its own."""
    failed = {each.loader for each in findings if each.severity == "error" and each.code not in _CODES}
    return [
        each for each in findings if not (failed and each.code in _CODES and each.loader in {None, *failed})
    ]


WORKER_STUCK = Diagnosis(
    "worker-stuck",
    rank=230,
    section="Loader",
    manual="""A worker is blocked, or has [taken far too long](usage.md#slow-or-stuck). The finding shows
    your line and the sample. It says when fork is the likely cause: fork copies a held lock, but not the
    thread that would release it.""",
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
    rank=300,
    section="Kernel",
    manual="""The cell itself is blocked, with no thread or child left that could release it, or is
    loading one batch for far too long. If a thread died earlier, its error is shown. A script that the cell
    runs gets this code when it is blocked or frozen.""",
    watch=watch,
    traits=Trait.MAY_STOP | Trait.STALL,
)


SLOW_LOADER = Diagnosis(
    "slow-loader",
    rank=330,
    section="Loader",
    manual="""A note: one batch is late, or the loop has spent over half of its time waiting for data,
    apart from its longest wait. Use more workers, or do less for each sample.""",
    watch=watch,
    traits=Trait.SLOW,
)
