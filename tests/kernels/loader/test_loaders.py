"""The watchdog finds every loader, and changes none."""

import multiprocessing

import pytest

METHODS = multiprocessing.get_all_start_methods()
MODULE = """
    import threading
    from torch.utils.data import Dataset, get_worker_info

    class Files(Dataset):
        def __init__(self, bad=None):
            self.bad = bad
        def __len__(self):
            return 32
        def __getitem__(self, i):
            assert get_worker_info().dataset is self
            return threading.Lock() if i == self.bad else i
"""


@pytest.mark.parametrize("method", METHODS)
def test_every_start_method_healthy_and_then_losing_a_batch(kernel, method):
    kernel.write("files.py", MODULE)
    loop = (
        "list(DataLoader(files.Files({}), 4, num_workers=2, collate_fn=list, multiprocessing_context={!r}))"
    )

    healthy = kernel.quiet("%%guarded_train\nimport files\n" + loop.format(None, method))
    broken = kernel.run("%%guarded_train\n" + loop.format(13, method))

    (loader,) = healthy.report["loaders"]
    assert (loader["start_method"], loader["batch"], loader["total"]) == (method, 8, 8)
    assert [worker["delivered"] for worker in loader["workers"]] == [4, 4]
    assert (broken.finding["code"], broken.finding["samples"]) == ("batch-lost", [12, 13, 14, 15])
    assert broken.stderr.count("cannot pickle '_thread.lock'") == 1


def test_this_pythons_default_start_method(start_kernel):
    kernel = start_kernel(prelude="import multiprocessing, threading, torch")

    cell = kernel.run("""
        %%guarded_train
        list(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=lambda rows: threading.Lock()))
    """)

    assert cell.finding["code"] == "batch-lost"
    assert cell.report["loaders"][0]["start_method"] == multiprocessing.get_all_start_methods()[0]


def test_several_loaders_and_epochs(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        train, valid = DataLoader(Rows(), 8, num_workers=1), DataLoader(Rows(size=6), 2)
        for epoch in range(3):
            for a, b in zip(train, valid): pass
    """)

    assert {(each["name"], each["epoch"], each["total"]) for each in cell.report["loaders"]} == {
        ("train", 3, 8),
        ("valid", 3, 3),
    }


@pytest.mark.linux
@pytest.mark.parametrize("options", ["", "in_order=False", "persistent_workers=True"])
@pytest.mark.parametrize("dataset", ["Rows(threading.Lock)", "Stream()"])
def test_a_lost_batch_stops_every_kind_of_loader(kernel, dataset, options):
    kernel.needs(options)
    cell = kernel.run(f"""
        %%guarded_train
        class Stream(IterableDataset):
            def __iter__(self):
                return (threading.Lock() if i > 20 else i for i in range(64))
        for batch in DataLoader({dataset}, 4, num_workers=2, collate_fn=list, {options}): pass
    """)

    assert cell.error.startswith("TrainingStopped")
    assert cell.finding["code"] == "batch-lost"


@pytest.mark.linux
@pytest.mark.parametrize("began", ["%%guarded_train\n", ""], ids=["guarded", "unguarded"])
def test_workers_from_an_earlier_cell(kernel, began):
    kernel.ok(f"{began}early = iter(DataLoader(Rows(threading.Lock), 4, num_workers=2, collate_fn=list))")

    cell = kernel.run("%%guarded_train\nfor batch in early: pass")

    assert cell.error.startswith("TrainingStopped")
    assert "batch 5" in cell.finding["title"]


@pytest.mark.linux
def test_persistent_workers_serve_later_cells(kernel):
    epoch = "{int(pid) for pid in kept}"
    kernel.ok("kept = DataLoader(Rows(os.getpid, at=0, size=1), num_workers=1, persistent_workers=True)")

    pids = [kernel.ok(magic + epoch).result for magic in ("%%guarded_train\n", "", "%%guarded_train\n")]

    assert len(set(pids)) == 1
    kernel.ok("del kept")


@pytest.mark.linux
def test_the_users_init_function_and_dataset_are_their_own(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        def init(worker): get_worker_info().dataset.size += worker
        data = Rows(lambda: get_worker_info().dataset.size, at=1, size=2)
        loader = DataLoader(data, num_workers=2, worker_init_fn=init)
        [int(x) for x in loader], loader.worker_init_fn is init, loader.multiprocessing_context
    """)

    assert cell.result == "([0, 3], True, None)"


@pytest.mark.linux
def test_workers_flag_holds_for_one_cell(kernel):
    kernel.ok("""
        class Stream(IterableDataset):
            def __iter__(self): return iter(range(3))
        plain, stream = DataLoader(Rows(lambda: get_worker_info().num_workers, 0, 1)), DataLoader(Stream())
    """)

    cell = kernel.quiet("%%guarded_train --workers 2\nint(next(iter(plain))), len(list(stream))")

    assert cell.result == "(2, 3)"
    assert kernel.ok("plain.num_workers, plain.prefetch_factor").result == "(0, None)"


@pytest.mark.linux
def test_stacks_on_demand(kernel):
    cell = kernel.ok("""
        def nap(): time.sleep(2.5)
        with nbguard.guard() as watch:
            batches = iter(DataLoader(Rows(lambda: nap() or 0, at=0, size=1), num_workers=1))
            print(watch.stacks())
            list(batches)
    """)

    assert "in nap: def nap(): time.sleep(2.5)" in cell.stdout.partition("Worker 0")[2]


@pytest.mark.linux
def test_unexpected_internals_are_said_once_and_watched_from_outside(start_kernel):
    kernel = start_kernel()
    kernel.ok("""
        stock = torch.utils.data._utils.worker._worker_loop
        torch.utils.data._utils.worker._worker_loop = lambda *arguments: stock(*arguments)
    """)

    cell = kernel.run("""
        %%guarded_train
        list(DataLoader(Rows(), num_workers=2))
        list(DataLoader(Rows(threading.Lock), num_workers=2, collate_fn=list))
    """)

    assert cell.finding["code"] == "batch-lost"
    (notice,) = cell.report["notices"]
    assert "watched from outside" in notice
