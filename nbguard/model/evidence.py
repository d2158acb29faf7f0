"""What is known of a run at one moment. The observers fill in `Evidence`, and the diagnoses read it.

Durations are seconds on the guard's clock, which leaves out time spent suspended, at `input()` or in a
debugger. Sizes are bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from nbguard.model.agent import Handle, Phase
from nbguard.model.builds import Build
from nbguard.model.checkpoint import Checkpoint
from nbguard.model.children import DeadChild
from nbguard.model.code import Error, Frame, Frames
from nbguard.model.culprit import Culprit, LastBatch
from nbguard.model.gpu import GpuState
from nbguard.model.process import Death, Process
from nbguard.model.progress import Overrun, Progress
from nbguard.model.ranks import Place, Remote
from nbguard.model.report import Report
from nbguard.model.samples import BadSample
from nbguard.model.storage import Storage
from nbguard.model.training import BadLoss, Disk, Grower
from nbguard.model.usage import Usage
from nbguard.model.waits import LastSeen, Waits

Resource = Literal["descriptors", "shm", "memory", "gpu"]
Work = Literal["", "sampler", "collate", "download", "decode", "sleep"]


@dataclass(frozen=True)
class Worker:
    """One of a DataLoader's worker processes."""

    id: int
    process: Process
    phase: Phase = "unknown"
    delivered: int | None = None  # how many batches it has sent
    samples: tuple[int, ...] = ()  # the one that it is loading, else all of its batch
    inner_sample: int | None = None  # that one sample's index below any Subset
    held_at_fork: tuple[str, ...] = ()  # locks that were already taken when it began
    ended: bool = False
    death: Death | None = None  # it ended before torch asked it to
    task_for: float = 0  # seconds since it last began or sent a batch


@dataclass(frozen=True)
class LostBatch:
    """A batch that a worker loaded and could not send.

    `worker` and `batch` are None where only stacks or a log tell of it.
    """

    worker: int | None
    batch: int | None  # from 0, within its epoch
    samples: tuple[int, ...] = ()
    error: Error | None = None
    part: str = ""  # where in the batch the unsendable value is
    blocking: bool = False  # the loop is waiting for it, and nothing else can end that wait


@dataclass(frozen=True)
class Wait:
    """A thread is inside a loader, waiting for its next batch."""

    seconds: float
    usual: float = 0  # the longest earlier wait for this loader
    frames: Frames = ()
    by_cell: bool = True  # the cell's own thread waits, and not a background thread
    workers: tuple[int, ...] = ()  # those that could end the wait, the likeliest first
    samples: tuple[int, ...] = ()  # the samples being loaded, for a loader with no workers


@dataclass(frozen=True)
class Part:
    """Something inside a loader that a spawned worker cannot receive."""

    path: str
    name: str
    kind: Literal["class", "function", "lambda", "object"]
    in_cell: bool = False  # it is defined in a notebook cell
    blamed: bool = False  # the error names it
    source: str = ""
    needs: tuple[str, ...] = ()  # the imports and constants that `source` uses


@dataclass(frozen=True)
class Emptiness:
    """The loader's latest epoch had no batch."""

    times: int  # how many epochs in a row were empty
    used_up: bool = False  # it is one iterator, asked again after its end
    samples: int | None = None  # how many the sampler has, where that is safe to ask
    batch_size: int | None = None
    drop_last: bool = False
    spinning_for: float = 0  # how long it has been asked again and again, while no loader gave anything


@dataclass(frozen=True)
class HotLine:
    """A line where a slow loader spends its time."""

    frame: Frame
    share: float  # of the stacks that were sampled while the loader was slow
    work: Work = ""  # what most of those stacks were doing, if they show it


