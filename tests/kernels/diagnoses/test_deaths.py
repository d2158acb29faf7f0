"""Workers that die, or fail to send."""

import pytest

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(
    ("act", "code", "words"),
    [
        ("ctypes.string_at(0)", "worker-crashed", "SIGSEGV"),
        ("os.abort()", "worker-crashed", "SIGABRT"),
        ("os._exit(3)", "worker-crashed", "exit code 3"),
        ("sys.exit(0)", "worker-crashed", "exited by itself"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "worker-killed", "no kill for lack of memory"),
    ],
)
def test_a_death_names_its_manner_and_sample(kernel, act, code, words):
    cell = kernel.run(f"%%guarded_train\nlist(DataLoader(Rows(lambda: {act}), 4, num_workers=2))")

    assert (cell.status, cell.finding["code"], cell.finding["samples"]) == ("error", code, [21])
    assert words in cell.text
    assert "num_workers=0" not in cell.text


def test_the_sample_is_named_through_subsets(kernel):
    cell = kernel.run("""
        %%guarded_train
        part, _ = random_split(Subset(Rows(lambda: ctypes.string_at(0)), range(10, 64)), [54, 0])
        list(DataLoader(part, 4, num_workers=2))
    """)

    assert cell.finding["samples"] == [int(kernel.ok("part.indices.index(11)").result)]
    assert "item 21 of the whole Rows" in cell.text
    assert "ctypes.string_at(0)" in cell.text


def test_a_datasets_own_exception_passes_through(kernel):
    cell = kernel.run("%%guarded_train\nlist(DataLoader(Rows(lambda: {}['label']), num_workers=2))")

    assert cell.error.startswith("KeyError")
    assert [(each["code"], each["samples"]) for each in cell.findings] == [("bad-sample", [21])]


def test_a_gpu_tensor_that_cannot_be_shared_names_the_line_that_made_it(kernel):
    cell = kernel.run("""
        %%guarded_train
        class OnGpu:
            def to(self, device): return self
            def __reduce__(self): raise RuntimeError("CUDA error: mapping of buffer object failed")
        class Faces(Rows):
            def __getitem__(self, i):
                return OnGpu().to(device)
        device = "cuda"
        list(DataLoader(Faces(), 4, num_workers=2, collate_fn=list))
    """)

    assert cell.error.startswith("TrainingStopped")
    assert cell.alarms == {"cuda-in-worker"}
    assert "line 7, in Faces.__getitem__: return OnGpu().to(device)" in cell.text


def test_an_index_error_while_pickling_is_seen_too(kernel):
    cell = kernel.run("""
        %%guarded_train
        class Odd:
            def __reduce__(self): return [][0]
        list(DataLoader(Rows(Odd), num_workers=1, collate_fn=list))
    """)

    assert cell.finding["code"] == "batch-lost"
    assert "IndexError" in cell.text


# A worker that is interrupted inside torch's own code can leave a lock held, and never end.
INTERRUPT_A_BUSY_WORKER = """
def nap():
    open("napping", "w").close(), time.sleep(99)
def interrupt():
    while not os.path.exists("napping"): time.sleep(0.01)
    os.remove("napping"), os.killpg(0, signal.SIGINT), time.sleep(9)
"""


def test_a_second_interrupt_is_no_kill_from_outside(kernel):
    """The workers have gone, and torch has said so, by the time that the second one ends the cell."""
    kernel.ok(INTERRUPT_A_BUSY_WORKER)
    cell = kernel.run("""
        %%guarded_train
        batches = iter(DataLoader(Rows(nap, 1), num_workers=1))
        next(batches)
        try: interrupt()
        except KeyboardInterrupt:
            batches._workers[0].join()
            try: batches._timeout = 0.1; next(batches)
            finally: signal.raise_signal(signal.SIGINT)
    """)

    assert (cell.error[:17], cell.alarms) == ("KeyboardInterrupt", set())


def test_going_on_with_workers_that_an_interrupt_ended(kernel):
    kernel.ok(INTERRUPT_A_BUSY_WORKER)
    cell = kernel.run("""
        %%guarded_train
        for step, batch in enumerate(DataLoader(Rows(nap, 1), num_workers=1)):
            try: step or interrupt()
            except KeyboardInterrupt: time.sleep(2.1)
    """)

    assert "ended by your interrupt" in cell.finding["title"]
