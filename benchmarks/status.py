"""The server's answer to the sidebar, with 20 kernels that are each in a guarded cell."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from jupyter_client.blocking.client import BlockingKernelClient

from benchmarks.figures import show
from tests.kernel import eventually
from tests.lab import Server

KERNELS = 20
CELL = """%%guarded_train
import time, torch
for batch in torch.utils.data.DataLoader(range(10**6), num_workers=2): time.sleep(0.5)
"""


def run(folder: Path) -> None:
    with contextlib.closing(Server(folder)) as server:
        for _ in range(KERNELS):
            name = server.request("api/kernels", {})[1]["id"]
            client = BlockingKernelClient(
                connection_file=str(folder / f"jupyter_runtime_dir/kernel-{name}.json")
            )
            client.load_connection_file()
            client.start_channels()
            client.wait_for_ready(60)
            client.execute("%load_ext nbguard", reply=True)
            client.execute_interactive("import torch")
            client.execute(CELL)
            time.sleep(0.2)
            client.stop_channels()
        eventually(
            lambda: (
                [k["state"] for k in server.request("nbguard/kernels")[1]["kernels"]]
                == ["training"] * KERNELS
            )
        )
        times = []
        for _ in range(50):
            time.sleep(0.2)
            began = time.perf_counter()
            server.request("nbguard/kernels")
            times.append(1000 * (time.perf_counter() - began))
        show(f"status request, {KERNELS} kernels with 2 workers each", times, "ms")
