"""cpu-oversubscribed: far more threads are busy than there are cores for."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted
from nbguard.model.usage import CpuLoad
from nbguard.patterns.usage import is_oversubscribed

_MATTERS_AFTER_S = 8.0
_SERVICE_THREADS = 2  # of Python's in each process, such as a queue's, which may be busy besides the main one


def _watch(evidence: Evidence) -> Iterator[Finding]:
    load = evidence.usage.cpu_load
    if load is None or load.seconds < _MATTERS_AFTER_S or not is_oversubscribed(load):
        return
    cores = "1 core" if load.cores == 1 else f"{round(load.cores, 2):g} cores"
    if load.throttled:
        cores = f"a CPU quota of {cores}"
    yield Finding(
        "cpu-oversubscribed",
        "note",
        f"{load.threads} busy threads share {cores}",
        tuple(_lines(load)),
        _fixes(load, evidence),
        "Threads beyond the number of cores only take turns, and threads that work together wait for each "
        "other.",
    )


def _lines(load: CpuLoad) -> Iterator[str]:
    if load.throttled:
        yield f"This container or job (its cgroup) was throttled in {load.throttled:.0%} of its time slices"
    yield f"The threads spend {load.waiting:.0%} of their time waiting for a core"
    if load.children:
        children = counted(load.children, "child process", "child processes")
        yield f"{load.child_threads} of them are in {children}"
    large = [f"{pool.library} has {pool.threads}" for pool in load.pools if pool.threads > load.cores]
    if large:
        yield f"Threads in the kernel's pools: {', '.join(large)}"


def _fixes(load: CpuLoad, evidence: Evidence) -> tuple[Fix, ...]:
    """Return a fix for each group of threads that is too large by itself, the largest group first."""
    cores = max(1, int(load.cores))
    groups: list[tuple[int, Fix]] = []
    if load.native_threads > cores:
        groups.append((load.native_threads, _smaller_pools(load, cores)))
    if load.python_threads > cores + _SERVICE_THREADS:
        fewer = Fix(f"Start fewer threads, as in ThreadPoolExecutor(max_workers={cores})")
        groups.append((load.python_threads, fewer))
    if load.child_threads > max(cores, load.children * _SERVICE_THREADS):
        groups.append((load.child_threads, _smaller_pools_in_children(max(1, cores // load.children))))
    if load.children > cores:
        groups.append((load.children, _fewer_processes(evidence, cores)))
    groups.sort(key=lambda group: -group[0])
    return tuple(fix for _, fix in groups) or (Fix("Use fewer threads or workers"),)


def _fewer_processes(evidence: Evidence, cores: int) -> Fix:
    if any(loader.num_workers > cores for loader in evidence.loaders):
        return wording.with_workers(evidence.cell, cores, f"Use {counted(cores, 'worker')}")
    return Fix(f"Run at most {counted(cores, 'process', 'processes')} at a time")


def _smaller_pools(load: CpuLoad, threads: int) -> Fix:
    for_torch = f"torch.set_num_threads({threads})"
    summary = f"Compute with {counted(threads, 'thread')}: call {for_torch} before the loop"
    too_large = [pool.library for pool in load.pools if pool.threads > threads]
    if too_large == ["openmp"]:
        return Fix(summary, f"import torch\n\n{for_torch}")
    for_others = f"threadpoolctl.threadpool_limits({threads})"
    return Fix(
        f"{summary}, and {for_others} for NumPy and other libraries",
        f"import threadpoolctl\nimport torch\n\n{for_torch}\n{for_others}",
    )


def _smaller_pools_in_children(threads: int) -> Fix:
    return Fix(
        f"Give each child process {counted(threads, 'thread')}: before they start, set OMP_NUM_THREADS to "
        f'{threads} and call threadpoolctl.threadpool_limits({threads}, "blas")',
        "import os\n\nimport threadpoolctl\n\n"
        'for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):\n'
        f'    os.environ[variable] = "{threads}"\n'
        f'threadpoolctl.threadpool_limits({threads}, "blas")  # for forked workers',
    )


CPU_OVERSUBSCRIBED = Diagnosis(
    "cpu-oversubscribed",
    priority=382,
    section="Host",
    manual="""A note, on Linux: for 8 s, the kernel and its child processes have had at least three times as
    many busy threads as cores, and at least six more. They spend over half of their time waiting for a core,
    or the cgroup throttles them. In a container, libraries often start a thread for each core of the machine,
    whatever its CPU quota is. Threads that wait only because other programs are busy do not count. Use fewer
    threads or workers.""",
    watch=_watch,
    traits=Trait.SLOW,
)
