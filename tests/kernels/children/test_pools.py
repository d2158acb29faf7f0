"""Pools and Processes: a worker that dies, cannot load its task, or is blocked."""

import re

import psutil
import pytest

pytestmark = pytest.mark.linux

TASKS = """
    from concurrent.futures import ProcessPoolExecutor, as_completed
    from pathlib import Path
    fork, spawn = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")
    names = [f"scan_{i}" for i in range(40)]
    def decode(name, scale=1):
        if str(name) == "scan_13":
            ctypes.string_at(0)
        return len(str(name))
    def killed(name):
        return os.kill(os.getpid(), signal.SIGKILL) if name == "scan_13" else name
    def leaves(name):
        return sys.exit(0) if name == "scan_13" else name
    cache_lock = threading.Lock()
    def tokenize(text):
        with cache_lock:
            return text
"""


@pytest.fixture(autouse=True)
def tasks(kernel):
    kernel.ok(TASKS)
    yield
    kernel.ok(
        "[(child.kill(), child.join()) for child in multiprocessing.active_children() if 'Loky' not in child.name];"
    )


@pytest.mark.parametrize(
    ("call", "item"),
    [
        ("pool.map(decode, names)", "'scan_13'"),
        ("pool.starmap(decode, [(name, 2) for name in names])", "('scan_13', 2)"),
        ("list(pool.imap(decode, map(Path, names)))", "'scan_13'"),
        ("list(pool.imap_unordered(decode, names, 4))", "'scan_13'"),
        ("[job.get() for job in [pool.apply_async(decode, (name,)) for name in names]]", "'scan_13'"),
        ("pool.map_async(decode, names); pool.close(); pool.join()", "'scan_13'"),
    ],
)
def test_a_crash_ends_the_wait_and_names_the_item(kernel, call, item):
    cell = kernel.run(f"%%guarded_train\nwith fork.Pool(2) as pool:\n    {call}")

    assert (cell.alarms, cell.error.partition(":")[0]) == ({"worker-crashed"}, "TrainingStopped")
    assert cell.finding["title"] == f"A pool's worker crashed with SIGSEGV on {item}"
    assert "in decode: ctypes.string_at(0)" in cell.text
    assert "num_workers" not in cell.text


@pytest.mark.parametrize(
    ("function", "code", "title"),
    [
        ("killed", "worker-killed", "was killed by SIGKILL on 'scan_13'"),
        ("leaves", "worker-crashed", "exited by itself on 'scan_13'"),
    ],
)
def test_a_pool_from_a_cell_with_no_guard(kernel, function, code, title):
    kernel.ok("pool = fork.Pool(2)")

    cell = kernel.run(f"%%guarded_train\npool.map({function}, names)")

    assert (cell.alarms, cell.report["state"]) == ({code}, "stopped")
    assert title in cell.finding["title"]
    assert kernel.quiet("%%guarded_train\npool.map(len, names)[0]").result == "6"
    kernel.ok("pool.terminate()")


def test_an_executor_keeps_its_error_and_gains_the_cause(kernel):
    cell = kernel.run(
        "%%guarded_train\nwith ProcessPoolExecutor(2, fork) as pool:\n    list(pool.map(decode, names, chunksize=4))"
    )

    assert (cell.alarms, cell.error.partition(":")[0]) == ({"worker-crashed"}, "BrokenProcessPool")
    assert cell.finding["title"] == "A pool's worker crashed with SIGSEGV on 'scan_13'"
    assert "Also" not in cell.text


def test_joblib(kernel):
    cell = kernel.run(
        "%%guarded_train\nimport joblib\njoblib.Parallel(2)(joblib.delayed(decode)(name) for name in names)"
    )

    assert (cell.alarms, cell.error.partition(":")[0]) == ({"worker-crashed"}, "TerminatedWorkerError")
    assert "It was running decode on 'scan_13'" in cell.finding["evidence"]


