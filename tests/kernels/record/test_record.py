"""The flight record of a live kernel, and its mailbox."""

import shutil
import stat

import pytest

from nbguard.record import layout, mailbox
from nbguard.record.reading import Record
from tests.kernel import eventually

pytestmark = pytest.mark.linux
EPOCH = "%%guarded_train\nsum(time.sleep(0.01) or 1 for _ in DataLoader(Rows(), num_workers=2))"


def test_it_is_private_and_bounded(kernel):
    kernel.quiet("%%guarded_train\nos.write(2, b'x' * 30_000_000);")
    kernel.quiet(EPOCH)
    (folder,) = kernel.records

    assert not [path for path in [folder, *folder.rglob("*")] if stat.S_IMODE(path.stat().st_mode) & 0o077]
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 2.5 * 2**20


def test_a_command_for_an_earlier_run_is_refused(kernel):
    cell = kernel.start("%%guarded_train --observe\nprint('begun', flush=True)\ntime.sleep(99)")
    cell.wait(lambda cell: cell.stdout)
    (folder,) = kernel.records
    run = Record(folder).counters[layout.RUN]
    (folder / layout.MAILBOX / "junk.ask").write_text("{")

    assert not mailbox.send(folder, run - 1, "stop").done
    assert "time.sleep(99)" in mailbox.send(folder, run, "stacks").text
    assert mailbox.send(folder, run, "stop").done
    assert cell.wait().error == "TrainingStopped: Stopped at your request."
    assert not mailbox.send(folder, run, "stop").acknowledged
    assert not list((folder / layout.MAILBOX).iterdir())


def test_deleting_it_in_mid_run_costs_only_the_record(start_kernel):
    kernel = start_kernel()
    cell = kernel.start(EPOCH)
    shutil.rmtree(eventually(lambda: kernel.records)[0], ignore_errors=True)

    assert cell.wait().result == "64"
    assert kernel.quiet(EPOCH).result == "64"


def test_a_disk_that_takes_nothing_costs_only_the_record(start_kernel):
    kernel = start_kernel("--NbGuard.record_every_cell=False")
    kernel.ok("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))")

    cell = kernel.ok(EPOCH)

    assert (cell.result, cell.alarms) == ("64", set())
    assert "cannot keep its flight record" in cell.text
