"""--checkpoint and --resume in one kernel. Most files here start a new one after each death."""

import shutil
import subprocess
import sys

import pytest

from tests.kernel import Cell
from tests.kernels.checkpoint.trainings import BUILD, SHAPES

pytestmark = pytest.mark.sampled

OFTEN = "--checkpoint-every 0.0001"
FLAT = SHAPES["flat"]


@pytest.fixture(autouse=True)
def afresh(kernel):
    shutil.rmtree(kernel.folder / "nbguard-checkpoints", ignore_errors=True)
    kernel.ok(BUILD)
    kernel.ok("os.environ['WAITS'] = 'yes'")


def copies(kernel):
    return sorted(kernel.folder.glob("nbguard-checkpoints/*/*/*.safetensors"))


def undisturbed(kernel, body, workers=0):
    return kernel.ok(f"build(0, {workers}){body}outcome()").result


def fail(kernel, body, at=20, workers=0, flags=OFTEN):
    kernel.ok(f"build(0, {workers})"), kernel.ok(f"plan({at})")
    assert kernel.run(f"%%guarded_train {flags}{body}").error.startswith("ZeroDivisionError")
    kernel.ok("plan()")


def result(kernel):
    return kernel.ok("outcome()").result, int(kernel.ok("steps()").result)


def notes(cell):
    return " ".join(cell.report["checkpoint"]["notes"])


@pytest.mark.parametrize("set_up_again", [True, False])
@pytest.mark.parametrize(("shape", "workers"), [*((shape, 0) for shape in SHAPES), ("flat", 2), ("fit", 2)])
def test_it_goes_on_bit_for_bit(kernel, shape, workers, set_up_again):
    expected = undisturbed(kernel, SHAPES[shape], workers)
    fail(kernel, SHAPES[shape], workers=workers)
    if set_up_again:
        kernel.ok(f"build(0, {workers})")

    cell = kernel.quiet(f"%%guarded_train --resume{SHAPES[shape]}")

    assert result(kernel) == (expected, 17), notes(cell)
    assert notes(cell).startswith("Resumed from the checkpoint at step 19 (epoch ")
    assert "differ" not in notes(cell)


def test_what_changed_after_the_last_copy_is_taken_back(kernel):
    body = """
for epoch in range(3):
    train_one_epoch(model, loaders["train"], optimizer)
    history.append(epoch); late += 1; marks[epoch] += 1
    stop_copies()
"""
    setup = "history, late, marks = [], 0, torch.zeros(3)"
    kernel.ok(
        f"{setup}\ndef stop_copies():\n    if context(): context().writer.wait(); context().writer.due_at = float('inf')"
    )
    expected = undisturbed(kernel, body)
    kernel.ok(setup)
    fail(kernel, body, at=30)

    kernel.quiet(f"%%guarded_train --resume{body}")

    assert result(kernel) == (expected, 24)
    assert kernel.ok("late, marks.tolist()").result == "(3, [1.0, 1.0, 1.0])"


@pytest.mark.parametrize(
    ("before", "after", "between"),
    [
        ("own = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)", "own.step()", "pass"),
        (
            "ema = copy.deepcopy(model)",
            "ema[0].weight.data.lerp_(model[0].weight.data, 0.5); history += [ema[0].weight.sum().item()]",
            "pass",
        ),
        ("teacher = copy.deepcopy(model)", "history += [teacher[0].weight.sum().item()]", "pass"),
        ("best = model[0].weight.sum().item()", "history += [best]", "pass"),
        ("", "pass", "model.eval()"),
    ],
    ids=["a schedule", "an average", "a teacher", "a first score", "evaluated in between"],
)
def test_what_the_cell_makes_again_from_half_trained_weights(kernel, before, after, between):
    body = f"\nimport copy\n{before}{SHAPES['an epoch function']}    {after}\n".replace(
        "scheduler.step()", "pass"
    )
    expected = undisturbed(kernel, body)
    fail(kernel, body)
    kernel.ok(between)

    cell = kernel.quiet(f"%%guarded_train --resume{body}")

    assert result(kernel) == (expected, 17), notes(cell)


