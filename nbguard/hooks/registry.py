"""The list of all hooks. `python dev.py docs` makes the manual's table from it.

A hook that is on while nbguard is only loaded may note what passes. It changes no argument, task or result.
"""

from __future__ import annotations

from typing import Any

from nbguard.hooks.faults import CrashLog, NoCrashLog, StackSignal
from nbguard.hooks.forks import AtFork
from nbguard.hooks.hook import Hook, When
from nbguard.hooks.objects import Attribute, Code, DictItem, ListItem, Mark, Settings, ShellEvent
from nbguard.hooks.pending import PendingCall
from nbguard.hooks.process import (
    AtChildExit,
    AtExit,
    AuditHook,
    CollectionPutOff,
    ConsoleStream,
    NoCollection,
    Redirect,
    RedirectForGood,
    SearchPath,
    SignalHandler,
    Variable,
)
from nbguard.hooks.signals import BlockedSignal, DefaultAction, WakeupDescriptor
from nbguard.hooks.tracing import LineTracers
from nbguard.hooks.wrapping import Wrap

_LOADERS = "torch.utils.data.dataloader"
_WITH_WORKERS = f"{_LOADERS}:_MultiProcessingDataLoaderIter"
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_STATEFUL_WITH_WORKERS = f"{_STATEFUL}:_StatefulMultiProcessingDataLoaderIter"
_C10D = "torch.distributed.distributed_c10d"


def _of_a_process(method: str) -> list[str]:
    return [f"{package}.process:BaseProcess.{method}" for package in ("multiprocessing", "multiprocess")]


def all_hooks() -> list[Hook[Any]]:
    """Return every hook that this module declares, in order."""
    return [value for value in globals().values() if isinstance(value, Hook)]


# While nbguard is loaded

MAGICS = DictItem("IPython's magics", When.LOADED, "adds `%%guarded_train` and `%nbguard`")
CONFIGURABLES = ListItem("IPython's configurables", When.LOADED, "lets `%config NbGuard` work")
INPUT_TRANSFORMER = ListItem(
    "IPython's input transformers", When.LOADED, "turns the line `%%guarded_train` into a call"
)
AST_TRANSFORMER = ListItem(
    "IPython's AST transformers",
    When.LOADED,
    "rewrites the loops of a cell that keeps checkpoints, so that they report their turns. "
    "It also notes a `%%time` that will not pass an error on",
)
CELL_EVENTS = ShellEvent("IPython's events", When.LOADED, "notes when a cell begins and ends")
IOPUB_SEND = Attribute(
    "`_really_send` of ipykernel's IOPub thread", When.LOADED, "finds room for the card among the outputs"
)
FORK_WAITS_FOR_WATCHDOG = AtFork(
    "`os.fork`, in the parent", When.LOADED, "waits for the watchdog, so that no child inherits its locks"
)
FORK_FORGETS_PARENT = AtFork(
    "`os.fork`, in the child", When.LOADED, "removes the parent's guard and its hooks from the child"
)
REMOVE_RECORD = AtExit("`atexit`", When.LOADED, "deletes the flight record after a clean exit")
AWAIT_ALERTS = AtExit(
    "`atexit`, once an address for alerts is in use",
    When.LOADED,
    "waits up to 3 s for the last alert to leave",
)
CRASH_LOG = CrashLog(
    "`faulthandler`, unless you have turned it on", When.LOADED, "writes the stack of a crash to the record"
)
STACK_SIGNAL = StackSignal(
    "the signal SIGRTMIN+6, or SIGINFO on macOS", When.LOADED, "writes the stacks of a frozen kernel"
)

# While any cell runs

STDERR = Redirect("descriptor 2", When.ANY_CELL, "keeps what native code and workers print")
WINDOWS_CONSOLE = ConsoleStream(
    "`sys.__stderr__`, on a Windows console", When.ANY_CELL, "keeps it working while descriptor 2 is a pipe"
)
INTERRUPT = SignalHandler(
    "the handler of SIGINT",
    When.ANY_CELL,
    "delays an interrupt that comes during nbguard's own work. With no guard, it is on only for that work",
)
COLLECTION_PUT_OFF = CollectionPutOff(
    "the garbage collector's first threshold, on Python 3.11",
    When.ANY_CELL,
    "is raised for the moments in which the watchdog reads stacks, since a collection then can crash Python",
)
THREAD_ERRORS = Wrap(["threading:excepthook"], When.ANY_CELL, "notes the error that ended a thread")
PROCESS_START = Wrap(
    _of_a_process("start"), When.ANY_CELL, "gives an agent to each pool worker and `Process`"
)
PROCESS_TERMINATE = Wrap(_of_a_process("terminate"), When.ANY_CELL, "notes that it was ended on purpose")
PROCESS_KILL = Wrap(_of_a_process("kill"), When.ANY_CELL, "notes that it was killed on purpose")
PROCESS_AGENT = Attribute(
    "`run` or `_name` of a `Process`, while it starts", When.ANY_CELL, "starts the agent in the child"
)

