"""The machine's limits: too-many-open-files, shared-memory-full, windows-commit-limit and out-of-memory.

A `Holder` is a variable that keeps the tensors which workers sent. Each such tensor takes an open file and
shared memory, so a holder can be the cause of any of these.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from nbguard.diagnoses.core import cell_fixes, dead_scripts, growth, memory_use, wording, worker_groups
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.children import DeadChild
from nbguard.model.code import Error, Frames, own_frame
from nbguard.model.evidence import Evidence, Holder, Host, Loader, Resource
from nbguard.model.process import Death
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted, size
from nbguard.patterns import trends
from nbguard.patterns.errors import says

# Words which show that shared memory is full, and has not failed for some other reason.
_NO_SHM = re.compile(r"No space left|\((28|0|11)\)|unable to write to file <[^>]*>$|insufficient shared")
# Three ways in which a lack of main memory is told: by an exception, by native code, and by the system's log.
_RAISED = re.compile(
    r"^\w*MemoryError\b(?!.*\b(CUDA|HIP|XPU|MPS)\b)|Allocator: (can't|not enough)|Errno 12", re.M
)
_NATIVE = ("std::bad_alloc", "cannot allocate memory for", "memory allocation of … bytes failed")
_BY_THE_SYSTEM = ("Out of memory: Killed process", "oom-kill", "oom_kill", "OOMKilled")
_AMPLE_SHM = 8 * 2**30  # bytes; with so much, the container's setting is not the first suspect

# A line that adds to a container: `kept.append(value)`, or `kept[key] = right`.
_ADDS = re.compile(
    r"(?P<call>.*\.(?:append|extend|add)\()(?P<value>.+)(?P<end>\))|(?P<left>.*?\]\s*=\s*)(?P<right>.+)"
)


@dataclass(frozen=True)
class _Advice:
    """The parts of a finding that are the same whether the limit has been reached, or only soon will be."""

    explanation: str
    lines: list[str]
    fixes: list[Fix]
    cause: str = ""  # the end of the title
    at: Frames = ()  # the user's line that is to blame


def _holder_lines(holders: tuple[Holder, ...]) -> list[str]:
    lines = []
    for holder in holders:
        scope = f", in {holder.function}()," if holder.function else ""
        lines.append(f"{holder.path}{scope} keeps {counted(holder.tensors, 'tensor')} that came from workers")
        if holder.line:
            lines.append(f"It grows at {holder.line.quoted}")
    return lines


def _where_it_grows(holders: tuple[Holder, ...]) -> Frames:
    """Return the line that adds to the first holder, if it is known."""
    return (holders[0].line,) if holders and holders[0].line else ()


def _copied(holder: Holder) -> str:
    """Return the line that adds to the holder, changed to keep a copy.

    Return "" if it has an unknown form.
    """
    if holder.line is None:
        return ""
    match = _ADDS.fullmatch(holder.line.source.partition("  #")[0].strip())
    if match is None:
        return ""
    value = match["value"] or match["right"]
    if ".numpy()" in value:
        value = value.replace(".numpy()", ".clone().numpy()")
    elif holder.item == "tensor" and re.fullmatch(r"[\w.\[\]'\"(), :]+", value) and value[0] not in "([":
        value += ".clone()"
    else:
        value = f"copy.deepcopy({value})"
    return f"{match['call']}{value})" if match["call"] else f"{match['left']}{value}"


def _clone_fix(holders: tuple[Holder, ...], cell: str) -> Fix:
    changes = {}
    for holder in holders:
        new = _copied(holder)
        if holder.line and new:
            changes[holder.line] = new
    code = [wording.edit(line, new) for line, new in changes.items()]
    needs_import = "deepcopy" in "".join(code)
    if needs_import:
        code.insert(0, "import copy  # deepcopy calls .clone() on each tensor inside")
    summary = "Keep a copy of what you need from each batch, with .clone(), not the batch itself"
    fix = Fix(summary, "\n\n".join(code))
    if needs_import or len(changes) != 1:
        return fix
    line, new = changes.popitem()
    return cell_fixes.with_line(fix, cell, line.source, new)


def _descriptors(evidence: Evidence, loader: Loader | None) -> _Advice:
    host = evidence.host
    lines = []
    if gauge := host.gauge("descriptors"):
        lines.append(f"{gauge.scope.capitalize()} has {gauge.used:,} open, of {gauge.limit:,} allowed")
    if not host.holders and (host.open_files or loader is None or not loader.num_workers):
        return _Advice(
            "A process may keep only so many files open. Something opens files and does not close them.",
            lines + [f"Still open: {path}" for path in host.open_files],
            [Fix("Close each file when you have read it: open it in a with statement")],
        )
    return _Advice(
        "Each tensor that a worker sends counts as an open file for as long as you keep it, even after "
        ".numpy(). Raising the limit only delays the failure.",
        _holder_lines(host.holders) + lines,
        [_clone_fix(host.holders, evidence.cell), wording.workers_zero(evidence.cell, loader)],
        at=_where_it_grows(host.holders),
    )


def _fewer_waiting(cell: str, loader: Loader | None) -> list[Fix]:
    """Return the fixes that leave less in shared memory, without those that this loader has used up."""
    if loader and not loader.num_workers:
        return []
    fixes = []
    if not wording.has_setting(loader, "prefetch_factor", 1):
        fixes.append(wording.with_settings(loader, "Keep fewer batches waiting", prefetch_factor=1))
    if not wording.has_setting(loader, "batch_size", 1):
        fixes.append(wording.smaller_batches(loader))
    return fixes + wording.fewer_workers(cell, loader, "each keeps its own batches there")


def _shm(evidence: Evidence, loader: Loader | None) -> _Advice:
    holders = evidence.host.holders
    lines = _holder_lines(holders)
    wanted_gib = 8
    if gauge := evidence.host.gauge("shm"):
        lines.append(f"/dev/shm holds {size(gauge.limit)} in all")
        wanted_gib = max(2, math.ceil(gauge.limit * 4 / 2**30))
    enlarge = Fix(
        "Give the container more shared memory when you start it, "
        f"with docker run --shm-size={wanted_gib}g. "
        "On Kubernetes, mount an emptyDir with medium: Memory at /dev/shm"
    )
    if holders:  # kept batches fill it however few are waiting
        fixes = [_clone_fix(holders, evidence.cell), enlarge, wording.workers_zero(evidence.cell, loader)]
    elif gauge and gauge.limit >= _AMPLE_SHM:
        fixes = [*_fewer_waiting(evidence.cell, loader), enlarge]
    else:
        fixes = [enlarge, *_fewer_waiting(evidence.cell, loader)]
    why = (
        "Workers hand batches over through shared memory (/dev/shm), and several batches wait there at a "
        "time. Docker allows only 64 MB of it unless told otherwise."
    )
    return _Advice(why, lines, fixes, at=_where_it_grows(holders))


def _commit(evidence: Evidence, loader: Loader | None) -> _Advice:
    holders = evidence.host.holders
    fixes = []
    if holders:
        fixes.append(_clone_fix(holders, evidence.cell))
    fixes += wording.fewer_workers(evidence.cell, loader, "each loads torch again")
    summary = "Shut down other kernels, or enlarge the paging file (Advanced, Virtual memory)"
    fixes.append(Fix(summary, "!SystemPropertiesPerformance"))
    why = (
        "Windows sets aside RAM and paging file for everything a process might use. Each worker loads its "
        "own copy of torch, which can take gigabytes of that allowance even when RAM looks free."
    )
    return _Advice(why, _holder_lines(holders), fixes, at=_where_it_grows(holders))


def _memory(evidence: Evidence, loader: Loader | None, error: Error | None = None) -> _Advice:
    frames = error.frames if error else ()
    if not frames and evidence.ending and evidence.ending.last_seen:
        frames = evidence.ending.last_seen.frames
    use = memory_use.describe(evidence, loader, error, frames)
    lines = list(use.lines)
    if not use.cause:
        lines += _holder_lines(evidence.host.holders)
    if gauge := evidence.host.gauge("memory"):
        peak = max([gauge.used, *(reading.used for reading in gauge.history)])
        lines.append(f"The most seen in use is {size(peak)}, of {size(gauge.limit)} for {gauge.scope}")
    why = "This is the computer's main memory (RAM), not the GPU's."
    return _Advice(why, lines, use.fixes, use.cause, at=use.at or frames)


def _memory_of_a_command(child: DeadChild, evidence: Evidence) -> _Advice:
    """Advise on a command, from its own guard's record if it had one. The kernel's variables are not its."""
    rank = dead_scripts.rank_of(child, evidence.distributed.ranks)
    own = rank.evidence if rank else Evidence(host=Host(evidence.host.gauges))
    loader = None
    if own.loaders:
        loader = replace(own.loaders[0], name="", data="", settings=())
    error = child.death.error
    if error is None and rank and rank.last_seen:
        error = Error("", "", rank.last_seen.frames)
    advice = _memory(replace(own, cell=""), loader, error)
    lines = dead_scripts.last_lines(rank)
    printed = [line for line in child.last_words if "Killed" not in line]  # which is the shell's word
    if child.death.error:
        lines += wording.whereabouts(child.death.error.frames)[:1]
        lines.append(f"That ended {child.command}")
    elif printed:
        lines.append(f"The last line that it printed: {printed[-1]}")
    return replace(advice, lines=[*lines, *advice.lines])


def _memory_after(failure: Failure, evidence: Evidence) -> _Advice:
    if failure.child:
        return _memory_of_a_command(failure.child, evidence)
    advice = _memory(evidence, failure.loader, failure.error)
    if failure.error and not evidence.ending and (own := own_frame(failure.error.frames)):
        return replace(advice, lines=[*advice.lines, f"At {own.quoted}"])
    return advice


@dataclass(frozen=True)
class _Limit:
    """One of the machine's limits. It makes the finding when that is reached, and the warning before."""

    code: str
    title: str
    advise: Callable[[Evidence, Loader | None], _Advice]
    resource: Resource | None = None  # which gauge measures it, if any does
    noun: str = ""  # what the warning says will run out

    def _with_cause(self, title: str, holders: tuple[Holder, ...], advice: _Advice) -> str:
        if holders and self.resource != "memory":
            return f"{title.partition(',')[0]}, because {holders[0].path} keeps the loader's batches"
        return title + advice.cause

    def explain(self, failure: Failure, evidence: Evidence, proof: str = "") -> Finding | None:
        """Blame the failure on this limit. `proof` is the line that shows it, if the error's text doesn't."""
        if failure.printed:
            return None
        if self.resource == "memory":
            advice = _memory_after(failure, evidence)
        else:
            advice = self.advise(evidence, failure.loader)
        if not proof and failure.error:
            # torch's advice is cut off, since it only delays the failure.
            proof = wording.headline(failure.error).partition(". Communication with")[0]
        lines = [*advice.lines, proof]
        fixes = advice.fixes
        if failure.lost:
            lines.append(f"{wording.could_not_send(failure.lost)}, so the loop will never get it")
        if failure.member:
            lines += worker_groups.task_lines(failure.member)
            fixes = [
                Fix("Give the pool fewer workers or smaller pieces of work: each worker needs its own memory")
            ]
        if failure.dead and failure.loader:
            lines += wording.worker_samples(failure.loader, failure.dead)
        title = self._with_cause(self.title, evidence.host.holders, advice)
        return failure.finding(self.code, title, advice.explanation, lines, fixes, at=advice.at)

    def watch(self, evidence: Evidence) -> Iterator[Finding]:
        loader = evidence.loaders[0] if evidence.loaders else None
        growers = evidence.training.growers
        early = self.resource == "memory" and any(map(growth.is_unbounded, growers))
        for gauge in evidence.host.gauges:
            if gauge.resource != self.resource:
                continue
            if forecast := trends.forecast(gauge, loader, early):
                advice = self.advise(evidence, loader)
                title, trend = trends.forecast_lines(self.noun, gauge, forecast)
                yield Finding(
                    self.code,
                    "warning",
                    title=self._with_cause(title, evidence.host.holders, advice),
                    evidence=(trend, *advice.lines),
                    fixes=tuple(advice.fixes),
                    explanation=advice.explanation,
                    forecast=True,
                    excerpt=wording.excerpt(advice.at),
                )


