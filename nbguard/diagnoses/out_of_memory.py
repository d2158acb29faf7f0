"""out-of-memory: the computer's main memory has run out, or soon will."""

from __future__ import annotations

import re
from dataclasses import replace

from nbguard.diagnoses.core import (
    dead_scripts,
    kept_batches,
    memory_use,
    wording,
)
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.diagnoses.core.limits import Advice, Limit, victim
from nbguard.model.children import DeadChild
from nbguard.model.code import Error, own_frame
from nbguard.model.evidence import Evidence, Host, Loader
from nbguard.model.report import Finding
from nbguard.model.traits import Trait
from nbguard.model.units import counted, size
from nbguard.patterns.errors import says

# Three ways in which a lack of main memory is told: by an exception, by native code, and by the system's log.
_RAISED = re.compile(
    r"^\w*MemoryError\b(?!.*\b(CUDA|HIP|XPU|MPS)\b)|Allocator: (can't|not enough)|Errno 12", re.M
)
_NATIVE = ("std::bad_alloc", "cannot allocate memory for", "memory allocation of … bytes failed")
_BY_THE_SYSTEM = ("Out of memory: Killed process", "oom-kill", "oom_kill", "OOMKilled")


def _memory(evidence: Evidence, loader: Loader | None, error: Error | None = None) -> Advice:
    frames = error.frames if error else ()
    if not frames and evidence.ending and evidence.ending.last_seen:
        frames = evidence.ending.last_seen.frames
    use = memory_use.describe(evidence, loader, error, frames)
    lines = list(use.lines)
    if not use.cause:
        lines += kept_batches.lines(evidence.host.holders)
    if gauge := evidence.host.gauge("memory"):
        peak = max([gauge.used, *(reading.used for reading in gauge.history)])
        lines.append(f"The most seen in use is {size(peak)}, of {size(gauge.limit)} for {gauge.scope}")
    why = "This is the computer's main memory (RAM), not the GPU's."
    return Advice(why, lines, use.fixes, use.cause, at=use.at or frames)


def _memory_of_a_command(child: DeadChild, evidence: Evidence) -> Advice:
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


def _memory_after(failure: Failure, evidence: Evidence) -> Advice:
    if failure.child:
        return _memory_of_a_command(failure.child, evidence)
    advice = _memory(evidence, failure.loader, failure.error)
    if failure.error and not evidence.ending and (own := own_frame(failure.error.frames)):
        return replace(advice, lines=[*advice.lines, f"At {own.quoted}"])
    return advice


_MEMORY = Limit("out-of-memory", "Memory ran out", _memory, "memory", "Memory")


def _ran_out(failure: Failure, evidence: Evidence, proof: str = "") -> Finding | None:
    return _MEMORY.explain(failure, evidence, proof, _memory_after(failure, evidence))


def _explain_memory(failure: Failure, evidence: Evidence) -> Finding | None:
    if says(failure.text, _NATIVE):
        proof = "Native code asked for memory and got none" if evidence.ending else ""
        return _ran_out(failure, evidence, proof)
    told = _RAISED.search(failure.text) or (failure.logged and says(failure.text, _BY_THE_SYSTEM))
    return _ran_out(failure, evidence) if told else None


def _died_of_it(failure: Failure, evidence: Evidence) -> Finding | None:
    """Explain the death of the kernel, a worker or a command, if the way it died points to memory."""
    ending = evidence.ending
    if ending and ending.death.signal == "SIGKILL" and ending.oom_kills:
        proof = f"The system recorded {counted(ending.oom_kills, 'kill')} for lack of memory"
        return _ran_out(failure, evidence, proof)
    if ending and ending.death.signal == "STATUS_NO_MEMORY":
        return _ran_out(failure, evidence, "Native code asked for memory and got none")

    death = failure.death
    if death is None:
        return None
    oom_kills = failure.child.oom_kills if failure.child else evidence.host.oom_kills
    if death.signal != "SIGKILL" or not oom_kills:
        return None
    who = victim(failure)
    if not (failure.child or failure.member):
        who = who.lower()
    return _ran_out(failure, evidence, f"The system killed {who} (SIGKILL) to free memory")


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
    infer=_died_of_it,
    watch=_MEMORY.watch,
    traits=Trait.RECOVERABLE | Trait.SHORTAGE | Trait.TAINTS | Trait.HELD,
)
