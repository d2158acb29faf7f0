"""worker-crashed and worker-killed: a worker has died, by itself or of a signal from outside."""

from __future__ import annotations

from nbguard.diagnoses.core import child_deaths, import_crashes, wording
from nbguard.diagnoses.core.deaths import (
    CHECK_THE_MEMORY,
    FIND_THE_SENDER,
    from_outside,
    likely_cause,
    manner,
)
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence, Host, Loader, Worker
from nbguard.model.process import Death
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import size
from nbguard.patterns import imports


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    if failure.group and failure.member:
        return child_deaths.explain(failure, failure.group, failure.member, evidence.limits)
    worker = failure.dead
    loader = failure.loader
    if worker is None or loader is None or worker.death is None:
        return None
    death = worker.death
    if evidence.interrupted_ago is not None and (death.signal == "SIGINT" or worker.phase == "interrupted"):
        return failure.finding(
            "worker-killed",
            f"{wording.who(worker.id)} was ended by your interrupt, and the cell went on without it",
            "An interrupt ends a loader's workers even when the cell catches the KeyboardInterrupt.",
            [f"{wording.who(worker.id)} (pid {worker.process.pid}) was ended by SIGINT"],
            [Fix("After catching an interrupt, begin a new loop over the loader")],
        )
    if from_outside(death) or worker.phase == "interrupted":
        return _killed(failure, loader, worker, death, evidence.host)
    if failure.logged and not (death.signal or death.error):
        return _unexplained(failure, worker, death)
    return _crashed(failure, loader, worker, death)


def _crashed(failure: Failure, loader: Loader, worker: Worker, death: Death) -> Finding:
    frames = death.error.frames if death.error else death.frames
    own = own_frame(frames)
    lines = [f"{wording.who(worker.id)} (pid {worker.process.pid}) ended with {manner(death)}"]
    if death.error:
        lines.append(wording.headline(death.error))
    lines += wording.whereabouts(frames) + wording.worker_samples(loader, worker)
    if death.mid_message:
        lines.append("It was in the middle of sending a batch")
    fixes = []
    raised = death.error is not None and death.error.kind != "SystemExit"
    importing = imports.loading(death.frames) is not None
    if raised:
        fixes.append(Fix(f"Fix the error{wording.at_place(own)}"))
    elif not death.signal and worker.phase in ("loading", "collating", "init"):
        summary = "Raise an exception instead of calling exit(), so that torch can show it to you"
        fixes.append(Fix(summary))
    if len(worker.samples) == 1 and not importing:
        sample = worker.samples[0]
        fixes.append(
            Fix(
                f"Look at the data behind sample {sample}: a damaged file is a common cause. Do not load it "
                "in the kernel, which would crash too. To train without it, give the loader a Subset",
                wording.without_sample(loader, sample),
                kind="leave-out",
            )
        )
    if importing or death.signal in ("SIGILL", "SIGFPE", "SIGBUS"):
        _, for_this_signal = likely_cause(death)
        fixes += for_this_signal
    culprit = f"the library that is called at {own.place}" if own else "the libraries that the dataset uses"
    if not fixes:
        fixes.append(Fix(f"Update or reinstall {culprit}"))
    elif death.signal and worker.samples and not importing:
        fixes.append(Fix(f"If it fails on other samples too, update or reinstall {culprit}"))
    doing = {"starting": " as it started", "init": " in worker_init_fn", "collating": " in collate_fn"}
    on = f" on sample {worker.samples[0]}" if len(worker.samples) == 1 else doing.get(worker.phase, "")
    on = import_crashes.while_loading(death) or on
    verb = f"crashed with {death.signal}" if death.signal else "exited by itself"
    return failure.finding(
        "worker-crashed",
        f"{wording.who(worker.id)} {verb}{on}",
        "A worker is a helper process that loads batches. This one ended without raising an exception that "
        "torch could pass on, so the loop cannot get its batches.",
        lines,
        fixes,
        at=frames,
    )


def _unexplained(failure: Failure, worker: Worker, death: Death) -> Finding:
    """Explain a log that says only that a worker exited unexpectedly."""
    code = "" if death.exit_code is None else f" with exit code {death.exit_code}"
    return failure.finding(
        "worker-crashed",
        "A worker died, and the log does not show why",
        "The likely causes, in order: on Windows or macOS, a dataset class that is defined in a cell, "
        "or a script with no main guard; too little memory or shared memory; "
        "a crash in native code on one sample.",
        [f"DataLoader worker (pid {worker.process.pid}) exited unexpectedly{code}"],
        [
            Fix(
                "To find out which, run it with num_workers=0. If the whole process then crashes, "
                "it is a sample. If that works, try num_workers=1: failing at once means a cell's class "
                "or the main guard, and failing later means memory"
            ),
            Fix("Or run it in a guarded cell, which shows the worker's own error", "%%guarded_train"),
        ],
    )


def _killed(failure: Failure, loader: Loader, worker: Worker, death: Death, host: Host) -> Finding:
    name = death.signal or "SIGINT"
    lines = [f"{wording.who(worker.id)} (pid {worker.process.pid}) was ended by {name}"]
    memory = host.gauge("memory")
    if name == "SIGKILL" and memory:
        lines.append(
            f"The system recorded no kill for lack of memory, and {size(memory.used)} of "
            f"{size(memory.limit)} was in use"
        )
    fixes = [FIND_THE_SENDER]
    if worker.samples:
        fixes.append(
            Fix("Run the cell again. If the same sample is named, look for a kill in the code that loads it")
        )
    if failure.logged:
        fixes.insert(0, CHECK_THE_MEMORY)
    event = f"{wording.who(worker.id)} was killed by {name}"
    return failure.finding(
        "worker-killed",
        f"{event}, and nothing shows why",
        "A signal ended this helper process. A signal does not say who sent it.",
        lines + wording.worker_samples(loader, worker),
        fixes,
        event,
    )


WORKER_CRASHED = Diagnosis(
    "worker-crashed",
    priority=200,
    section="Loader",
    manual="""A worker ended with a fault such as SIGSEGV, or exited by itself. The finding names the line
    and the sample, or for a [pool or a Process](usage.md#pools-and-processes) the item. A damaged file is a
    common cause.""",
    phrases=("DataLoader worker (pid",),
    details=("is killed by signal:", "exited unexpectedly"),
    infer=explain,
    traits=Trait.RECOVERABLE | Trait.TAINTS,
)


WORKER_KILLED = Diagnosis(
    "worker-killed",
    priority=210,
    section="Loader",
    manual="""A signal from outside ended a worker, and nothing proves why. SIGKILL alone does not prove
    that memory ran out.""",
    infer=explain,
    traits=Trait.RECOVERABLE | Trait.TAINTS,
)
