"""The real thresholds of the waits outside a loader."""

import pytest

from nbguard.diagnoses.core.engine import diagnose
from nbguard.model.children import ChildWorker, Script, WorkerGroup
from nbguard.model.code import Frame, Thread
from nbguard.model.evidence import Evidence, Limits
from nbguard.model.process import Death, Process
from nbguard.model.waits import LockWait, SocketWait, WaitKind, Waits, recognise
from nbguard.patterns import waits

AT = (Frame("cell", 1, "<module>", "wait()", "user"),)


def blocked(seconds):
    thread = Thread("", AT, "subject", wchan="futex_wait", timed=False, private=True)
    return Process(7, still_for=seconds, threads=(thread,))


def pool(seconds):
    helper = ChildWorker("Worker-1", blocked(seconds), "loading", awaited=True)
    return {"worker_groups": (WorkerGroup("pool", "fork", (helper,), AT, seconds, size=1),)}


WAITS = {
    "worker-stuck": pool,
    "stale-lock": lambda seconds: {"lock": LockWait("/cache/lock", seconds)},
    "child-wants-input": lambda s: {"script": Script("unzip a.zip", (blocked(s),), AT, 7, "replace?", s)},
    "network-stalled": lambda seconds: {"socket": SocketWait("10.0.0.1:80", seconds)},
}


def seen(timeout=None, **awaited):
    evidence = Evidence(waits=Waits(**awaited), limits=Limits(timeout=timeout))
    return [(finding.code, finding.severity, finding.stop) for finding in diagnose(evidence)]


@pytest.mark.parametrize(
    ("file", "function", "kind"),
    [
        ("/usr/lib/python3.11/subprocess.py", "wait", WaitKind.COMMAND),
        ("/usr/lib/python3.13t/multiprocessing/pool.py", "next", WaitKind.POOL_RESULT),
        (r"C:\anaconda3\Lib\concurrent\futures\_base.py", "result", WaitKind.EXECUTOR),
        (r"C:\anaconda3\lib\site-packages\multiprocess\pool.py", "wait", WaitKind.POOL_RESULT),
        ("/usr/local/lib/python3.12/dist-packages/filelock/_api.py", "acquire", WaitKind.FILE_LOCK),
        ("/env/lib/python3.11/site-packages/httpcore/_backends/sync.py", "read", WaitKind.SOCKET_READ),
        ("/env/lib/python3.11/site-packages/zmq/sugar/socket.py", "recv", None),
        ("/usr/lib/python3.11/asyncio/subprocess.py", "wait", None),
        ("/usr/lib/python3.11/socket.py", "accept", None),
        ("/home/me/project/subprocess.py", "wait", None),
    ],
)
def test_a_wait_is_recognised_from_a_path_alone(file, function, kind):
    call = recognise(Frame(file, 1, function).module, function)

    assert (call and call.kind) == kind


@pytest.mark.parametrize(
    ("wchan", "source", "kind"),
    [
        ("do_select", "time.sleep(99)", waits.Activity.SLEEP),  # Python 3.10
        ("do_select", "select.select([server], [], [])", waits.Activity.SOCKET),
        ("", "for taskseq, set_length in iter(taskqueue.get, None):", waits.Activity.LOCK),
    ],
)
def test_a_wait_that_only_its_source_tells(wchan, source, kind):
    assert waits.kind_of(Thread("", (Frame("cell", 1, "f", source),), wchan=wchan)) == kind


@pytest.mark.parametrize("code", WAITS)
def test_each_wait_over_time(code):
    wait, patient = WAITS[code], code == "network-stalled"

    assert seen(**wait(9.9)) == []
    assert seen(**wait(10)) == seen(**wait(59.9)) == [(code, "note" if patient else "warning", "")]
    assert seen(**wait(60)) == seen(**wait(10**5)) == [(code, "warning", "")]
    assert seen(**wait(5), timeout=5) == [(code, "error", "timeout")]


@pytest.mark.parametrize(("age", "severity"), [(600, "note"), (7200, "warning")])
def test_another_machine_may_hold_a_lock_on_a_shared_disk(age, severity):
    lock = LockWait("/nfs/lock", 99, shared_disk=True, age=age)

    assert seen(lock=lock) == [("stale-lock", severity, "")]


@pytest.mark.parametrize(
    ("path", "command"),
    [("/a b/$(lock)", "rm '/a b/$(lock)'"), (r"C:\Users\a b\lock", r'del "C:\Users\a b\lock"')],
)
def test_the_command_that_clears_a_lock(path, command):
    (finding,) = diagnose(Evidence(waits=Waits(lock=LockWait(path, 10))))

    assert command in finding.fixes[0].summary


@pytest.mark.parametrize(
    ("kind", "endless", "its_task", "stop"),
    [
        ("pool", True, True, "cannot-finish"),
        ("pool", False, True, ""),
        ("pool", True, False, ""),
        ("executor", True, True, ""),
    ],
)
def test_only_a_wait_with_no_hope_is_ended(kind, endless, its_task, stop):
    dead = ChildWorker("Worker-1", Process(7), "loading", death=Death(-11, "SIGSEGV"), awaited=its_task)

    assert seen(worker_groups=(WorkerGroup(kind, "fork", (dead,), AT, endless=endless),)) == [
        ("worker-crashed", "error", stop)
    ]


@pytest.mark.parametrize("package", ["httpcore", "httpcore2"])
def test_a_read_by_the_hubs_client_is_a_wait_on_a_socket(package):
    assert recognise(f"{package}._backends.sync", "read").kind is WaitKind.SOCKET_READ
    assert recognise(f"{package}_of_mine", "read") is None