# While a guard runs

LOADER_ITER = Wrap(
    [f"{_LOADERS}:DataLoader.__iter__", f"{_STATEFUL}:StatefulDataLoader.__iter__"],
    When.GUARDED,
    "applies `--workers`",
)
FASTAI_ITERATORS = Wrap(["fastai.data.load:_loaders"], When.GUARDED, "applies `--workers 0`")
LOADER_SETTINGS = Settings(
    "a loader's `num_workers` and what depends on it", When.GUARDED, "applies `--workers`"
)
ITERATOR_INIT = Wrap(
    [
        f"{_LOADERS}:_SingleProcessDataLoaderIter.__init__",
        f"{_STATEFUL}:_StatefulSingleProcessDataLoaderIter.__init__",
    ],
    When.GUARDED,
    "notes the start of an epoch",
)
ITERATOR_INIT_WORKERS = Wrap(
    [f"{_WITH_WORKERS}.__init__", f"{_STATEFUL_WITH_WORKERS}.__init__"],
    When.GUARDED,
    "notes the start of an epoch, and gives each worker an agent",
)
ITERATOR_RESET = Wrap(
    [f"{_WITH_WORKERS}._reset", f"{_STATEFUL_WITH_WORKERS}._reset"],
    When.GUARDED,
    "notes the next epoch of persistent workers, and replaces those that an interrupt has ended",
)
ITERATOR_NEXT = Wrap(
    [f"{_LOADERS}:_BaseDataLoaderIter.__next__"], When.GUARDED, "counts and times batches", is_bare=True
)
ITERATOR_NEXT_INDEX = Wrap(
    [f"{_LOADERS}:_BaseDataLoaderIter._next_index"],
    When.GUARDED,
    "notes the samples of each batch",
    is_bare=True,
)
ITERATOR_GET_DATA = Wrap([f"{_WITH_WORKERS}._get_data"], When.GUARDED, "replaces workers, for `--recover`")
ITERATOR_PUT_INDEX = Wrap(
    [f"{_WITH_WORKERS}._try_put_index"], When.GUARDED, "orders fewer batches, for `--recover`"
)
ITERATOR_SHUTDOWN = Wrap(
    [f"{_WITH_WORKERS}._shutdown_workers", f"{_STATEFUL_WITH_WORKERS}._shutdown_workers"],
    When.GUARDED,
    "notes that workers are ended on purpose",
)
ITERATOR_NOTES = Mark(
    "attributes of a loader's iterator that begin with `_nbguard`",
    When.GUARDED,
    "keep what is known of its workers and batches. They stay on the iterator",
)
WORKER_PIDS = Wrap(
    ["torch.utils.data._utils.signal_handling:_set_worker_pids"],
    When.GUARDED,
    "with `--recover`, keeps torch from raising when a worker dies",
)
SEND_DEFINITIONS = Attribute(
    "`ForkingPickler.reducer_override`",
    When.GUARDED,
    "sends what a cell defines, while a spawned worker starts. It stays on after the cell, for as long as "
    "a spawned pool runs that a guard has seen",
)
POOL_SUBMIT = Wrap(
    [
        "multiprocessing.pool:Pool.apply_async",
        "multiprocessing.pool:Pool._map_async",
        "multiprocessing.pool:Pool.imap",
        "multiprocessing.pool:Pool.imap_unordered",
        "concurrent.futures.process:ProcessPoolExecutor.submit",
    ],
    When.GUARDED,
    "copies a function's globals at its first task in such a pool. It is on in that pool's later cells too",
)
BACKWARD = Wrap(["torch.autograd:backward"], When.GUARDED, "reads each loss, and counts steps")
OPTIMIZER_STEP = Wrap(
    # torch calls this empty method after each step. A hook of torch's own kind would make
    # `torch.compile` compile the step again in every guarded cell.
    ["torch.optim.optimizer:Optimizer._optimizer_step_code"],
    When.GUARDED,
    "counts steps, and now and then reads where your loops are",
    is_bare=True,
)
READ_LOOPS = PendingCall(
    "Python's pending calls",
    When.GUARDED,
    "reads where your loops are, about once a second, after 2 s with no batch and no step",
)
SCALE_LOSS = Wrap(
    # The second is its home before torch 2.3.
    ["torch.amp.grad_scaler:GradScaler.scale", "torch.cuda.amp.grad_scaler:GradScaler.scale"],
    When.GUARDED,
    "reads a loss before it is scaled",
)
TORCH_SAVE = Wrap(
    ["torch.serialization:_open_zipfile_writer"], When.GUARDED, "notes where `torch.save` writes"
)
COMMAND_START = Wrap(
    ["subprocess:Popen.__init__", "pexpect.pty_spawn:spawn._spawn"], When.GUARDED, "notes each command"
)
COMMAND_CHECK = Wrap(
    ["subprocess:Popen.wait", "subprocess:Popen.poll", "pexpect.pty_spawn:spawn.isalive"],
    When.GUARDED,
    "notes how a command ended",
)
OS_SYSTEM = Wrap(["os:system"], When.GUARDED, "notes how a command ended")
OS_KILL = Wrap(["os:kill"], When.GUARDED, "notes a signal that the cell has sent")
OS_KILLPG = Wrap(["os:killpg"], When.GUARDED, "notes a signal that the cell has sent")
RECORD_VARIABLE = Variable("NBGUARD_RECORD", When.GUARDED, "leads a script or a rank to the kernel's record")
PYTHON_PATH = SearchPath(
    "PYTHONPATH", When.GUARDED, "adds a `sitecustomize`, which waits for a child to import torch"
)
IOPUB_SCHEDULE = Attribute(
    "`schedule` of ipykernel's IOPub thread", When.GUARDED, "finds the line that floods the page with output"
)
OPENMP_VARIABLE = Variable(
    "KMP_DUPLICATE_LIB_OK", When.GUARDED, "keeps the import of threadpoolctl from setting it for good"
)
STOP_SIGNAL = SignalHandler(
    "the handler of SIGRTMIN+7, or of SIGURG on macOS", When.GUARDED, "raises `TrainingStopped`"
)
NEXT_TURN = LineTracers(
    "`sys.settrace`, for one step after a limit is reached", When.GUARDED, "finds the end of that step"
)
FRAME_TIMER = Mark(
    "`f_trace_lines` of a frame that waits", When.GUARDED, "tells one call from the next, to time it"
)

