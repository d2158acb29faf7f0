"""Say who holds the main memory that is running out, and give the fixes for that holder."""

from __future__ import annotations

import re
from dataclasses import dataclass

from nbguard.diagnoses.core import gathered_outputs, growth, wording
from nbguard.model.code import Error, Frames, own_frame
from nbguard.model.evidence import Evidence, Host, Loader, MemoryShares
from nbguard.model.report import Fix
from nbguard.model.units import counted, size

# These three are shares of a whole.
_MOST = 0.5
_LITTLE = 0.2
_FULL = 0.6  # of the limit. A reading below this was taken before the trouble, and does not show its cause
# The size of a request that was refused, in torch's words and in numpy's.
_REQUEST = re.compile(r"(?:tried|Unable) to allocate (\d+(?:\.\d*)?) (bytes|[KMGTPE]iB)")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")

_HOLD_LESS = Fix(
    "Hold less at once: read the data in pieces, use a smaller dtype, and delete old data with del"
)
_NUMBERS = Fix("Keep numbers from each step, with loss.item(), not tensors, and load samples when asked for")
_SMALLER_WORKERS = Fix(
    "Keep less in each worker: do not cache samples in the dataset, and keep long lists as numpy arrays, "
    "which forked workers can share"
)
_FEWER_PROCESSES = Fix(
    "Start fewer processes, or give each a smaller piece of work: each needs its own memory"
)
_CLOSE_OTHERS = Fix(
    "Shut down the kernels and programs that you do not need, from the list of running kernels"
)


@dataclass(frozen=True)
class Use:
    """What the memory is used for."""

    cause: str  # the end of the title, or "" if no cause stands out
    lines: list[str]
    fixes: list[Fix]
    at: Frames = ()  # the line that adds to a variable which keeps growing


def describe(evidence: Evidence, loader: Loader | None, error: Error | None, frames: Frames) -> Use:
    """Return the best account that the evidence gives. `frames` are where the process was at the end."""
    if use := _one_request(error, evidence.host):
        return use
    if growers := evidence.training.growers:
        lines = [line for grower in growers for line in growth.lines(grower)]
        fixes = list(dict.fromkeys(map(growth.fix, growers)))
        at = (growers[0].line,) if growers[0].line else ()
        return Use(f", because {growers[0].path} keeps growing", lines, fixes, at)
    if gathered_outputs.were_being_joined(frames):
        cause = " while the Trainer gathered the model's outputs"
        return Use(cause, [gathered_outputs.LINE], [gathered_outputs.KEEP_LESS])
    shares = _telling_shares(evidence.host)
    if shares is None:
        return Use("", [], _general_fixes(evidence.cell, loader, workers_matter=True))
    return _by_shares(shares, evidence.cell, loader)


def _one_request(error: Error | None, host: Host) -> Use | None:
    """Tell of a request that is larger than all of the memory, which no saving elsewhere can help."""
    request = _REQUEST.search(error.message) if error else None
    gauge = host.gauge("memory")
    if error is None or request is None or gauge is None:
        return None
    wanted = float(request[1]) * 1024 ** _UNITS.index(request[2])
    if wanted <= gauge.limit:
        return None
    fix = Fix(
        f"Check the shapes{wording.at_place(own_frame(error.frames))}: a wrong size, or a broadcast such as "
        "[N, 1] with [N], makes a huge result. If they are right, compute it in pieces"
    )
    return Use(f", because one array needs {size(wanted)}", [], [fix])


def _telling_shares(host: Host) -> MemoryShares | None:
    """Return who held the memory, unless that was read while there was still plenty."""
    gauge = host.gauge("memory")
    if host.shares and gauge and host.shares.used >= _FULL * gauge.limit:
        return host.shares
    return None


def _by_shares(shares: MemoryShares, cell: str, loader: Loader | None) -> Use:
    ours = shares.own + shares.children
    others = max(0, shares.used - ours)
    only_workers = shares.workers == shares.processes
    if only_workers:
        children = counted(shares.processes, "worker")
    else:
        children = counted(shares.processes, "child process", "child processes")
    lines = [f"The main process held {size(shares.own)}"]
    if shares.processes:
        each = size(shares.children / shares.processes)
        lines.append(f"Its {children} held {size(shares.children)} more, about {each} each")
    if others > _LITTLE * shares.used:
        lines.append(f"Other programs and shared memory held {size(others)}")

    if shares.children > _MOST * ours:
        cause = f", with {size(shares.children)} in {children}"
        fixes = _smaller_workers(cell, loader) if only_workers else [_FEWER_PROCESSES]
    else:
        cause = ""
        fixes = _general_fixes(cell, loader, workers_matter=shares.children > _LITTLE * ours)
    if others > _MOST * shares.used:
        return Use("", lines, [_CLOSE_OTHERS, *fixes])
    return Use(cause, lines, fixes)


def _smaller_workers(cell: str, loader: Loader | None) -> list[Fix]:
    fewer = wording.fewer_workers(cell, loader, "each needs its own memory")
    return [*fewer[:-1], _SMALLER_WORKERS, *fewer[-1:]]


def _general_fixes(cell: str, loader: Loader | None, workers_matter: bool) -> list[Fix]:
    """Return the fixes for when no holder stands out."""
    if loader is None:
        return [_HOLD_LESS]
    is_first_step = loader.epoch == 1 and loader.batch <= 1
    fixes = [_HOLD_LESS if is_first_step else _NUMBERS]
    if not wording.has_setting(loader, "batch_size", 1):
        fixes.append(wording.smaller_batches(loader))
    if workers_matter and loader.num_workers > 1:
        halve, _ = wording.fewer_workers(cell, loader, "each has its own copy of the dataset")
        fixes.append(halve)
    return fixes
