"""`--recover`."""

import pytest

from nbguard.record import layout, mailbox
from nbguard.record.reading import Record

pytestmark = pytest.mark.linux
HELPERS = """
import glob, pathlib
for mark in glob.glob("happened*"): os.remove(mark)
def once(act, name="happened"):
    def sometimes():
        if not os.path.exists(name):
            pathlib.Path(name).touch()
            act()
        return 21
    return sometimes
def seen(loader):
    return [int(i) for batch in loader for i in batch]
kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
def die_in_mid_message():
    frame = sys._getframe()
    while frame.f_code.co_name != "_worker_loop": frame = frame.f_back
    results = frame.f_locals["data_queue"]
    results._wlock.acquire()
    os.write(results._writer.fileno(), (3_000_000).to_bytes(4, "big") + b"half")
    kill()
"""
# A CPU build pins nothing, so this has torch run its pin-memory thread with nothing to do.
PINNING = """
from unittest import mock
pinning = __import__("contextlib").ExitStack()
pinning.enter_context(mock.patch.multiple(torch.accelerator, is_available=lambda: True,
    current_accelerator=lambda: None, current_device_index=lambda: 0, set_device_index=lambda index: None))
pinning.enter_context(mock.patch("torch.utils.data._utils.pin_memory.pin_memory", lambda data, device: data))
"""
ALL = str(list(range(64)))


@pytest.fixture(autouse=True)
def _helpers(kernel):
    kernel.ok(HELPERS)


def recovered(kernel, loader, flags=""):
    cell = kernel.quiet(
        f"%%guarded_train --recover {flags}\nloader = {loader}\nepochs = [seen(loader), seen(loader)]"
    )
    kernel.ok("del loader")
    assert kernel.ok("multiprocessing.active_children()").result == "[]"
    return cell


@pytest.mark.parametrize("options", ["", "persistent_workers=True", "in_order=False", "pin_memory=True"])
@pytest.mark.parametrize(
    ("act", "code"),
    [
        ("kill", "worker-killed"),
        ("lambda: ctypes.string_at(0)", "worker-crashed"),
        ("die_in_mid_message", "worker-killed"),
        ("queue.Queue().get", "worker-stuck"),
    ],
)
def test_every_sample_arrives_once_and_in_order(kernel, act, code, options):
    kernel.needs(options)
    kernel.ok(PINNING if "pin_memory" in options else "pinning = open(os.devnull)")
    cell = recovered(kernel, f"DataLoader(Rows(once({act})), 4, num_workers=2, {options})", "--timeout 2")
    kernel.ok("pinning.close()")

    order = "sorted" if "in_order" in options else "list"
    assert kernel.ok(f"[{order}(epoch) for epoch in epochs] == [{ALL}] * 2").result == "True"
    assert (cell.finding["code"], cell.finding["severity"]) == (code, "note")
    assert "on sample 21" in cell.text or code == "worker-killed"
    assert "Random augmentations" in cell.text
    assert "damaged file" not in cell.text


def test_a_death_while_the_loop_computes_raises_nothing_there(kernel):
    cell = kernel.quiet("""
        %%guarded_train --recover
        got = []
        for batch in DataLoader(Rows(), 4, num_workers=2):
            got += batch.tolist()
            if len(got) == 8:
                multiprocessing.active_children()[0].kill()
                time.sleep(1)
        got == list(range(64))
    """)

    assert cell.result == "True"


def test_a_persistent_worker_that_dies_between_epochs(kernel):
    cell = kernel.quiet(f"""
        %%guarded_train --recover
        loader = DataLoader(Rows(), 4, num_workers=2, persistent_workers=True)
        seen(loader)
        loader._iterator._workers[0].kill()
        seen(loader) == seen(loader) == {ALL}
    """)

    assert cell.result == "True"
    assert kernel.ok(f"same = seen(loader) == {ALL}; del loader; same").result == "True"