# While a guard keeps checkpoints

FUNCTION_CODE = Code(
    "`__code__` of your functions that train", When.CHECKPOINTING, "makes their loops report their turns"
)
LIGHTNING_FIT = Wrap(
    ["lightning.pytorch.trainer.trainer:Trainer.fit", "pytorch_lightning.trainer.trainer:Trainer.fit"],
    When.CHECKPOINTING,
    "saves and resumes through Lightning's own checkpoints",
)
TRANSFORMERS_TRAIN = Wrap(
    ["transformers.trainer:Trainer.train"],
    When.CHECKPOINTING,
    "saves and resumes through the Trainer's own checkpoints",
)
TRAINER_CALLBACK = ListItem("a trainer's callbacks", When.CHECKPOINTING, "saves when a checkpoint is due")
TRAINER_SETTINGS = Settings(
    "a Hugging Face Trainer's output folder, counters and arguments",
    When.CHECKPOINTING,
    "keep nbguard's checkpoints apart from yours, and off the Hub",
)
NO_COLLECTION = NoCollection(
    "the garbage collector", When.CHECKPOINTING, "is paused while a checkpoint is taken, to halve the time"
)
TERMINATION = SignalHandler(
    "the handler of SIGTERM, only under SLURM",
    When.CHECKPOINTING,
    "takes a checkpoint, and passes the signal on",
)
SIGNAL_WAKEUP = WakeupDescriptor(
    "`signal.set_wakeup_fd`, only under SLURM and if it is free",
    When.CHECKPOINTING,
    "notices SIGTERM during a native call",
)
FORK_HOLDS_TERMINATION = AtFork(
    "`os.fork`, only under SLURM", When.CHECKPOINTING, "gives the child the former handler of SIGTERM"
)
TERMINATION_BLOCKED = BlockedSignal(
    "the signal mask, during such a fork", When.CHECKPOINTING, "keeps an early SIGTERM for the child"
)
WORKER_DEATHS = SignalHandler(
    "the handler of SIGCHLD, after such a SIGTERM",
    When.CHECKPOINTING,
    "keeps the death of workers from cutting the checkpoint short",
)
TERMINATION_DEFAULT = DefaultAction(
    "the action of SIGTERM, after that checkpoint", When.CHECKPOINTING, "lets the signal end the process"
)

# In a child