_FILES = _Limit("too-many-open-files", "Too many files are open", _descriptors, "descriptors", "Open files")
_SHM_FULL = "Shared memory is full, so the workers cannot hand over their batches"
_SHM = _Limit("shared-memory-full", _SHM_FULL, _shm, "shm", "Shared memory")
_COMMIT = _Limit("windows-commit-limit", "Windows has run out of virtual memory (error 1455)", _commit)
_MEMORY = _Limit("out-of-memory", "Memory ran out", _memory, "memory", "Memory")


def _failed_to_receive(failure: Failure, evidence: Evidence) -> Finding | None:
    """Explain an error in receiving a tensor while almost no file descriptor is free.

    At the limit, that can also fail with a bare EOFError or a failed assertion.
    """
    gauge = evidence.host.gauge("descriptors")
    frames = failure.error.frames if failure.error else ()
    receiving = any(frame.function == "rebuild_storage_fd" for frame in frames)
    if receiving and gauge and gauge.limit - gauge.used < 4:
        return _FILES.explain(failure, evidence)
    return None


def _explain_shm(failure: Failure, evidence: Evidence) -> Finding | None:
    return _SHM.explain(failure, evidence) if _NO_SHM.search(failure.text) else None


def _explain_memory(failure: Failure, evidence: Evidence) -> Finding | None:
    if says(failure.text, _NATIVE):
        proof = "Native code asked for memory and got none" if evidence.ending else ""
        return _MEMORY.explain(failure, evidence, proof)
    told = _RAISED.search(failure.text) or (failure.logged and says(failure.text, _BY_THE_SYSTEM))
    return _MEMORY.explain(failure, evidence) if told else None


