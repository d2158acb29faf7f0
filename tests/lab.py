"""A real Jupyter server, and a notebook open in Chromium."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request

import nbformat

from tests.kernel import PRELUDE, end_tree, environment, eventually

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# A first cell for the tests that need no torch, which is slow to import.
NO_TORCH = "%load_ext nbguard\nimport ctypes, os, queue, time"


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    return os.getenv("NBGUARD_CHROMIUM") or next(filter(None, map(shutil.which, names)), None)


class Server:
    """It serves under a base URL, as on JupyterHub, so every test covers that too."""

    def __init__(self, folder, *options, env=None):
        self.folder, self.token = folder, secrets.token_hex(16)
        self._given = options, env
        self.env = environment(folder) | (env or {})
        self._names = itertools.count()
        (folder / "notebooks").mkdir(exist_ok=True)
        settings = folder / "jupyter_config_dir/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True, exist_ok=True)
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        command = [
            *(
                sys.executable,
                "-m",
                "jupyterlab",
                "--no-browser",
                "--allow-root",
                "--ip=127.0.0.1",
                "--port=0",
            ),
            f"--IdentityProvider.token={self.token}",
            f"--ServerApp.root_dir={folder / 'notebooks'}",
            "--ServerApp.base_url=/user/test/",
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.news_url=None",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--LabApp.extension_manager=readonly",
            *options,
        ]
        with open(folder / "server.log", "wb") as log:
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log, cwd=folder)
        try:
            self.url = eventually(self._announced_url, 90)
            eventually(self._answers)
        except BaseException:
            self.close()
            raise

    def _announced_url(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        for path in (self.folder / "jupyter_runtime_dir").glob("jpserver-*.json"):
            if (text := path.read_text()).endswith("}"):
                return json.loads(text)["url"]
        return None

    def _answers(self):
        with contextlib.suppress(urllib.error.URLError):
            return self.request("api/status")[0] == 200

    def request(self, path, body=None, *, method=None, token=True):
        """The status and the JSON of the answer."""
        headers = {"Authorization": f"token {self.token}"} if token else {}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            is_json = "json" in response.headers.get("Content-Type", "")
            return response.status, json.loads(response.read() or "null") if is_json else None

    def successor(self):
        """Another, on the same files, once this one has ended."""
        for path in (self.folder / "jupyter_runtime_dir").glob("jpserver-*.json"):
            path.unlink()
        options, env = self._given
        return Server(self.folder, *options, env=env)

    def new_notebook(self, *cells, minor=5, name=""):
        name = name or f"test-{next(self._names)}.ipynb"
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(textwrap.dedent(cell).strip("\n")) for cell in cells],
            metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        )
        notebook.nbformat_minor = minor
        for cell in notebook.cells if minor < 5 else ():
            del cell["id"]
        nbformat.write(notebook, self.folder / "notebooks" / name)
        return name

    def end_kernels(self):
        for kernel in self.request("api/kernels")[1]:
            self.request(f"api/kernels/{kernel['id']}", method="DELETE")

    def close(self):
        end_tree(self.process.pid)
        self.process.wait(30)


class Tab:
    """A new notebook whose first cell has loaded nbguard and run. Cells count from there."""

    def __init__(self, server, page, *cells, app="lab", first=f"%load_ext nbguard\n{PRELUDE}", **notebook):
        self.server, self.page = server, page
        self.name = server.new_notebook(first, *cells, **notebook)
        page.on("dialog", lambda dialog: dialog.accept())  # whether to leave with changes unsaved
        self.open(app)
        self.finish(0)

    def open(self, app="lab"):
        """As in a new tab."""
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        self.page.goto(f"{self.server.url}{route}/{self.name}?token={self.server.token}")
        self.await_kernel()

    def reload(self):
        self.page.reload()
        self.await_kernel()

    def await_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus"
            " === 'connected' && !document.querySelector('#jupyterlab-splash')"
        )

    @staticmethod
    def _model(index):
        return f"jupyterapp.shell.currentWidget.content.widgets[{index}].model"

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def run(self, index):
        self.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
        self.command("notebook:run-cell")
        return self.output(index)

    def finish(self, index):
        before = self.page.evaluate(f"{self._model(index)}.executionCount")
        output = self.run(index)
        self.page.wait_for_function(
            f"before => ![null, before].includes({self._model(index)}.executionCount)", arg=before
        )
        return output

    def edit(self, index, source):
        self.page.evaluate(f"source => {self._model(index)}.sharedModel.setSource(source)", source)

    def open_sidebar(self):
        self.command("nbguard:open")
        return self.page.locator("#nbguard-sidebar")

    def output(self, index):
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"] .jp-Cell-outputArea')

    @property
    def sources(self):
        return self.page.evaluate(
            "jupyterapp.shell.currentWidget.content.widgets.map(cell => cell.model.sharedModel.getSource())"
        )

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.server.folder / "notebooks" / self.name, 4)

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=theme)
        self.page.wait_for_function(
            "theme => document.body.dataset.jpThemeName === theme"
            " && !document.querySelector('#jupyterlab-splash')",
            arg=theme,
        )
