"""The files of one kernel's record, and the words of its rings. `docs/formats.md` has the whole."""

FORMAT = 1

OWNER = "owner.json"  # written once
STATE = "state.json"  # replaced every second or two
PLAIN = "plain.json"  # the evidence of a cell that has no guard
TRAIL = "trail.ring"  # where the cell was at each tick
JOURNAL = "journal.ring"  # the counters, and notes of each run and of the cells' sources
STDERR = "stderr.ring"  # the companion's
GPU = "gpu.ring"  # the companion's too
FAULTS = "kernel.faults"  # faulthandler's
END = "end.json"  # the companion's account of the kernel's death
COLLECTED = "exit.json"  # the exit code, from the server that collected it
SEEN = "seen"  # exists once the death has been shown, or is known to have been asked for
MAILBOX = "mailbox"
RANKS = "ranks"  # holds a record for each process that the running cell has started
EXIT = "{pid}.exit"  # in that folder: how the process ended, by its launcher's account

RING_CAPACITY = 1024 * 1024
TRAIL_CAPACITY = 8 * 1024
GPU_CAPACITY = 256 * 1024
MOST_STATE = 1024 * 1024
MOST_SLOTS = 96  # at a time

# The journal's words. Times are Unix milliseconds.
RUN = 0  # counts guards, from 1
RUNNING = 1
HEARTBEAT = 2
EPOCH = 3
BATCH = 4
TOTAL = 5  # of the loader that delivered last; TOTAL is 0 when unknown
WATCHDOG_THREAD = 6
STACK_SIGNAL = 7
INTERRUPTED_AT = 8
LEAVING = 9  # a front end has asked the kernel to shut down
OOM_KILLS = 10  # the system's count when the run began
RECORDING = 11  # while a cell with no guard runs: when it began
PLAIN_AT = 12  # the stderr ring's cursor at that time
IN_VS_CODE = 13  # whose Restart is a plain SIGTERM

# The stderr ring's words.
BEGUN = 0
ENDED = 1  # how many guards have begun and ended, as the companion has heard
BEGIN_AT = 2
END_AT = 3  # the ring's cursor at the latest of each
HEARD_AT = 4  # when the latest text came
BURST_AT = 5  # the cursor where text last began after a pause
PASSED_ON = 6  # how often the companion has said that all text so far has been passed on
COMPANION = 7  # its pid

# The GPU ring's word: when the NVML call in progress began, or 0.
CALL_BEGAN = 0


def run_name(folder: str, run: int) -> str:
    """Run 0 is any cell that has no guard."""
    return f"{folder}.{run}"