def _shm_looks_full(host: Host, death: Death) -> bool:
    """Return whether shared memory is nearly full, or is small and the worker died as it wrote there."""
    shm = host.gauge("shm")
    if shm is None:
        return False
    if shm.used > 0.95 * shm.limit:
        return True
    was_writing = bool(death.frames) and death.frames[-1].within("/torch/storage.py", "/_utils/collate.py")
    return was_writing and shm.limit < 2**30


def _died_of_a_limit(failure: Failure, evidence: Evidence) -> Finding | None:
    """Explain the death of the kernel, a worker or a command, if the way it died points to a limit."""
    ending = evidence.ending
    if ending and ending.death.signal == "SIGKILL" and ending.oom_kills:
        proof = f"The system recorded {counted(ending.oom_kills, 'kill')} for lack of memory"
        return _MEMORY.explain(failure, evidence, proof)
    if ending and ending.death.signal == "STATUS_NO_MEMORY":
        return _MEMORY.explain(failure, evidence, "Native code asked for memory and got none")

    death = failure.death
    if death is None:
        return None
    is_a_loaders_worker = not (failure.child or failure.member)
    if failure.child:
        who = failure.child.command
    elif failure.member:
        who = failure.member.name
    else:
        who = wording.who(failure.worker)
    oom_kills = failure.child.oom_kills if failure.child else evidence.host.oom_kills
    if death.signal == "SIGKILL" and oom_kills:
        victim = who.lower() if is_a_loaders_worker else who
        return _MEMORY.explain(failure, evidence, f"The system killed {victim} (SIGKILL) to free memory")
    if death.signal == "STATUS_COMMITMENT_LIMIT":
        return _COMMIT.explain(failure, evidence, f"{who} ended with {death.signal}")
    if death.signal != "SIGBUS" or not is_a_loaders_worker:
        return None
    # In a log, torch's own text names shared memory as the likely cause.
    if failure.logged or _shm_looks_full(evidence.host, death):
        return _SHM.explain(failure, evidence, f"{who} died of SIGBUS, as it does when it cannot write to it")
    return None


