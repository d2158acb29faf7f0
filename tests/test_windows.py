"""What a Windows user meets first. `tools/wine.sh` runs these on Linux, with Windows Python."""

import contextlib
import ctypes
import sys

import pytest

from tests.kernel import PRELUDE, Kernel, eventually
from tests.kernels.checkpoint.trainings import BUILD, SHAPES

pytestmark = [pytest.mark.skipif(sys.platform != "win32", reason="for Windows"), pytest.mark.timeout(400)]
CRASH = "__import__('faulthandler')._read_null()"


def loop(act, flags="", workers=1):
    return (
        f"%%guarded_train {flags}\nsum(map(len, DataLoader(Rows({act}), 4, num_workers={workers}, "
        "collate_fn=list)))"
    )


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("kernel"), console=True)) as started:
        yield started


@pytest.fixture(autouse=True)
def sound_heap(kernel):
    """A damaged heap crashes some later cell, or none, so look for it after each test."""
    yield
    verdict = kernel.ok("""
        import ctypes
        kernel32 = ctypes.WinDLL("kernel32")
        kernel32.GetProcessHeap.restype = ctypes.c_void_p
        bool(kernel32.HeapValidate(ctypes.c_void_p(kernel32.GetProcessHeap()), 0, None))
    """)
    assert verdict.result == "True"


def on_the_console():
    handle = ctypes.c_void_p(__import__("msvcrt").get_osfhandle(sys.__stderr__.fileno()))
    text, read = ctypes.create_unicode_buffer(200_000), ctypes.c_ulong()
    ctypes.windll.kernel32.ReadConsoleOutputCharacterW(handle, text, len(text) - 1, 0, ctypes.byref(read))
    return text.value


def test_a_healthy_run_with_definitions_from_a_cell(kernel):
    cell = kernel.quiet(loop("lambda: 21", workers=2))

    assert (cell.result, cell.finding["code"]) == ("64", "cell-definition")
    assert [worker["delivered"] for worker in cell.report["loaders"][0]["workers"]] == [8, 8]