@dataclass(frozen=True)
class Loader:
    """A DataLoader that the run has iterated."""

    STORED_AS: ClassVar = {"own_epoch": "trainers_epoch"}

    key: int  # identifies it within the run
    dataset: str  # the name of the dataset's class, below any Subset; empty if it is not known
    name: str = ""  # an expression that gives the loader in a cell, if there is one
    data: str = ""  # an expression that gives its dataset in a cell, if there is one
    settings: tuple[str, ...] = ()  # the keyword arguments that make it again, if it can be replaced
    iterable: bool = False
    num_workers: int = 0
    start_method: str = ""
    own_timeout: float = 0  # the DataLoader's `timeout` argument
    has_init_fn: bool = False
    spare: bool = False  # a progress bar has started it, and nothing uses it
    made_earlier: bool = False  # its iterator, or the generator around that, is older than the guard
    site: Frame | None = None  # the line that iterates it
    epoch: int = 0
    batch: int = 0
    total: int | None = None  # batches in an epoch
    delivered: int = 0  # batches in all epochs of this run
    rate: float = 0  # batches a second
    wait_share: float = 0  # the share of `active_for` that the loop spent waiting for a batch
    active_for: float = 0
    # The part of `active_for` spent in its longest wait, and in waits that a recovery ended.
    stalled_for: float = 0
    starts: int = 0  # how many times its workers have been started
    starting_for: float = 0  # the part of the waiting in which workers were being started or ended
    idle_for: float = 0  # the part of the waiting in which no worker had anything to load
    remade: bool = False  # the loop makes a new DataLoader for each epoch
    wait: Wait | None = None
    workers: tuple[Worker, ...] = ()
    lost: tuple[LostBatch, ...] = ()
    handles: tuple[Handle, ...] = ()
    error: Error | None = None  # what iterating it raised
    failed_to_start: bool = False
    parts: tuple[Part, ...] = ()
    shipped: tuple[Part, ...] = ()  # definitions that were sent to the workers by value
    sends_cuda: bool = False  # its workers send GPU tensors
    cuda_lines: Frames = ()  # where the dataset uses the GPU
    empty: Emptiness | None = None
    hot_lines: tuple[HotLine, ...] = ()
    own_epoch: int | None = None  # as the user's loop or the Trainer counts it. `epoch` counts passes


@dataclass(frozen=True)
class Reading:
    """How much of a resource was in use at one time, and how many batches had come by then."""

    at: float
    batches: int
    used: int


@dataclass(frozen=True)
class Gauge:
    """The use of one limited resource, now and earlier in the run."""

    resource: Resource
    used: int
    limit: int
    history: tuple[Reading, ...] = ()
    scope: str = ""  # whose limit it is, such as "worker 1" or "this container"
    ours: bool = True  # the growth is in this kernel's processes
    at: float = 0  # when `used` was read


@dataclass(frozen=True)
class Holder:
    """A variable that keeps tensors which workers sent."""

    path: str
    tensors: int
    item: Literal["tensor", "array", "nested"] = "tensor"
    function: str = ""  # set for a local variable
    line: Frame | None = None  # the line that adds to it


@dataclass(frozen=True)
class MemoryShares:
    """Who held the memory at one moment. A page that processes share is counted once."""

    used: int  # by all programs under the same limit
    own: int  # by this process
    children: int = 0  # by its workers and ranks together, beyond what they share with it
    workers: int = 0  # how many of those are a loader's workers
    processes: int = 0  # how many there are in all


@dataclass(frozen=True)
class Host:
    """The machine's limited resources, and what is using them up."""

    gauges: tuple[Gauge, ...] = ()
    oom_kills: int = 0  # processes killed for lack of memory since the run began
    holders: tuple[Holder, ...] = ()
    open_files: tuple[str, ...] = ()  # examples, when ordinary files fill the descriptor table
    held: int = 0  # bytes of memory that this process holds, with its workers and ranks
    shares: MemoryShares | None = None  # at the fullest of the last few readings

    def gauge(self, resource: Resource) -> Gauge | None:
        """Return the fullest gauge of that resource."""
        matching = [gauge for gauge in self.gauges if gauge.resource == resource]
        return max(matching, key=lambda gauge: gauge.used / gauge.limit, default=None)


@dataclass(frozen=True)
class Ending:
    """How the kernel itself died."""

    death: Death
    last_words: tuple[str, ...] = ()  # the end of stderr, if it was written just before
    oom_kills: int | None = None  # kills for lack of memory during the run; None if they are not counted
    silent_for: float = 0  # between the watchdog's last tick and the death
    frozen_at: Frames = ()  # where it was in that time
    guarded: bool = True  # a cell was running, and had a record
    last_seen: LastSeen | None = None
    warnings: tuple[str, ...] = ()  # the titles of the alarms that stood at the time


