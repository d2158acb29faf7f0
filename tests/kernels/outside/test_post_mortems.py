"""What the next kernel, and the command line, say of one that died or froze."""

import platform
import re
import subprocess
import sys

import psutil
import pytest

from nbguard.record.reading import Record
from tests.cgroups import Cgroup
from tests.kernel import eventually

pytestmark = pytest.mark.linux
PRELUDE = """
import ctypes, os, signal, time
libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
def say(words):
    libc.write(2, words.encode(), len(words))
"""
# No other thread gets the GIL between the pause and the exit, so none can wake the companion.
PAUSE_AND_EXIT = """
say('std::bad_alloc'); time.sleep(0.5); __import__('sys').setswitchinterval(99); time.sleep(0.1)
libc.kill(os.getpid(), signal.SIGSTOP); libc._exit(2)"""
OPENMP = "OMP: Error #15: Initializing libiomp5md.dll, but found libiomp5md.dll already initialized."
CUDNN = "Could not load library libcudnn_cnn_infer.so.8. Error: libnvrtc.so: cannot open shared object file"


@pytest.fixture
def kernel(start_kernel):
    return start_kernel(prelude=PRELUDE)


@pytest.mark.parametrize(
    ("act", "code", "words"),
    [
        ("ctypes.string_at(0)", "kernel-crashed", "in step: def step(): ctypes.string_at(0)"),
        ("say('free(): invalid pointer'); libc.abort()", "kernel-crashed", "Last words: free(): invalid"),
        (
            "signal.raise_signal(signal.SIGILL)",
            "kernel-crashed",
            "Cell In[4], line 1, in step: def step(): signal",
        ),
        ("say('MKL FATAL ERROR'); libc._exit(2)", "kernel-crashed", "exit code 2"),
        (f"say({OPENMP!r}); libc.abort()", "duplicate-openmp", "can give wrong results"),
        (f"say({CUDNN!r}); libc.abort()", "cuda-library-missing", "libcudnn_cnn_infer.so.8"),
        ("say('  what():  std::bad_alloc'); libc.abort()", "out-of-memory", "SIGABRT"),
        ("say('MemoryError'); os.kill(os.getpid(), signal.SIGKILL)", "kernel-killed", "SIGKILL"),
        (f"say({OPENMP!r}); time.sleep(3); ctypes.string_at(0)", "kernel-crashed", "SIGSEGV"),
    ],
)
def test_a_death_is_told_once(kernel, act, code, words):
    kernel.ok(f"def step(): {act}")
    assert kernel.run("%%guarded_train\nstep()").status == "died"

    told = kernel.restart(now=True)

    assert [finding["code"] for finding in told.findings] == [code]
    assert words in told.text
    assert not kernel.ok("%reload_ext nbguard").cards
    assert kernel.command("report")["findings"] == told.findings


def test_a_crash_in_a_cell_with_no_guard(kernel):
    kernel.ok("def show(image): say('qt.qpa.xcb: could not connect to display'); libc.abort()")
    assert kernel.run("show(None)").status == "died"

    told = kernel.restart(now=True)

    assert "in show: def show(image)" in told.text
    assert "plt.imshow in place of cv2.imshow" in told.text


@pytest.mark.parametrize("magic", ["%%guarded_train", "pass"])
def test_a_kill_leaves_the_last_line_and_the_memory(kernel, magic):
    kernel.ok("def expand():\n    rows = bytearray(b'x' * 2**28)\n    print(flush=True); time.sleep(99)")
    kernel.start(f"{magic}\nexpand()").wait(lambda cell: cell.stdout)
    eventually(lambda: (seen := Record(kernel.records[0]).last_seen(0)) and seen.frames[-1].line == 3)
    psutil.Process(kernel.pid).kill()
    eventually(lambda: not kernel.manager.is_alive())

    told = kernel.restart(now=True)

    assert re.search(r"Last seen, .* line 3, in expand", told.text)
    assert float(re.search(r"then held ([\d.]+) MiB", told.text)[1]) > 256


def test_the_record_of_every_cell_can_be_turned_off(start_kernel):
    kernel = start_kernel("--NbGuard.record_every_cell=False", prelude="pass")

    assert (kernel.records, kernel.companion) == ([], None)


def die_unwitnessed(kernel):
    """The kernel exits while its companion is stopped. Gives that companion."""
    kernel.start(f"%%guarded_train\n{PAUSE_AND_EXIT}")
    process = psutil.Process(kernel.pid)
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    companion = kernel.companion
    companion.suspend(), process.resume()
    eventually(lambda: process.status() == psutil.STATUS_ZOMBIE)
    return companion


@pytest.mark.parametrize("first", ["companion", "parent"])
def test_whoever_sees_the_death_first(kernel, first):
    companion, (record,) = die_unwitnessed(kernel), kernel.records
    if first == "parent":
        eventually(lambda: not kernel.manager.is_alive())
    companion.resume()
    eventually((record / "end.json").exists)

    told = kernel.restart(now=True)

    keeps_the_status = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (6, 15)
    assert ("exit code 2" if first == "companion" or keeps_the_status else "is unknown") in told.text


def test_with_no_status_no_cause_is_claimed(kernel):
    die_unwitnessed(kernel).kill()

    told = kernel.restart(now=True)

    assert (told.finding["code"], told.finding["title"]) == (
        "kernel-killed",
        "The kernel died, and the cause is unknown",
    )
    assert "Last words: std::bad_alloc" in told.text


def test_a_kernel_that_dies_at_once_has_a_witness(kernel):
    kernel.start("%%guarded_train\nlibc._exit(2)")
    eventually(lambda: not kernel.manager.is_alive())

    assert "exit code 2" in kernel.restart(now=True).text


