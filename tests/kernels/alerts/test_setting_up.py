"""`nbguard notify`, `%nbguard notify`, and alerts from a script."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernel import environment, run_command
from tests.kernels.alerts.services import LOCAL, await_the_last_word, files_with, senders

WITHOUT_APPRISE = "sys.modules['apprise'] = None"


def answer(kernel, source, secret):
    cell = kernel.start(source)
    request = kernel.client.get_stdin_msg(timeout=60)
    assert request["content"]["password"]
    kernel.client.input(secret)
    return cell.wait()


def test_in_a_notebook(alerting, inbox, tmp_path):
    kernel = alerting()
    file = tmp_path / "jupyter_config_dir/nbguard/addresses.txt"
    kernel.ok("import logging; logging.basicConfig(level=0, filename='all.log')")

    kernel.quiet("%%guarded_train\npass")
    assert kernel.ok("[name for name in sys.modules if name.startswith('nbguard.alerts')]").result == "[]"
    assert not senders(tmp_path)
    (notice,) = kernel.ok("%%guarded_train --notify\npass").report["notices"]
    assert "%nbguard notify add" in notice

    refused = kernel.run("%nbguard notify add json://127.0.0.1:9/typed-in-the-cell")
    assert "now in this notebook" in refused.stderr
    assert "typed-in" not in refused.stderr
    refused = kernel.run("%%guarded_train --notify json://127.0.0.1:9/typed-in-a-flag\npass")
    assert "An address is a secret" in refused.stderr
    assert "typed-in" not in refused.stderr
    assert files_with("typed-in", kernel.records[0]) == []
    assert not file.exists()

    added = answer(kernel, "%nbguard notify add", f' "{inbox.address}" ')
    assert "Sent a test to json://***" in added.stdout
    assert inbox.next()[0] == "nbguard: this is a test"
    assert os.name != "posix" or file.stat().st_mode & 0o777 == 0o600
    assert "1. json://***" in kernel.ok("%nbguard notify").stdout

    kernel.ok(WITHOUT_APPRISE)
    (notice,) = kernel.ok("%%guarded_train\npass").report["notices"]
    assert "pip install apprise" in notice
    kernel.quiet("%%guarded_train\npass")
    assert "pip install apprise" in kernel.ok("%%guarded_train --notify\npass").text
    assert "pip install apprise" in kernel.run("%nbguard notify add").stderr
    kernel.ok("del sys.modules['apprise']")

    kernel.quiet("%%guarded_train --notify\npass")
    assert inbox.next()[0].endswith("finished")
    assert inbox.secret not in json.dumps(added.messages, default=str)
    assert files_with(inbox.secret, tmp_path) == [file]
    assert "Removed 1 address" in kernel.ok("%nbguard notify remove").stdout
    assert files_with(inbox.secret, tmp_path) == []


def test_in_a_terminal_and_a_script(inbox, tmp_path):
    env = environment(tmp_path) | LOCAL
    (tmp_path / "email.py").write_text("raise SystemExit('a file of the user was imported')")
    script = "import sys, nbguard\nfor code in (0, 3):\n    try:\n        with nbguard.guard(notify=True):\n"
    script += "            sys.exit(code)\n    except SystemExit:\n        pass\n"
    (tmp_path / "train.py").write_text(
        "import sys; here = sys.path.pop(0); import nbguard.api; sys.path.insert(0, here)\n" + script
    )

    def nbguard(*words, secret=""):
        done = run_command("notify", *words, env=env, input=secret)
        assert inbox.secret not in done.stdout + done.stderr
        return done.returncode, done.stdout + done.stderr

    status, said = nbguard("add", inbox.address)
    assert (status, "shell's history" in said) == (1, True)
    status, said = nbguard("add", secret=f"https://{inbox.place}\n")
    assert (status, "does not understand" in said) == (1, True)
    assert nbguard("add", secret=f"{inbox.address}\n")[0] == 0
    inbox.next()

    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=env, capture_output=True, timeout=90
    )

    assert done.returncode == 0, done.stderr
    assert [inbox.next()[0], inbox.next()[0]] == ["train.py finished", "train.py failed"]
    await_the_last_word(tmp_path)
    assert inbox.unread == []
    inbox.status = 403
    status, said = nbguard("test")
    assert (status, "HTTP status 403" in said) == (1, True)


@pytest.mark.linux
def test_a_script_that_is_killed(inbox, tmp_path):
    script = "import os, nbguard\nwith nbguard.guard(notify=True):\n    os.kill(os.getpid(), 15)"
    (tmp_path / "train.py").write_text(script)
    env = environment(tmp_path) | LOCAL | {"NBGUARD_NOTIFY": inbox.address}

    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=env, timeout=90)

    assert inbox.next()[0] == "train.py died"