def test_an_unsendable_batch_is_loaded_in_a_copy_of_the_dataset(kernel):
    cell = kernel.quiet("""
        %%guarded_train --recover
        class Lazy(Rows):
            file = None
            def __getitem__(self, i):
                self.file = self.file or open(os.devnull)
                return i, threading.Lock() if i % 20 == 1 else None
        data = Lazy()
        batches = DataLoader(Subset(data, range(64)), 4, num_workers=2, collate_fn=list)
        got = [i for rows in batches for i, _ in rows]
        got == list(range(64)), data.file
    """)

    assert cell.result == "(True, None)"
    assert cell.text.count("Loaded that batch in the kernel") == 4


def test_a_sample_that_crashed_a_worker_is_never_loaded_in_the_kernel(kernel):
    cell = kernel.run("""
        %%guarded_train --recover
        here = []
        def act():
            here.append(once(os.abort)())
            return threading.Lock()
        list(DataLoader(Rows(act), 4, num_workers=2, collate_fn=list))
    """)

    assert (cell.status, cell.finding["code"], kernel.ok("here").result) == ("error", "batch-lost", "[]")


@pytest.mark.parametrize(
    ("act", "code"), [("os.abort", "worker-crashed"), ("queue.Queue().get", "worker-stuck")]
)
def test_a_sample_that_always_fails_ends_the_cell(kernel, act, code):
    cell = kernel.run(
        f"%%guarded_train --recover --timeout 2\nseen(DataLoader(Rows({act}), 4, num_workers=2))"
    )

    assert (cell.status, cell.finding["code"], cell.finding["samples"]) == ("error", code, [21])
    assert "Sample 21 has failed 3 times" in cell.text
    assert kernel.ok("multiprocessing.active_children()").result == "[]"


def test_the_datasets_own_exception_is_raised_as_torch_raises_it(kernel):
    cell = kernel.run("%%guarded_train --recover\nseen(DataLoader(Rows(lambda: 1 / 0), 4, num_workers=2))")

    assert cell.error.startswith("ZeroDivisionError: Caught ZeroDivisionError in DataLoader worker")
    assert [(each["code"], each["repaired"]) for each in cell.findings] == [("bad-sample", False)]


@pytest.mark.parametrize("act", ["queue.Queue().get", "kill"])
def test_an_iterable_dataset_is_not_resumed(kernel, act):
    cell = kernel.run(f"""
        %%guarded_train --recover --timeout 2
        class Stream(IterableDataset):
            def __iter__(self): yield from (1, 2); yield once({act})()
        list(DataLoader(Stream(), num_workers=1))
    """)

    assert cell.status == "error"
    assert "cannot be resumed safely" in cell.text


def test_a_shortage_means_less_prefetch_and_then_fewer_workers(kernel):
    cell = kernel.quiet(f"""
        %%guarded_train --recover
        class Big(int):
            def __reduce__(self):
                if get_worker_info().num_workers > 1:
                    raise RuntimeError("unable to write to file </torch_1_2>: No space left on device (28)")
                open("one-worker", "w").close()
                return int, (int(self),)
        collate = lambda rows: time.sleep(0.05) or list(map(Big, rows))
        loader = DataLoader(Rows(), 2, num_workers=4, collate_fn=collate)
        while not os.path.exists("one-worker"):
            assert seen(loader) == {ALL}
        seen(loader) == {ALL}
    """)

    assert (cell.result, cell.finding["code"]) == ("True", "shared-memory-full")
    assert "Went on with 1 worker and 1 batch prefetched" in cell.text
    assert kernel.ok("loader.num_workers").result == "4"


def test_recover_on_request(kernel):
    cell = kernel.start(
        f"%%guarded_train\nseen(DataLoader(Rows(once(queue.Queue().get)), 4, num_workers=2)) == {ALL}"
    )
    cell.wait_for_alarm()
    (folder,) = kernel.records

    assert mailbox.send(folder, Record(folder).counters[layout.RUN], "recover").done
    assert (cell.wait().result, cell.finding["severity"]) == ("True", "note")
