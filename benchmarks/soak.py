"""Two notebooks of healthy cells under `auto`, for 30 minutes, with three busy processes for each core."""

from __future__ import annotations

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.workloads import SETUP, value
from tests.kernel import Cell, Kernel

MINUTES = float(os.getenv("NBGUARD_SOAK_MINUTES", "30"))
BURNERS = int(os.getenv("NBGUARD_SOAK_BURNERS", "3"))  # for each core
CELLS = (
    "cnn(0);",
    "cnn(2);",
    "x = sum(range(10**7))",
    "for i in range(1000): optimizer.zero_grad(); net(images[:40][0]).square().mean().backward(); optimizer.step()",
    "for x, y in images: time.sleep(0.004)",
    "for _ in DataLoader(Rows(lambda: time.sleep(12) or 0, at=0), num_workers=2): pass",
    "for _ in DataLoader(Rows(), 8, num_workers=1, multiprocessing_context='spawn'): pass",
    "for _ in DataLoader(Rows(), 8, num_workers=2): break",
    "kept = DataLoader(Rows(), 8, num_workers=2, persistent_workers=True)\nfor _ in range(3): list(kept)\ndel kept",
    "t = threading.Thread(target=cnn, args=(1,)); t.start(); t.join()",
    "with multiprocessing.Pool(2) as pool: pool.map(sum, [range(3 * 10**7)] * 2)",
    "!sleep 11",
    "with multiprocessing.Pool(2, maxtasksperchild=1) as pool: pool.map(time.sleep, [0, 12, 0, 0], 1)",
    "with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool: list(pool.map(lambda n: n, range(9)))",
    "q = multiprocessing.Queue(); p = multiprocessing.Process(target=lambda: q.put(sum(range(10**8)))); p.start(); q.get(); p.join(); q.close()",
    "with helper(HOLDS) as job:\n    job.stdout.readline(); FileBaton('lock').wait()",
    "with helper(SERVES) as job: urlopen(f'http://127.0.0.1:{int(job.stdout.readline())}').read()",
    "job = subprocess.Popen(['sleep', '99']); job.kill(); job.wait(); subprocess.run('yes | head -1', shell=True, capture_output=True)",
)
HELPERS = r"""
from concurrent.futures import ProcessPoolExecutor
from torch.utils.file_baton import FileBaton
from urllib.request import urlopen
os.environ["no_proxy"] = "127.0.0.1"
helper = lambda source: subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE)
HOLDS = "import os, time; os.open('lock', os.O_CREAT); print(flush=True); time.sleep(12); os.remove('lock')"
SERVES = r'''import socket, time
listener = socket.create_server(("127.0.0.1", 0)); print(listener.getsockname()[1], flush=True)
client = listener.accept()[0]; client.recv(4096); client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
for _ in range(6): time.sleep(2), client.sendall(b"x")'''
"""
USAGE = "gc.collect(); me = psutil.Process(); me.memory_info().rss / 2**20, me.num_threads(), me.num_fds()"
# Some cells do wait for a slow sample, a lock or a server, or send a class to workers. A note may say so.
TRUE_NOTES = {"cell-definition", "slow-loader", "worker-stuck", "stale-lock", "network-stalled"}
# From the second third of the rounds to the last. torch's own heap moves by a few MiB.
MOST_GROWTH = {"MiB": 8, "threads": 1, "descriptors": 3}


def problems_of(cell: Cell) -> list[str]:
    """Return all that a healthy cell should not have had, at any time in its run."""
    problems = set()
    if cell.status != "ok":
        problems.add(str(cell.error))
    for report in cell.reports:
        problems.update(report["notices"])
        for finding in report["findings"]:
            if finding["severity"] != "note" or finding["code"] not in TRUE_NOTES:
                problems.add(f"{finding['severity']} {finding['code']}: {finding['title']}")
    return sorted(problems)


def notebook(folder: Path, seed: int) -> list[str]:
    """Gives its troubles."""
    dice, troubles, rounds = random.Random(seed), [], []
    (folder := folder / str(seed)).mkdir()
    with contextlib.closing(Kernel(folder)) as kernel:
        kernel.ok(SETUP + HELPERS + "\n%nbguard auto")
        began = time.monotonic()
        while time.monotonic() - began < MINUTES * 60:
            for source in dice.sample(CELLS, len(CELLS)):
                cell = kernel.start(source).wait(limit=900)
                if problems := problems_of(cell):
                    troubles.append(f"{source!r}: {problems}")
            rounds.append(value(kernel, USAGE))
            usage = ", ".join(
                f"{amount:.1f} {unit}" for amount, unit in zip(rounds[-1], MOST_GROWTH, strict=True)
            )
            minutes, load = (time.monotonic() - began) / 60, os.getloadavg()[0]
            print(
                f"notebook {seed}, {minutes:4.1f} min, {len(rounds) * len(CELLS)} cells: {usage}, load {load:.1f}",
                flush=True,
            )
    third = len(rounds) // 3
    for (unit, most), series in (
        zip(MOST_GROWTH.items(), zip(*rounds, strict=True), strict=True) if third else ()
    ):
        growth = statistics.median(series[-third:]) - statistics.median(series[-2 * third : -third])
        print(f"notebook {seed} grew by {growth:.1f} {unit}")
        troubles += [f"notebook {seed} is not flat in {unit}"] if growth > most else []
    return troubles


def run(folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(BURNERS * (os.cpu_count() or 1)):
            burner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(burner.kill)
        with ThreadPoolExecutor(2) as pool:
            troubles = [trouble for found in pool.map(notebook, [folder] * 2, range(2)) for trouble in found]
    print(f"{len(troubles)} troubles", *troubles, sep="\n")
    if troubles:
        sys.exit(1)
