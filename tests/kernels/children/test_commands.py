"""Commands that a cell runs: one that dies, asks a question, or is blocked."""

import re

import pytest

pytestmark = pytest.mark.linux


@pytest.fixture(autouse=True)
def scripts(kernel):
    kernel.write("dies.py", "import os, sys; os.kill(os.getpid(), int(sys.argv[1]))")


@pytest.mark.parametrize(
    "line",
    [
        "!{sys.executable} dies.py 9",
        "!{sys.executable} dies.py 9; exit $?",
        "subprocess.run([sys.executable, 'dies.py', '9'], capture_output=True)",
        "os.system(f'exec {sys.executable} dies.py 9')",
        "job = subprocess.Popen([sys.executable, 'dies.py', '9']); os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)",
    ],
)
def test_a_script_that_is_killed(kernel, line):
    cell = kernel.ok(f"%%guarded_train\n{line}")

    assert (cell.alarms, cell.finding["severity"]) == ({"child-died"}, "error")
    assert "dies.py 9" in cell.finding["title"]
    assert "was killed by SIGKILL" in cell.finding["title"]


def test_a_fault_gets_the_cause_of_its_signal(kernel):
    cell = kernel.ok("%%guarded_train\n!{sys.executable} -X faulthandler dies.py 4")

    assert cell.finding["title"].endswith("crashed with SIGILL")
    assert "AVX" in cell.finding["explanation"]
    assert "At dies.py, line 1" in cell.text
    assert "line 2: !{sys.executable} -X faulthandler dies.py 4" in cell.text


def test_a_process_that_is_joined(kernel):
    cell = kernel.ok("""
        %%guarded_train
        def convert():
            ctypes.string_at(0)
        child = multiprocessing.Process(target=convert, name="Converter")
        child.start(), child.join()
    """)

    assert (cell.finding["code"], cell.finding["title"]) == (
        "child-died",
        "Converter (convert) crashed with SIGSEGV",
    )
    assert "in convert: ctypes.string_at(0)" in cell.text


def test_endings_that_are_no_finding(kernel):
    cell = kernel.quiet("""
        %%guarded_train
        import contextlib, pickle, psutil
        !exit 137
        !yes | head -1
        !{sys.executable} -c "1 / 0"
        !timeout -s KILL 0.1 sleep 9
        for end in (lambda job: job.kill(), lambda job: job.terminate(), lambda job: psutil.Process(job.pid).kill()):
            job = subprocess.Popen(["sleep", "9"])
            end(job), job.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(["sleep", "9"], timeout=0.1)
        job = subprocess.Popen(["yes"], stdout=subprocess.PIPE)
        job.stdout.close(), job.wait()
        job = subprocess.Popen(["sleep", "9"])
        !kill -9 {job.pid}
        job.wait(), pickle.loads(pickle.dumps(os.kill)) is os.kill
    """)

    assert (cell.result, cell.findings) == ("(-9, True)", [])


@pytest.mark.parametrize(
    ("asking", "prompt", "advice"),
    [
        ("input('Replace weights.bin? [y/n] ')", "Replace weights.bin? [y/n]", "yes |"),
        ("import readline; input('Go on? ')", "Go on?", "yes |"),
        ("import getpass; getpass.getpass('Token: ')", "Token:", "from a terminal"),
    ],
)
def test_a_command_at_a_prompt(kernel, asking, prompt, advice):
    kernel.write("ask.py", asking)

    cell = kernel.run("%%guarded_train --timeout 1.5\n!{sys.executable} ask.py")

    assert (cell.alarms, cell.report["state"]) == ({"child-wants-input"}, "stopped")
    assert "ask.py has been waiting for an answer" in cell.finding["title"]
    assert cell.finding["evidence"][0] == f"It asks: {prompt}"
    assert advice in cell.text
    left = "[p for p in __import__('psutil').Process().children(True) if p.status() != 'zombie' and 'ask.py' in p.cmdline()]"
    assert kernel.ok(left).result == "[]"


def test_the_piped_answer_is_given_to_every_question(kernel):
    kernel.write("ask.py", "print([input('Replace it? [y/n] ') for _ in range(3)])")
    stopped = kernel.run("%%guarded_train --timeout 1.5\n!{sys.executable} ask.py")
    (pipe,) = re.findall(r'"(.* \|)"', stopped.finding["fixes"][-1]["summary"])

    cured = kernel.quiet(f"%%guarded_train --timeout 1.5\n!{pipe} {{sys.executable}} ask.py")

    assert "['y', 'y', 'y']" in cured.stdout


def test_commands_that_only_look_as_if_they_ask(kernel):
    kernel.write("ask.py", "print(input('Go on? '))")

    cell = kernel.quiet("""
        %%guarded_train --timeout 1
        !printf 'Go on? '; sleep 2.5
        !(sleep 2.5; echo y) | {sys.executable} ask.py
    """)

    assert cell.stdout.split() == ["Go", "on?", "Go", "on?", "y"]


def test_a_pipe_that_nobody_reads(kernel):
    cell = kernel.run("""
        %%guarded_train --timeout 2
        job = subprocess.Popen([sys.executable, "-c", "print('x' * 10**6)"], stdout=subprocess.PIPE)
        job.wait()
    """)

    assert (cell.alarms, cell.report["state"]) == ({"cell-stuck"}, "stopped")
    assert "communicate()" in cell.finding["fixes"][0]["summary"]
    assert kernel.ok("len(job.communicate()[0])").result == "1000001"


def test_a_command_that_is_blocked(kernel):
    kernel.write("deadlock.py", "import queue; queue.Queue().get()")

    cell = kernel.run("%%guarded_train --timeout 2\n!{sys.executable} deadlock.py")

    assert (cell.alarms, cell.report["state"]) == ({"cell-stuck"}, "stopped")
    assert "deadlock.py has been blocked" in cell.finding["title"]
