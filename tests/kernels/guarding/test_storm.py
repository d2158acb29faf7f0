"""Abuse. NBGUARD_STORM=full gives the long form."""

import ast
import contextlib
import os
import random
import shutil
import time

import pytest

from tests.kernel import Cell, eventually

FULL = os.getenv("NBGUARD_STORM") == "full"
pytestmark = [pytest.mark.linux, pytest.mark.slow, pytest.mark.timeout(1500 if FULL else 180)]

SETUP = """
import gc, psutil
def train(act=None, pause=0):
    torch.manual_seed(0)
    net = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4)
    for x in DataLoader(Rows(act and (lambda: act() and 0 or 21), size=32), 4, shuffle=True, num_workers=2):
        optimizer.zero_grad(); net(x[:, None].float()).square().mean().backward(); optimizer.step()
        time.sleep(pause)
    return net.weight.item()
def state():
    loaders = torch.utils.data.dataloader
    classes = DataLoader, loaders._BaseDataLoaderIter, loaders._MultiProcessingDataLoaderIter
    caught = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
    return (os.fstat(2).st_ino, [str(signal.getsignal(n)) for n in signal.valid_signals()], caught,
            [id(value) for cls in classes for value in vars(cls).values()], id(threading.excepthook),
            os.getenv("PYTHONPATH"), len(sys.meta_path))
"""
# Observers and diagnoses have test_isolation.py.
PROBES = [
    "actions.commands.Commands.act",
    "actions.recover.Recover.consider",
    "actions.stop.Stop.amend",
    "guarding.recorder.Recorder.write",
    "guarding.recorder.Recorder.beat",
    "guarding.assessment.diagnose",
    "companion.relay.StderrRelay.read",
    "notebook.card.Card.show",
    "loader.tracks.Tracks.begin_epoch",
    "loader.worker_handle.WorkerHandle.refresh",
    "loader.repair.repairs.Repairs.enlist",
    "agent.sender.SenderWatch.__init__",
    "agent.inheritance.Inheritance.__init__",
    "agent.stacks.StackService.__init__",
]


def between_cells(kernel):
    """A front end's own request is neither guarded nor recorded."""
    kernel.ok("pass")  # which arms faulthandler again, after a guard
    return Cell(kernel, "state()", store_history=False).wait().result or pytest.fail("it gave no state")


@pytest.fixture
def storm(start_kernel):
    """Afterwards the training gives what it gave, and the kernel is as it was."""
    kernel = start_kernel()
    kernel.ok(SETUP)
    kernel.expected = kernel.ok("train()").result
    before = between_cells(kernel)
    yield kernel
    assert kernel.ok("%%guarded_train\ntrain()").result == kernel.expected
    assert between_cells(kernel) == before


def test_cell_after_cell(storm):
    usage = "gc.collect(); me = psutil.Process(); me.num_fds(), me.num_threads(), me.memory_info().rss >> 20"

    def after(count):
        for number in range(count):
            storm.quiet("%%guarded_train\n" + ("train();" if number % 10 == 0 else "pass"))
        return ast.literal_eval(storm.ok(usage).result)

    descriptors, threads, memory = after(20)

    assert after(1000 if FULL else 100)[2] - memory < 20
    # ipykernel opens a socket for each thread that sends output, and closes dead threads' every 10 s.
    eventually(lambda: (now := after(0))[0] <= descriptors and now[1] <= threads)


# An interrupt in the middle of ipykernel's reply tears that message and the next, with or without nbguard.
ONLY_IN_CELLS = """
shell = get_ipython()
def run_cell(*args, stock=shell.run_cell, **options):
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return stock(*args, **options)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
shell.run_cell, shell.kernel.pre_handler_hook = run_cell, lambda: None
"""


def test_an_interrupt_during_set_up_still_stops_the_cell(storm):
    storm.ok("""
        from nbguard.loader.tap import Tap
        install = Tap.install
        def interrupted_once(tap):
            Tap.install = install
            signal.raise_signal(signal.SIGINT), install(tap)
        Tap.install = interrupted_once
        %nbguard auto
    """)

    cell = storm.run("time.sleep(60)")

    assert cell.error.startswith("KeyboardInterrupt")
    storm.ok("%nbguard off")