def test_a_second_death_after_a_resume_in_the_same_kernel(kernel):
    expected = undisturbed(kernel, FLAT)
    fail(kernel, FLAT, at=10)
    kernel.ok("plan(15)")
    assert kernel.run(f"%%guarded_train --resume {OFTEN}{FLAT}").error.startswith("ZeroDivisionError")
    kernel.ok("build(0, 0)")

    kernel.quiet(f"%%guarded_train --resume{FLAT}")

    assert result(kernel) == (expected, 13)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("nn.init.zeros_(model[0].weight)", "the weights of model were changed after the run had stopped"),
        ("optimizer.param_groups[0]['lr'] = 0.5", "lr: 0.001, now 0.5"),
    ],
)
def test_an_interrupted_run_whose_state_was_changed_runs_as_the_plain_cell(kernel, change, words):
    fail(kernel, FLAT)
    kernel.ok(change)

    cell = kernel.quiet(f"%%guarded_train --resume{FLAT}")

    assert (result(kernel)[1], words in notes(cell)) == (36, True), notes(cell)


def test_a_finished_cell_trains_further_in_its_kernel(kernel):
    expected = undisturbed(kernel, FLAT + FLAT)
    kernel.ok("build()")

    for _ in range(2):
        kernel.quiet(f"%%guarded_train --resume{FLAT}")

    assert result(kernel) == (expected, 72)
    assert kernel.ok("'__import__' in fit.__code__.co_names").result == "False"


def test_a_caught_interrupt_does_not_finish_the_run(kernel):
    body = "\ntry:\n    history = fit(model, 3)\nexcept ZeroDivisionError:\n    pass\n"
    expected = undisturbed(kernel, body)
    kernel.ok("build(); plan(20)"), kernel.ok(f"%%guarded_train {OFTEN}{body}"), kernel.ok("plan()")

    kernel.quiet(f"%%guarded_train --resume{body}")

    assert result(kernel) == (expected, 17)


def test_under_the_time_magic(kernel):
    expected, body = undisturbed(kernel, FLAT), f"\n%%time{FLAT}"
    fail(kernel, body)

    kernel.quiet(f"%%guarded_train --resume{body}")

    assert result(kernel) == (expected, 17)


def test_running_it_afresh_first_loses_nothing_and_an_edit_still_resumes(kernel):
    body = SHAPES["fit"].replace("\nhistory", "\nlabel = 'a run of the small model'\nhistory")
    fail(kernel, body, at=30), fail(kernel, body, at=3)
    kernel.ok("build(0, 0)")

    cell = kernel.quiet(f"%%guarded_train --resume{body}print(label)")

    assert "step 29 " in notes(cell)


def run_with(kernel, metadata, source):
    """As a front end that sends the cell's id."""
    session = kernel.client.session
    former, session.metadata = session.metadata, metadata
    try:
        cell = Cell(kernel, source)
    finally:
        session.metadata = former
    return cell.wait()


@pytest.mark.parametrize(
    "metadata_for",
    [
        lambda name: {"cellId": name},
        lambda name: {"cellId": f"vscode-notebook-cell:/{'folder/' * 40}train.ipynb#{name}"},
        lambda name: {"colab": {"cell_id": name}},
    ],
    ids=["lab", "vs code", "colab"],
)
def test_a_cells_id_tells_an_edit_from_another_cell(kernel, metadata_for):
    body = SHAPES["an epoch function"]
    edited = body.replace("for epoch", "for turn")
    kernel.ok("build(); plan(20)")
    run_with(kernel, metadata_for("first"), f"%%guarded_train {OFTEN}{body}")

    taken = []
    for name in ("second", "first"):
        kernel.ok("build()")
        run_with(kernel, metadata_for(name), f"%%guarded_train --resume{edited}")
        taken.append(result(kernel)[1])

    assert taken == [36, 17]


@pytest.mark.linux
def test_a_run_has_one_writer(start_kernel):
    source = f"%%guarded_train --resume {OFTEN}{FLAT}"
    first, second = start_kernel(), start_kernel()
    for each in (first, second):
        each.ok(BUILD), each.ok("build(0, 1); os.environ['WAITS'] = 'yes'")
    first.ok("plan(20, 'print(\"here\", flush=True); time.sleep(600)')")
    first.start(source).wait(lambda cell: "here" in cell.stdout)
    (name,) = {path.parent.name for path in copies(first)}

    refused = second.run(f"%nbguard runs delete {name}")
    beside = second.quiet(source)
    first.close()
    second.ok("build(0, 1)")
    after = second.quiet(source)

    assert "being trained now" in refused.stderr
    assert "another kernel is training it now" in notes(beside)
    assert (after.report["checkpoint"]["run"], after.report["checkpoint"]["resumed_at"]) == (name, 19)