def test_a_worker_that_is_killed_while_it_holds_the_queue(kernel):
    cell = kernel.run("""
        %%guarded_train
        pool = fork.Pool(1)
        pool.map(len, names)
        while not pool._inqueue._rlock._semlock._is_zero(): time.sleep(0.01)
        worker = pool._pool[0]
        os.kill(worker.pid, signal.SIGKILL)
        while worker in pool._pool: time.sleep(0.01)  # as it dies, it could still take half of a task
        pool.map(len, names, 10)
    """)

    assert (cell.alarms, cell.report["state"]) == ({"worker-killed"}, "stopped")
    assert "The cell itself sent that signal" in cell.finding["evidence"]
    kernel.ok("pool._inqueue._rlock.release(); pool.terminate()")


def test_a_pool_that_was_forked_before_its_function(kernel):
    kernel.ok("pool = fork.Pool(2)")
    kernel.ok("def late(x): return x")

    cell = kernel.run("%%guarded_train\npool.map(late, range(8))")

    assert (cell.alarms, cell.report["state"]) == ({"cell-definition"}, "stopped")
    assert cell.finding["title"].endswith("late, because the pool was made before it was defined")
    kernel.quiet(
        "%%guarded_train\npool.terminate()\nwith fork.Pool(2) as pool:\n    pool.map(late, range(8))"
    )


def test_an_initializer_that_always_fails(kernel):
    cell = kernel.run(
        "%%guarded_train\nwith fork.Pool(2, lambda: open('absent.bin')) as pool:\n    pool.map(len, names)"
    )

    assert cell.report["state"] == "stopped"
    assert cell.finding["title"] == "A pool's worker failed in its initializer, with FileNotFoundError"


@pytest.mark.parametrize(
    ("work", "title"),
    [("decode('scan_13')", "crashed with SIGSEGV"), ("1 / 0", "failed with ZeroDivisionError")],
)
def test_a_process_that_dies_before_it_answers(kernel, work, title):
    cell = kernel.run(f"""
        %%guarded_train
        answers = fork.Queue()
        fork.Process(target=lambda: answers.put({work}), name="Reader").start()
        answers.get()
    """)

    assert (cell.alarms, cell.report["state"]) == ({"worker-crashed"}, "stopped")
    assert cell.finding["title"] == f"Reader {title}"


def test_waits_that_a_death_does_not_make_endless(kernel):
    cell = kernel.run("""
        %%guarded_train
        with fork.Pool(2) as pool:
            lost = pool.apply_async(killed, ("scan_13",))
            pool.apply(time.sleep, (2,))
            lost.wait(1.5)
        answers = fork.Queue()
        fork.Process(target=lambda: 1 / 0).start()
        fork.Process(target=lambda: (time.sleep(2.5), answers.put(7))).start()
        answers.get()
    """)

    assert (cell.result, cell.alarms) == ("7", {"worker-killed"})


def test_a_worker_that_was_forked_with_a_lock_held(kernel, impatient):
    kernel.ok("import joblib; joblib.Parallel(2)(joblib.delayed(abs)(n) for n in range(4))")

    cell = kernel.start("""
        %%guarded_train
        with cache_lock:
            pool = fork.Pool(2)
        with pool:
            pool.map(tokenize, names)
    """).wait_for_alarm()
    finding = cell.finding
    kernel.ask("stop"), cell.wait()

    assert (cell.alarms, finding["severity"]) == ({"worker-stuck"}, "warning")
    assert finding["evidence"][0].endswith("in tokenize: with cache_lock:")
    assert "cache_lock was already locked when this worker was forked" in " ".join(finding["evidence"])


