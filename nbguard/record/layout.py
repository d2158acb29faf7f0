"""The names of the files in a flight record, and of the counters in its ring files.

A ring file starts with 32 integers, its *words*, and the numbers below are indices into them. A *cursor* is
a count of the bytes written to a ring. `docs/formats.md` describes the whole record.
"""

FORMAT = 1

OWNER = "owner.json"  # written once
STATE = "state.json"  # replaced every second or two
PLAIN = "plain.json"  # the evidence of a cell that has no guard
TRAIL = "trail.ring"  # where the cell was at each tick
JOURNAL = "journal.ring"  # the counters, and notes of each run and of the cells' sources
STDERR = "stderr.ring"  # the end of stderr, written by the companion process
GPU = "gpu.ring"  # GPU readings, written by the companion process
FAULTS = "kernel.faults"  # stacks, written by faulthandler
END = "end.json"  # what the companion process saw of the kernel's death
COLLECTED = "exit.json"  # the exit code, from the server that collected it
SEEN = "seen"  # exists once the death has been shown, or is known to have been asked for
MAILBOX = "mailbox"
RANKS = "ranks"  # holds a record for each process that the running cell has started
EXIT = "{pid}.exit"  # in RANKS: a process's exit code, written by its launcher

RING_CAPACITY = 1024 * 1024
TRAIL_CAPACITY = 8 * 1024
GPU_CAPACITY = 256 * 1024
MOST_STATE = 1024 * 1024  # the largest STATE or PLAIN that is written
MOST_SLOTS = 96  # workers' files at a time
LONGEST_CELL = 50_000  # characters of a cell's source that are kept

# The journal's words. Times are Unix milliseconds.
RUN = 0  # counts guards, from 1
RUNNING = 1  # 1 while a guard runs
HEARTBEAT = 2  # when the watchdog last ran
EPOCH = 3  # of the loader that delivered the last batch
BATCH = 4  # of that loader
TOTAL = 5  # that loader's batches in an epoch, or 0 if unknown
WATCHDOG_THREAD = 6  # its native id
STACK_SIGNAL = 7  # the signal that makes the kernel dump its stacks, or 0
INTERRUPTED_AT = 8
LEAVING = 9  # a front end has asked the kernel to shut down
OOM_KILLS = 10  # the system's count of out-of-memory kills when the run began
RECORDING = 11  # while a cell with no guard runs: when it began
PLAIN_AT = 12  # the stderr ring's cursor when that cell began
IN_VS_CODE = 13  # noted because VS Code restarts a kernel with only a SIGTERM

# The stderr ring's words.
BEGUN = 0  # how many guards have begun, as far as the companion knows
ENDED = 1  # how many have ended
BEGIN_AT = 2  # the cursor when the latest guard began
END_AT = 3  # the cursor when the latest guard ended
HEARD_AT = 4  # when the latest text came
BURST_AT = 5  # the cursor where text last began after a pause
PASSED_ON = 6  # how often the companion has said that all text so far has been passed on
COMPANION = 7  # its pid

# The GPU ring's word: when the NVML call in progress began, or 0.
CALL_BEGAN = 0


def run_name(folder: str, run: int) -> str:
    """Return the name by which the routes know a run. Run 0 is any cell that has no guard."""
    return f"{folder}.{run}"
