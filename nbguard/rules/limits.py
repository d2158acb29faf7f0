"""The host's limits: too-many-open-files, shared-memory-full, windows-commit-limit and out-of-memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from nbguard.model.evidence import Evidence, Gauge, Holder, Loader, Resource
from nbguard.model.report import Finding, Fix
from nbguard.model.units import counted, duration, size
from nbguard.rules import trends, wording
from nbguard.rules.failures import Failure
from nbguard.rules.sending import could_not_send

CODES: dict[Resource, str] = {
    "descriptors": "too-many-open-files",
    "shm": "shared-memory-full",
    "memory": "out-of-memory",
}
_DESCRIPTORS = re.compile(r"\[Errno 2[34]\]|Too many open files|received 0 items of ancdata")
_SHM = re.compile(
    r"(unable to (write to|resize) file <.?torch_|unable to allocate shared memory)"
    r".*(No space left|\(28\)|\(0\)|\(11\))"
    r"|unable to write to file <.?torch_[^>]*>$|insufficient shared memory \(shm\)"
)
# Windows translates the text, so only the number is dependable.
_COMMIT = re.compile(r"WinError 1455\]|error code: <1455>|\(os error 1455\)|paging file is too small")
_MEMORY = re.compile(
    r"^\w*MemoryError\b(?!.*\b(CUDA|HIP|XPU|MPS)\b)|DefaultCPUAllocator: (can't|not enough)|\[Errno 12\]",
    re.M,
)
_ADDS = re.compile(
    r"(?P<call>.*\.(?:append|extend|add)\()(?P<value>.+)(?P<end>\))|(?P<left>.*?\]\s*=\s*)(?P<right>.+)"
)

Advice = tuple[str, list[str], list[Fix]]  # explanation, evidence, fixes


def _amount(gauge: Gauge, count: float) -> str:
    return f"{count:,.{0 if count >= 10 else 1}f}" if gauge.resource == "descriptors" else size(count)


def _holder_lines(holders: tuple[Holder, ...]) -> list[str]:
    lines = []
    for holder in holders:
        scope = f", in {holder.function}()," if holder.function else ""
        lines.append(f"{holder.path}{scope} keeps {counted(holder.tensors, 'tensor')} that came from workers")
        lines += [f"It grows at {holder.line.quoted}"] if holder.line else []
    return lines


def _copied(holder: Holder) -> str:
    """The user's line, changed to keep a copy."""
    match = _ADDS.fullmatch(holder.line.source.partition("  #")[0].strip()) if holder.line else None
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


def _clone_fix(evidence: Evidence) -> Fix:
    changes = {each.line: new for each in evidence.host.holders if each.line and (new := _copied(each))}
    code, cell = [wording.edit(line, new) for line, new in changes.items()], ""
    if "deepcopy" in "".join(code):
        code.insert(0, "import copy  # deepcopy calls .clone() on each tensor inside")
    elif len(changes) == 1:
        ((line, new),) = changes.items()
        cell = wording.edited_cell(evidence, line.source, new)
    summary = "Keep a copy of what you need from each batch, with .clone(), not the batch itself"
    return Fix(summary, "\n\n".join(code), cell)


def _descriptors(evidence: Evidence, loader: Loader | None) -> Advice:
    host = evidence.host
    gauge = host.gauge("descriptors")
    lines = (
        [f"{gauge.scope.capitalize()} has {gauge.used:,} open, of {gauge.limit:,} allowed"] if gauge else []
    )
    if not host.holders and (host.open_files or loader is None or not loader.num_workers):
        return (
            "A process may keep only so many files open. Something opens files and does not close them.",
            lines + [f"Still open: {path}" for path in host.open_files],
            [Fix("Close each file when you have read it: open it in a `with` statement")],
        )
    return (
        "Each tensor that a worker sends counts as an open file for as long as you keep it, even after "
        ".numpy(). Raising the limit only delays the failure.",
        _holder_lines(host.holders) + lines,
        [_clone_fix(evidence), wording.workers_zero(evidence, loader)],
    )


