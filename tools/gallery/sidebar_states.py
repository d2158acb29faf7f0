"""The states of the sidebar, as the answers that a server would give in each."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace

from nbguard.model.checkpoint import Checkpoint
from nbguard.model.code import Excerpt
from nbguard.model.gpu import Gpu
from nbguard.model.kernel import KernelStatus, Point, Verdict
from nbguard.model.progress import Count, Progress, TimeLeft
from nbguard.model.report import Finding, Fix, LoaderStatus, RankStatus, Report, WorkerStatus
from nbguard.outside.inspection import NOTHING_RUNS
from nbguard.probes import nvml

MIB = 2**20
GIB = 2**30
_ELAPSED = 754.0


@dataclass(frozen=True)
class State:
    caption: str
    words: str  # the sidebar has them once it shows this state
    status: KernelStatus | None
    others: tuple[KernelStatus, ...] = ()
    death: KernelStatus | None = None  # of the kernel's last process
    inspection: Report | None = None  # the answer to "Why is this stuck?", which is then pressed
    output: str = ""
    answers: bool = True  # if False, the server falls silent once it has given the status
    width: int = 320


_WORKERS = (
    WorkerStatus(0, 4101, "busy", 97, 212 * MIB, 1204),
    WorkerStatus(1, 4102, "busy", 94, 208 * MIB, 1203),
    WorkerStatus(2, 4103, "idle", 41, 215 * MIB, 1204),
    WorkerStatus(3, 4104, "idle", 38, 209 * MIB, 1203),
)
_LOADER = LoaderStatus(0, "train_loader", "Photos", 4, 614, 1400, 6.4, 0.04, "fork", _WORKERS)
_PROGRESS = Progress(
    (Count("epoch", 4, 12), Count("step", 614, 1400)), 4814, 0.412, TimeLeft(1860, "about 31 min left")
)
_HEALTHY = Report(elapsed=_ELAPSED, loaders=(_LOADER,), progress=_PROGRESS, gpu_note=nvml.NO_GPU[0])
_GPU = Gpu(0, "GPU-0", "NVIDIA A10G", 93, 14 * GIB, 24 * GIB, 12 * GIB, (), 67, 214, 300)

_STUCK = Finding(
    "worker-stuck",
    "warning",
    "Worker 1 is stuck on sample 2,117",
    ("It has done no work for 42 s", "The sample is train_loader.dataset[2117]"),
    (
        Fix("Load that sample alone, to see what it waits for", "train_loader.dataset[2117]"),
        Fix("Give the download a time limit"),
        Fix("Run without workers, to get an ordinary traceback", "%%guarded_train --workers 0"),
    ),
    "The loader gives its batches in order, so one stuck worker holds up all of them.",
    worker=1,
    excerpt=Excerpt(
        "Cell In[3], line 9, in __getitem__",
        9,
        7,
        (
            "    def __getitem__(self, index):",
            "        url = self.urls[index]",
            "        data = urlopen(url).read()",
            "        return decode(data)",
        ),
    ),
)
_NATIVE_CALL = Excerpt(
    "Cell In[5], line 4", 4, 3, ("for x, y in train_loader:", "    boxes = fast_nms(x)", "    step(boxes, y)")
)
_FROZEN = Finding(
    "kernel-frozen",
    "warning",
    "The kernel has been frozen for 48 s",
    ("It is waiting for a lock, and has done no work in that time",),
    (Fix("Restart the kernel. An interrupt rarely works here"), Fix("Update the library that is called")),
    excerpt=_NATIVE_CALL,
)
_LONG_CALL = Finding(
    "kernel-frozen",
    "note",
    "The kernel has been inside one long call for 9 s, and cannot report meanwhile",
    ("It is computing",),
    (Fix("Wait, if this is expected: loading a large pickle looks like this"),),
)
_CRASHED = Finding(
    "kernel-crashed",
    "error",
    "The kernel crashed with SIGSEGV",
    ("The kernel (pid 4100) ended with SIGSEGV", "The loop had reached batch 614 of 1,400, in epoch 4"),
    (Fix("Update or reinstall the library that this line calls"), Fix("Keep checkpoints next time")),
    "Native code used memory that was not its own.",
    excerpt=_NATIVE_CALL,
)
_MEMORY = Finding(
    "out-of-memory",
    "warning",
    "Memory will be full in about 9 min",
    ("12.1 GiB of 16.0 GiB is in use", "The list losses has grown by 4,814 tensors"),
    (Fix("Keep the number, and not the tensor", "losses.append(loss.item())"),),
    "A loss keeps every tensor that it was computed from.",
)
_SLOW = Finding(
    "slow-loader",
    "note",
    "The loop waits for data 71% of the time",
    ("All 4 workers are busy",),
    (Fix("Use more workers: this machine has 16 cores"),),
)
_REPLACED = Finding("worker-stuck", "note", "Replaced the workers, and trying sample 2,117 again", (), ())


def _timeline(on_a_gpu: bool) -> tuple[Point, ...]:
    points = []
    for second in range(120):
        ripple = math.sin(second * 1.7) * math.cos(second * 0.6)
        point = Point(
            at=_ELAPSED - 119 + second,
            rate=6.4 + 0.4 * ripple,
            rss=int(2.6 * GIB + second * MIB),
            loss=0.39 + 0.5 * math.exp(-second / 40) + 0.02 * ripple,
        )
        if on_a_gpu:
            point = replace(point, gpu_utilisation=int(92 + 6 * ripple), gpu_memory=14 * GIB)
        points.append(point)
    return tuple(points)


def _status(verdict: Verdict, report: Report = _HEALTHY, *findings: Finding, age: float = 0) -> KernelStatus:
    report = replace(report, findings=findings, run="4100-a.1")
    timeline = _timeline(bool(report.gpus))
    return KernelStatus(4100, verdict, run=report.run, cell_id="a", age=age, report=report, timeline=timeline)


def _with_workers(*workers: WorkerStatus) -> Report:
    return replace(_HEALTHY, loaders=(replace(_LOADER, rate=0, workers=workers),))


def states() -> list[State]:
    training = _status("training")
    stuck_worker = WorkerStatus(1, 4102, "stuck", 0, 208 * MIB, 1203, 2117)
    stuck = _status("stuck", _with_workers(_WORKERS[0], stuck_worker, *_WORKERS[2:]), _STUCK)
    dead_worker = WorkerStatus(1, 4102, "dead", delivered=1203)
    retrying = _status("retrying", _with_workers(WorkerStatus(0, 4101, "ended"), dead_worker), _REPLACED)
    frozen = _status("frozen", replace(_HEALTHY, state="frozen", progress=None), _FROZEN, age=48)
    died = _status("died", replace(_with_workers(), state="died", progress=None), _CRASHED, age=95)
    earlier = replace(died, run="4000-a.1")
    finished = replace(_with_workers(), state="finished", progress=replace(_PROGRESS, left=None))
    idle = replace(_status("not-guarded", finished, age=140), idle=True)
    fresh = KernelStatus(4100, "not-guarded")
    checkpoint = Checkpoint(at=time.time(), age=64, place="epoch 4, batch 200")
    on_a_gpu = replace(_HEALTHY, gpus=(_GPU,), gpu_note="", checkpoint=checkpoint)
    lost = replace(
        _HEALTHY,
        gpus=(Gpu(0, "GPU-0", "NVIDIA A10G", xids=(79,), lost="GPU is lost"),),
        gpu_note="The NVIDIA driver has not answered for 12 s.",
    )
    shard = replace(_LOADER, workers=_WORKERS[:2])
    ranks = tuple(RankStatus(f"Rank {rank}", 4200 + rank, "running", (shard,), _PROGRESS) for rank in (0, 1))
    others = (replace(stuck, kernel_id="7f3a91c2"), replace(died, kernel_id="c04be715"))
    problem = "This record has format 2, and this nbguard reads up to 1. Upgrade nbguard."
    return [
        State("Training", "about 31 min left", training),
        State("Training on a GPU", "NVIDIA A10G", _status("training", on_a_gpu)),
        State("A GPU that is lost", "GPU is lost", replace(_status("training", lost), timeline=())),
        State("Two ranks", "Rank 1", _status("training", Report(elapsed=_ELAPSED, ranks=ranks))),
        State("Slow", _SLOW.title, _status("slow", _HEALTHY, _SLOW)),
        State("At risk", _MEMORY.title, _status("at-risk", _HEALTHY, _MEMORY)),
        State("Stuck", _STUCK.title, stuck),
        State("Retrying", _REPLACED.title, retrying, output="OSError: [Errno 5] Input/output error"),
        State("Stuck, at the narrowest", _STUCK.title, stuck, width=250),
        State("Inside one long call", "Not reporting", _status("training", _HEALTHY, _LONG_CALL, age=9)),
        State("Frozen", _FROZEN.title, frozen),
        State("Died", _CRASHED.title, died),
        State("Died earlier, in a cell that is gone", "before this one", fresh, death=earlier),
        State("Idle", "No cell is running", idle),
        State("Not guarded, with other kernels", "Other kernels", fresh, others),
        State("An inspection", _STUCK.title, fresh, inspection=Report((_STUCK,), "inspected")),
        State("An inspection of an idle kernel", NOTHING_RUNS, fresh, inspection=Report(where=NOTHING_RUNS)),
        State("Remote", "another machine", KernelStatus(0, "remote")),
        State("Unreadable", problem, KernelStatus(4100, "unreadable", problem=problem)),
        State("No kernel", "Open a notebook", None),
        State("No answer from the server", "about 31 min left", training, answers=False),
    ]
