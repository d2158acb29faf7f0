"""A real kernel, and what a front end would see of it."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from jupyter_client.manager import KernelManager

from nbguard.record import layout, mailbox
from nbguard.record.reading import Record
from nbguard.record.ring import RingFile

MIME = "application/vnd.nbguard.report+json"
PRELUDE = """\
import ctypes, multiprocessing, os, queue, signal, subprocess, sys, threading, time, warnings
import numpy as np, torch
from torch import nn
from torch.utils.data import *
import nbguard
warnings.filterwarnings("ignore", "This DataLoader will create")
if sys.platform == "linux":  # the tests of other start methods ask for them
    multiprocessing.set_start_method("fork", force=True)

class Rows(Dataset):
    '''Gives its index, except that sample `at` is whatever `act` returns.'''
    def __init__(self, act=None, at=21, size=64):
        self.act, self.at, self.size = act, at, size
    def __len__(self):
        return self.size
    def __getitem__(self, i):
        return self.act() if self.act and i == self.at else i
"""


class Cell:
    """One execution. Its attributes fill in as `wait` reads the kernel's messages."""

    def __init__(self, kernel, source, **options):
        self.kernel = kernel
        self.messages, self.cards, self.replies = [], [], True
        self.stdout = self.stderr = self.error = ""
        self.traceback = self.result = self.status = None
        self.id = kernel.client.execute(
            textwrap.dedent(source).strip("\n"), **{"allow_stdin": True, "stop_on_error": False} | options
        )

    @property
    def reports(self):
        return [card[MIME] for card in self.cards]

    @property
    def report(self):
        return self.cards[-1][MIME]

    @property
    def findings(self):
        return self.report["findings"] if self.cards else []

    @property
    def finding(self):
        return self.findings[0]

    @property
    def text(self):
        return self.cards[-1]["text/plain"]

    @property
    def alarms(self):
        """The codes of every warning and error shown at any moment."""
        return {f["code"] for card in self.cards for f in card[MIME]["findings"] if f["severity"] != "note"}

    def wait(self, until=lambda cell: False, limit=90):
        deadline = time.monotonic() + limit
        while self.status is None and not until(self):
            assert time.monotonic() < deadline, f"still running: {self.cards and self.text} {self.stderr}"
            try:
                self.take(self.kernel.client.get_iopub_msg(timeout=0.1))
            except queue.Empty:
                if not self.kernel.manager.is_alive():
                    self.status = "died"
        return self

    def wait_for_alarm(self):
        self.wait(lambda cell: cell.alarms)
        assert self.alarms, f"the cell ended with no alarm: {self.error}"
        return self

    def take(self, message):
        kind, content = message["msg_type"], message["content"]
        if message["parent_header"].get("msg_id") != self.id:
            return
        self.messages.append(message)
        if kind in ("display_data", "update_display_data") and MIME in content["data"]:
            self.cards.append(content["data"])
        elif kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "execute_result":
            self.result = content["data"]["text/plain"]
        elif kind == "error":
            self.error, self.traceback = f"{content['ename']}: {content['evalue']}", content["traceback"]
        elif kind == "status" and content["execution_state"] == "idle" and self.status is None:
            if not self.replies:
                self.status = "idle"
                return
            while (reply := self.kernel.client.get_shell_msg(timeout=30))["parent_header"][
                "msg_id"
            ] != self.id:
                pass
            self.status = reply["content"]["status"]


def environment(folder):
    """For a Jupyter process that keeps all of its files in `folder`."""
    # With this variable set, ipykernel does not capture descriptor 2 as it does for users.
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    env.pop("NBGUARD_NOTIFY", None)  # the benchmarks come here too, and must not alert their developer
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        (folder / name.lower()).mkdir(exist_ok=True)
        env[name] = str(folder / name.lower())
    return env


def run_command(*words, **options):
    command = [sys.executable, "-m", "nbguard", *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90, **options)


def end_tree(pid):
    """Kill a process that the test started, and its descendants."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def eventually(condition, limit=30):
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Kernel:
    def __init__(
        self,
        folder,
        *options,
        python=sys.executable,
        launcher=(),
        prelude=PRELUDE,
        load=True,
        env=None,
        console=False,
    ):
        self.folder = folder
        self.pid = 0
        self.env = environment(folder) | (env or {})
        self.manager = KernelManager(connection_file=str(folder / f"kernel-{time.monotonic_ns()}.json"))
        self.manager.kernel_spec.argv = [
            *launcher,
            python,
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
            *options,
        ]
        terminal = self._terminal = (folder / "terminal.log").open("ab")
        streams = {} if console else {"stdout": terminal, "stderr": terminal}
        self.manager.start_kernel(cwd=str(folder), env=self.env, **streams)
        self.client = self.manager.client()
        self.client.start_channels()
        try:
            self.client.wait_for_ready(120)
            self.pid = int(self.ok("__import__('os').getpid()").result)
            self.loading = self.ok("%load_ext nbguard") if load else None
            self.ok(prelude or "pass")
        except BaseException:
            self.close()
            raise

    @property
    def terminal(self):
        return (self.folder / "terminal.log").read_text(encoding="utf-8", errors="replace")

    @property
    def records(self):
        return sorted((self.folder / "jupyter_runtime_dir" / "nbguard").glob(f"{self.pid}-*"))

    @property
    def companion(self):
        """None while there is none."""
        for folder in self.records:
            with contextlib.suppress(OSError, psutil.Error):
                pid = RingFile(str(folder / layout.STDERR), writable=False).words[layout.COMPANION]
                if pid and str(folder) in " ".join((process := psutil.Process(pid)).cmdline()):
                    return process
        return None

    def command(self, *words):
        """What `nbguard WORDS --json` prints."""
        done = run_command(*words, "--json", env=self.env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def ask(self, command):
        """As the sidebar does."""
        (folder,) = self.records
        return mailbox.send(folder, Record(folder).counters[layout.RUN], command)

    def restart(self, now=False):
        """As a front end does it. Gives the cell that loads nbguard in the new kernel."""
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        return self.ok("%load_ext nbguard")

    def needs(self, options):
        """Skip a test of a DataLoader option that this torch lacks, or that cannot be imitated on it."""
        lacking = {
            "in_order": "not hasattr(DataLoader([]), 'in_order')",
            "pin_memory": "torch.__version__ < '2.9'",
        }
        if any(name in options and self.ok(check).result == "True" for name, check in lacking.items()):
            pytest.skip(f"this torch is too old for {options}")

    def write(self, name, source):
        (self.folder / name).write_text(textwrap.dedent(source), encoding="utf-8")
        self.ok("import importlib; importlib.invalidate_caches()")

    def start(self, source):
        return Cell(self, source)

    def run(self, source):
        return self.start(source).wait()

    def ok(self, source):
        cell = self.run(source)
        assert cell.status == "ok", f"{cell.error}\n{cell.stderr}"
        return cell

    def apply(self, fix):
        """Run a card's fix twice, as people do. The second time must do no harm."""
        self.ok(fix["code"] or "pass")
        return self.ok(fix["code"] or "pass")

    def quiet(self, source):
        """Run a healthy cell: no alarm at any moment, and no word of a fault in nbguard."""
        cell = self.ok(source)
        assert not cell.alarms, cell.text
        assert not cell.report["notices"]
        return cell

    def close(self):
        if self._terminal.closed:
            return
        companion = self.companion
        if self.manager.is_alive():
            end_tree(self.manager.provisioner.pid)
        if companion:
            end_tree(companion.pid)
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._terminal.close()