def _shm(evidence: Evidence, loader: Loader | None) -> Advice:
    gauge, holders = evidence.host.gauge("shm"), evidence.host.holders
    wanted = max(2, -(-gauge.limit * 4 // 2**30)) if gauge else 8
    enlarge = Fix(
        f"Give the container more shared memory when you start it, with `docker run --shm-size={wanted}g`. "
        "On Kubernetes, mount an emptyDir with medium: Memory at /dev/shm"
    )
    return (
        "Workers hand batches over through shared memory (/dev/shm), and several batches wait there at a "
        "time. Docker allows only 64 MB of it unless told otherwise.",
        _holder_lines(holders) + ([f"/dev/shm holds {size(gauge.limit)} in all"] if gauge else []),
        [
            *([_clone_fix(evidence)] if holders else []),
            enlarge,
            wording.with_settings(loader, "Keep fewer batches waiting", prefetch_factor=1),
            wording.smaller_batches(loader),
            *wording.fewer_workers(evidence, loader, "each keeps its own batches there"),
        ],
    )


def _commit(evidence: Evidence, loader: Loader | None) -> Advice:
    holders = evidence.host.holders
    return (
        "Windows sets aside RAM and paging file for everything a process might use. Each worker loads its "
        "own copy of torch, which can take gigabytes of that allowance even when RAM looks free.",
        _holder_lines(holders),
        [
            *([_clone_fix(evidence)] if holders else []),
            *wording.fewer_workers(evidence, loader, "each loads torch again"),
            Fix(
                "Shut down other kernels, or enlarge the paging file (Advanced, Virtual memory)",
                "!SystemPropertiesPerformance",
            ),
        ],
    )


def _memory(evidence: Evidence, loader: Loader | None) -> Advice:
    gauge, holders = evidence.host.gauge("memory"), evidence.host.holders
    lines = _holder_lines(holders)
    if gauge:
        peak = max([gauge.used, *(reading.used for reading in gauge.history)])
        lines.append(f"The most seen in use is {size(peak)}, of {size(gauge.limit)} for {gauge.scope}")
    return (
        "This is the computer's main memory (RAM), not the GPU's.",
        lines,
        [
            Fix(
                "Keep numbers from each step, with loss.item(), not tensors, and load samples when asked for"
            ),
            wording.smaller_batches(loader),
            *wording.fewer_workers(evidence, loader, "each has its own copy of the dataset")[
                : 1 if loader and loader.num_workers > 1 else 0
            ],
        ],
    )


ADVICE: dict[str, tuple[str, Callable[[Evidence, Loader | None], Advice]]] = {
    "too-many-open-files": ("Too many files are open", _descriptors),
    "shared-memory-full": ("Shared memory is full, so the workers cannot hand over their batches", _shm),
    "windows-commit-limit": ("Windows has no more memory to promise (error 1455)", _commit),
    "out-of-memory": ("Memory ran out", _memory),
}


def _code(failure: Failure, evidence: Evidence) -> tuple[str, str]:
    """The limit behind a failure, and the proof if the error's text is not it."""
    death = failure.dead.death if failure.dead else None
    if death and death.signal == "SIGKILL" and evidence.host.oom_kills:
        return "out-of-memory", f"The system killed worker {failure.worker} (SIGKILL) to free memory"
    if death and death.signal == "STATUS_COMMITMENT_LIMIT":
        return "windows-commit-limit", f"Worker {failure.worker} ended with {death.signal}"
    if death and death.signal == "SIGBUS":
        shm = evidence.host.gauge("shm")
        sharing = death.frames and death.frames[-1].within("/torch/storage.py", "/_utils/collate.py")
        if failure.logged:  # torch's own text names this as the likely cause
            return "shared-memory-full", "A worker died of SIGBUS, as it does when it cannot write to it"
        if shm and (shm.used > 0.95 * shm.limit or (sharing and shm.limit < 2**30)):
            return "shared-memory-full", f"Worker {failure.worker} died of SIGBUS while writing to it"
    for code, pattern in (
        ("too-many-open-files", _DESCRIPTORS),
        ("shared-memory-full", _SHM),
        ("windows-commit-limit", _COMMIT),
        ("out-of-memory", _MEMORY),
    ):
        if not failure.printed and pattern.search(failure.text):
            return code, ""
    gauge = evidence.host.gauge("descriptors")
    # At the limit, receiving a tensor can also fail with a bare EOFError or a failed assertion.
    receiving = failure.error and any(
        frame.function == "rebuild_storage_fd" for frame in failure.error.frames
    )
    return ("too-many-open-files" if receiving and gauge and gauge.limit - gauge.used < 4 else ""), ""


def _title(code: str, title: str, evidence: Evidence) -> str:
    holders = evidence.host.holders
    if holders and code != "out-of-memory":
        return f"{title.partition(',')[0]}, because {holders[0].path} keeps the loader's batches"
    return title


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    code, proof = _code(failure, evidence)
    if not code:
        return None
    title, advise = ADVICE[code]
    explanation, lines, fixes = advise(evidence, failure.loader)
    words = wording.headline(failure.error) if failure.error else ""
    # torch's own advice for this error only delays it.
    lines.append(proof or words.partition(". Communication with")[0])
    if failure.lost:
        lines.append(f"{could_not_send(failure.lost)}, so the loop will never get it")
    if failure.dead and failure.loader:
        lines += wording.worker_samples(failure.loader, failure.dead)
    return failure.finding(code, _title(code, title, evidence), explanation, lines, fixes)


def forecast_lines(noun: str, gauge: Gauge, forecast: trends.Forecast) -> tuple[str, str]:
    """A title, and the trend behind it."""
    return (
        f"{noun} will run out in about {counted(forecast.batches_left, 'batch', 'batches')}",
        f"{_amount(gauge, gauge.used)} of {_amount(gauge, gauge.limit)} in use, rising by "
        f"{_amount(gauge, forecast.per_batch)} a batch: about {duration(forecast.seconds_left)} left",
    )


def watch(evidence: Evidence) -> Iterator[Finding]:
    loader = evidence.loaders[0] if evidence.loaders else None
    nouns = {"descriptors": "Open files", "shm": "Shared memory", "memory": "Memory"}
    for gauge in evidence.host.gauges:
        if gauge.resource not in CODES or (forecast := trends.forecast(gauge, loader)) is None:
            continue
        code = CODES[gauge.resource]
        explanation, lines, fixes = ADVICE[code][1](evidence, loader)
        title, trend = forecast_lines(nouns[gauge.resource], gauge, forecast)
        yield Finding(
            code,
            "warning",
            _title(code, title, evidence),
            (trend, *lines),
            tuple(fixes),
            explanation,
            forecast=True,
        )
