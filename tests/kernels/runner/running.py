"""Write a notebook, and run `nbguard run` on it."""

import contextlib
import subprocess
import sys
import textwrap

import nbformat
import psutil
from nbformat import v4

from tests.kernel import MIME, end_tree, environment, eventually

# A cell that gives `tries`, the number of kernels so far, and the file "kernel", which has the newest's pid.
COUNT = """
    import ctypes, os, pathlib, signal, subprocess, sys, time
    with open("tries", "a") as file:
        tries = file.tell() + file.write("x")
    pathlib.Path("kernel").write_text(str(os.getpid()));
"""


class Run:
    def __init__(self, folder, cells, *options, env=None):
        self.folder = folder / "my work"
        self.folder.mkdir(exist_ok=True)
        self.input = self.folder / "train.ipynb"
        self.env = environment(folder) | (env or {})
        cells = [
            v4.new_code_cell(textwrap.dedent(cell).strip(), id=f"c{at}") for at, cell in enumerate(cells)
        ]
        nbformat.write(v4.new_notebook(cells=cells), self.input)
        self._saved = self.input.read_bytes()
        self._log = folder / "log"
        with self._log.open("wb") as log:
            command = [sys.executable, "-m", "nbguard", "run", "my work/train.ipynb", *options]
            self.process = subprocess.Popen(command, cwd=folder, env=self.env, stdout=log, stderr=log)

    def wait(self, limit=150):
        """Return the exit code. No process may be left, and the input must be as it was."""
        code = self.process.wait(limit)
        assert not self.leftovers()
        assert self.input.read_bytes() == self._saved
        assert "Traceback" not in self.log, self.log
        return code

    def await_file(self, name):
        path = self.folder / name
        return eventually(lambda: path.exists() and path.read_text(), limit=120)

    def leftovers(self):
        """The live processes that have this test's own Jupyter folder in their environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("JUPYTER_RUNTIME_DIR") == self.env["JUPYTER_RUNTIME_DIR"]:
                    found.append(process)
        return found

    @property
    def log(self):
        return self._log.read_text("utf-8", "replace")

    @property
    def tries(self):
        return len((self.folder / "tries").read_text())

    def outputs(self, cell):
        notebook = nbformat.read(self.folder / "train.output.ipynb", as_version=4)
        nbformat.validate(notebook)
        return notebook.cells[cell].outputs

    def text(self, cell):
        return "".join(output.get("text", "") for output in self.outputs(cell))

    def cards(self, cell):
        return [output.data[MIME] for output in self.outputs(cell) if MIME in output.get("data", {})]

    def close(self):
        if self.process.poll() is None:
            end_tree(self.process.pid)
        self.process.wait(30)
        for process in self.leftovers():
            end_tree(process.pid)
