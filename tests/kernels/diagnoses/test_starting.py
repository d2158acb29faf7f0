"""Workers that cannot start."""

import pytest

SPAWN = 'num_workers=1, multiprocessing_context="spawn"'


@pytest.mark.parametrize("payload", [0, 10_000_000], ids=["start returns", "start never returns"])
def test_a_class_from_a_cell(kernel, payload):
    cell = kernel.start(f"""
        %%guarded_train --observe
        class Photos(Dataset):
            def __init__(self): self.pixels = bytes({payload})
            def __len__(self): return 4
            def __getitem__(self, i): return i
        for batch in DataLoader(Photos(), {SPAWN}): pass
    """).wait_for_alarm()
    if cell.report["state"] == "running" and payload:
        kernel.manager.interrupt_kernel()

    assert (cell.wait().status, cell.finding["code"]) == ("error", "cell-definition")
    assert "class Photos" in cell.finding["title"]
    assert "cannot help in a cell" in cell.text
    kernel.ok(cell.finding["fixes"][0]["cell"])
    kernel.apply(cell.finding["fixes"][1])
    assert kernel.quiet(f"%%guarded_train\nlen(list(DataLoader(Photos(), {SPAWN})))").result == "4"
    kernel.ok("del sys.modules['my_dataset']")


def test_a_lambda_from_a_cell(kernel):
    cell = kernel.run(
        f"%%guarded_train --observe\nlist(DataLoader(range(4), collate_fn=lambda rows: rows, {SPAWN}))"
    )

    assert cell.finding["code"] == "cell-definition"
    assert "lambda at collate_fn" in cell.finding["title"]


def test_a_lock_in_the_dataset(kernel):
    cell = kernel.run(f"""
        %%guarded_train
        import types
        data = TensorDataset(torch.ones(4))
        data.reader = types.SimpleNamespace(lock=threading.Lock())
        list(DataLoader(data, {SPAWN}))
    """)

    assert cell.finding["code"] == "unpicklable-dataset"
    assert "dataset.reader.lock" in cell.finding["title"]


@pytest.mark.parametrize("guarded", [False, True])
def test_a_script_with_and_without_its_main_guard(kernel, guarded):
    kernel.write(
        "train.py",
        f"""
        from torch.utils.data import DataLoader
        if {'__name__ == "__main__"' if guarded else True}:
            list(DataLoader(range(4), {SPAWN}))
        """,
    )

    cell = kernel.run("%%guarded_train\n%run train.py")

    assert cell.alarms == (set() if guarded else {"missing-main-guard"})
    assert guarded or ("train.py" in cell.finding["title"] and '__name__ == "__main__"' in cell.text)


def test_a_large_dataset_that_its_worker_cannot_unpickle_is_stopped(kernel):
    cell = kernel.run(f"""
        %%guarded_train
        class Fragile:
            def __reduce__(self): return int, ("not a number",)
        list(DataLoader([Fragile(), bytes(10**7)], {SPAWN}))
    """)

    assert cell.error.startswith(("TrainingStopped", "BrokenPipeError"))  # the newest Pythons do not hang
    assert cell.finding["code"] == "unpicklable-dataset"


@pytest.mark.linux
def test_a_worker_that_hangs_up_before_it_exits(start_kernel):
    """The newest Pythons close their copy of its end of the pipe, so the write fails while it still lives."""
    kernel = start_kernel()
    kernel.ok("""
        import multiprocessing.util as util
        def spawn(path, words, descriptors, stock=util.spawnv_passfds):
            pid = stock(path, words, descriptors)
            if "--multiprocessing-fork" in words:
                os.dup2(0, descriptors[-2])
            return pid
        util.spawnv_passfds = spawn
        class Call:
            def __init__(self, *call): self.call = call
            def __reduce__(self): return self.call[0], self.call[1:]
        hang_up = "import os, sys; os.close(sys._getframe(1).f_locals['parent_sentinel'])"
        rows = [Call(exec, hang_up, {}), Call(int, "not a number"), bytes(10**7)]
    """)

    cell = kernel.run(f"%%guarded_train\nlist(DataLoader(rows, {SPAWN}))")

    assert (cell.error[:15], cell.finding["code"]) == ("BrokenPipeError", "unpicklable-dataset")


def test_a_recovery_is_told_before_what_was_sent(kernel):
    cell = kernel.quiet(
        f"%%guarded_train --recover\nlist(DataLoader(Rows(lambda: threading.RLock()), collate_fn=list, {SPAWN}));"
    )

    assert [finding["code"] for finding in cell.findings] == ["batch-lost", "cell-definition"]