@dataclass(frozen=True)
class Freeze:
    """The watchdog is not ticking. The kernel's own readings are in `Evidence.kernel`."""

    seconds: float


@dataclass(frozen=True)
class Rank:
    """A rank or a training script that this process has started.

    It has a guard of its own, and all that is known of it comes from that guard's record.
    """

    pid: int
    evidence: Evidence
    report: Report
    at: float = 0  # Unix time of its last sign of life
    alive: bool = True
    death: Death | None = None  # it is gone, and its guard did not see it go
    began: float = 0  # Unix time
    age: float = 0  # seconds since `at`
    exit_code: int | None = None  # known only if torchrun has called it a failure
    last_seen: LastSeen | None = None  # where it was just before its death
    remote: Remote | None = None  # set if it is known from the job's store instead. It then has no pid

    @property
    def place(self) -> Place:
        return self.evidence.distributed.place or Place()

    @property
    def name(self) -> str:
        if self.remote:
            return f"Rank {self.place.rank} ({self.remote.host})"
        if self.place.rank is not None:
            return f"Rank {self.place.rank}"
        return self.place.program or f"Process {self.pid}"


@dataclass(frozen=True)
class Limits:
    """How long a wait may last before it is reported."""

    timeout: float | None = None  # the user's --timeout
    usual_block: float = 0  # the longest time for which the cell was blocked earlier, and then went on
    glimpse: float = 0  # set when all that is known comes from one look from outside, of this many seconds


@dataclass(frozen=True)
class Distributed:
    """The processes that train together, where there are several."""

    place: Place | None = None  # this process's own place among them
    ranks: tuple[Rank, ...] = ()  # those that this process has started
    awaits_children_for: float = 0  # for this long, the kernel has done nothing but wait for them
    remote: tuple[Rank, ...] = ()  # the other ranks of this process's job, from the job's store


@dataclass(frozen=True)
class Stderr:
    """What was written to the kernel's stderr, which its child processes share."""

    printed: tuple[Error, ...] = ()  # tracebacks
    last_words: tuple[str, ...] = ()  # the last lines
    noise: int = 0  # how many of the messages were harmless


@dataclass(frozen=True)
class Blame:
    """The data that caused the cell's error. It is searched for once the error has happened."""

    culprit: Culprit | None = None
    last_batch: LastBatch | None = None
    bad_sample: BadSample | None = None
    outdated: tuple[str, ...] = ()  # expressions for the objects whose class has since been defined again


@dataclass(frozen=True)
class Training:
    """What the training loop computes, keeps and saves."""

    progress: Progress | None = None
    overrun: Overrun | None = None
    bad_loss: BadLoss | None = None
    growers: tuple[Grower, ...] = ()
    checkpoint: Checkpoint | None = None
    disk: Disk | None = None


@dataclass(frozen=True)
class Evidence:
    """All that the observers have found. A function that reads one part takes that part alone."""

    STORED_INLINE: ClassVar = ("limits", "stderr", "waits", "distributed", "training", "blame")

    # The run
    cell: str = ""  # its source, as the user wrote it; empty in a script
    block_options: tuple[str, ...] = ()  # the names of those that `nbguard.guard()` blocks have set
    elapsed: float = 0
    interrupted_ago: float | None = None  # since the last interrupt of this run
    limits: Limits = Limits()

    # What it does
    kernel: Process = Process(0)
    loaders: tuple[Loader, ...] = ()
    delivered: int = 0  # batches from those loaders, and from any that are no longer listed
    shipped: tuple[Part, ...] = ()  # definitions that were sent by value to the workers of pools
    waits: Waits = Waits()
    distributed: Distributed = Distributed()
    training: Training = Training()
    build: Build | None = None

    # The machine
    cores: int = 1
    host: Host = Host()
    gpu: GpuState = GpuState()
    storage: Storage = Storage()
    usage: Usage = Usage()

    # What has gone wrong
    error: Error | None = None  # what ended the cell
    blame: Blame = Blame()
    thread_errors: tuple[Error, ...] = ()  # what ended the kernel's other threads
    dead_children: tuple[DeadChild, ...] = ()
    stderr: Stderr = Stderr()
    logged: tuple[Error, ...] = ()  # the errors in a pasted log, beyond its loader's failures
    ending: Ending | None = None
    freeze: Freeze | None = None
