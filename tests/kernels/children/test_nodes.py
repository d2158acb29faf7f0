"""Jobs on two torchrun nodes, which know of each other only through their store."""

import contextlib
import re
import socket

import pytest

from tests.kernel import eventually
from tests.nodes import Cluster

pytestmark = [pytest.mark.linux, pytest.mark.slow]
HOST = socket.gethostname()


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as started:
        yield started


def alarms(log):
    return re.findall(r"(?:WARNING|ERROR) \[([a-z-]+)\]", log)


def verdict(cluster, node, words):
    """Return the log once it has the words. With -s, print how long that took."""
    log = node.wait_for(words)
    print(f"Named after {cluster.since_the_fault():.1f} s")
    return log


def in_a_cell(kernel, cluster, number, act, flags=""):
    words = " ".join([*cluster.options(number), "job.py", act])
    command = (
        f"cd {cluster.folder} && GLOO_SOCKET_IFNAME=lo {{sys.executable}} -m torch.distributed.run {words}"
    )
    return kernel.start(f"%%guarded_train {flags}\n!{command}")


def test_a_cell_names_the_rank_whose_dataset_is_stuck_on_the_other_node(start_kernel, cluster):
    kernel = start_kernel()
    kernel.ok("import sys")
    other = cluster.start(1, "dataset")

    cell = in_a_cell(kernel, cluster, 0, "dataset").wait_for_alarm()

    print(f"Named after {cluster.since_the_fault():.1f} s", cell.text)
    assert cell.alarms == {"rank-stuck"}
    assert cell.finding["title"].startswith(f"Rank 1 ({HOST}) never came to the all_reduce of backward()")
    assert re.search(r"is blocked, at \S*job.py, line \d+, in __getitem__: threading.Event", cell.text)
    assert cell.finding["excerpt"]["lines"] == ["threading.Event().wait()"]
    assert [(rank["name"], rank["pid"] > 0) for rank in cell.report["ranks"]] == [
        ("Rank 0", True),
        (f"Rank 1 ({HOST})", False),
    ]
    assert other.process.poll() is None


def test_a_rank_that_holds_the_gil_and_then_saves_is_healthy(cluster):
    nodes = cluster.both("lookalikes", how="block")

    assert [node.finish() for node in nodes] == [0, 0]
    for node in nodes:
        assert [line for line in node.log.splitlines() if "nbguard: the run finished" not in line] == [
            "trained"
        ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("act", "how", "code", "words"),
    [
        ("dataset", "block", "rank-stuck", [f"Rank 1 ({HOST}) never came", "in __getitem__"]),
        ("worker", "launcher", "worker-stuck", [f"Rank 1 ({HOST}): Worker 0", "where rank 0 waited"]),
        ("uneven", "launcher", "rank-stuck", ["is in barrier", "rank 0 has had 30", "has had 29"]),
        ("mismatch", "block", "rank-stuck", ["all_reduce with shape [3]", "broadcast with shape [5]"]),
        ("killed", "block", "rank-crashed", [f"Rank 1 ({HOST}) died"]),
        ("raises", "launcher", "rank-crashed", [f"Rank 1 ({HOST}) failed with ZeroDivisionError"]),
    ],
)
def test_rank_0_gives_one_finding(cluster, act, how, code, words):
    first, _ = cluster.both(act, how=how)

    log = verdict(cluster, first, f"[{code}]")

    assert alarms(log) == [code]
    assert [each for each in words if each not in log] == []
    assert "[rank0]: [rank0]" not in log


@pytest.mark.long
def test_torchrun_does_not_end_rank_0_before_it_has_named_a_killed_rank(cluster):
    first, _ = cluster.both("killed", ranks=2)

    log = verdict(cluster, first, "[rank-crashed]")

    assert re.search(rf"Ranks? (2, )?3 \({HOST}\) died", log)


@pytest.mark.long
def test_a_frozen_node(cluster):
    first, second = cluster.both("waits", how="block", ranks=2)
    cluster.when_ready()

    second.freeze()
    (cluster.folder / "fault").touch()

    log = verdict(cluster, first, "[rank-stuck]")
    assert alarms(log) == ["rank-stuck"]
    assert f"Ranks 2, 3 ({HOST}) stopped answering, and ranks 0, 1 waited" in log


@pytest.mark.long
@pytest.mark.parametrize("end", ["kill", "suspend"])
def test_a_rank_says_that_it_reports_alone_without_its_store(cluster, end):
    nodes = cluster.both("waits")
    cluster.when_ready()

    getattr(nodes[0].launcher(), end)()

    assert "this rank reports alone" in nodes[1].wait_for("has stopped answering")
    assert alarms(nodes[1].log) == []
    assert nodes[1].log.count("[c10d]") <= 2


