"""Real torchrun nodes on loopback. They share no flight record and, where that is allowed, no process ids."""

import contextlib
import functools
import shutil
import socket
import subprocess
import sys
import time

import psutil

from tests.kernel import end_tree, environment, eventually

UNSHARE = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
JOB = """
import contextlib, ctypes, os, pathlib, sys, threading, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader

act, rank = sys.argv[1], int(os.environ["RANK"])
is_last = rank == int(os.environ["WORLD_SIZE"]) - 1
attempt = len(list(pathlib.Path().glob("crashed")))

def mark():
    pathlib.Path("fault").touch()

class Rows:
    def __len__(self):
        return 29 if act == "uneven" and is_last else 30
    def __getitem__(self, index):
        if is_last and index == 24 and (act in ("dataset", "worker") or attempt):
            mark()
            threading.Event().wait()
        return torch.ones(2)

def misbehave():
    if act == "mismatch":
        mark()
        dist.broadcast(torch.ones(5), 0)
    elif act == "killed":
        mark()
        os.kill(os.getpid(), 9)
    elif act == "raises":
        mark()
        1 / 0
    elif act == "restart" and not attempt:
        pathlib.Path("crashed").touch()
        os._exit(1)
    elif act == "lookalikes":
        ctypes.PyDLL(None).sleep(14)  # with the GIL held
        time.sleep(4)  # as if it saved
    elif act == "slow":
        until = time.monotonic() + 65
        while time.monotonic() < until:
            torch.ones(9).sum(), time.sleep(0.05)

def train():
    store = None
    if act == "restart":  # torchrun keeps its store, with gloo's old addresses in it
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(f"attempt {attempt}", store)
    if act == "file":
        store = dist.FileStore("store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for step, batch in enumerate(DataLoader(Rows(), num_workers=int(act == "worker"))):
        time.sleep(0.2)
        if step == 24 and is_last:
            misbehave()
        if step == 24 and act == "waits":
            pathlib.Path("ready").touch()
            while not os.path.exists("go"):
                dist.all_reduce(torch.ones(1)), time.sleep(0.2)
        if step == 24 and act == "mismatch":
            dist.all_reduce(torch.ones(3))
        model(batch).sum().backward()
    if act == "uneven":
        mark()
    dist.barrier()
    dist.destroy_process_group()
    print("trained", flush=True)

with __import__("nbguard").guard() if "block" in sys.argv else contextlib.nullcontext():
    train()
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@functools.cache
def can_unshare():
    if not shutil.which("unshare"):
        return False
    return subprocess.run([*UNSHARE, "true"], capture_output=True, timeout=30).returncode == 0


class Node:
    def __init__(self, folder, number, words, **variables):
        home = folder / f"node-{number}"
        home.mkdir()
        self._log = home / "log"
        command = [sys.executable, *words]
        if can_unshare():  # the first process of a namespace is deaf to its own signals, so that is a shell
            command = [*UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", *command]
        variables = environment(home) | {"GLOO_SOCKET_IFNAME": "lo"} | variables
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, words):
        """Return the log once it has these words, and print it for a test that fails."""
        try:
            eventually(lambda: words in self.log, limit=120)
        finally:
            print(self.log)
        return self.log

    def finish(self):
        try:
            return self.process.wait(150)
        finally:
            print(self.log)

    def launcher(self):
        family = [
            psutil.Process(self.process.pid),
            *psutil.Process(self.process.pid).children(recursive=True),
        ]
        return next(each for each in family if each.name().startswith(("python", "pt_elastic")))

    def freeze(self):
        launcher = self.launcher()
        for process in (launcher, *launcher.children(recursive=True)):
            process.suspend()

    def close(self):
        with contextlib.suppress(psutil.Error):
            end_tree(self.process.pid)
        self.process.wait(30)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self._nodes = []
        (folder / "job.py").write_text(JOB)

    def options(self, number, ranks=1):
        address = ["--master_addr=127.0.0.1", f"--master_port={self.port}"]
        return ["--nnodes=2", f"--node_rank={number}", f"--nproc_per_node={ranks}", *address]

    def python(self, number, *words, **variables):
        self._nodes.append(Node(self.folder, number, words, **variables))
        return self._nodes[-1]

    def start(self, number, act, how="launcher", ranks=1, options=None):
        """`how` it is guarded: by nbguard's "launcher", by a "block" in the script, or "not" at all."""
        launcher = ["nbguard", "torchrun"] if how == "launcher" else ["torch.distributed.run"]
        return self.python(
            number, "-m", *launcher, *(options or self.options(number, ranks)), "job.py", act, how
        )

    def both(self, act, **settings):
        return self.start(0, act, **settings), self.start(1, act, **settings)

    def when_ready(self):
        eventually((self.folder / "ready").exists, limit=120)

    def since_the_fault(self):
        return time.time() - (self.folder / "fault").stat().st_mtime

    def close(self):
        for node in self._nodes:
            node.close()
