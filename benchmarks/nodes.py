"""Many ranks on one real TCPStore: its load, rank 0's cost, the time to a verdict, and a healthy job's step.

The store has a process of its own. Another plays all ranks but 0, with the calls and the bytes that a real rank
sends. This process is rank 0, with the real link and the real diagnoses.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import re
import resource
import statistics
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch.distributed as dist

from benchmarks.figures import show
from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.core.status import rank_statuses
from nbguard.model.evidence import Distributed, Evidence
from nbguard.model.ranks import Collective, Place
from nbguard.nodes import status
from nbguard.nodes.connection import Connection
from nbguard.nodes.job import Job
from nbguard.nodes.link import Link
from nbguard.nodes.roster import pulse
from nbguard.nodes.status import Call, Line, Status
from nbguard.views.redact import redact
from tests.nodes import Cluster, free_port

ADDRESS = "127.0.0.1"
CONNECTIONS = 8  # the ranks share these, since torch asks the name server about each new one
HEALTHY_S = 6
LIFE = "0-0000000a"
LINE = Line("train.py", 41, "fit", "loss.backward()")
STEPS = """
import contextlib, time, torch, nbguard, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(4)]))
loader = torch.utils.data.DataLoader(torch.ones(400, 128, 256), None)
for turn in range(17):
    guarded = turn % 4 in (1, 2)
    with nbguard.guard() if guarded else contextlib.nullcontext():
        dist.barrier()
        began = time.perf_counter()
        for batch in loader:
            model(batch).sum().backward()
        if turn:
            print("guarded" if guarded else "plain", 1e3 * (time.perf_counter() - began) / len(loader), flush=True)
dist.destroy_process_group()
"""


def serve(port: int, ready) -> None:
    store = dist.TCPStore(ADDRESS, port, is_master=True, wait_for_workers=False)
    ready.set()
    while store:
        time.sleep(60)


def play(job: Job, ready, fault_at) -> None:
    """Write each rank's status once a second. After the fault the last is blocked, and the others wait."""
    connections = [Connection(job.store_host, job.store_port) for _ in range(CONNECTIONS)]
    stores = {rank: connections[rank % CONNECTIONS].store for rank in range(1, job.world)}
    pulses = dict.fromkeys(stores, "")
    for rank, store in stores.items():
        store.delete_key(job.pulse_key(rank))
    for count in range(1, 1000):
        began = time.monotonic()
        for rank, store in stores.items():
            state = Status(rank, f"node-{rank // 8}", epoch=1, batch=count, total=1000, line=LINE)
            waited = time.monotonic() - fault_at.value
            if fault_at.value and rank == job.world - 1:
                state = replace(state, blocked=True, still_for=waited)
            elif fault_at.value:
                state = replace(state, call=Call("all_reduce", waited, group="0"))
            store.set(job.status_key(rank, LIFE), status.dumps(state, str))
            latest = pulse(LIFE, count, 0)
            store.compare_set(job.pulse_key(rank), pulses[rank], latest)
            pulses[rank] = latest
        ready.set()
        time.sleep(max(0.0, began + 1 - time.monotonic()))


def assess(link: Link, waited: float) -> bool:
    """Do the part of an assessment that grows with the job, and return whether it gave an alarm."""
    link.note_stall(waited)
    call = Collective("all_reduce", waited, group="0") if waited else None
    place = Place(rank=0, world=link.job.world, collective=call)
    distributed = Distributed(place, remote=link.roster.ranks(time.monotonic()))
    rank_statuses(distributed)
    return any(finding.alarm for finding in diagnose(Evidence(distributed=distributed)))


def cpu_of(process: psutil.Process) -> float:
    """Return the seconds of CPU of all its threads. The scheduler's count is finer than the clock ticks."""
    files = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def simulate(world: int) -> None:
    fork = multiprocessing.get_context("fork")
    job = Job(0, world, store_host=ADDRESS, store_port=free_port())
    fault_at = fork.Value("d", 0, lock=False)
    with contextlib.ExitStack() as undo:
        children = []
        for target, first, rest in ((serve, job.store_port, ()), (play, job, (fault_at,))):
            ready = fork.Event()
            child = fork.Process(target=target, args=(first, ready, *rest))
            child.start()
            undo.callback(child.join)
            undo.callback(child.kill)
            assert ready.wait(120)
            children.append(psutil.Process(child.pid))
        link = Link(job, reads=True)
        undo.callback(link.end)
        link.note_stall(3)  # so that every rank has been read once, as it has in a long run
        while len(link.roster.ranks(0)) < world - 1:
            time.sleep(0.5)
        assess(link, 0)
        time.sleep(1)

        store_before = cpu_of(children[0])
        own_before = time.process_time()
        for _ in range(HEALTHY_S // 2):
            assert not assess(link, 0)
            time.sleep(2)
        store_share = (cpu_of(children[0]) - store_before) / HEALTHY_S
        own_share = (time.process_time() - own_before) / HEALTHY_S

        fault_at.value = time.monotonic()
        while not assess(link, waited := time.monotonic() - fault_at.value):
            assert waited < 60
            time.sleep(0.2)
        verdict_s = time.monotonic() - fault_at.value
    show(f"{world:,} ranks: the store's CPU", [100 * store_share], "% of a core")
    show("  for each rank", [1e6 * store_share / world], "µs a second")
    show("  rank 0's reading, while it trains", [100 * own_share], "% of a core")
    show("  from a blocked rank to its name", [verdict_s], "s")


def one_status() -> None:
    state = Status(1, "node-0", epoch=1, batch=5, total=1000, line=LINE)
    times = []
    for _ in range(50):
        began = time.perf_counter()
        data = status.dumps(state, redact)
        times.append(1e3 * (time.perf_counter() - began))
    show(f"making one redacted status of {len(data)} bytes", times, "ms")


def healthy_step(folder: Path) -> None:
    with contextlib.closing(Cluster(folder)) as cluster:
        (folder / "job.py").write_text(STEPS)
        first, _ = cluster.both("", how="block")
        first.process.wait(600)
        plain = [float(each) for each in re.findall(r"^plain (\S+)", first.log, re.MULTILINE)]
        guarded = [float(each) for each in re.findall(r"^guarded (\S+)", first.log, re.MULTILINE)]
    ratios = [one / other for one, other in zip(guarded, plain, strict=True)]
    show(f"a DDP step of {statistics.median(plain):.1f} ms on two nodes, guarded / plain", ratios, "x")


def run(folder: Path) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))
    for world in (10, 100, 1000):
        simulate(world)
    one_status()
    healthy_step(folder)