@pytest.mark.long
def test_the_ranks_see_each_other_after_an_elastic_restart(cluster):
    rendezvous = ["--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{cluster.port}", "--rdzv_id=job"]
    nodes = []
    for number in (0, 1):  # torchrun knows a node by its address and pid, and the pids may be the same
        own = [f"--local_addr=127.0.0.{number + 1}", f"--rdzv_conf=is_host={1 - number}"]
        nodes.append(
            cluster.start(number, "restart", options=["--nnodes=2", "--max_restarts=2", *rendezvous, *own])
        )

    with contextlib.suppress(AssertionError):  # the checks below say more
        eventually(lambda: any("never came" in node.log for node in nodes), limit=120)

    logs = "".join(node.log for node in nodes)
    print(logs)
    assert alarms(logs).count("rank-stuck") == 1
    assert f"Rank 1 ({HOST}) is blocked" in logs


@pytest.mark.long
def test_a_rank_that_evaluates_alone_for_a_minute_gets_only_a_note(cluster):
    nodes = cluster.both("slow")

    assert [node.finish() for node in nodes] == [0, 0]
    assert alarms(nodes[0].log + nodes[1].log) == []
    assert f"Rank 1 ({HOST}) is still running, at" in nodes[0].log


@pytest.mark.long
def test_a_rank_with_no_guard_is_not_accused(cluster):
    nodes = cluster.start(0, "lookalikes"), cluster.start(1, "lookalikes", how="not")

    assert [node.finish() for node in nodes] == [0, 0]
    assert alarms(nodes[0].log) == []


@pytest.mark.long
def test_a_cell_that_runs_the_second_node_ends_only_its_own_rank(start_kernel, cluster):
    kernel = start_kernel()
    kernel.ok("import sys")
    cluster.start(0, "uneven")

    cell = in_a_cell(kernel, cluster, 1, "uneven", "--timeout 12").wait()

    assert (cell.error[:15], cell.alarms) == ("TrainingStopped", {"rank-stuck"})
    assert f"rank 0 ({HOST.lower()}) waited" in cell.finding["title"]


@pytest.mark.long
def test_a_store_that_rank_0_runs_ends_quietly(cluster):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(cluster.port), "WORLD_SIZE": "2"}
    nodes = [cluster.python(rank, "job.py", "healthy", "block", RANK=str(rank), **job) for rank in (0, 1)]

    assert [node.finish() for node in nodes] == [0, 0]
    for node in nodes:
        assert [line for line in node.log.splitlines() if "nbguard: the run finished" not in line] == [
            "trained"
        ]


@pytest.mark.long
def test_with_a_file_store_rank_0_says_that_each_reports_alone(cluster):
    nodes = cluster.both("file")

    assert [node.finish() for node in nodes] == [0, 0]
    assert "This job has a FileStore" in nodes[0].log
    assert nodes[1].log == "trained\n"


HUNG_STORE = """
import os, signal, sys, threading, time, torch.distributed as dist
from nbguard.nodes import job, link, pings
from nbguard.nodes.connection import Connection

port = int(sys.argv[1])
server = os.fork()
if not server:
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    signal.pause()
dist.TCPStore("127.0.0.1", port)
place = job.Job(0, 2, store_host="127.0.0.1", store_port=port, store_outlives_ranks=True)
calls = {
    "constructor": lambda c: Connection("127.0.0.1", port),
    "compare_set": lambda c: c.store.compare_set("k", "", "v"),
    "check": lambda c: c.store.check(["k"]),
    "multi_get": lambda c: c.store.multi_get(["k"]),
    "set": lambda c: [c.store.set("big", bytes(8_000_000)) for _ in range(4)],
    "send": lambda c: pings.send(c, "q"),
    "is_answered": lambda c: pings.is_answered(c, "q"),
    "queue_pop": lambda c: c.store.queue_pop("q"),
}
for name, call in calls.items():
    thread = threading.Thread(target=call, args=(Connection("127.0.0.1", port),))
    os.kill(server, signal.SIGSTOP), os.waitpid(server, os.WUNTRACED)
    thread.start(), time.sleep(0.3)  # this thread would never wake if the call held the GIL
    print(name, thread.is_alive(), flush=True)
    os.kill(server, signal.SIGCONT), thread.join()

linked = link.Link(place, reads=True)
while not (linked._answerer and linked._answerer.number):
    time.sleep(0.1)
os.kill(server, signal.SIGSTOP)
while not linked.is_lost():
    time.sleep(0.5)

class WakesTheStoreDuringShutdown:
    def __del__(self, kill=os.kill, sleep=time.sleep, server=server):
        kill(server, 9), sleep(1)
sys.last_of_all = WakesTheStoreDuringShutdown()
"""


@pytest.mark.long
def test_a_hung_store_holds_neither_the_gil_nor_the_exit(cluster):
    node = cluster.python(0, "-c", HUNG_STORE, str(cluster.port))

    assert node.finish() == 0
    assert len(re.findall(r"^\w+ True$", node.log, re.MULTILINE)) == 8
