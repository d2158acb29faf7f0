"""The same script alone, guarded, under py-spy and under TraceML, in turns."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.figures import show
from benchmarks.overhead import SETUP
from tests.kernel import PRELUDE, environment

MAIN = """
import contextlib, json, pathlib
if os.environ["TOOL"] == "TraceML":
    import traceml_ai
    traceml_ai.init(on_missing_aggregator="raise")
    step = lambda: traceml_ai.trace_step(net)
with nbguard.guard() if os.environ["TOOL"] == "nbguard" else contextlib.nullcontext():
    steps = [cnn(0), cnn(2)]
    step = contextlib.nullcontext  # so that only the cost on the loader is left
    pathlib.Path("result.json").write_text(json.dumps([*steps, empty()]))
"""


def run(folder: Path) -> None:
    (folder / "train.py").write_text(PRELUDE + SETUP + MAIN, encoding="utf-8")
    programs = Path(sys.executable).parent
    tools = {
        "alone": [sys.executable],
        "nbguard": [sys.executable],
        "py-spy record": [
            programs / "py-spy",
            "record",
            "--subprocesses",
            "-o",
            "out.svg",
            "--",
            sys.executable,
        ],
    }
    if importlib.util.find_spec("traceml_ai"):
        tools["TraceML"] = [programs / "traceml", "run"]
    else:
        print("TraceML is left out. Add it with: pip install traceml-ai")
    results: dict[str, list[list[float]]] = {tool: [] for tool in tools}
    for turn in range(3):
        for tool in list(tools)[:: 1 if turn % 2 else -1]:
            env = environment(folder) | {"TOOL": tool}
            subprocess.run([*tools[tool], "train.py"], cwd=folder, env=env, capture_output=True, timeout=120)
            results[tool].append(json.loads((folder / "result.json").read_text()))
            (folder / "result.json").unlink()
    measures = [("CNN step, 0 workers", "ms"), ("CNN step, 2 workers", "ms"), ("empty loop, a batch", "µs")]
    for column, (name, unit) in enumerate(measures):
        for tool, rows in results.items():
            show(f"{name}: {tool}", [row[column] for row in rows], unit)
