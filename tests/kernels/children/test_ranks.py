"""Several processes, with gloo on loopback."""

import os

import pytest

pytestmark = [pytest.mark.linux, pytest.mark.slow, pytest.mark.sampled]
JOB = """
import ctypes, datetime, multiprocessing, os, signal, sys, threading, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader

def spin_in_collectives():
    # As NCCL's waits do.
    def wait(work):
        while not work.is_completed(): pass
    dist.Work.wait = wait

def collate(rows):
    return threading.Lock() if os.environ.get("LOSE") and rows == [5] else torch.tensor(rows)

def load(rows):
    return DataLoader(range(rows), num_workers=1, collate_fn=collate, multiprocessing_context="fork")

def work(rank, act="pass", first="pass"):
    dist.init_process_group("gloo", rank=rank, world_size=2, init_method=os.environ.get("STORE", "env://"))
    exec(first)
    for step, batch in enumerate(load(8)):
        time.sleep(0.1)
        if rank == 1 and step == 4:
            exec(act, globals())
        dist.all_reduce(batch)
    dist.destroy_process_group()

def uneven(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2, init_method=os.environ["STORE"])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for batch in DataLoader(torch.ones(5 - rank, 2)):
        model(batch).sum().backward()
    dist.barrier()

class SlowToLoad:
    def __reduce__(self):
        return load_slowly, ()

def load_slowly():
    time.sleep(8 * dist.get_rank())

def polled(batch, stock=dist.all_reduce):
    work = stock(batch, async_op=True)
    while not work.is_completed():
        pass

def grow_impatient():
    group, stock = dist.new_group(timeout=datetime.timedelta(seconds=5)), dist.all_reduce
    dist.all_reduce = lambda batch: stock(batch, group=group)

def abort_as_nccl_does():
    words = b"[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)\\n" + b"frame #0: c10\\n" * 999
    if dist.get_rank() == 0:
        threading.Timer(4, lambda: (os.write(2, words), os.abort())).start()

def doze():
    time.sleep(60)

def freeze():
    ctypes.PyDLL(None).pause()

def nap():
    threading.Event().wait()

if __name__ == "__main__":
    work(int(os.environ["RANK"]), *sys.argv[1:])
"""


@pytest.fixture
def launch(kernel):
    kernel.write("job.py", JOB)

    def start(*arguments, method="fork", flags="", work="work"):
        kernel.ok(f"""
            import job
            os.environ.update(GLOO_SOCKET_IFNAME="lo", STORE="file://{kernel.folder}/{os.urandom(4).hex()}")
        """)
        if method == "torchrun":
            kernel.ok("del os.environ['STORE']")
            words = " ".join(f'"{argument}"' for argument in arguments)
            endpoint = "--rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0 --local_addr=127.0.0.1"
            line = (
                f"!{{sys.executable}} -m torch.distributed.run {endpoint} --nproc_per_node=2 job.py {words}"
            )
        else:
            line = f"torch.multiprocessing.start_processes(job.{work}, {arguments!r}, 2, start_method={method!r})"
        return kernel.start(f"%%guarded_train {flags}\n{line}")

    return start


@pytest.mark.parametrize("method", ["fork", "spawn", "torchrun"])
def test_each_rank_shows_with_its_workers(kernel, launch, method):
    environment = kernel.ok("os.getenv('PYTHONPATH'), os.getenv('NBGUARD_RECORD')").result

    cell = launch(method=method).wait()

    assert (cell.status, cell.alarms) == ("ok", set())
    ranks = [
        (r["name"], r["loaders"][0]["batch"], len(r["loaders"][0]["workers"])) for r in cell.report["ranks"]
    ]
    assert ranks == [("Rank 0", 8, 1), ("Rank 1", 8, 1)]
    assert kernel.ok("os.getenv('PYTHONPATH'), os.getenv('NBGUARD_RECORD')").result == environment


@pytest.mark.parametrize(
    ("act", "first", "words"),
    [
        ("nap()", "pass", "Rank 1 is blocked, at job.py"),
        ("nap()", "spin_in_collectives()", "Rank 1 is blocked, at job.py"),
        ("dist.recv(torch.ones(1), 0)", "pass", "is in "),
    ],
    ids=["asleep", "spinning", "another collective"],
)
def test_a_rank_that_never_comes(kernel, impatient, launch, act, first, words):
    cell = launch(act, first, flags="--timeout 7" * ("recv" in act)).wait_for_alarm()
    text = cell.text
    if "recv" not in act:
        kernel.manager.interrupt_kernel()

    assert "rank-stuck" in cell.wait().alarms
    assert words in text
    assert "dist.all_reduce(batch)" in text
    kernel.ok("for child in multiprocessing.active_children(): child.kill(); child.join()")


@pytest.mark.parametrize(
    ("act", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", "Rank 1 is stopped by a signal"),
        ("freeze()", "Rank 1 is frozen in a call that holds the GIL, at job.py"),
        ("multiprocessing.Queue().get()", "Rank 1 is blocked"),
        ("nap()", "Rank 1 is blocked"),
    ],
)
def test_a_rank_that_cannot_move_is_ended_by_the_timeout(launch, act, words):
    cell = launch(act, flags="--timeout 6").wait()

    assert (cell.error[:15], cell.alarms) == ("TrainingStopped", {"rank-stuck"})
    assert words in cell.text


