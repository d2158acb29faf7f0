"""Made-up evidence for each finding. The real diagnoses turn it into the words on the cards."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nbguard.model.agent import Handle
from nbguard.model.builds import Build
from nbguard.model.checkpoint import Checkpoint, LossMismatch
from nbguard.model.children import DeadChild, Script
from nbguard.model.code import Error, Frame, Frames
from nbguard.model.culprit import LOSS_TARGET, Culprit, LastBatch
from nbguard.model.evidence import (
    Blame,
    Distributed,
    Emptiness,
    Ending,
    Evidence,
    Freeze,
    Gauge,
    Holder,
    Host,
    HotLine,
    LostBatch,
    Part,
    Rank,
    Training,
    Wait,
)
from nbguard.model.gpu import Gpu, GpuState, GpuUser, GpuWait
from nbguard.model.process import Death, Process
from nbguard.model.progress import Overrun
from nbguard.model.ranks import Collective, Place
from nbguard.model.report import Report, State
from nbguard.model.samples import BadSample
from nbguard.model.storage import Mount, MountReads, Storage
from nbguard.model.training import BadLoss, Disk, Grower, NonFiniteSamples
from nbguard.model.usage import CpuLoad, CpuTraining, Flood, IdleGpu, Paging, ThreadPool, Usage
from nbguard.model.waits import LastSeen, LockWait, SocketWait, Waits
from tools.gallery.program import (
    DATASET,
    GIB,
    LOADER,
    OTHER_CELL,
    PROGRESS,
    RUN,
    WORKERS,
    blocked_at,
    in_the_dataset,
    line_with,
    with_loader,
    with_worker,
)

Scene = tuple[str, State, Evidence]  # the code that it must give, the state of the cell, and the evidence

GPU = Gpu(0, name="Tesla T4", utilisation=97, memory_used=9 * GIB, memory_total=15 * GIB, temperature=71)
_ON_A_GPU = replace(RUN, gpu=GpuState((GPU,)))
_DRIVE = Mount("/content/drive", "fuse.drive")
_KEPT = Holder("all_labels", 1010, line=line_with("all_labels")[0])


def _raised(kind: str, message: str, words: str, run: Evidence = RUN) -> Evidence:
    """Return the run, ended by an error at the line of its loop that has these words."""
    return replace(run, error=Error(kind, message, line_with(words)))


def _raised_in_a_worker(kind: str, message: str, frames: Frames = ()) -> Evidence:
    error = Error(kind, message, frames, worker=1)
    return replace(with_loader(replace(LOADER, error=error)), error=error)


def _failed_to_start(error: Error, *parts: Part) -> Evidence:
    worker = replace(WORKERS[0], phase="starting", death=Death(1, error=error))
    loader = replace(LOADER, start_method="spawn", epoch=1, batch=0, rate=0, wait_share=0)
    return replace(OTHER_CELL, cell=RUN.cell, loaders=(replace(loader, workers=(worker,), parts=parts),))


def _of_workers() -> Iterator[Scene]:
    unsendable = Error("TypeError", "cannot pickle '_thread.lock' object")
    lost = LostBatch(1, 120, (3840, 3841, 3842, 3843), unsendable, "batch[2]['note']", blocking=True)
    yield "batch-lost", "stopped", with_loader(replace(LOADER, lost=(lost,), wait=Wait(0.3)))

    crash = Death(-11, "SIGSEGV", in_the_dataset("decoder"))
    yield (
        "worker-crashed",
        "failed",
        with_loader(with_worker(replace(WORKERS[1], death=crash, samples=(613,)))),
    )
    killed = replace(WORKERS[1], death=Death(-9, "SIGKILL"), samples=(613,))
    yield "worker-killed", "failed", with_loader(with_worker(killed))

    blocked = blocked_at(in_the_dataset("self.lock"), pid=4202)
    stuck = replace(WORKERS[1], process=blocked, samples=(613,), held_at_fork=("photos.lock",))
    yield "worker-stuck", "running", with_loader(replace(with_worker(stuck), wait=Wait(14, workers=(1,))))

    archive = Handle("dataset.archive", "zip", "photos.zip", "Photos", "ZipFile")
    yield "shared-handle", "finished", with_loader(replace(LOADER, handles=(archive,)))

    in_a_fork = "Cannot re-initialize CUDA in forked subprocess"
    yield "cuda-in-worker", "failed", _raised_in_a_worker("RuntimeError", in_a_fork, in_the_dataset("device"))

    empty = Emptiness(times=40, samples=20, batch_size=32, drop_last=True)
    loader = replace(LOADER, empty=empty, batch=0, total=0, rate=0, wait_share=0, workers=())
    yield "empty-loader", "finished", replace(OTHER_CELL, cell=RUN.cell, loaders=(loader,))


def _of_starting() -> Iterator[Scene]:
    missing = Error("AttributeError", "Can't get attribute 'Photos' on <module '__main__' (built-in)>")
    needs = ("from PIL import Image", "from torch.utils.data import Dataset")
    photos = Part("dataset", "Photos", "class", in_cell=True, source=DATASET, needs=needs)
    yield "cell-definition", "stopped", _failed_to_start(missing, photos)

    too_soon = "An attempt has been made to start a new process before the current process has finished its "
    bootstrapping = Error(
        "RuntimeError", too_soon + "bootstrapping phase.", line_with("in loader", "train.py")
    )
    yield "missing-main-guard", "failed", replace(_failed_to_start(bootstrapping), cell="")

    pickler = Frame("/multiprocessing/reduction.py", 60, "dump")
    error = Error("TypeError", "cannot pickle '_thread.lock' object", (pickler,))
    lock = Part("dataset.lock", "lock", "object", blamed=True)
    loader = replace(LOADER, start_method="spawn", failed_to_start=True, error=error, parts=(lock,))
    loader = replace(loader, epoch=1, batch=0, rate=0, wait_share=0, workers=())
    yield "unpicklable-dataset", "failed", replace(OTHER_CELL, cell=RUN.cell, loaders=(loader,), error=error)


def _of_data() -> Iterator[Scene]:
    run = _raised_in_a_worker("OSError", "image file is truncated", in_the_dataset("Image.open"))
    bad = BadSample("load", samples=(613,), file="photos/cat/0613.jpg", tried=24, loader=1)
    yield "bad-sample", "failed", replace(run, blame=Blame(bad_sample=bad))

    assert_failed = "CUDA error: device-side assert triggered"
    token = Culprit("index", (613,), True, value="5003", part="batch[0]", position=(7,), size=5000)
    token = replace(token, layer="model.word_vectors", highest=5003, loader=1)
    run = _raised("RuntimeError", assert_failed, "criterion", _ON_A_GPU)
    yield "index-out-of-range", "failed", replace(run, blame=Blame(token))
    yield "device-assert", "failed", run

    label = Culprit("label", (613,), True, value="10", part="batch[1]", size=10, from_one=True, loader=1)
    run = _raised("IndexError", "Target 10 is out of bounds.", "criterion")
    yield "label-out-of-range", "failed", replace(run, blame=Blame(label))

    target = Culprit("probability", (613,), True, value="255", part="batch[1]", layer=LOSS_TARGET, loader=1)
    run = _raised("RuntimeError", "all elements of target should be between 0 and 1", "criterion")
    yield "bce-out-of-range", "failed", replace(run, blame=Blame(target))

    run = _raised("RuntimeError", "shape '[32, -1]' is invalid for input of size 1204", "view")
    last = LastBatch(1, 781, 32, tuple(range(24992, 25000)))
    yield "short-last-batch", "failed", replace(run, blame=Blame(last_batch=last))

    sample = NonFiniteSamples((613,), "batch[0]", "NaN", "photos/cat/0613.jpg")
    bad_loss = BadLoss("NaN", 1684, (0.44, 0.42, 0.41), 2.3, line_with("backward")[0], loader=1)
    bad_loss = replace(bad_loss, non_finite=sample, bad_weights=True)
    progress = replace(PROGRESS, loss=None, curve=())
    yield "loss-not-finite", "running", replace(RUN, training=Training(progress, bad_loss=bad_loss))

    mismatch = LossMismatch(1601, "0.4312", "0.4478", retry="--resume-from 3f9a1c")
    checkpoint = Checkpoint(at=1, age=21, mismatch=mismatch)
    yield "resume-differs", "running", replace(RUN, training=Training(PROGRESS, checkpoint=checkpoint))

    site = line_with("in photos", "Cell In[6]")[0]
    overrun = Overrun(site, "Photos", "photos", 25000, 61320, seconds=9, is_indexed=True)
    yield "endless-loop", "running", replace(OTHER_CELL, training=Training(overrun=overrun))


def _of_the_host() -> Iterator[Scene]:
    files = Host((Gauge("descriptors", 1024, 1024, scope="the kernel"),), holders=(_KEPT,))
    run = _raised("RuntimeError", "Too many open files", "in loader")
    yield "too-many-open-files", "failed", replace(run, host=files)

    run = _raised_in_a_worker("RuntimeError", "unable to write to file </torch_42>: No space left on device")
    yield "shared-memory-full", "failed", replace(run, host=Host((Gauge("shm", 2**26, 2**26),)))

    too_small = "[WinError 1455] The paging file is too small for this operation to complete"
    yield "windows-commit-limit", "failed", _raised_in_a_worker("OSError", too_small)

    memory = Host((Gauge("memory", int(12.5 * GIB), 13 * GIB, scope="this machine"),))
    grower = Grower("all_labels", "list", 11 * GIB, 7 * 2**20, line=_KEPT.line)
    run = replace(RUN, host=memory, training=Training(growers=(grower,)))
    yield "out-of-memory", "died", replace(run, ending=Ending(Death(-9, "SIGKILL"), oom_kills=1))

    run = _raised("OSError", "[Errno 28] No space left on device", "torch.save")
    disk = Disk("epoch-2.pt", 0, 20 * GIB, (("epoch-0.pt", 4 * GIB), ("epoch-1.pt", 4 * GIB)), 9 * GIB)
    yield "disk-full", "failed", replace(run, training=Training(PROGRESS, disk=disk))

    gone = "[Errno 107] Transport endpoint is not connected: '/content/drive/MyDrive/photos/0613.jpg'"
    yield "mount-lost", "failed", _raised_in_a_worker("OSError", gone, in_the_dataset("Image.open"))

    paging = Paging(3 * GIB, growth=2**20, faults=900, swap_ins=900, stalled=0.6, seconds=20)
    yield "swapping", "running", replace(RUN, usage=Usage(paging=paging))


def _of_gpus() -> Iterator[Scene]:
    users = (GpuUser(4100, 6 * GIB, ours=True), GpuUser(3307, 9 * GIB, "python", notebook="Untitled2.ipynb"))
    full = replace(GPU, memory_used=15 * GIB, memory_ours=6 * GIB, users=users)
    run = _raised("OutOfMemoryError", "CUDA out of memory. Tried to allocate 392.00 MiB.", "model(")
    yield "gpu-out-of-memory", "failed", replace(run, gpu=GpuState((full,)))

    illegal = "CUDA error: an illegal memory access was encountered"
    yield "cuda-fault", "failed", _raised("RuntimeError", illegal, "backward", _ON_A_GPU)
    no_image = "CUDA error: no kernel image is available for execution on the device"
    yield "gpu-unsupported", "failed", _raised("RuntimeError", no_image, "model(", _ON_A_GPU)
    missing = "libcudnn.so.9: cannot open shared object file: No such file or directory"
    yield "cuda-library-missing", "failed", replace(OTHER_CELL, error=Error("ImportError", missing))

    yield "gpu-hardware", "running", replace(RUN, gpu=GpuState((replace(GPU, xids=(79,)),)))
    hot = replace(GPU, temperature=92, power=41, throttles=("hardware heat",), throttled_for=40)
    yield "gpu-throttled", "running", replace(RUN, gpu=GpuState((hot,)))
    wait = GpuWait(95, 0.4, line_with("loss.item"))
    yield "gpu-stuck", "running", replace(RUN, gpu=GpuState((GPU,), wait=wait))

    on_the_cpu = CpuTraining(430, 1684, "2.6.0", "12.4", cuda_started=True, model="model")
    usage = Usage(idle_gpu=IdleGpu(0, "Tesla T4", 430, 15 * GIB), cpu_training=on_the_cpu)
    yield "gpu-unused", "running", replace(RUN, usage=usage)


def _of_the_kernel() -> Iterator[Scene]:
    run = replace(with_loader(replace(LOADER, num_workers=0, workers=())), training=Training())
    decoding = line_with("in loader") + in_the_dataset("decoder")
    yield "kernel-crashed", "died", replace(run, ending=Ending(Death(-11, "SIGSEGV", decoding)))
    seen = LastSeen(line_with("backward"), 2 * GIB, 0.3)
    yield (
        "kernel-killed",
        "died",
        replace(run, ending=Ending(Death(-9, "SIGKILL"), oom_kills=0, last_seen=seen)),
    )
    yield "kernel-frozen", "frozen", replace(run, kernel=blocked_at(decoding), freeze=Freeze(14))
    twice = "OMP: Error #15: Initializing libiomp5md.dll, but found libiomp5md.dll already initialized."
    yield "duplicate-openmp", "died", replace(OTHER_CELL, ending=Ending(Death(3), (twice,)))


def _of_waits() -> Iterator[Scene]:
    yield "cell-stuck", "running", replace(OTHER_CELL, kernel=blocked_at(line_with("results", "Cell In[6]")))

    lock = LockWait(".cache/torch_extensions/fused/lock", 14, line_with("fused", "Cell In[6]"), age=5400)
    yield "stale-lock", "running", replace(OTHER_CELL, waits=Waits(lock=lock))

    socket = SocketWait("203.0.113.7:443", 75, line_with("urlopen", "Cell In[6]"), received=12 * 2**20)
    yield "network-stalled", "running", replace(OTHER_CELL, elapsed=80, waits=Waits(socket=socket))

    unzip = Script("unzip photos.zip", (Process(4300, still_for=14),), line_with("unzip", "Cell In[6]"))
    unzip = replace(unzip, keyboard=4300, prompt="replace photos/0001.jpg? [y]es, [n]o, [A]ll:", seconds=14)
    yield "child-wants-input", "running", replace(OTHER_CELL, waits=Waits(script=unzip))

    child = DeadChild("python train.py", 4300, Death(-15, "SIGTERM"), line_with("train.py", "Cell In[6]")[0])
    yield "child-died", "finished", replace(OTHER_CELL, dead_children=(child,))


def _rank(number: int, collective: Collective | None = None, error: Error | None = None) -> Rank:
    place = Place("train.py", number, 2, collective)
    loader = replace(LOADER, delivered=782 - number, workers=())
    evidence = Evidence(loaders=(loader,), distributed=Distributed(place), error=error)
    return Rank(4400 + number, evidence, Report(state="failed" if error else "running"))


def _of_ranks() -> Iterator[Scene]:
    waiting = _rank(0, Collective("all_reduce", 14, frames=line_with("all_reduce", "train.py")))
    ended = replace(_rank(1), report=Report(state="finished"), alive=False, age=14)
    yield "rank-stuck", "running", replace(OTHER_CELL, distributed=Distributed(ranks=(waiting, ended)))

    error = Error("KeyError", "'label'", line_with("criterion", "train.py"))
    ranks = (_rank(1, error=error), _rank(0, error=Error("RuntimeError", "Connection closed by peer")))
    yield "rank-crashed", "finished", replace(OTHER_CELL, distributed=Distributed(ranks=ranks))


def _of_slow_runs() -> Iterator[Scene]:
    hot = HotLine(in_the_dataset("Image.open")[0], 0.83, "decode")
    slow = replace(LOADER, wait_share=0.78, hot_lines=(hot,))
    yield "slow-loader", "running", with_loader(slow)

    folder = "/content/drive/MyDrive/photos"
    reads = MountReads(_DRIVE, 30, 0.9, 1, 0.95, 40, f"{folder}/0613.jpg", folder, local_folder="/tmp/data")
    yield "slow-storage", "interrupted", replace(with_loader(slow), storage=Storage(reads))

    build = Build("pip", "torch-scatter", 240, "index", compiler="nvcc", file="scatter_cuda.cu")
    yield "source-build", "running", replace(OTHER_CELL, elapsed=250, build=build)

    load = CpuLoad(
        2, 2, 0.9, native_threads=64, throttled=0.97, seconds=30, pools=(ThreadPool("openmp", 64),)
    )
    yield "cpu-oversubscribed", "running", replace(RUN, usage=Usage(cpu_load=load))
    yield "output-flood", "running", replace(RUN, usage=Usage(Flood("lines", 900, 12, line_with("print"))))


def scenes() -> Iterator[Scene]:
    yield from _of_workers()
    yield from _of_starting()
    yield from _of_data()
    yield from _of_the_host()
    yield from _of_gpus()
    yield from _of_the_kernel()
    yield from _of_waits()
    yield from _of_ranks()
    yield from _of_slow_runs()
