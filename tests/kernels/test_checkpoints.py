"""--checkpoint and --resume. An exception in mid-step stands for a death here; the chaos test really kills."""

import shutil
import subprocess
import sys

import pytest

from tests.kernels.trainings import BUILD, SHAPES

OFTEN = "--checkpoint-every 0.0001"


@pytest.fixture(autouse=True)
def afresh(kernel):
    shutil.rmtree(kernel.folder / "nbguard-checkpoints", ignore_errors=True)
    kernel.ok(BUILD)
    # Each step waits for the writer, so that the last copy is always the step before.
    kernel.ok("""
        def fault(stock=fault):
            [each.join() for each in threading.enumerate() if each.name == "nbguard-checkpoint"]
            stock()
    """)


def copies(kernel):
    return sorted(kernel.folder.glob("nbguard-checkpoints/*/*/*.safetensors"))


def undisturbed(kernel, body, workers=0):
    return kernel.ok(f"build(0, {workers}); fail_at = 0{body}outcome()").result


def fail(kernel, body, at=20, workers=0, flags=OFTEN):
    kernel.ok(f"build(0, {workers}); fail_at = {at}")
    assert kernel.run(f"%%guarded_train {flags}{body}").error.startswith("ZeroDivisionError")
    kernel.ok(f"build(1, {workers}); fail_at = 0; history = first = best = None")


def notes(cell):
    return " ".join(cell.report["checkpoint"]["notes"])


@pytest.mark.parametrize(("shape", "workers"), [*((shape, 0) for shape in SHAPES), ("flat", 2), ("fit", 2)])
def test_it_goes_on_bit_for_bit(kernel, shape, workers):
    expected = undisturbed(kernel, SHAPES[shape], workers)
    fail(kernel, SHAPES[shape], workers=workers)

    cell = kernel.quiet(f"%%guarded_train --resume{SHAPES[shape]}")

    assert kernel.ok("outcome()").result == expected
    assert kernel.ok("len(steps)").result == "17"
    assert notes(cell).startswith("Resumed from the checkpoint at step 19 ")
    assert "differ" not in notes(cell)
    assert len(copies(kernel)) == 2


def test_under_the_time_magic(kernel):
    expected, body = undisturbed(kernel, SHAPES["flat"]), f"\n%%time{SHAPES['flat']}"
    fail(kernel, body)

    kernel.quiet(f"%%guarded_train --resume{body}")

    assert (kernel.ok("outcome()").result, kernel.ok("len(steps)").result) == (expected, "17")


def test_the_flag_can_stay_and_more_epochs_go_on(kernel):
    body, longer = SHAPES["flat"], SHAPES["flat"].replace("= 3,", "= 4,")
    expected = [undisturbed(kernel, each) for each in (body, longer)]

    seen = []
    for seed, source in enumerate((body, body, longer)):
        kernel.ok(f"build({seed})")
        cell = kernel.quiet(f"%%guarded_train --resume{source}")
        seen.append((notes(cell).split()[:4], kernel.ok("len(steps)").result, kernel.ok("outcome()").result))

    assert seen == [
        (["There", "is", "no", "checkpoint"], "36", expected[0]),
        (["This", "run", "had", "finished."], "0", expected[0]),
        (["Resumed", "from", "the", "checkpoint"], "12", expected[1]),
    ]
    assert kernel.ok("'nbguard_loops' in fit.__code__.co_names").result == "False"


def test_a_run_that_stopped_early_stays_finished(kernel):
    body = SHAPES["an epoch function"] + "    if epoch == 1:\n        break\n"
    kernel.ok("build()"), kernel.quiet(f"%%guarded_train --resume{body}"), kernel.ok("build(1)")

    cell = kernel.quiet(f"%%guarded_train --resume{body}")

    assert (kernel.ok("len(steps), len(history)").result, "had finished" in notes(cell)) == ("(0, 2)", True)


def test_running_it_afresh_first_loses_nothing_and_an_edit_still_resumes(kernel):
    body = SHAPES["fit"].replace("\nhistory", "\nlabel = 'a run of the small model'\nhistory")
    fail(kernel, body, at=30), fail(kernel, body, at=3)

    cell = kernel.quiet(f"%%guarded_train --resume{body}print(label)")

    assert "step 29 " in notes(cell)


def test_another_cell_and_another_notebook_start_afresh(kernel):
    fail(kernel, SHAPES["flat"])

    assert "starts afresh" in notes(kernel.quiet(f"%%guarded_train --resume{SHAPES['an epoch function']}"))
    kernel.ok("os.environ['JPY_SESSION_NAME'] = 'other.ipynb'")
    assert "starts afresh" in notes(kernel.quiet(f"%%guarded_train --resume{SHAPES['flat']}"))
    kernel.ok("del os.environ['JPY_SESSION_NAME']")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("build(1, width=9)", "0.weight of model is [9, 6], and was [16, 6]"),
        ("del scheduler", "there is no scheduler"),
        ("optimizer = torch.optim.SGD(model.parameters(), 1)", "optimizer is a SGD, and was a Adam"),
        ("loaders['train'] = DataLoader(Subset(Noisy(), range(90)), 8)", "has 90 samples, and had 96"),
    ],
)
def test_something_else_is_refused_before_anything_is_overwritten(kernel, change, words):
    fail(kernel, SHAPES["flat"])
    weights, files = kernel.ok(f"{change}\nmodel[0].weight.sum()").result, copies(kernel)

    cell = kernel.run(f"%%guarded_train --resume{SHAPES['flat']}")

    assert (cell.error.startswith("CheckpointError"), words in cell.error) == (True, True)
    assert (kernel.ok("model[0].weight.sum()").result, copies(kernel)) == (weights, files)


