"""What a night of a card's updates adds to a real server's memory, with no browser connected.

The kernel's own card is given 12 hours of reports, one for each 2 s, on a clock that runs fast.
To measure jupyter-server-nbmodel too, set NBGUARD_NBMODEL to a folder that it is installed in.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import uuid
from pathlib import Path

import psutil
import websocket

from benchmarks.figures import show
from tests.kernel import eventually
from tests.lab import Server

HOURS = 12
WITHOUT_EXTENSION = "--ServerApp.jpserver_extensions=nbguard=False"
CELL = """
import dataclasses, pathlib, time, types, torch, nbguard
from nbguard.notebook import cadence, card
from nbguard.run import current

def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.1)

if not {slows_down}:
    cadence._SLOWEST_S = 0
with nbguard.guard():
    for batch in torch.utils.data.DataLoader(range(60), num_workers=2):
        time.sleep(0.05)
        report = current.guard.report
    pathlib.Path("evening").touch()
    wait_for("closed")
    began = time.monotonic()
    card.time = types.SimpleNamespace(monotonic=lambda: began + seconds)
    for seconds in range(0, {hours} * 3600, 2):
        current.guard.scene.surface.show(dataclasses.replace(report, elapsed=seconds))
        time.sleep(0.001)
    pathlib.Path("morning").touch()
    wait_for("never")
"""


def connect(server: Server, kernel: str, session: str) -> websocket.WebSocket:
    """Connect to a kernel as a page does."""
    url = f"ws{server.url.removeprefix('http')}api/kernels/{kernel}/channels?session_id={session}"
    header = {"Authorization": f"token {server.token}"}
    return websocket.create_connection(url, header=header, timeout=60, http_no_proxy=["127.0.0.1"])


def execute(page: websocket.WebSocket, code: str) -> None:
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "page", "version": "5.3"}
    content = {"code": code, "silent": False}
    message = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content}
    page.send(json.dumps(message))


def growth(folder: Path, slows_down: bool, *options: str, nbmodel: str = "") -> float:
    """Return the megabytes by which the server has grown in the morning."""
    folder.mkdir()
    env = {}
    if nbmodel:
        env["PYTHONPATH"] = os.pathsep.join([nbmodel, os.getenv("PYTHONPATH", "")])
        env["JUPYTER_CONFIG_PATH"] = str(Path(nbmodel, "etc/jupyter"))
    notebooks = folder / "notebooks"
    code = CELL.format(slows_down=slows_down, hours=HOURS)
    with contextlib.closing(Server(folder, *options, env=env)) as server:
        kernel = server.request("api/kernels", {"path": ""})[1]["id"]
        page = connect(server, kernel, "page")
        if nbmodel:
            assert server.request(f"api/kernels/{kernel}/execute", {"code": code})[0] == 202
        else:
            execute(page, code)
        eventually((notebooks / "evening").exists, 120)
        page.close()
        time.sleep(1)
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        (notebooks / "closed").touch()
        eventually((notebooks / "morning").exists, 600)
        time.sleep(3)
        return (process.memory_info().rss - before) / 1e6


def run(folder: Path) -> None:
    name = f"server's growth in {HOURS} h"
    show(f"{name}, every update kept", [growth(folder / "all", False, WITHOUT_EXTENSION)], "MB")
    show(f"{name}, without the server extension", [growth(folder / "few", True, WITHOUT_EXTENSION)], "MB")
    show(f"{name}, with it", [growth(folder / "thin", True)], "MB")
    if nbmodel := os.getenv("NBGUARD_NBMODEL"):
        show(f"{name}, with it and nbmodel", [growth(folder / "nbmodel", True, nbmodel=nbmodel)], "MB")
