"""What a living kernel's cells send, and what they do not."""

import json
import os
import re

import pytest

from tests.kernel import PRELUDE, eventually
from tests.kernels.alerts.services import await_the_last_word, files_with, senders

pytestmark = pytest.mark.linux
NOTIFY = "%%guarded_train --notify\n"
SHORT_MINUTE = "import nbguard.alerts.cell; nbguard.alerts.cell.QUIET_S = {}"


def test_which_cells_alert(alerting, inbox, tmp_path):
    kernel = alerting(inbox.address)
    kernel.ok(SHORT_MINUTE.format(1))

    kernel.ok("time.sleep(1.1)")
    kernel.quiet("%%guarded_train --no-notify\ntime.sleep(1.1)")
    assert not senders(tmp_path)
    kernel.quiet("%%guarded_train\ntime.sleep(1.1)")
    title, text = inbox.next()
    assert re.fullmatch(r"train\.ipynb: Cell In\[\d+\] finished", title)
    assert re.fullmatch(r"[\d.]+ s", text)

    kernel.ok(SHORT_MINUTE.format(600))
    kernel.run("%%guarded_train\n1 / 0")
    kernel.run(f"{NOTIFY}row = 'Ada' + ' Lovelace'\nint(row + 'born 1815')")
    title, text = inbox.next()
    assert title.endswith("failed")
    assert re.match(r'The error is ValueError\.\nAt Cell In\[\d+\], line 3: int\(row \+ "…"\)', text)
    assert title.split()[2] in text

    kernel.ok("%nbguard auto")
    kernel.ok("with nbguard.guard(notify=True): pass")
    assert inbox.next()[0].endswith("finished")
    kernel.ok("%config NbGuard.notify = True")
    kernel.ok("%%guarded_train --no-notify\npass")
    kernel.run("%nbguard off\n[][0]")
    assert "IndexError" in inbox.next()[1]

    cell = kernel.start(f"{NOTIFY}print(1, flush=True); time.sleep(99)").wait(lambda cell: cell.stdout)
    kernel.manager.interrupt_kernel()
    cell.wait()
    caught = "try:\n    print(1, flush=True); time.sleep(99)\nexcept KeyboardInterrupt:\n    pass"
    cell = kernel.start(NOTIFY + caught).wait(lambda cell: cell.stdout)
    kernel.manager.interrupt_kernel()
    cell.wait()
    cell = kernel.start(f"{NOTIFY}print(1, flush=True); time.sleep(99)").wait(lambda cell: cell.stdout)
    eventually(lambda: kernel.ask("stop").done)
    assert cell.wait().report["state"] == "stopped"

    (sender,) = senders(tmp_path)
    for process in (sender, kernel.companion):
        assert inbox.secret not in str([process.cmdline(), process.environ()])
    assert kernel.ok("'apprise' in sys.modules").result == "False"
    assert files_with(inbox.secret, tmp_path) == []
    kernel.start(f"{NOTIFY}print(1, flush=True); time.sleep(99)").wait(lambda cell: cell.stdout)
    kernel.restart()
    await_the_last_word(tmp_path)
    assert inbox.unread == []
    assert "Lovelace" not in json.dumps(inbox.messages)


def test_a_stuck_worker_its_clearing_and_a_timeout(alerting, inbox, tmp_path):
    kernel = alerting(inbox.address, prelude=PRELUDE)
    kernel.ok("""
        import nbguard.patterns.waits
        nbguard.patterns.waits.BLOCKED_S = nbguard.patterns.waits.BUSY_S = 2
        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.3)
            return 0
        net = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        gate = multiprocessing.Event()
        threading.Thread(target=lambda: (await_file("go"), gate.set())).start()
        loader = DataLoader(Rows(lambda: int(gate.wait())), 4, num_workers=1)
    """)
    cell = kernel.start("""
        %%guarded_train --notify --checkpoint-every 0.01
        for epoch in range(2):
            for x in loader:
                optimizer.zero_grad(); net(x.float()[:, None]).sum().backward(); optimizer.step()
                time.sleep(0.05)
        while not os.path.exists("end"):
            sum(range(100_000)); time.sleep(0.05)
    """)

    title, text = inbox.next()
    assert title.endswith("is stuck")
    assert re.search(r"Worker 0 .*\[worker-stuck\]\nThe sample's index is 21\.\nAt Cell In\[", text)
    assert re.search(r"epoch 1 of 2.*checkpoint .* old", text)
    (tmp_path / "go").touch()
    assert inbox.next()[0].endswith("is running again")
    (tmp_path / "end").touch()
    assert inbox.next()[0].endswith("finished")
    assert cell.wait().status == "ok"

    kernel.run("%%guarded_train --notify --timeout 1\ngate.clear(); list(loader)")
    title, text = inbox.next()
    assert title.endswith("was stopped")
    assert "[worker-stuck]" in text

    kernel.run("""
        %%guarded_train --notify
        for y in DataLoader(Rows(lambda: 987654, size=32), 32):
            nn.functional.cross_entropy(torch.ones(32, 40), y)
    """)
    title, text = inbox.next()
    assert title.endswith("failed")
    assert "[label-out-of-range]" in text
    assert "987654" not in text.replace(",", "")

    child = "import os, nbguard\nwith nbguard.guard(notify=True): pass"
    kernel.ok(f"%%guarded_train --no-notify\nsubprocess.run([sys.executable, '-c', {child!r}], check=True)")
    assert files_with(inbox.secret, tmp_path) == []
    kernel.restart()
    await_the_last_word(tmp_path)
    assert inbox.unread == []


def test_a_service_that_hangs_holds_up_neither_the_cell_nor_another_service(alerting, inbox, request):
    other = type(inbox)()
    request.addfinalizer(other.close)
    inbox.status = None
    kernel = alerting(inbox.address, other.address)

    cell = kernel.quiet(f"{NOTIFY}pass")
    assert other.next()[0].endswith("finished")
    inbox.next()
    inbox.status = 503
    kernel.quiet("%%guarded_train\npass")

    cell.status = None  # so that it reads the update that comes after the cell's end
    (notice,) = cell.wait(lambda cell: cell.report["notices"]).report["notices"]
    assert notice.startswith("nbguard could not send an alert to json://***.")
    assert "503" in notice
    assert len(inbox.messages) == 3
    assert inbox.secret not in json.dumps(cell.cards)
    assert files_with(inbox.secret, kernel.folder) == []
    kernel.quiet("%%guarded_train\npass")


def test_a_sender_that_is_killed_is_replaced(alerting, inbox, tmp_path):
    kernel = alerting(inbox.address)
    kernel.quiet("%%guarded_train\npass")

    senders(tmp_path)[0].kill()
    await_the_last_word(tmp_path)
    kernel.quiet(f"{NOTIFY}pass")

    assert inbox.next()[0].endswith("finished")


@pytest.mark.skipif(
    not os.getenv("NBGUARD_SLOW_ALERTS"), reason="takes a real minute: set NBGUARD_SLOW_ALERTS"
)
def test_a_freeze_in_the_first_minute_is_told_after_it(alerting, inbox):
    kernel = alerting(inbox.address)

    kernel.start("%%guarded_train\nctypes.PyDLL(None).sleep(300)")

    title, text = inbox.next(limit=120)
    assert title.endswith("is frozen")
    assert text.splitlines()[-1].startswith("1 min")
