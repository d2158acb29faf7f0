"""The same cells in four kernels that take turns: alone, guarded, under py-spy and under TraceML."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.figures import show
from benchmarks.workloads import EPOCHS, SETUP, cpu_time, in_turns, value
from tests.kernel import Kernel, end_tree
from tests.nodes import free_port

TRACEML = """
import traceml_ai
traceml_ai.init(aggregator_port={port}, session_id="peers", on_missing_aggregator="raise", connect_timeout_sec=60)
step = lambda: traceml_ai.trace_step(net)
"""
MEASURES = (
    ("empty loop, a batch", "empty()", "µs", 60),
    ("CNN step, 0 workers", "cnn(0)", "ms", 20),
    ("CNN step, 2 workers", "cnn(2)", "ms", 20),
    ("CPU time of 480 steps, 0 workers", EPOCHS.format(workers=0), "s", 8),
    ("CPU time of 480 steps, 2 workers", EPOCHS.format(workers=2), "s", 8),
)


def program(name: str) -> str:
    return shutil.which(name, path=Path(sys.executable).parent) or name


def run(folder: Path) -> None:
    with contextlib.ExitStack() as stack:

        def start_kernel(name: str) -> Kernel:
            (folder / name).mkdir()
            kernel = stack.enter_context(contextlib.closing(Kernel(folder / name, load=name == "nbguard")))
            kernel.ok(SETUP)
            return kernel

        def start_program(*words: object) -> subprocess.Popen[bytes]:
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(list(map(str, words)), cwd=folder, stdout=quiet, stderr=quiet)
            stack.enter_context(process)
            stack.callback(end_tree, process.pid)
            return process

        kernels = {name: start_kernel(name) for name in ("alone", "nbguard", "py-spy record")}
        kernels["nbguard"].ok("%nbguard auto")
        pid = kernels["py-spy record"].pid
        spy = start_program(program("py-spy"), "record", "--subprocesses", "-o", "out.svg", "--pid", pid)
        helpers = {"py-spy record": [spy.pid]}
        if importlib.util.find_spec("traceml_ai"):
            port = free_port()
            words = "serve", "--aggregator-port", port, "--run-name", "peers"
            helpers["TraceML"] = [start_program(program("traceml"), *words).pid]
            kernels["TraceML"] = start_kernel("TraceML")
            kernels["TraceML"].ok(TRACEML.format(port=port))
        else:
            print("TraceML is left out. Add it with: pip install traceml-ai")
        for name, call, unit, turns in MEASURES:
            ways = {
                tool: functools.partial(cpu_time, kernel, call, *helpers.get(tool, ()))
                if unit == "s"
                else functools.partial(value, kernel, call)
                for tool, kernel in kernels.items()
            }
            readings = in_turns(ways, turns)
            alone = readings.pop("alone")
            show(f"{name}: alone", alone, unit)
            for tool, values in readings.items():
                found = [b - a if unit == "µs" else b / a for a, b in zip(alone, values, strict=True)]
                show(f"  {tool}", found, "µs more" if unit == "µs" else "x")
        assert spy.poll() is None, "py-spy has left, so its figures are not its own"