LAUNCHES = {
    "Process": "child = fork.Process(target=work, args=(0,)); child.start(); child.join()",
    "start_processes": "torch.multiprocessing.start_processes(work, nprocs=2, start_method='fork')",
}


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_process_blocked_in_the_kernels_openmp_and_its_fix(kernel, launch):
    if not any("libgomp" in each.path for each in psutil.Process(kernel.pid).memory_maps()):
        pytest.skip("only GNU's OpenMP hangs after a fork")
    kernel.ok("threads = torch.get_num_threads(); torch.set_num_threads(2); _ = torch.ones(5_000_000)")
    source = "%%guarded_train --timeout 3\ndef work(rank):\n    {}\n    torch.ones(5_000_000)\n{}"

    cell = kernel.run(source.format("pass", LAUNCHES[launch]))
    kernel.ok(
        "for child in multiprocessing.active_children(): 'Loky' in child.name or (child.kill(), child.join())"
    )
    kernel.quiet(source.format("torch.set_num_threads(1)", LAUNCHES[launch]))
    kernel.ok("torch.set_num_threads(threads)")

    assert (cell.alarms, cell.report["state"]) == ({"worker-stuck"}, "stopped")
    assert "in work: torch.ones(5_000_000)" in cell.finding["evidence"][0]
    assert "It was running work" in cell.finding["evidence"]
    assert "fork is the likely cause" in cell.text
    assert "with torch.set_num_threads(1)" in cell.text
    assert 'start_method="spawn"' not in cell.text  # torch cannot spawn a cell's function


@pytest.mark.linux
@pytest.mark.slow
def test_launched_processes_that_wait_for_each_other_or_the_cell_are_healthy(kernel):
    kernel.quiet("""
        %%guarded_train --timeout 1
        passed, fed = fork.Queue(), fork.Queue()
        def work(rank):
            if rank == 0:
                for _ in DataLoader(range(30)): time.sleep(0.1)
                passed.put(1)
            else:
                passed.get()
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        launch = torch.multiprocessing.start_processes(lambda rank: fed.get(), join=False, start_method="fork")
        launch.join(3), fed.put(1), launch.join()
    """)


@pytest.mark.slow
def test_a_wait_for_a_process_is_not_called_the_network(kernel):
    cell = kernel.start("""
        %%guarded_train
        launch = torch.multiprocessing.start_processes(lambda rank: time.sleep(99), join=False, start_method="fork")
        launch.join(90)
    """)
    where = cell.wait(lambda cell: cell.cards and cell.report["where"]).report["where"]
    kernel.manager.interrupt_kernel(), cell.wait()

    assert where.startswith("Waiting for another process for ")


def test_an_idle_pool_does_not_hide_a_blocked_cell(kernel):
    kernel.ok(
        "import joblib; joblib.Parallel(2)(joblib.delayed(abs)(n) for n in range(4)); idle = fork.Pool(1)"
    )

    cell = kernel.run("%%guarded_train --timeout 2\nfork.Queue().get()")

    assert (cell.alarms, cell.report["state"]) == ({"cell-stuck"}, "stopped")
    kernel.ok("idle.terminate()")


def test_the_timeout_gets_out_of_an_executors_block(kernel):
    cell = kernel.run("""
        %%guarded_train --timeout 2
        def never(name):
            queue.Queue().get()
        with ProcessPoolExecutor(2, fork) as pool:
            list(as_completed([pool.submit(never, name) for name in names]))
    """)

    assert (cell.alarms, cell.report["state"]) == ({"worker-stuck"}, "stopped")
    assert "in never: queue.Queue().get()" in cell.text


def test_a_join_before_the_queue_is_drained(kernel):
    cell = kernel.run("""
        %%guarded_train --timeout 2
        answers = fork.Queue()
        child = fork.Process(target=lambda: answers.put(bytes(10**6)))
        child.start(), child.join()
    """)

    assert (cell.alarms, cell.report["state"]) == ({"worker-stuck"}, "stopped")
    assert "cannot end until its queue is read" in cell.finding["title"]
    assert kernel.ok("len(answers.get()), child.join()").result == "(1000000, None)"


def test_healthy_pools_stay_silent_under_a_timeout(kernel):
    cell = kernel.quiet("""
        %%guarded_train --timeout 1
        shared = fork.Lock()
        def take_turns(seconds):
            with shared:
                time.sleep(seconds)
        with fork.Pool(2, maxtasksperchild=1) as pool:
            pool.map(take_turns, [2.5, 0, 0, 0], 1)
            pool.apply_async(time.sleep, (99,))  # leaving the block ends it
            try:
                pool.map(int, ["x"])
            except ValueError:
                pass
        child = fork.Process(target=time.sleep, args=(99,))
        child.start(), child.terminate(), child.join()
        child = fork.Process(target=sys.exit, args=(3,))
        child.start(), child.join()
        with fork.Pool(2) as pool:
            same = pool.map(abs, range(-5000, 0)) == list(range(5000, 0, -1))
        same, child.exitcode
    """)

    assert (cell.result, cell.findings) == ("(True, 3)", [])


