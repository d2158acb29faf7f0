"""Runs notebooks in fresh processes, and pays only once for importing torch.

The server reads a job from each line of its input, forks a child for it, and answers with the exit code.
"""

import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[4]
RUN_LIMIT_S = 90
TIMED_OUT = 124  # the exit code that timeout(1) gives
PR_SET_CHILD_SUBREAPER = 36
LOG = "output.log"
ENDING = "ending.json"


@dataclass(frozen=True)
class Run:
    exit_code: int  # negative for a signal
    log: str
    error: str = ""
    printed: str = ""  # by the last cell
    report: dict | None = None


class ForkServer:
    def __init__(self, hash_seed):
        settings = {"PYTHONHASHSEED": str(hash_seed), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=os.environ | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, folder, cells, env=None):
        ending = folder / ENDING
        ending.unlink(missing_ok=True)
        job = {"folder": str(folder), "cells": cells, "env": env or {}}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "the fork server has died"

        log = (folder / LOG).read_text("utf-8", errors="replace")
        if not ending.exists():
            return Run(int(answer), log, f"the process ended with code {int(answer)}")
        return Run(int(answer), log, **json.loads(ending.read_text("utf-8")))

    def close(self):
        self._process.terminate()
        try:
            self._process.communicate(timeout=30)
        finally:
            self._process.kill()
            self._process.wait()


def serve():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a running child is ended too
    # Workers and nbguard's companion outlive a killed run. This makes them the server's children.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    warm_up()
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            be_the_child(json.loads(line))
        print(wait_for(child), flush=True)


def warm_up():
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(2, 1), shuffle=True):
        layer(batch).backward()
        optimizer.step()

    for name in ("numpy.random", "tqdm", "IPython", "safetensors.torch"):
        importlib.import_module(name)
    # A fault in nbguard is left for the guarded run to report.
    with contextlib.suppress(Exception):
        importlib.import_module("nbguard.notebook.session")
        package = importlib.import_module("nbguard.checkpoint")
        for module in pkgutil.walk_packages(package.__path__, "nbguard.checkpoint."):
            importlib.import_module(module.name)
    gc.freeze()


def wait_for(child):
    """Return its exit code, once all that it started has gone too."""
    deadline = time.monotonic() + RUN_LIMIT_S
    try:
        while time.monotonic() < deadline:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.005)
        return TIMED_OUT
    finally:
        end_children()


def end_children():
    """Each child that is killed leaves its own children to the server, for the next round."""
    while children := psutil.Process().children():
        for child in children:
            child.kill()
            os.waitpid(child.pid, 0)


def be_the_child(job):
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        enter(Path(job["folder"]))
        os.environ.update(job["env"])
        Path(ENDING).write_text(json.dumps(run_cells(job["cells"])), "utf-8")
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def enter(folder):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"):
        (folder / name.lower()).mkdir(exist_ok=True)
        os.environ[name] = str(folder / name.lower())
    os.environ.pop("JPY_SESSION_NAME", None)

    log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)


def run_cells(cells):
    import numpy
    import torch
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    # As in a new kernel, and not as in the server.
    torch.seed()
    numpy.random.seed()
    warnings.filterwarnings("ignore", module="torch")

    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    shell = InteractiveShell.instance(config=config)

    *earlier, last = cells
    for cell in earlier:
        if error := error_of(shell.run_cell(cell, store_history=True)):
            return {"error": error, "report": last_report()}
    report = last_report()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        error = error_of(shell.run_cell(last, store_history=True))
    return {"error": error, "printed": printed.getvalue(), "report": report}


def error_of(result):
    if result.success:
        return ""
    return repr(result.error_before_exec or result.error_in_exec)


def last_report():
    module = sys.modules.get("nbguard.notebook.extension")
    extension = module and module.current()
    if extension and extension.session.last:
        return extension.session.last.to_json()
    return None


if __name__ == "__main__":
    serve()