CHILD_STDERR = RedirectForGood(
    "descriptor 2 of a fork server's worker", When.IN_A_CHILD, "leads it to the kernel's"
)
WORKER_STDERR = Mark(
    "`sys.stderr` of a loader's worker", When.IN_A_CHILD, "sends each traceback to the kernel in one piece"
)
CHILD_CRASH_LOG = CrashLog(
    "`faulthandler`, unless you have turned it on", When.IN_A_CHILD, "writes the stack of a crash"
)
WORKER_NO_CRASH_LOG = NoCrashLog(
    "`faulthandler` of a loader's worker, except on Windows",
    When.IN_A_CHILD,
    "is turned off, since torch replaces its handlers there. Then it is turned on as above",
)
CHILD_STACK_SIGNAL = StackSignal(
    "the signal SIGRTMIN+6, or SIGINFO on macOS", When.IN_A_CHILD, "writes the stacks of a frozen worker"
)
CHILD_ERROR = Wrap(["sys:excepthook"], When.IN_A_CHILD, "notes the error that ends the process")
CHILD_BOOTSTRAP = Wrap(_of_a_process("_bootstrap"), When.IN_A_CHILD, "starts a spawned process's agent")
WORKER_QUEUES = Mark(
    "the methods of a worker's own queues", When.IN_A_CHILD, "note each task, and each result that is sent"
)
WORKER_PICKLER = Wrap(
    ["multiprocessing.queues:_ForkingPickler"], When.IN_A_CHILD, "notes a batch that cannot be pickled"
)
WORKER_CREATE_FETCHER = Wrap(
    [f"{_LOADERS}:_DatasetKind.create_fetcher"], When.IN_A_CHILD, "finds a worker's fetcher"
)
WORKER_FETCHER = Mark(
    "`dataset` and `fetch` of that fetcher",
    When.IN_A_CHILD,
    "note the sample that is loading, and the open files that it uses",
)
WORKER_EXCEPTION = Wrap(
    ["torch._utils:ExceptionWrapper.__init__"], When.IN_A_CHILD, "finds the sample that raised an error"
)
WORKER_EXCEPTION_NOTE = Mark(
    "an attribute of that `ExceptionWrapper`", When.IN_A_CHILD, "carries what was found to the kernel"
)
TASK_ITEMS = Mark(
    "the chunk of items in a task of a pool's `map`, or of joblib",
    When.IN_A_CHILD,
    "is read through an iterator that notes each item, only while the kernel runs a guard",
)
WORKER_GLOBALS = Mark(
    "`__main__` of a spawned worker", When.IN_A_CHILD, "is given the cell's definitions and their globals"
)
RETURN_DEFINITIONS = Attribute(
    "`ForkingPickler.reducer_override`, once a definition has arrived",
    When.IN_A_CHILD,
    "sends results back as instances of the kernel's own classes",
)
FIRST_LOADER = Wrap(
    [f"{_LOADERS}:DataLoader.__iter__"], When.IN_A_CHILD, "starts a guard in a script, once it trains"
)
FIRST_PROCESS_GROUP = Wrap(
    # `init_process_group` is imported by name everywhere, so these are what it calls.
    [f"{_C10D}:rendezvous", f"{_C10D}:_new_process_group_helper"],
    When.IN_A_CHILD,
    "starts a guard in a rank",
)
RANK_FAILURE = Wrap(
    ["torch.distributed.elastic.multiprocessing.errors:ProcessFailure.__post_init__"],
    When.IN_A_CHILD,
    "notes which rank torchrun saw end first",
)
CHILD_EXIT = Wrap(["sys:exit"], When.IN_A_CHILD, "notes the error that a rank exits for")
CHILD_AT_EXIT = AtExit("`atexit`", When.IN_A_CHILD, "ends a script's guard")
FORKED_CHILD_AT_EXIT = AtChildExit("multiprocessing's finalizers", When.IN_A_CHILD, "end a rank's guard")
TORCHRUN_VARIABLE = Variable(
    "NBGUARD_TORCHRUN", When.IN_A_CHILD, "is set by `nbguard torchrun`, so that each rank starts a guard"
)
STORE_AT_EXIT = AtExit("`atexit` of a rank", When.IN_A_CHILD, "ends the threads that use the job's store")

# In the runner

RUNNER_SIGNALS = SignalHandler(
    "the handlers of SIGINT, SIGTERM and SIGHUP", When.IN_THE_RUNNER, "end the kernel before the command ends"
)

# In a search

SEARCH_DESCRIPTORS = RedirectForGood(
    "every descriptor", When.IN_A_SEARCH, "is replaced, so that no file or connection of yours is disturbed"
)
SEARCH_STATE = Mark(
    "`sys.stdout`, `sys.stderr` and torch's worker info",
    When.IN_A_SEARCH,
    "make it silent, and make it look like a worker",
)
SEARCH_AUDIT = AuditHook(
    "audit hooks", When.IN_A_SEARCH, "note the files that a sample opens, and refuse local connections"
)
SEARCH_INTERRUPT = SignalHandler("the handler of SIGINT", When.IN_A_SEARCH, "leaves it to the kernel to end")
SEARCH_NO_CRASH_LOG = NoCrashLog("`faulthandler`", When.IN_A_SEARCH, "is turned off")
