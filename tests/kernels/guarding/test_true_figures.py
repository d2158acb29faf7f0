"""What the card and the sidebar say of a run is what is happening in it."""

import shutil

import psutil
import pytest

from nbguard.outside.status_reader import StatusReader
from tests.kernel import eventually

pytestmark = pytest.mark.linux
UNTIL_TOLD = "while not os.path.exists('go'):\n    time.sleep(0.05)\nos.remove('go')"


def status(kernel):
    return StatusReader().look(kernel.records[-1])


def test_memory_counts_shared_pages_once(kernel):
    kernel.ok("ballast = torch.ones(50_000_000)")
    cell = kernel.start(
        f"%%guarded_train\nbatches = iter(DataLoader(Rows(), num_workers=4))\nnext(batches)\n{UNTIL_TOLD}"
    )
    cell.wait(lambda cell: cell.cards and cell.report["elapsed"] > 4)
    root = psutil.Process(kernel.pid)
    family = [root, *(child for child in root.children() if "nbguard.companion" not in str(child.cmdline()))]
    memory = [process.memory_full_info() for process in family]
    shown = status(kernel).timeline[-1].rss
    workers = [worker.rss for worker in status(kernel).report.loaders[0].workers]
    (kernel.folder / "go").touch()
    cell.wait(), kernel.ok("del ballast, batches")

    assert sum(each.rss for each in memory) > 3 * shown
    assert shown == pytest.approx(sum(each.pss for each in memory), rel=0.3)
    assert all(0 < own < 100e6 for own in workers)  # none has a copy of the 200 MB of ballast


def test_memory_includes_the_ranks(kernel):
    cell = kernel.start("""
        %%guarded_train
        def work(rank):
            torch.set_num_threads(1)  # the kernel's OpenMP threads are not forked
            ballast = torch.ones(100_000_000)
            for _ in DataLoader(range(10**6)):
                if os.path.exists("go"): return
                time.sleep(0.05)
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        os.remove("go")
    """)
    wanted = pytest.approx(psutil.Process(kernel.pid).memory_info().rss + 2 * 400e6, abs=200e6)

    eventually(lambda: cell.wait(lambda cell: cell.cards) and status(kernel).timeline[-1:] != ())
    eventually(lambda: status(kernel).timeline[-1].rss == wanted)
    (kernel.folder / "go").touch()

    assert (cell.wait().report["state"], len(cell.report["ranks"])) == ("finished", 2)


@pytest.mark.parametrize("bar", ["tqdm.tqdm", "tqdm.auto.tqdm"])
@pytest.mark.parametrize("options", ["", "num_workers=1", "num_workers=1, persistent_workers=True"])
def test_epochs_under_a_bar(kernel, bar, options):
    cell = kernel.quiet(f"""
        %%guarded_train
        import gc, tqdm.auto
        loader = DataLoader(Rows(), 8, {options})
        for epoch in range(3):
            list({bar}(loader))
        del loader
        gc.collect()
    """)

    assert [(each["epoch"], each["batch"]) for each in cell.report["loaders"]] == [(3, 8)]


def test_a_sample_that_always_hangs_is_being_retried(kernel):
    loader = "DataLoader(Rows(lambda: queue.Queue().get()), num_workers=1)"
    cell = kernel.start(f"%%guarded_train --recover --timeout 2\nlist({loader})")

    cell.wait(lambda cell: cell.cards and "retrying" in cell.text)

    assert "every sample still arrives" not in cell.text
    eventually(lambda: status(kernel).state == "retrying")
    assert cell.wait().report["state"] == "stopped"


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("afterwards", "state", "lead"),
    [("pass", "interrupted", "Worker 0"), ("list(DataLoader(Rows()))", "finished", "Interrupted, and")],
)
def test_a_hang_ended_by_a_caught_interrupt_did_not_pass(kernel, afterwards, state, lead):
    cell = kernel.start(f"""
        %%guarded_train
        try:
            list(DataLoader(Rows(lambda: queue.Queue().get()), num_workers=1))
        except KeyboardInterrupt:
            {afterwards}
    """).wait_for_alarm()

    kernel.manager.interrupt_kernel()

    assert (cell.wait().report["state"], cell.finding["title"][: len(lead)]) == (state, lead)
    assert "Passed" not in cell.text


def test_a_deleted_record_is_mentioned_and_still_explains_a_crash(start_kernel):
    kernel = start_kernel(prelude="import ctypes, os, time")
    cell = kernel.start(f"%%guarded_train\n{UNTIL_TOLD}\nctypes.string_at(0)").wait(lambda cell: cell.cards)

    # It is moved first, since the watchdog may write a new file in it while it is being emptied.
    shutil.rmtree(kernel.records[0].rename(kernel.folder / "deleted"))

    cell.wait(lambda cell: "was deleted, and has been made again" in cell.text)
    (kernel.folder / "go").touch()
    assert cell.wait().status == "died"
    assert "line 5: ctypes.string_at(0)" in kernel.restart(now=True).text


def test_a_dead_companion_is_mentioned_and_replaced(start_kernel):
    kernel = start_kernel(prelude="import os, time")
    cell = kernel.start(f"%%guarded_train\n{UNTIL_TOLD}\nos.write(2, b'heard');").wait(
        lambda cell: cell.cards
    )
    companion = kernel.companion

    companion.kill()

    cell.wait(lambda cell: "has been started again" in cell.text)
    successor = kernel.companion
    (kernel.folder / "go").touch()
    assert (successor != companion, cell.wait().stderr.strip()) == (True, "heard")
