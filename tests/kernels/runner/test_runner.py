"""`nbguard run`, with real kernels that need no torch."""

import contextlib
import json
import signal
import sys

import nbformat
import pytest

from tests.kernel import environment, eventually, run_command
from tests.kernels.alerts.services import LOCAL, Inbox
from tests.kernels.runner.running import COUNT

pytestmark = pytest.mark.slow
ORPHAN = 'subprocess.run("sleep 600 &", shell=True, start_new_session=True)'


@pytest.mark.linux
def test_it_carries_on_after_a_crash_a_hang_and_a_frozen_kernel(start_run):
    trouble = f"""
        import threading
        {ORPHAN}
        if tries == 1:
            ctypes.string_at(0)
        if tries == 2:
            threading.Event().wait()
        if tries == 3:
            ctypes.PyDLL(None).sleep(600)
    """
    shown = """
        import ipywidgets
        display(ipywidgets.IntSlider())
        handle = display("old", display_id=True)
        for percent in range(101):
            print(f"\\r{percent}%", end="", flush=True)
        print(" in", pathlib.Path.cwd().name, "for", pathlib.Path(os.environ["JPY_SESSION_NAME"]).name)
        handle.update("new")
    """
    run = start_run(["%load_ext nbguard\n%nbguard off", COUNT, trouble, shown], "--timeout", "1")

    assert run.wait() == 0, run.log
    assert run.tries == 4
    assert run.log.index("No cell has --resume") < run.log.index("Cell 1 of 4")
    assert "\r" not in run.log
    assert run.outputs(0) == []
    crash, hang, freeze = run.cards(2)
    assert (crash["state"], crash["findings"][0]["code"]) == ("died", "kernel-crashed")
    assert hang["stop"]["reason"] == "timeout"
    assert freeze["findings"][0]["code"] == "kernel-frozen"
    assert "SIGSEGV" in run.text(2)
    assert "Retry 3 runs from the top" in run.text(2)
    assert [each.get("text") or each.data["text/plain"] for each in run.outputs(3)] == [
        "'new'",
        "100% in my work for train.ipynb\n",
    ]


def test_it_gives_up_when_retries_get_no_further(start_run):
    run = start_run([COUNT, "if tries == 1: os._exit(9)", "os._exit(9)"], "--retries", "1")

    assert run.wait() == 1
    assert run.tries == 3
    assert "Gave up, since 1 retry in a row got no further" in run.text(2)
    assert [card["state"] for card in run.cards(2)] == ["died", "died"]


def test_an_ordinary_exception_is_not_retried(start_run):
    run = start_run([COUNT, "%%guarded_train --resume\n1 / 0", "print('never')"])

    assert run.wait() == 1
    assert run.tries == 1
    assert "Cell 2 of 3 failed with ZeroDivisionError" in run.log
    assert "No cell has --resume" not in run.log
    assert "error" in [each.output_type for each in run.outputs(1)]
    assert run.outputs(2) == []


def test_the_time_limit_holds_for_a_cell_that_floods_and_catches_everything(start_run):
    endless = """
        while True:
            try:
                display("line")
                time.sleep(0.02)
            except BaseException:
                pass
    """
    run = start_run([endless], "--max-time", "6s")

    assert run.wait() == 3
    assert "Out of time" in run.text(0)
    assert all(card["state"] != "running" for card in run.cards(0))


@pytest.mark.linux
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_cell_and_leaves_no_process(start_run, number, code):
    run = start_run([COUNT, f"{ORPHAN}\nprint('so far')\ntime.sleep(600)", "print('never')"])
    run.await_file("kernel")
    run.await_file("train.output.ipynb")
    eventually(lambda: "so far" in run.text(1))  # the output is written while the cell runs

    run.process.send_signal(number)

    assert run.wait() == code
    assert "killed" not in run.log
    assert run.tries == 1
    assert run.outputs(2) == []


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("absent", "'absent' is not installed"), ("bare", "Install or upgrade nbguard in its Python")],
)
def test_a_kernel_that_cannot_be_used_is_named(tmp_path, name, complaint):
    env = environment(tmp_path)
    spec = tmp_path / "jupyter_data_dir" / "kernels" / "bare"
    spec.mkdir(parents=True)
    start = "import sys, runpy; sys.modules['nbguard'] = None; runpy.run_module('ipykernel_launcher', {}, '__main__')"
    argv = [sys.executable, "-c", start, "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "Bare", "language": "python"})
    )
    metadata = {"kernelspec": {"name": name, "display_name": name}}
    nbformat.write(nbformat.v4.new_notebook(metadata=metadata), tmp_path / "a.ipynb")

    done = run_command("run", tmp_path / "a.ipynb", env=env)

    assert done.returncode == 2
    assert complaint in done.stderr


@pytest.mark.linux
def test_the_alerts_of_a_death_and_of_the_end_outlive_their_kernels(start_run):
    pytest.importorskip("apprise")
    with contextlib.closing(Inbox()) as inbox:
        cell = "%%guarded_train --notify\nif tries == 1:\n    ctypes.string_at(0)"
        run = start_run([COUNT, cell], env=LOCAL | {"NBGUARD_NOTIFY": inbox.address})

        assert run.wait() == 0, run.log
        assert sorted(message["title"].split()[-1] for message in inbox.messages) == ["died", "finished"]
        assert inbox.secret not in run.log + (run.folder / "train.output.ipynb").read_text("utf-8")


def test_a_question_fails_at_once_since_nobody_can_answer_it(start_run):
    run = start_run(["input('Go on? ')"])

    assert run.wait() == 1
    assert "StdinNotImplementedError" in run.log