def test_an_interrupt_is_no_death(kernel):
    """Each worker has its task by then. An idle one can die holding the queue's lock, guard or no guard."""
    cell = kernel.start("""
        %%guarded_train
        def nap(number):
            open(f"napping-{number}", "w").close()
            time.sleep(99)
        with fork.Pool(2) as pool:
            pool.map(nap, range(2), 1)
    """)
    cell.wait(lambda cell: len(list(kernel.folder.glob("napping-*"))) == 2)
    kernel.manager.interrupt_kernel()

    assert (cell.wait().report["state"], cell.alarms) == ("interrupted", set())


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_what_a_cell_defines_works_as_if_forked(start_kernel, method):
    kernel = start_kernel(
        prelude="import concurrent.futures, dataclasses, multiprocessing, multiprocessing.reduction"
    )
    kernel.ok(f"""
        context, scale, state, model = multiprocessing.get_context("{method}"), 2, {{}}, None
        @dataclasses.dataclass
        class Row:
            value: int
        def load():
            global model
            model, state["bias"] = 100, 10
        def work(row):
            return Row(row.value * scale + model + state["bias"])
        def double(n):
            return n * scale
        earlier = context.Pool(1)
    """)

    cell = kernel.quiet("""
        %%guarded_train
        with context.Pool(1, load) as pool:
            first = pool.map(work, [Row(1), Row(2)])
            scale = 3
            second = pool.apply(work, (Row(1),))
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            third = list(executor.map(lambda n: double(n) + 1, [1]))
        answers = context.Queue()
        context.Process(target=lambda out: out.put(Row(scale)), args=(answers,)).start()
        print(first == [Row(112), Row(114)], second, third, answers.get() == Row(3), earlier.map(double, [2]))
        earlier.terminate()
    """)

    assert cell.stdout == "True Row(value=112) [4] True [6]\n"
    assert (cell.finding["code"], cell.finding["severity"]) == ("cell-definition", "note")
    assert kernel.ok("'reducer_override' in vars(multiprocessing.reduction.ForkingPickler)").result == "False"


def test_a_spawned_pool_that_ends_with_tasks_unsent_leaves_the_kernel_as_it_was(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        history = []
        class Job:
            done = []
            def size(self): return len(history)
        def slow(job):
            return time.sleep(9), history
        mine = lambda: (history, Job, Job.done, Job.size, slow)
        before, spawn = mine(), multiprocessing.get_context("spawn")
        with spawn.Pool(1) as pool:
            pool.map_async(slow, [Job()] * 4, 1), pool.apply_async(lambda: history), time.sleep(0.5)
        with spawn.Pool(1) as pool:
            answer = pool.apply(lambda: Job().size())
        answer, [a is b for a, b in zip(before, mine())]
    """)

    assert cell.result == "(0, [True, True, True, True, True])"


def test_a_spawned_pool_that_is_only_observed(start_kernel):
    kernel = start_kernel(prelude="import multiprocessing\ndef clean_row(row): return row")

    cell = kernel.start(
        "%%guarded_train --observe\nmultiprocessing.get_context('spawn').Pool(1).map(clean_row, [1])"
    )
    cell.wait_for_alarm()

    assert (cell.status, cell.finding["code"], cell.finding["severity"]) == (None, "cell-definition", "error")
    assert (
        cell.finding["title"] == "The workers cannot load clean_row, because it is defined in a notebook cell"
    )


def test_a_crash_among_very_many_quick_items_is_placed_truly(kernel):
    cell = kernel.run("""
        %%guarded_train
        def quick(n):
            return n == 77_777 and ctypes.string_at(0)
        with fork.Pool(2) as pool:
            pool.map(quick, range(100_000))
    """)

    count, first = re.search(
        r"on (?:one of ([\d,]+) items, beginning with )?(\d+)$", cell.finding["title"]
    ).groups("1")
    assert 77_777 in range(int(first), int(first) + int(count.replace(",", "")))