def test_a_damaged_copy(kernel):
    expected = undisturbed(kernel, SHAPES["flat"])
    fail(kernel, SHAPES["flat"])
    older, newer = copies(kernel)
    whole = older.read_bytes()
    newer.write_bytes(newer.read_bytes()[:-9] + b"different"), older.write_bytes(whole[:999])

    assert kernel.run(f"%%guarded_train --resume{SHAPES['flat']}").error.count("is damaged") == 2
    older.write_bytes(whole)
    assert "The copy before it is used" in notes(kernel.quiet(f"%%guarded_train --resume{SHAPES['flat']}"))
    assert kernel.ok("outcome()").result == expected


def test_nan_weights_never_replace_finite_ones(kernel):
    body = SHAPES["an epoch function"] + "    model[0].weight.data.fill_(torch.nan)\n"

    kernel.ok("build()")
    cell = kernel.ok(f"%%guarded_train {OFTEN}{body}")

    assert "the weights hold NaN" in notes(cell)
    load = f"__import__('safetensors.torch').torch.load_file({str(copies(kernel)[-1])!r})"
    assert kernel.ok(f"{load}['model/0.weight'].isfinite().all().item()").result == "True"


@pytest.mark.linux
def test_a_full_disk_costs_neither_the_training_nor_the_last_copy(kernel):
    body = SHAPES["an epoch function"] + "    os.fsync = full\n"
    kernel.ok("build(); sound = os.fsync\ndef full(_): raise OSError(28, 'No space left on device')")

    cell = kernel.run(f"%%guarded_train {OFTEN}{body}")
    kernel.ok("os.fsync = sound")

    assert (cell.status, cell.alarms, kernel.ok("len(steps)").result) == ("ok", {"disk-full"}, "36")
    assert [path.suffix for path in copies(kernel)[0].parent.glob("0*")] == [".safetensors"] * 2


def test_an_interrupt_and_a_failed_fetch_each_leave_a_copy(kernel):
    body = SHAPES["flat"]
    expected = undisturbed(kernel, body)
    kernel.ok("""
        build()
        def fault(stock=fault):
            stock()
            if len(steps) == 5:
                signal.raise_signal(signal.SIGINT)
            time.sleep(0.05 * (len(steps) == 6))
    """)
    assert kernel.run(f"%%guarded_train --checkpoint{body}").error.startswith("KeyboardInterrupt")
    kernel.ok("""
        build(1); steps = [None] * 9
        stock_item = Noisy.__getitem__
        Noisy.__getitem__ = lambda self, i: 1 / 0 if len(steps) == 13 and i % 2 else stock_item(self, i)
    """)
    assert "at step 5 " in notes(kernel.run(f"%%guarded_train --resume{body}"))
    kernel.ok("build(2); steps = [None] * 99")

    assert "at step 9 " in notes(kernel.quiet(f"%%guarded_train --resume{body}"))
    assert kernel.ok("outcome()").result == expected


def test_it_says_what_will_differ(kernel):
    body = "\nclock = iter(int, 1)" + SHAPES["an epoch function"] + "    clock = iter(int, 1)\n"
    fail(kernel, body, workers=1)
    kernel.ok("loaders['train'] = DataLoader(Noisy(), 8, num_workers=1, persistent_workers=True)")

    said = notes(kernel.quiet(f"%%guarded_train --resume{body}"))

    assert "persistent workers" in said
    assert "lacks clock (a callable_iterator)" in said


def test_a_loop_that_is_out_of_reach(kernel):
    body = "\nlist(map(lambda batch: (time.sleep(0.1), fault(), model(batch[0]).sum().backward()), loaders['train']));\n"
    fail(kernel, body, at=12)

    assert "the loop begins again" in notes(kernel.quiet(f"%%guarded_train --resume{body}"))


def test_git_ignores_the_folder_that_is_asked_for(kernel):
    kernel.ok("build()"), kernel.quiet(f"%%guarded_train --checkpoint-dir 'My Drive/runs #1'{SHAPES['fit']}")

    assert (kernel.folder / "My Drive/runs #1/unnamed/.gitignore").read_text() == "*\n"


def test_a_script_resumes_in_its_own_function(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch, nbguard\n"
        "def fit():\n"
        "    torch.manual_seed(int(sys.argv[1]))\n"
        "    model = torch.nn.Linear(2, 1)\n"
        "    optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "    for step in range(9):\n"
        "        model(torch.randn(2)).backward(), optimizer.step()\n"
        "    print(model.weight.tolist())\n"
        "with nbguard.guard(resume=True):\n"
        "    fit()\n"
    )
    first, second = (
        subprocess.run(
            [sys.executable, "train.py", seed], cwd=tmp_path, capture_output=True, text=True, timeout=90
        )
        for seed in "01"
    )

    assert (first.stdout == second.stdout != "", "had finished" in second.stderr) == (True, True)


def test_a_rewritten_function_works_in_another_process(kernel):
    cell = kernel.quiet("""
        %%guarded_train --checkpoint
        def trial(mock):
            for _ in range(2):
                mock.backward()
            return len(mock.calls)
        class Loss:
            def __init__(self): self.calls = []
            def backward(self): self.calls.append(1)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(trial, (Loss(),)))
    """)

    assert cell.stdout == "2\n"
