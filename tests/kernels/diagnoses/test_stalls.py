"""Slow or stuck. `--timeout` stands in for the thresholds, which the rules' own tests cover."""

import pytest

pytestmark = pytest.mark.linux
HELD_ELSEWHERE = "os.system('flock cache sleep 3.5 &'); time.sleep(0.3); "
DETACHED = (
    "if not (pid := os.fork()):\n    os.fork() or (time.sleep(3), {})\n    os._exit(0)\nos.waitpid(pid, 0)\n"
)


def test_a_lock_held_at_fork_is_reported_unasked(kernel, impatient):
    cell = kernel.start("""
        %%guarded_train
        cache_lock = threading.Lock()
        def read():
            with cache_lock:
                return 0
        with cache_lock:
            batches = iter(DataLoader(Rows(read), 4, num_workers=2))
        list(batches)
    """).wait_for_alarm()
    finding, text = cell.finding, cell.text
    kernel.manager.interrupt_kernel()
    cell.wait()

    assert (finding["code"], finding["severity"], finding["samples"]) == ("worker-stuck", "warning", [21])
    assert "line 4, in read: with cache_lock:" in text
    assert "cache_lock was already locked when this worker was forked" in text
    assert kernel.ok("multiprocessing.active_children()").result == "[]"


@pytest.mark.parametrize("at", [4, 21])
def test_a_worker_that_holds_its_gil_still_shows_its_line(kernel, at):
    cell = kernel.run(f"""
        %%guarded_train --timeout 3
        def freeze():
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
            while True:
                libc.pthread_mutex_lock(mutex)
        list(DataLoader(Rows(freeze, {at}), 2, num_workers=2))
    """)

    assert (cell.finding["code"], cell.finding["samples"]) == ("worker-stuck", [at])
    assert "libc.pthread_mutex_lock(mutex)" in cell.text


def test_a_stopped_worker(kernel):
    cell = kernel.run("""
        %%guarded_train --timeout 2
        list(DataLoader(Rows(lambda: os.kill(os.getpid(), signal.SIGSTOP)), num_workers=2))
    """)

    assert cell.finding["code"] == "worker-stuck"
    assert "SIGSTOP" in cell.text


def test_timeout_ends_a_sleeping_sample_in_the_kernel(kernel):
    cell = kernel.run("%%guarded_train --timeout 2\nlist(DataLoader(Rows(lambda: time.sleep(99)), 4))")

    assert cell.error.startswith("TrainingStopped")
    assert (cell.finding["code"], cell.finding["samples"]) == ("cell-stuck", [21])


def test_a_cell_that_waits_for_a_dead_thread(kernel):
    cell = kernel.run("""
        %%guarded_train --timeout 2
        results = queue.Queue()
        threading.Thread(target=lambda: results.put(1 / 0)).start()
        results.get()
    """)

    assert cell.finding["code"] == "cell-stuck"
    assert "results.get()" in cell.text
    assert "a thread ended with ZeroDivisionError" in cell.text


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(3)",
        "threading.Event().wait(3)",
        "t = threading.Thread(target=time.sleep, args=(3,)); t.start(); t.join()",
        "subprocess.run(['sleep', '3'], capture_output=True)",
        "with multiprocessing.Pool(1) as pool: pool.map(time.sleep, [3])",
        "import _thread; done = threading.Event(); _thread.start_new_thread(lambda: (time.sleep(3), done.set()), ()); done.wait()",
        "done = queue.SimpleQueue(); signal.signal(signal.SIGALRM, lambda *_: done.put(0)); signal.alarm(3); done.get()",
        "subprocess.run('(sleep 3 &)', shell=True, stdout=subprocess.PIPE)",
        "os.mkfifo('named'); os.system('(sleep 3; echo >named) &'); open('named').read()",
        HELD_ELSEWHERE + "import fcntl; fcntl.flock(open('cache'), fcntl.LOCK_EX)",
        HELD_ELSEWHERE + "subprocess.run(['flock', 'cache', 'true'])",
        "here, there = multiprocessing.Pipe()\n" + DETACHED.format("there.send(0)") + "here.recv()",
        "lock = multiprocessing.Semaphore(0)\n" + DETACHED.format("lock.release()") + "lock.acquire()",
        "end = time.time() + 3\nwhile time.time() < end: pass",
    ],
)
def test_waits_that_will_end_are_healthy(kernel, wait):
    assert not kernel.quiet(f"%%guarded_train --timeout 1.5\n{wait}").findings


@pytest.mark.parametrize(
    "wait",
    [
        "os.read(os.pipe()[0], 1)",
        "here, there = multiprocessing.Pipe(); here.recv()",
        "multiprocessing.Semaphore(0).acquire()",
        "import fcntl; files = [open('own', 'w') for _ in 'ab']; [fcntl.flock(f, fcntl.LOCK_EX) for f in files]",
    ],
)
def test_the_same_waits_with_nobody_else_to_end_them(kernel, wait):
    assert kernel.run(f"%%guarded_train --timeout 1.5\n{wait}").alarms == {"cell-stuck"}
