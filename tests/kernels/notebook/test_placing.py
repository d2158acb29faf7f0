"""Where the card and its reminder stand in a cell's output, and what the card says under other magics."""

import pytest

from tests.kernel import MIME, Cell

pytestmark = pytest.mark.linux

LOG = "print('a line\\n' * 60, end='', flush=True)\n"
HANG = "for batch in DataLoader(Rows(lambda: queue.Queue().get()), num_workers=1): pass"
BAD = "for batch in DataLoader(Rows(lambda: 1 / 0), batch_size=4): pass"
WAIT = "while not os.path.exists('go'): time.sleep(0.05)"


def screen(cell):
    """The outputs as a front end holds them now."""
    outputs, clears = [], False
    for message in cell.messages:
        kind, content = message["msg_type"], dict(message["content"])
        if kind == "update_display_data":
            for output in outputs:
                if output.get("transient") == content["transient"]:
                    output.update(content)
        elif kind == "clear_output":
            outputs, clears = (outputs if content["wait"] else []), True
        elif kind in ("stream", "display_data", "error"):
            outputs, clears = ([] if clears else outputs), False
            if kind == "stream" and outputs and outputs[-1].get("name") == content["name"]:
                outputs[-1]["text"] += content["text"]
            else:
                outputs.append(content)
    return outputs


def kind_of(output):
    if "data" not in output:
        return output.get("name", "error")
    if not any(output["data"].values()):
        return "blank"
    return "card" if MIME in output["data"] else output["metadata"].get("nbguard", "display")


def kinds(cell):
    return [kind_of(output) for output in screen(cell)]


def interrupt(kernel, cell):
    kernel.manager.interrupt_kernel()
    return cell.wait()


@pytest.fixture
def auto(kernel):
    kernel.ok("%nbguard auto")
    yield
    kernel.ok("%nbguard off")


def test_an_alarm_below_a_long_log_gets_a_reminder_until_the_panel_comes(kernel, impatient):
    cell = kernel.start(f"%%guarded_train\n{LOG}{HANG}").wait(lambda cell: "reminder" in kinds(cell))

    assert kinds(cell) == ["card", "stdout", "reminder"]
    reminder = screen(cell)[-1]["data"]
    assert set(reminder) == {"text/plain", "text/html"}
    assert "Worker 0 is stuck" in reminder["text/plain"]
    assert "\n" not in reminder["text/plain"]
    assert kinds(interrupt(kernel, cell)) == ["card", "stdout", "blank", "error", "display"]


def test_with_no_panel_the_output_ends_with_the_finding(kernel):
    cell = Cell(kernel, f"%%guarded_train\n{LOG}{BAD}", allow_stdin=False).wait()

    assert kinds(cell)[0] == "card"
    assert kinds(cell)[-1] == "reminder"
    assert cell.finding["title"] in screen(cell)[-1]["data"]["text/plain"]


def test_a_healthy_log_gets_no_reminder(kernel):
    cell = kernel.quiet(f"%%guarded_train\n{LOG}list(DataLoader(Rows()));")

    assert kinds(cell) == ["card", "stdout"]


@pytest.mark.parametrize(
    "top",
    [
        "%%guarded_train\n%%capture",
        "%%capture\n%%guarded_train",
        "%%guarded_train\n%%capture --no-display --no-stderr out",
        "%%capture\n%%time\n%%guarded_train",
        "%%guarded_train\n%%time --no-raise-error",
        "%%guarded_train\n%%timeit -n1 -r1",
        "%%guarded_train\n%%prun",
    ],
)
def test_a_failure_under_a_magic_that_runs_the_cell(kernel, top):
    if "--no-raise" in top and kernel.run("%time --no-raise-error 1").status != "ok":
        pytest.skip("this IPython has no such option")
    cell = kernel.run(f"{top}\n{BAD}")

    assert cell.report["state"] == "failed"
    assert cell.finding["samples"] == [21]
    assert kinds(cell).count("card") == 1
    assert kinds(cell)[-1] == "display"


def test_a_stop_and_an_interrupt_under_capture(kernel):
    stopped = kernel.run(f"%%guarded_train --timeout 1\n%%capture\n{HANG}")
    waiting = kernel.start(f"%%guarded_train\n%%capture --no-stdout\nprint('in', flush=True)\n{WAIT}")

    assert stopped.report["state"] == "stopped"
    assert f"line 3: {HANG}" in "".join(stopped.traceback)
    assert interrupt(kernel, waiting.wait(lambda cell: cell.stdout)).report["state"] == "interrupted"


def test_auto_under_capture(kernel, auto):
    assert kernel.run(f"%%capture\n{BAD}").finding["samples"] == [21]
    assert kinds(kernel.ok("%%capture\nlist(DataLoader(Rows()))")) == []


def test_a_script_that_fails_is_the_cells_failure_only_if_the_cell_ends_there(kernel):
    kernel.write("fails.py", "1 / 0")
    kernel.write("works.py", "1 / 1")

    assert kernel.run("%%guarded_train\n%run fails.py").report["state"] == "failed"
    assert kernel.run("%%guarded_train\n%run works.py").report["state"] == "finished"
    assert kernel.run("%%guarded_train\n%run fails.py\nx = 1").report["state"] == "finished"


def test_a_hang_in_a_worker_whose_dataset_an_earlier_timed_cell_defined(kernel):
    kernel.ok("%%time\nclass Hangs(Rows):\n    def __getitem__(self, i):\n        queue.Queue().get()")
    cell = kernel.run("%%guarded_train --timeout 1\n%%time\nlist(DataLoader(Hangs(), num_workers=1))")

    assert "line 4, in __getitem__: queue.Queue().get()" in cell.text
    assert "<timed" not in cell.text


@pytest.mark.parametrize(
    "loops",
    [
        "for _ in tqdm.trange(1):",
        "for _ in tqdm.trange(1, leave=False):",
        "for _ in tqdm.trange(1):\n for _ in tqdm.trange(2): pass\n for _ in tqdm.trange(1, leave=False):",
    ],
)
def test_the_status_goes_ahead_of_a_bar_that_began_before_there_was_any(kernel, auto, loops):
    (kernel.folder / "go").unlink(missing_ok=True)
    cell = kernel.start(f"import tqdm\n{loops}\n  list(DataLoader(Rows()))\n  {WAIT}")

    cell.wait(lambda cell: cell.cards)
    (kernel.folder / "go").touch()

    assert kinds(cell.wait()) == ["card", "stderr"]
    assert cell.report["state"] == "finished"