def test_nan_weights_never_replace_finite_ones(kernel):
    body = SHAPES["an epoch function"] + "    model[0].weight.data.fill_(torch.nan)\n"

    kernel.ok("build()")
    cell = kernel.ok(f"%%guarded_train {OFTEN}{body}")

    assert "the weights contain NaN" in notes(cell)
    load = f"__import__('safetensors.torch').torch.load_file({str(copies(kernel)[-1])!r})"
    assert kernel.ok(f"{load}['model/0.weight'].isfinite().all().item()").result == "True"


@pytest.mark.linux
def test_a_full_disk_costs_neither_the_training_nor_the_last_copy(kernel):
    body = SHAPES["an epoch function"] + "    os.fsync = full\n"
    kernel.ok("build(); sound = os.fsync\ndef full(_): raise OSError(28, 'No space left on device')")

    cell = kernel.run(f"%%guarded_train {OFTEN}{body}")
    kernel.ok("os.fsync = sound")

    assert (cell.status, cell.alarms, result(kernel)[1]) == ("ok", {"disk-full"}, 36)
    assert len(copies(kernel)) == 2
    assert list(copies(kernel)[0].parent.glob("*.partial")) == []


def test_an_interrupt_waits_for_a_slow_write(kernel):
    expected = undisturbed(kernel, FLAT)
    kernel.ok("build(); plan(5, 'signal.raise_signal(signal.SIGINT)')")
    kernel.ok("sound = os.fsync; os.fsync = lambda file: time.sleep(1)")
    error = kernel.run(f"%%guarded_train --checkpoint\nimport time{FLAT}    time.sleep(0.2)").error
    kernel.ok("os.fsync = sound; plan()")

    cell = kernel.quiet(f"%%guarded_train --resume{FLAT}")

    assert (error.startswith("KeyboardInterrupt"), "at step 5 " in notes(cell)) == (True, True), notes(cell)
    assert result(kernel) == (expected, 31)


def test_a_failed_fetch_leaves_a_copy(kernel):
    kernel.ok("""
        stock_item = Noisy.__getitem__
        def item(self, i):
            sample = stock_item(self, i)
            return 1 / 0 if os.getenv("BROKEN") and steps() == 9 and i % 2 else sample
        Noisy.__getitem__ = item
    """)
    expected = undisturbed(kernel, FLAT)
    kernel.ok("build(); os.environ['BROKEN'] = 'yes'")
    assert kernel.run(f"%%guarded_train --checkpoint{FLAT}").error.startswith("ZeroDivisionError")
    kernel.ok("del os.environ['BROKEN']; build()")

    assert "at step 9 " in notes(kernel.quiet(f"%%guarded_train --resume{FLAT}"))
    assert result(kernel) == (expected, 27)


def test_a_thread_that_fetches_ahead_takes_no_copy(kernel):
    body = """
def ahead(loader):
    batches = queue.Queue(2)
    threading.Thread(target=lambda: [*map(batches.put, loader), batches.put(None)]).start()
    return iter(batches.get, None)
for epoch in range(3):
    for x in ahead(DataLoader(torch.ones(12, 2, 6), None)):
        model(x).sum().backward(); optimizer.step(); fault()
"""
    kernel.ok("""
        build(); from nbguard.checkpoint.state import changes; from unittest import mock
        os.environ["THREADS"] = ""
        def noting(*given, stock=changes.capture, **named):
            os.environ["THREADS"] += f" {threading.current_thread().name}"
            return stock(*given, **named)
    """)
    kernel.quiet(
        f"%%guarded_train {OFTEN}\nwith mock.patch.object(changes, 'capture', noting):{body.replace(chr(10), chr(10) + '    ')}"
    )

    assert kernel.ok("set(os.environ['THREADS'].split())").result == "{'MainThread'}"


def test_taking_copies_keeps_nothing_alive(kernel):
    body = """
import weakref
for epoch in range(2):
    for x, y in loaders["train"]:
        model(x).sum().backward(); optimizer.step(); fault()
        spare = None
        gone.append(ghost() is None)
"""
    kernel.ok("build(); import weakref; spare = [torch.ones(9)]; ghost = weakref.ref(spare[0]); gone = []")

    kernel.quiet(f"%%guarded_train {OFTEN}{body}")
    kernel.ok(
        "ghost = weakref.ref(model[0].weight); del model, optimizer, scheduler; __import__('gc').collect()"
    )

    assert kernel.ok("set(gone), ghost()").result == "({True}, None)"


