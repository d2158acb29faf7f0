"""With macOS's answers in place of Linux's: no /proc, numbered threads, and little known of other processes."""

import contextlib

import pytest

from tests.kernel import PRELUDE, Kernel

pytestmark = pytest.mark.linux

MACOS = """
import psutil, types, nbguard.notebook.session
from nbguard.probes import proc
def absent(*args, **kwargs):
    raise FileNotFoundError("/proc")
def refused(*args, **kwargs):
    raise psutil.AccessDenied()
def numbered(process, stock=psutil.Process.threads):
    found = stock(process) if process.pid == os.getpid() else refused()
    return [thread._replace(id=number) for number, thread in enumerate(found, 1)]
class Darwin(types.ModuleType):
    platform = "darwin"
    def __getattr__(self, name):
        return getattr(sys, name)
proc.read = proc.threads = absent
psutil.Process.threads, psutil.net_connections, psutil.Process.parents = numbered, refused, refused
del psutil.Process.io_counters, os.waitid
for name, module in list(sys.modules.items()):
    if name.startswith(("nbguard.probes", "nbguard.gather", "nbguard.children", "nbguard.loader", "nbguard.actions")) and hasattr(module, "sys"):
        module.sys = Darwin("sys")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("kernel"), prelude=PRELUDE + MACOS)) as started:
        yield started


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("queue.Queue().get()", "cell-stuck"),
        ("list(DataLoader(Rows(queue.Queue().get), num_workers=1))", "worker-stuck"),
        ("with multiprocessing.Pool(1) as pool: pool.map(never, [1])", "worker-stuck"),
        ("with multiprocessing.Pool(1) as pool: pool.map(ctypes.string_at, [0])", "worker-crashed"),
        ("open('lock', 'w').close(); FileBaton('lock').wait()", "stale-lock"),
        ("socket.create_connection(silent.getsockname()).makefile().read()", "network-stalled"),
    ],
)
def test_a_hang_is_ended(kernel, source, code):
    kernel.ok("""
        import socket
        from torch.utils.file_baton import FileBaton
        silent = socket.create_server(("127.0.0.1", 0))
        def never(_):
            queue.Queue().get()
    """)

    cell = kernel.start(f"%%guarded_train --timeout 2\n{source}").wait(limit=40)

    assert (cell.alarms, cell.report["state"], cell.report["notices"]) == ({code}, "stopped", [])


def test_the_watchdogs_own_work_is_not_the_cells(kernel):
    cell = kernel.start("""
        %%guarded_train --timeout 2
        from unittest import mock
        with mock.patch("nbguard.gather.blocks.BlockObserver.poll", lambda *_: sum(range(10**6))):
            queue.Queue().get()
    """).wait(limit=40)

    assert (cell.alarms, cell.report["state"]) == ({"cell-stuck"}, "stopped")


def test_work_is_still_seen(kernel):
    kernel.quiet("""
        %%guarded_train --timeout 1
        def work(until=time.time() + 3):
            while time.time() < until:
                pass
        (thread := threading.Thread(target=work)).start(), thread.join()
        with multiprocessing.Pool(1) as pool:
            pool.apply(work, (time.time() + 2,))
    """)