def test_out_of_memory_with_its_trend_and_batch(start_kernel, tmp_path):
    kernel, group = start_kernel(), Cgroup(tmp_path / "system", 2, limit=2**30)
    kernel.ok(f"%config NbGuard.system_root = {str(group.root)!r}")
    kernel.run(f"""
        %%guarded_train
        for step, batch in enumerate(DataLoader(range(400), 4)):
            open("usage", "w").write(str(step * 2**24))
            os.replace("usage", {str(group.usage)!r})
            time.sleep(0.06)
            if step == 60:
                open({str(group.events)!r}, "w").write("oom_kill 1")
                os.kill(os.getpid(), signal.SIGKILL)
    """)

    told = kernel.restart(now=True)

    assert told.finding["code"] == "out-of-memory"
    assert "batch 61 of 100" in told.text
    assert "of 1 GiB for this container or job (its cgroup), up from" in told.text


@pytest.mark.parametrize(
    ("cell", "now"),
    [
        ("pass", False),
        ("pass", True),
        ("time.sleep(99)", False),
        ("while True:\n  try: time.sleep(99)\n  except KeyboardInterrupt: pass", False),
        ("while True: libc.pthread_mutex_lock(mutex)", False),
    ],
)
def test_a_restart_that_was_asked_for_is_no_crash(kernel, cell, now):
    running = kernel.start(f"%%guarded_train\nprint('begun', flush=True); time.sleep(0.5)\n{cell}")
    running.wait(lambda running: running.stdout and cell != "pass")
    eventually(lambda: kernel.command("status")["kernels"][0]["report"])

    assert not kernel.restart(now).cards


def test_another_notebooks_death_is_not_told(start_kernel):
    start_kernel(prelude=PRELUDE, env={"JPY_SESSION_NAME": "a.ipynb"}).run("%%guarded_train\nlibc.abort()")

    assert not start_kernel(prelude="", env={"JPY_SESSION_NAME": "b.ipynb"}).loading.cards
    assert start_kernel(prelude="", env={"JPY_SESSION_NAME": "a.ipynb"}).loading.cards


def test_a_frozen_kernel_now_and_after_its_restart(kernel):
    # Threads that wait for the GIL use CPU, and many of them must not pass for work.
    kernel.ok("""
        import threading, time
        for _ in range(8):
            threading.Thread(target=lambda: [time.sleep(0.1) for _ in range(999)]).start()
    """)
    kernel.start("%%guarded_train\nwhile True:\n    libc.pthread_mutex_lock(mutex)")

    (status,) = eventually(lambda: [k for k in kernel.command("status")["kernels"] if k["state"] == "frozen"])

    assert (status["pid"], status["findings"][0]["severity"]) == (kernel.pid, "warning")
    assert "line 3: libc.pthread_mutex_lock(mutex)" in status["findings"][0]["evidence"][0]
    told = kernel.restart()
    assert told.finding["code"] == "kernel-frozen"
    assert "libc.pthread_mutex_lock(mutex)" in told.text


def test_long_work_with_the_gil_held_is_only_a_note(kernel):
    kernel.start("%%guarded_train\nsum(range(10**12))")

    (status,) = eventually(
        lambda: [
            k for k in kernel.command("status")["kernels"] if k["age"] > 11 and k["state"] != "not-guarded"
        ]
    )

    assert (status["state"], status["findings"][0]["severity"]) == ("slow", "note")


def test_the_users_own_faulthandler_is_left_alone(kernel):
    kernel.quiet(
        "%%guarded_train\nimport faulthandler; log = open('mine.log', 'w'); faulthandler.enable(log)"
    )

    assert kernel.ok("faulthandler.is_enabled()").result == "True"


@pytest.mark.parametrize(
    "lack", ["del os.pidfd_open", "death_watch.hold = lambda pid: None"], ids=["conda", "old Linux"]
)
def test_a_freeze_is_seen_without_pidfd_open(lack):
    """The witness's parent stands for a kernel whose heartbeat has stopped."""
    watching = f"""if True:
        import os, signal
        from nbguard.companion import death_watch
        from nbguard.record import layout
        os.pidfd_open = None
        {lack}
        death_watch._LOOK_EVERY_S = 0.1
        counters = {{layout.HEARTBEAT: 1, layout.RUNNING: 1, layout.STACK_SIGNAL: signal.SIGUSR1}}
        death_watch._watch_for_freezes(os.getppid(), death_watch.hold(os.getppid()), counters | {{layout.WATCHDOG_THREAD: os.getppid()}})
    """
    frozen = f"""if True:
        import signal, subprocess, sys
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit("asked for its stacks"))
        subprocess.run([sys.executable, "-c", {watching!r}])
    """

    done = subprocess.run([sys.executable, "-c", frozen], capture_output=True, text=True, timeout=60)

    assert done.stderr == "asked for its stacks\n"


def test_a_death_offers_the_checkpoint(start_kernel):
    kernel = start_kernel()
    body = "for x in DataLoader(torch.ones(999, 1)):\n    model(x).backward(), time.sleep(0.02)"
    kernel.ok("model = nn.Linear(1, 1)")
    kernel.start(f"%%guarded_train --resume --checkpoint-every 0.2\n{body}").wait(
        lambda cell: cell.cards and " old" in cell.text
    )
    eventually(lambda: (kept := Record(kernel.records[0]).evidence.training.checkpoint) and kept.at)
    psutil.Process(kernel.pid).kill()
    eventually(lambda: not kernel.manager.is_alive())

    card = kernel.restart(now=True)
    offer = card.finding["fixes"][-1]

    assert "no checkpoint" not in card.text
    assert offer["summary"].startswith("A checkpoint holds")
    assert offer["cell"].strip() == f"%%guarded_train --resume --checkpoint-every 0.2\n{body}"