def test_a_fault_of_ours_ends_the_checkpoints_and_not_the_training(kernel):
    expected = undisturbed(kernel, FLAT)
    kernel.ok(
        "build(); from nbguard.checkpoint.state import changes; sound = changes.capture; changes.capture = None"
    )

    cell = kernel.run(f"%%guarded_train {OFTEN}{FLAT}")
    kernel.ok("changes.capture = sound")

    assert (cell.status, result(kernel)) == ("ok", (expected, 36))
    assert cell.report["notices"][0].startswith("nbguard's checkpointing is off")


def test_the_cell_can_set_the_environment_before_torch_is_imported(start_kernel):
    kernel = start_kernel(prelude="")

    cell = kernel.quiet("%%guarded_train --resume\nimport sys\nprint('torch' in sys.modules)")

    assert cell.stdout == "False\n"


def test_a_refusal_is_not_called_unknown(kernel):
    cell = kernel.run(f"%%guarded_train --resume-from 20200101-000000-abcd{FLAT}")

    assert cell.error.startswith("CheckpointError: There is no run")
    assert "no known cause" not in cell.text


def test_git_ignores_the_folder_that_is_asked_for(kernel):
    kernel.ok("build()"), kernel.quiet(f"%%guarded_train --checkpoint-dir 'My Drive/runs #1'{SHAPES['fit']}")

    assert (kernel.folder / "My Drive/runs #1/unnamed/.gitignore").read_text() == "*\n"
    assert "runs #1" in kernel.ok("%nbguard runs").stdout


@pytest.mark.parametrize("name", ["kept.pt", "my copy.safetensors"])
def test_save_prints_the_lines_that_load_its_file(kernel, name):
    state = "repr((outcome(), optimizer.state_dict(), scheduler.state_dict()))"
    expected = kernel.ok(f"build(); first = coach = None{FLAT}{state}").result

    lines = kernel.ok(f'%nbguard save "{name}"  # before lunch').stdout
    kernel.ok("build(1)"), kernel.ok(lines)

    assert (kernel.folder / name).exists()
    assert kernel.ok(state).result == expected


def test_a_failed_save_leaves_the_old_file(kernel):
    (kernel.folder / "best.pt").write_text("old")
    kernel.ok(
        "build(); sound = os.fsync\ndef full(_): raise OSError(28, 'No space left on device')\nos.fsync = full"
    )

    cell = kernel.run("%nbguard save best.pt")
    kernel.ok("os.fsync = sound")

    assert "could not be written" in cell.stderr
    assert [(path.name, path.read_text()) for path in kernel.folder.glob("best.pt*")] == [("best.pt", "old")]


SCRIPT = """
import sys, torch, nbguard
def fit(name):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(9):
        model(torch.randn(2)).backward(), optimizer.step(), len(name)
    print(model.weight.tolist())
with nbguard.guard(resume=True):
    fit(sys.argv[1])
with nbguard.guard(resume=True):
    fit(sys.argv[1])
for again in range(2):
    with nbguard.guard(resume=True):
        fit("same")
"""


def run_script(folder, source, *arguments):
    (folder / "train.py").write_text(source)
    command = [sys.executable, "train.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=True)


def test_each_block_of_a_script_has_its_own_run(tmp_path):
    first, second, other = (run_script(tmp_path, SCRIPT, name) for name in ("one", "one", "two"))

    assert len(set(first.stdout.splitlines())) == 4
    assert (second.stdout, second.stderr.count("had finished")) == (first.stdout, 4)
    assert other.stderr.count("had finished") == 2


def test_a_loop_directly_in_a_scripts_block_says_how_to_make_it_resume(tmp_path):
    source = (
        "import torch, nbguard\nmodel = torch.nn.Linear(2, 1)\nwith nbguard.guard(resume=True):\n"
        "    for step in range(9):\n        model(torch.randn(2)).backward(), print(step)\n"
    )

    first, second = (run_script(tmp_path, source) for _ in range(2))

    assert "move the loop into a function" in first.stderr
    assert (second.stdout, 'resume_from="' in second.stderr) == (first.stdout, True)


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