def test_a_pool_and_a_process_run_what_a_cell_defines(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        from concurrent.futures import ProcessPoolExecutor
        SEPARATOR = ","
        def fields(line):
            return len(line.split(SEPARATOR))
        with multiprocessing.Pool(2) as pool, ProcessPoolExecutor(1) as executor:
            counts = pool.map(fields, ["a,b", "c"]) + list(executor.map(fields, ["a,b,c"]))
        answers = multiprocessing.Queue()
        multiprocessing.Process(target=lambda out: out.put(fields("a,b,c,d")), args=(answers,)).start()
        [*counts, answers.get()]
    """)

    assert (cell.result, cell.finding["code"]) == ("[2, 1, 3, 4]", "cell-definition")


def test_a_crash_in_a_pool(kernel):
    cell = kernel.run(f"""
        %%guarded_train
        def decode(name):
            return {CRASH} if name == "scan_3" else name
        with multiprocessing.Pool(2) as pool:
            pool.map(decode, [f"scan_{{n}}" for n in range(8)])
    """)

    assert cell.error.startswith("TrainingStopped")
    assert cell.finding["title"] == "A pool's worker crashed with STATUS_ACCESS_VIOLATION on 'scan_3'"


def test_a_blocked_worker_of_a_pool(kernel):
    cell = kernel.run("""
        %%guarded_train --timeout 4
        def never(name):
            queue.Queue().get()
        with multiprocessing.Pool(1) as pool:
            pool.map(never, ["a"])
    """)

    assert (cell.report["state"], cell.finding["code"]) == ("stopped", "worker-stuck")


def test_a_command_that_crashes(kernel):
    kernel.write("crash.py", CRASH)

    cell = kernel.ok("%%guarded_train\nsubprocess.run([sys.executable, 'crash.py']);")

    assert cell.finding["title"].endswith("crash.py crashed with STATUS_ACCESS_VIOLATION")


def test_a_stale_lock(kernel):
    (kernel.folder / "lock").touch()

    cell = kernel.run(
        "%%guarded_train --timeout 3\nimport torch.utils.file_baton as baton\nbaton.FileBaton('lock').wait()"
    )

    assert (cell.report["state"], cell.finding["code"]) == ("stopped", "stale-lock")
    assert '`del "' in cell.finding["fixes"][0]["summary"]


def test_a_lost_batch_reaches_the_cell_and_the_console(kernel):
    cell = kernel.run(loop("lambda: threading.RLock()"))

    assert cell.error.startswith("TrainingStopped")
    assert (cell.finding["code"], cell.finding["samples"]) == ("batch-lost", [20, 21, 22, 23])
    assert cell.stderr.count("cannot pickle '_thread.RLock'") == 1
    if sys.__stderr__.isatty():
        eventually(lambda: "cannot pickle '_thread.RLock'" in on_the_console())
    kernel.ok("print('the console still works', file=sys.__stderr__, flush=True)")


def test_a_large_dataset_from_a_cell_is_sent(kernel):
    assert kernel.quiet(loop("at=bytes(10**7)")).result == "64"


def test_a_start_that_never_returns_is_ended(kernel):
    kernel.ok("class Fragile:\n    def __reduce__(self): return int, ('x',)")

    cell = kernel.run(loop("Fragile(), bytes(10**7)"))

    assert (cell.error[:15], cell.finding["code"]) == ("TrainingStopped", "unpicklable-dataset")


def test_a_stuck_workers_line_and_the_timeout(kernel):
    cell = kernel.run(loop("lambda: threading.Event().wait()", "--timeout 25"))

    assert cell.error.startswith("TrainingStopped")
    assert (cell.finding["code"], cell.finding["samples"]) == ("worker-stuck", [21])
    assert "threading.Event().wait()" in cell.text
    assert "is stuck" in cell.finding["title"]


def test_a_blocked_cell_and_the_timeout(kernel):
    assert kernel.run("%%guarded_train --timeout 3\nqueue.Queue().get()").finding["code"] == "cell-stuck"


def test_a_workers_crash(kernel):
    cell = kernel.run(loop(f"lambda: {CRASH}"))

    assert cell.finding["title"] == "Worker 0 crashed with STATUS_ACCESS_VIOLATION on sample 21"
    assert "_read_null()" in cell.text


@pytest.mark.parametrize("act", [CRASH, "threading.Event().wait()"])
def test_recovery(kernel, act):
    kernel.ok(f"""
        open("once", "w").close()
        def flaky():
            if os.path.exists("once"):
                os.remove("once")
                {act}
    """)

    cell = kernel.quiet(loop("flaky", "--recover"))

    assert (cell.result, cell.finding["repaired"]) == ("64", True)
    assert "Replaced the workers" in cell.text


def test_the_search_for_a_bad_sample(kernel):
    cell = kernel.run(
        "%%guarded_train\nmodel = nn.Embedding(64, 2)\nfor x in DataLoader(Rows(lambda: 99), 4): model(x)"
    )

    assert (cell.finding["code"], cell.finding["samples"]) == ("index-out-of-range", [21])


def test_a_script_without_the_main_guard(kernel):
    kernel.write("train.py", "from torch.utils.data import *\nlist(DataLoader(range(8), num_workers=1))")

    cell = kernel.run('%%guarded_train\n!"{sys.executable}" train.py')

    assert cell.finding["code"] == "missing-main-guard"
    assert [rank["name"] for rank in cell.report["ranks"]] == ["train.py"]


def test_ranks_that_wait_for_each_other_are_ended(kernel):
    kernel.write(
        "job.py",
        """
        import torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
            if rank == 1:
                dist.recv(torch.ones(1), 0)
            dist.barrier()
        """,
    )

    cell = kernel.run("%%guarded_train --timeout 8\nimport job; torch.multiprocessing.spawn(job.work, (), 2)")

    assert (cell.error[:15], cell.finding["code"]) == ("TrainingStopped", "rank-stuck")
    assert all(call in cell.text for call in ("dist.recv(", "dist.barrier()"))
    assert [finding["code"] for finding in cell.findings] == ["rank-stuck"]


def test_the_kernels_crash(kernel):
    assert kernel.run(f"%%guarded_train\nos.write(2, b'last words')\n{CRASH}").status == "died"

    told = kernel.restart(now=True)
    kernel.ok(PRELUDE)  # for the tests that follow

    assert told.finding["code"] == "kernel-crashed"
    assert all(words in told.text for words in ("STATUS_ACCESS_VIOLATION", "_read_null()", "last words"))


def test_a_run_resumes_and_can_be_deleted(kernel):
    kernel.ok(BUILD + "os.environ['WAITS'] = 'yes'")
    body = SHAPES["fit"]
    expected = kernel.ok(f"build(){body}outcome()").result
    kernel.ok("build()"), kernel.ok("plan(20)")
    kernel.run(f"%%guarded_train --checkpoint-every 0.0001{body}")
    kernel.ok("plan()")

    kept = kernel.quiet(f"%%guarded_train --resume{body}").report["checkpoint"]
    kernel.ok(f"%nbguard runs delete {kept['run']}")

    assert (kernel.ok("outcome()").result, kept["resumed_at"]) == (expected, 19)
    assert list(kernel.folder.glob("nbguard-checkpoints/*/2*")) == []


def test_a_pools_workers_get_their_own_globals_and_share_a_value(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        count, weights = multiprocessing.Value("i", 0), torch.zeros(1)
        def work(_):
            with count.get_lock():
                count.value += 1
            return weights.add_(1).item()
        with multiprocessing.Pool(1) as pool:
            answers = pool.map(work, range(3))
        answers, count.value, weights.item()
    """)

    assert cell.result == "([1.0, 2.0, 3.0], 3, 0.0)"
