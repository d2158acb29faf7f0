"""worker-crashed and worker-killed."""

from __future__ import annotations

from nbguard.model.code import own_frame
from nbguard.model.evidence import Death, Evidence, Loader, Worker
from nbguard.model.report import Finding, Fix
from nbguard.model.units import size
from nbguard.rules import wording
from nbguard.rules.failures import Failure

_FAULTS = {
    "SIGSEGV": "an invalid memory access",
    "SIGBUS": "a read of mapped memory that is gone, as when a mapped file is cut short",
    "SIGABRT": "native code gave up",
    "SIGFPE": "an arithmetic fault",
    "SIGILL": "an instruction that this CPU lacks",
    "SIGTRAP": "a trap in native code",
    "SIGSYS": "a forbidden system call",
}


FIND_THE_SENDER = Fix(
    "Find out who ended it: a job scheduler's limit, a monitoring program, or kill in a terminal. "
    "On a cluster, read the job's log; on Linux, the system's",
    "!journalctl -n 50 --no-pager",
)


def from_outside(death: Death) -> bool:
    return death.signal.startswith(("SIG", "signal", "STATUS_CONTROL_C")) and death.signal not in _FAULTS


def manner(death: Death) -> str:
    if death.signal in _FAULTS:
        return f"{death.signal} ({_FAULTS[death.signal]})"
    return death.signal or (f"exit code {death.exit_code}" if death.exit_code is not None else "an error")


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    worker, loader = failure.dead, failure.loader
    if worker is None or loader is None or (death := worker.death) is None:
        return None
    if evidence.interrupted_ago is not None and (death.signal == "SIGINT" or worker.phase == "interrupted"):
        return failure.finding(
            "worker-killed",
            f"{wording.who(worker.id)} was ended by your interrupt, and the cell went on without it",
            "An interrupt ends a loader's workers even when the cell catches the KeyboardInterrupt.",
            [f"{wording.who(worker.id)} (pid {worker.process.pid}) was ended by SIGINT"],
            [Fix("After catching an interrupt, begin a new loop over the loader")],
        )
    if from_outside(death) or worker.phase == "interrupted":
        return _killed(failure, loader, worker, death, evidence)
    frames = death.error.frames if death.error else death.frames
    own = own_frame(frames)
    lines = [f"{wording.who(worker.id)} (pid {worker.process.pid}) ended with {manner(death)}"]
    lines += [wording.headline(death.error)] if death.error else []
    lines += wording.whereabouts(frames) + wording.worker_samples(loader, worker)
    if death.mid_message:
        lines.append("It was in the middle of sending a batch")
    fixes = []
    if not death.signal and worker.phase in ("loading", "collating", "init"):
        summary = "Raise an exception instead of calling exit(), so that torch can show it to you"
        fixes.append(Fix(summary))
    if len(worker.samples) == 1:
        sample = worker.samples[0]
        fixes.append(
            Fix(
                f"Look at the data behind sample {sample}: a damaged file is a common cause. Do not load it "
                "in the kernel, which would crash too. To train without it, give the loader a Subset",
                wording.without_sample(loader, sample),
            )
        )
    culprit = f"the library that is called at {own.place}" if own else "the libraries that the dataset uses"
    fixes.append(Fix(f"If it fails on other samples too, update or reinstall {culprit}"))
    doing = {"starting": " as it started", "init": " in worker_init_fn", "collating": " in collate_fn"}
    on = f" on sample {worker.samples[0]}" if len(worker.samples) == 1 else doing.get(worker.phase, "")
    verb = f"crashed with {death.signal}" if death.signal else "exited by itself"
    verb = "died" if failure.logged and not death.signal else verb
    return failure.finding(
        "worker-crashed",
        f"{wording.who(worker.id)} {verb}{on}",
        "A worker is a helper process that loads batches. This one ended without raising an exception that "
        "torch could pass on, so the loop cannot get its batches.",
        lines,
        fixes,
    )


def _killed(failure: Failure, loader: Loader, worker: Worker, death: Death, evidence: Evidence) -> Finding:
    name = death.signal or "SIGINT"
    lines = [f"{wording.who(worker.id)} (pid {worker.process.pid}) was ended by {name}"]
    memory = evidence.host.gauge("memory")
    if name == "SIGKILL" and memory:
        lines.append(
            f"The system recorded no kill for lack of memory, and {size(memory.used)} of "
            f"{size(memory.limit)} was in use"
        )
    fixes = [
        *(
            [Fix("Check whether memory ran out", "!dmesg | grep -i 'killed process'")]
            if failure.logged
            else []
        ),
        FIND_THE_SENDER,
        Fix("Run the cell again. If the same sample is named, look for a kill in the code that loads it"),
    ]
    return failure.finding(
        "worker-killed",
        f"{wording.who(worker.id)} was killed by {name}, and nothing shows why",
        "A signal ended this helper process. A signal does not say who sent it.",
        lines + wording.worker_samples(loader, worker),
        fixes,
    )