def test_ddp_with_uneven_batches_and_a_barrier_after_them(launch):
    cell = launch(work="uneven", flags="--timeout 6").wait()

    assert cell.finding["title"].startswith("Rank 1 never came to the all_reduce of backward()")
    assert "Rank 1 is in barrier, at job.py" in cell.text
    assert "rank 0 has had 5, rank 1 has had 4" in cell.text


def test_a_rank_that_polls_its_collective(launch):
    cell = launch("nap()", "dist.all_reduce = polled", flags="--timeout 6").wait()

    assert cell.finding["title"].startswith("Rank 1 never came to an asynchronous collective")


def test_the_groups_own_timeout_names_who_was_late(launch):
    cell = launch("doze()", "grow_impatient()").wait()

    assert cell.finding["title"] == "Rank 0 gave up waiting for rank 1"
    assert "in doze: time.sleep(60)" in cell.text


def test_a_rank_that_nccl_aborts_for_waiting_is_not_to_blame(launch):
    cell = launch("doze()", "abort_as_nccl_does()").wait()

    assert (cell.alarms, cell.finding["title"]) == ({"rank-stuck"}, "Rank 0 gave up waiting for rank 1")


def test_tensors_of_different_shapes(launch):
    cell = launch("dist.all_reduce(torch.ones(1000))").wait()

    assert cell.finding["code"] == "rank-crashed"
    assert "with the same shape" in cell.finding["fixes"][0]["summary"]


def test_two_ranks_that_both_receive(launch):
    cell = launch("pass", "dist.recv(torch.ones(1), 1 - rank)", flags="--timeout 6").wait()

    assert cell.finding["title"].startswith("Ranks 0, 1 have waited for each other in recv")


def test_a_rank_that_unpickles_inside_a_collective_is_healthy(launch):
    cell = launch("pass", "dist.broadcast_object_list([SlowToLoad()])", flags="--timeout 6").wait()

    assert (cell.status, cell.alarms) == ("ok", set())


def test_a_rank_that_the_cell_will_feed_is_healthy(kernel, launch):
    launch().wait()

    kernel.quiet("""
        %%guarded_train --timeout 6
        os.environ["STORE"] += "again"
        job.inbox = multiprocessing.Queue()
        ranks = torch.multiprocessing.start_processes(job.work, ("inbox.get()",), 2, False, start_method="fork")
        time.sleep(9)
        job.inbox.put(None)
        while not ranks.join(): pass
    """)


def test_a_rank_that_exits_at_once_is_known_by_its_number(launch):
    cell = launch("pass", "rank and os._exit(3)").wait()

    assert cell.finding["title"] == "Rank 1 died with exit code 3"


def test_a_guard_inside_a_rank_labels_its_lines(launch):
    cell = launch("pass", "with __import__('nbguard').guard(): pass", method="torchrun").wait()

    assert all(f"[rank{rank}]: nbguard: the run finished" in cell.stdout for rank in (0, 1))


def test_a_rank_that_validates_is_healthy(impatient, launch):
    cell = launch("time.sleep(7)").wait()

    assert (cell.status, cell.alarms) == ("ok", set())
    assert any("Rank 0: in all_reduce" in card["text/plain"] for card in cell.cards)


FORKED_TOO_LATE = "raise RuntimeError('Cannot re-initialize CUDA in forked subprocess')"
LAST_WORDS = "os.write(2, b'  what():  CUDA error: unspecified launch failure'); os.abort()"


@pytest.mark.parametrize(
    ("act", "method", "code", "words"),
    [
        ("1 / 0", "fork", "rank-crashed", "Rank 1 failed with ZeroDivisionError"),
        pytest.param(
            "1 / 0",
            "torchrun",
            "rank-crashed",
            "Rank 1 failed with ZeroDivisionError",
        ),
        ("ctypes.string_at(0)", "spawn", "rank-crashed", "Rank 1 died with SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "fork", "rank-crashed", "Rank 1 died with SIGKILL"),
        ("os.kill(os.getpid(), 9)", "torchrun", "rank-crashed", "Rank 1 died with SIGKILL"),
        pytest.param(
            "sys.exit(3)",
            "torchrun",
            "rank-crashed",
            "Rank 1 failed with exit code 3",
        ),
        (LAST_WORDS, "fork", "cuda-fault", "Rank 1 died with SIGABRT"),
        (FORKED_TOO_LATE, "fork", "rank-crashed", "had used CUDA before the launch"),
        ("sys.exit(0)", "fork", "rank-stuck", "Rank 1 had finished while rank 0"),
    ],
)
def test_the_first_failure_and_not_its_echoes(launch, act, method, code, words):
    cell = launch(act, method=method).wait()

    assert [finding["code"] for finding in cell.findings if finding["severity"] != "note"] == [code]
    assert words in cell.finding["title"]
    assert not cell.finding["restart"]


def test_a_ranks_lost_batch_is_the_root_cause(launch):
    cell = launch("pass", "os.environ['LOSE'] = 'x' * rank").wait()

    assert (cell.status, cell.finding["code"]) == ("error", "batch-lost")
    assert cell.finding["title"].startswith("Rank 1: Worker 0")


def test_spawning_a_function_from_a_cell(kernel):
    cell = kernel.run("%%guarded_train\ndef run(rank): pass\ntorch.multiprocessing.spawn(run)")

    assert (cell.status, cell.finding["code"]) == ("error", "cell-definition")