TOO_MANY_OPEN_FILES = Diagnosis(
    "too-many-open-files",
    priority=20,
    section="Host",
    manual="""Each tensor from a worker counts as an open file while you keep it, even after `.numpy()`.
    The finding names the variable. Keep `tensor.clone()`. Raising the limit only delays the failure.""",
    phrases=("Too many open files", "[Errno 23]", "[Errno 24]", "received 0 items of ancdata"),
    explain=_FILES.explain,
    infer=_failed_to_receive,
    watch=_FILES.watch,
    traits=Trait.RECOVERABLE | Trait.HELD,
    lapsed="Open files rose for a while, and did not run out",
)


SHARED_MEMORY_FULL = Diagnosis(
    "shared-memory-full",
    priority=30,
    section="Host",
    manual="""Batches wait in `/dev/shm`, and Docker allows 64 MB of it. Use `--shm-size`, less prefetch
    or fewer workers.""",
    phrases=(
        "unable to write to file <…torch_",
        "unable to resize file <…torch_",
        "unable to allocate shared memory",
        "insufficient shared memory (shm)",
    ),
    explain=_explain_shm,
    infer=_died_of_a_limit,
    watch=_SHM.watch,
    traits=Trait.RECOVERABLE | Trait.SHORTAGE | Trait.HELD,
    lapsed="Shared memory rose for a while, and did not run out",
)


WINDOWS_COMMIT_LIMIT = Diagnosis(
    "windows-commit-limit",
    priority=40,
    section="Host",
    manual="""Windows error 1455. Each worker loads torch again, and Windows sets memory aside for all of
    it. Use fewer workers, or enlarge the paging file.""",
    # Windows translates the text, so only the number is dependable.
    phrases=("WinError 1455]", "error code: <1455>", "os error 1455", "paging file is too small"),
    explain=_COMMIT.explain,
    infer=_died_of_a_limit,
    traits=Trait.RECOVERABLE | Trait.SHORTAGE | Trait.HELD,
)


OUT_OF_MEMORY = Diagnosis(
    "out-of-memory",
    priority=50,
    section="Host",
    manual="""Main memory ran out, against the cgroup's limit or the machine's. A kill counts only if the
    system's own counter of such kills rose. The warning names the variable that grows and the line that adds
    to it. For a list, a sum of losses or a metric that is never reset, it comes a minute ahead.
    Otherwise the finding says who held the memory: the workers, a Trainer's gathered logits, one huge array
    or other programs. For a script it has the last line that was seen.""",
    phrases=("MemoryError", "DefaultCPUAllocator:", "[Errno 12]", *_NATIVE, *_BY_THE_SYSTEM),
    explain=_explain_memory,
    infer=_died_of_a_limit,
    watch=_MEMORY.watch,
    traits=Trait.RECOVERABLE | Trait.SHORTAGE | Trait.TAINTS | Trait.HELD,
)
