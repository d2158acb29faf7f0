"""Scripts that a guarded cell runs with `!python`."""

import pytest

from tests.kernels.children.test_ranks import JOB

pytestmark = [pytest.mark.linux, pytest.mark.slow]


def test_a_frozen_script(kernel, impatient):
    kernel.write("job.py", JOB)
    kernel.write("frozen.py", "import job\nfor _ in job.DataLoader(range(8)): job.freeze()")

    cell = kernel.start("%%guarded_train\n!{sys.executable} frozen.py").wait_for_alarm()
    finding = cell.wait(lambda cell: "in freeze" in cell.text).finding
    kernel.manager.interrupt_kernel()
    cell.wait()

    assert finding["title"].startswith("frozen.py has been frozen for")
    assert "in freeze" in finding["evidence"][0]


def test_a_script_with_guards_of_its_own_reports_to_stderr_and_to_the_card(kernel):
    kernel.write("job.py", JOB)
    kernel.write(
        "own.py",
        """
        import job, nbguard
        for rows in (3, 8):
            try:
                with nbguard.guard() as watch:
                    list(job.load(rows))
            except nbguard.TrainingStopped: pass
            print("state:", watch.report["state"])
        """,
    )

    cell = kernel.run("%%guarded_train\n!LOSE=1 {sys.executable} own.py")

    assert all(words in cell.stdout for words in ("state: finished", "ERROR [batch-lost]", "state: stopped"))
    assert [rank["name"] for rank in cell.report["ranks"]] == ["own.py"]
    assert cell.finding["title"].startswith("own.py: Worker 0 could not send")


def test_a_plain_script_and_the_users_own_sitecustomize(kernel):
    kernel.write("sitecustomize.py", "print('my own')")
    kernel.write("plain.py", "import job\nlist(job.load(8))")
    kernel.write("job.py", JOB)
    kernel.ok("former = os.getenv('PYTHONPATH', ''); os.environ['PYTHONPATH'] = f'{os.getcwd()}:{former}'")

    cell = kernel.run("%%guarded_train\n!LOSE=1 {sys.executable} plain.py")
    kernel.ok("os.environ['PYTHONPATH'] = former; os.remove('sitecustomize.py')")

    assert "my own" in cell.stdout
    assert cell.finding["title"].startswith("plain.py: Worker 0 could not send")


def test_a_scripts_spawned_workers_are_not_taken_for_scripts(kernel):
    kernel.write(
        "peeks.py",
        """
        from torch.utils.data import DataLoader
        next(iter(DataLoader(range(8))))
        if __name__ == "__main__":
            list(DataLoader(range(8), num_workers=1, multiprocessing_context="spawn"))
        """,
    )

    cell = kernel.quiet("%%guarded_train\n!{sys.executable} peeks.py")

    assert [rank["name"] for rank in cell.report["ranks"]] == ["peeks.py"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_without_the_main_guard(kernel, method):
    loader = f"DataLoader(range(8), num_workers=1, multiprocessing_context={method!r})"
    kernel.write("bare.py", f"from torch.utils.data import DataLoader\nlist({loader})")

    cell = kernel.run("%%guarded_train\n!{sys.executable} bare.py")

    assert cell.finding["code"] == "missing-main-guard"


def test_a_python_that_never_imports_torch_loads_nothing_more(kernel):
    listing = "!{sys.executable} -c 'import sys; print(sorted(set(sys.modules) - set([\"sitecustomize\"])))'"

    assert kernel.quiet(f"%%guarded_train\n{listing}").stdout == kernel.ok(listing).stdout


SWEEP = """
%%guarded_train
def trial(number):
    {last}
    list(DataLoader(Rows()))
for number in range(12):
    process = multiprocessing.Process(target=trial, args=[number], name=f"trial {{number}}")
    process.start(), process.join()
last = process.pid
"""


def test_the_last_of_many_brief_trials_gets_a_guard_too(kernel):
    cell = kernel.quiet(SWEEP.format(last="pass"))

    assert int(kernel.ok("last").result) in [rank["pid"] for rank in cell.report["ranks"]]
    assert not list(kernel.records[-1].glob("*.slot"))


def test_a_brief_trial_that_crashes_is_still_explained(kernel):
    cell = kernel.run(SWEEP.format(last="number == 11 and ctypes.string_at(0)"))

    assert "ctypes.string_at(0)" in cell.text
