"""A kernel that is frozen or dead, and a machine that vanishes."""

import os
import re
import signal
import time

import pytest

from tests.kernel import end_tree, eventually
from tests.kernels.alerts.services import await_the_last_word, files_with, senders

pytestmark = pytest.mark.linux
NOTIFY = "%%guarded_train --notify\n"
WAITS = f"{NOTIFY}print('begun', flush=True)\ntime.sleep(99)"


@pytest.fixture
def topic(inbox):
    return inbox.secret


def test_a_segfault(alerting, inbox, tmp_path):
    kernel = alerting(inbox.address)

    kernel.run(f"{NOTIFY}print('a patient', file=sys.stderr)\nctypes.string_at(0)")

    title, text = inbox.next()
    assert title.endswith("died")
    assert re.search(r"crashed with SIGSEGV.*\[kernel-crashed\]\nAt Cell In\[\d+\], line 3: ctypes", text)
    assert "patient" not in text
    await_the_last_word(tmp_path)
    assert inbox.unread == []
    assert files_with(inbox.secret, tmp_path) == []
    assert kernel.restart(now=True).finding["code"] == "kernel-crashed"


def test_a_sigkill_is_told_and_the_delayed_message_withdrawn(alerting, ntfy, topic, tmp_path):
    kernel = alerting(f"ntfy://{ntfy.host}/{topic}")
    kernel.start(WAITS)
    eventually(lambda: ntfy.delayed(topic))

    os.kill(kernel.pid, signal.SIGKILL)

    await_the_last_word(tmp_path)
    (message,) = ntfy.delivered(topic)
    assert "killed by SIGKILL" in message["message"]
    assert "line 3: time.sleep(99)" in message["message"]
    assert ntfy.delayed(topic) == []


def test_a_held_gil_and_then_a_restart(alerting, inbox, tmp_path):
    kernel = alerting(inbox.address)

    kernel.start(f"{NOTIFY}ctypes.PyDLL(None).sleep(99)")

    title, text = inbox.next()
    assert title.endswith("is frozen")
    assert re.search(r"\[kernel-frozen\]\nAt Cell In\[\d+\], line 2: ctypes", text)
    kernel.restart()
    await_the_last_word(tmp_path)
    assert inbox.unread == []


def test_a_machine_that_sleeps_has_not_frozen(alerting, inbox, tmp_path):
    kernel = alerting(inbox.address)
    cell = kernel.start(
        f"{NOTIFY}print('begun', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.1)"
    )
    cell.wait(lambda cell: cell.stdout)
    (sender,) = senders(tmp_path)
    eventually(lambda: sender.num_threads() > 2)

    sender.suspend()
    os.kill(kernel.pid, signal.SIGSTOP)
    time.sleep(11)
    sender.resume()
    time.sleep(1)
    os.kill(kernel.pid, signal.SIGCONT)
    time.sleep(1)
    (tmp_path / "go").touch()

    assert inbox.next()[0].endswith("finished")


def test_vs_codes_restart_is_no_death(alerting, inbox, tmp_path):
    kernel = alerting(inbox.address)
    kernel.ok("__vsc_ipynb_file__ = '/notebooks/train.ipynb'")
    kernel.start(WAITS).wait(lambda cell: cell.stdout)

    kernel.companion.terminate()
    os.kill(kernel.pid, signal.SIGTERM)

    await_the_last_word(tmp_path)
    assert inbox.messages == []


def test_the_delayed_message_is_withdrawn_unless_every_process_is_killed(
    alerting, ntfy, topic, inbox, tmp_path
):
    kernel = alerting(f"ntfy://{ntfy.host}/{topic}", f"ntfy://{inbox.place}")  # the second is an old server

    cell = kernel.start(f"{NOTIFY}while not os.path.exists('go'): time.sleep(0.1)")
    eventually(lambda: ntfy.delayed(topic) and inbox.refused)
    (tmp_path / "go").touch()
    cell.wait()
    eventually(lambda: not ntfy.delayed(topic))

    kernel.start(WAITS)
    eventually(lambda: ntfy.delayed(topic))
    for process in (*senders(tmp_path), kernel.companion):
        process.kill()
    end_tree(kernel.pid)

    (left,) = ntfy.delayed(topic)
    assert left["title"] == "train.ipynb is no longer heard from"
    assert 30 * 60 < left["time"] - time.time() <= 45 * 60
    assert [each["title"].split()[-1] for each in ntfy.delivered(topic)] == ["finished"]
    assert inbox.next()[0].endswith("finished")
    assert (len(inbox.refused), inbox.unread) == (1, [])
    assert files_with(topic, tmp_path) == []