def test_interrupts_at_random_moments(storm):
    storm.ok(ONLY_IN_CELLS)
    dice = random.Random(0)
    for _ in range(200 if FULL else 30):
        endless = dice.random() < 0.5  # so that only the interrupt can end it
        source = (
            "print('begun', flush=True); train(); time.sleep(999)"
            if endless
            else dice.choice(["pass", "train()"])
        )
        cell = storm.start(f"%%guarded_train\n{source}")
        cell.wait(lambda cell, endless=endless: cell.stdout if endless else len(cell.messages) > 1)
        time.sleep(dice.choice([0.003, 0.1]) * dice.random())
        storm.manager.interrupt_kernel()
        cell.replies = False  # ipykernel sends none when the interrupt lands in its own code
        # Python itself drops one that lands in a destructor, such as the iterator's.
        if cell.wait(lambda cell: "Exception ignored" in cell.stderr).status is None:
            storm.manager.interrupt_kernel()
        cell.wait()

        assert not cell.alarms, cell.text
        assert cell.result in (None, storm.expected)
        # There may be no error to read: torch's SIGCHLD handler can raise while IPython writes it.
        assert not endless or cell.report["state"] in ("interrupted", "failed"), cell.stderr + cell.text


def test_a_flood_of_broken_text_with_the_gil_held(storm):
    size = 10**8 if FULL else 10**7
    flood = f"lambda: ctypes.PyDLL(None).write(2, b'\\xff\\xfe bad\\n' * {size // 7}, {size // 7 * 7})"

    cell = storm.quiet(f"%%guarded_train\ntrain({flood})")

    assert cell.result == storm.expected
    assert len(cell.stderr) < 100_000


def lead_to_a_full_disk(path):
    """The name is taken for a moment in each write."""
    with contextlib.suppress(FileExistsError):
        path.symlink_to("/dev/full")
        return True


@pytest.mark.parametrize("blow", ["deleted", "full", "companion"])
def test_a_blow_in_mid_run(storm, blow):
    storm.quiet("%%guarded_train\npass")
    companion = storm.companion
    cell = storm.start("%%guarded_train\n[train(pause=0.1) for _ in range(3)][-1]")
    cell.wait(lambda cell: cell.cards and cell.report["loaders"])
    if blow == "companion":
        companion.kill()
    elif blow == "deleted":
        shutil.rmtree(storm.records[0].parent, ignore_errors=True)
    else:
        eventually(lambda: lead_to_a_full_disk(storm.records[0] / "state.json.new"))

    assert (cell.wait().result, cell.alarms) == (storm.expected, set())
    assert (cell.report["state"], cell.report["loaders"][0]["epoch"]) == ("finished", 3)
    after = storm.run(
        "%%guarded_train\nos.write(2, b'heard'); list(DataLoader(Rows(threading.Lock), num_workers=1, collate_fn=list))"
    )
    assert (after.alarms, "heard" in after.stderr) == ({"batch-lost"}, True)


def test_a_fault_in_each_probe(storm):
    storm.ok("nbguard.run.fault_isolation._STRIKES = 1")  # a short cell may not come to a third
    for probe in PROBES:
        storm.ok(
            f"from unittest import mock; fault = mock.patch('nbguard.{probe}', side_effect=KeyError); fault.start();"
        )
        cell = storm.run("%%guarded_train\ntrain(pause=0.1)")
        storm.ok("fault.stop()")

        assert (probe, cell.result, cell.alarms, cell.stderr) == (probe, storm.expected, set(), "")
        # With the display off, only the record has the report.
        report = cell.report if cell.cards else storm.command("report")
        assert (probe, any("KeyError" in notice for notice in report["notices"])) == (probe, True)
    storm.ok("nbguard.run.fault_isolation._STRIKES = 3")


def test_forks_while_the_watchdog_runs(storm):
    cell = storm.start(f"""
        %%guarded_train
        import linecache, logging, json, traceback
        def child():
            os.write(2, b""), logging.getLogger("x").info("x"), traceback.format_stack(), psutil.Process().threads()
            __import__("colorsys"), threading.Thread(target=int).start()
        codes = set()
        for _ in DataLoader(range({3000 if FULL else 200})):
            if not (pid := os.fork()):
                signal.alarm(20), child(), os._exit(0)
            codes.add(os.waitpid(pid, 0)[1])
        codes
    """)

    assert (cell.wait(limit=1400).result, cell.alarms) == ("{0}", set())
