"""A run is known by what its training reads."""

import pytest

from tests.kernels.checkpoint.generated.runner import MAGIC
from tests.kernels.checkpoint.notebook import RESULT, SETUP, TRAIN, UNSEEDED, edited

pytestmark = [pytest.mark.linux, pytest.mark.sampled]

CLASS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)
    def forward(self, x):
        return self.last(torch.relu(self.first(x)))
model = Net()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
"""
CONFIG = "config = {'mode': 'plain', 'noise': 0.0}\nstock = step\ndef step(x, y): return stock(x + config['noise'], y * len(config['mode']))\n"


@pytest.mark.parametrize(
    ("setup", "old", "new", "words"),
    [
        (SETUP, "lr=0.01", "lr=0.003", "lr: 0.01, now 0.003"),
        (SETUP, "seed(0)", "seed(1)", "the seed: 0, now 1"),
        (SETUP + "np.random.seed(5)", "seed(5)", "seed(6)", "the seed is set in another way"),
        (SETUP, "batch_size=8", "batch_size=4", "batch_size: 8, now 4"),
        (SETUP, "nn.ReLU()", "nn.Tanh()", "model[1]: ReLU, now Tanh"),
        (SETUP, "torch.randn(40, 1))", "torch.randn(40, 1) * 2)", "data.tensors[1] has other values"),
        (SETUP, "EPOCHS = 4", "EPOCHS = 3", "EPOCHS: 4, now 3"),
        (SETUP, "optim.Adam", "optim.RMSprop", "opt: Adam, now RMSprop"),
        (SETUP + CLASS, "torch.relu", "torch.tanh", "the code of Net.forward() was edited"),
        (SETUP + CONFIG, "'plain'", "'fancy!'", "config['mode'] has different text"),
        (SETUP + CONFIG, "0.0}", "0.5}", "noise: 0.0, now 0.5 (in config)"),
        (
            UNSEEDED + "nn.init.normal_(model[0].weight, std=1)",
            "std=1",
            "std=2",
            "model starts from other weights",
        ),
    ],
    ids=lambda each: each if len(each) < 30 else "",
)
def test_another_experiment_starts_afresh_and_keeps_the_old_run(notebook, setup, old, new, words):
    changed = edited(setup, old, new)
    plain = notebook.plain(changed)
    notebook.kill(setup)
    (saved,) = notebook.runs
    copies = notebook.files()

    outcome = notebook.run(changed)

    assert (outcome.steps, outcome.checkpoint["resumed_at"]) == (plain.steps, None)
    assert outcome.printed == plain.printed or setup.startswith(UNSEEDED)
    assert words in outcome.notes
    assert saved.name in outcome.notes
    assert set(copies) < set(notebook.files())


LOG = "logs = f'runs/{time.time_ns()}'; began = time.time(); today = datetime.datetime.now(); tock = time.perf_counter()\n"
READS_LOG = f"{TRAIN}    print(logs, time.time() - began, today, tock)\n"


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ((SETUP, TRAIN), (SETUP, f"{TRAIN}    print(epoch)\n"), "“print(epoch)” is new"),
        ((SETUP, TRAIN), (edited(SETUP, "    tick()", "    tick(); print(1)"), TRAIN), "“print(1)” is new"),
        ((SETUP, TRAIN), (edited(SETUP, "True)", "True, num_workers=1)"), TRAIN), "num_workers: 0, now 1"),
        ((SETUP + LOG, READS_LOG), (SETUP + LOG, READS_LOG), "logs has different text"),
    ],
    ids=["the loop", "its step", "workers", "a log folder"],
)
def test_a_small_change_resumes_an_unfinished_run_and_not_a_finished_one(notebook, first, second, words):
    plain = notebook.plain(*second)
    notebook.kill(*first)

    resumed = notebook.run(*second)
    afresh = notebook.run(*first)

    assert (resumed.printed, resumed.steps < 12, resumed.codes) == (plain.printed, True, [])
    assert words in resumed.notes
    assert afresh.steps == 20


def test_an_edit_of_a_loop_that_had_ended_trains_afresh(notebook):
    notebook.attempt(train=f"{TRAIN}1 / 0")

    mended = notebook.attempt(train=f"{TRAIN}2 / 0")
    changed = notebook.run(train=edited(TRAIN, "step(x, y)", "step(x, -y)"))

    assert (mended.steps, changed.steps) == (0, 20)


def test_a_comment_a_docstring_and_an_unread_variable_are_no_change(notebook):
    notebook.finish(SETUP + CLASS + "WIDTH = 3")
    setup = edited(
        SETUP + CLASS,
        "        return self.last",
        '        """Doc."""\n        # a remark\n        return self.last',
    )

    outcome = notebook.run(f"{setup}WIDTH = 4\nprint(model)", f"# a remark\n{TRAIN}")

    assert (outcome.steps, "had finished" in outcome.notes) == (0, True)


def test_with_no_seed_the_starting_weights_are_no_difference(notebook):
    setup = f"{UNSEEDED}best = copy.deepcopy(model.state_dict())"
    train = f"{TRAIN}    if epoch == 3: print(best)\n"
    notebook.kill(setup, train)

    resumed = notebook.run(f"{setup}\nprint(model)", train)

    assert (resumed.steps < 12, resumed.codes) == (True, [])


def test_a_seed_that_is_set_after_the_model_does_not_make_its_weights_a_difference(notebook):
    notebook.kill(f"{UNSEEDED}seed(0)")

    assert notebook.run(f"{UNSEEDED}seed(0)").steps < 12


@pytest.mark.parametrize(
    ("setup", "train", "old", "new"),
    [
        (SETUP, TRAIN, "EPOCHS = 4", "EPOCHS = 6"),
        (SETUP, edited(TRAIN, "range(EPOCHS)", "range(1, 4 + 1)"), "4 + 1", "6 + 1"),
        (SETUP, f"{TRAIN}    print(f'{{epoch}} of {{EPOCHS}}')\n", "EPOCHS = 4", "EPOCHS = 6"),
        (
            f"{SETUP}def fit(epochs):\n    done = 0\n    while done < epochs:\n        for x, y in loader: step(x, y)\n        done += 1",
            "history = fit(4)",
            "fit(4)",
            "fit(6)",
        ),
    ],
    ids=["a variable", "a number", "one that is printed", "an argument"],
)
def test_a_finished_run_goes_on_to_a_greater_length(notebook, setup, train, old, new):
    longer = setup.replace(old, new), train.replace(old, new)
    plain = notebook.plain(*longer)
    notebook.finish(setup, train)

    outcome = notebook.run(*longer)

    assert (outcome.printed, outcome.steps) == (plain.printed, 10), outcome.notes


@pytest.mark.parametrize(
    ("setup", "line"),
    [
        ("schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, EPOCHS)", "schedule.step()"),
        ("schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda at: 1 - at / EPOCHS)", "schedule.step()"),
        ("", "opt.param_groups[0]['lr'] = 0.01 * (1 - epoch / EPOCHS)"),
    ],
)
def test_a_length_that_a_schedule_depends_on_starts_afresh(notebook, setup, line):
    train = f"{TRAIN}    {line}\n"
    longer = edited(SETUP, "EPOCHS = 4", "EPOCHS = 6") + setup
    notebook.finish(SETUP + setup, train)

    outcome = notebook.run(longer, train)

    assert (outcome.printed, outcome.steps) == (notebook.plain(longer, train).printed, 30)


ROWS = "rows = [(torch.full((4,), at / 50), torch.tensor([float(at)])) for at in range(50)]\n"
SPLITS = {
    "random_split": ("train, valid = random_split(rows, [40, 10])", "[int(y) for _, y in valid]"),
    "a shuffled list": (
        "random.shuffle(rows); train, valid = rows[:40], rows[40:]",
        "[int(y) for _, y in valid]",
    ),
    "slices of a permutation": (
        "order = np.random.permutation(50); first, rest = order[:40], order[40:]; train = Subset(rows, first)",
        "rest.tolist()",
    ),
    "a vocabulary from a set": (
        "words = [f'word{at}' for at in range(50)]; index = {word: at for at, word in enumerate(set(words))}\n"
        "class Words(Dataset):\n    def __len__(self): return 40\n    def __getitem__(self, at): return rows[index[words[at]]]\n"
        "train = Words()",
        "[index[word] for word in words[40:]]",
    ),
    "a table": (
        "import pandas as pd\ntable = pd.DataFrame({'at': range(50), 'name': [f'photo{at}.jpg' for at in range(50)]})\n"
        "first = table.sample(40); rest = table.drop(first.index)\n"
        "class Photos(Dataset):\n    def __len__(self): return 40\n    def __getitem__(self, at): return rows[first['at'].iloc[at]]\n"
        "train = Photos()",
        "[int(name[5:-4]) for name in rest['name']]",
    ),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_with_no_seed_is_the_saved_runs(notebook, name):
    split, held_out = SPLITS[name]
    setup = f"{UNSEEDED}{ROWS}{split}\nloader = DataLoader(train, 8, shuffle=True)"
    train = f"{TRAIN}        with open('seen', 'a') as file: print(*y.flatten().int().tolist(), file=file)\n"
    notebook.kill(setup, train)

    resumed = notebook.run(setup, train, f"print(*{held_out})")

    seen = set((notebook.folder / "seen").read_text().split())
    assert resumed.steps < 12, resumed.notes
    assert (len(seen), seen & set(resumed.printed.split())) == (40, set())
    assert "The saved run's values are back" in resumed.notes


def test_random_data_that_is_too_large_to_keep_starts_afresh(notebook):
    setup = f"{UNSEEDED}noise = torch.rand(17_000_000)"
    train = TRAIN.replace("step(x, y)", "step(x + noise[0], y)")
    notebook.kill(setup, train)

    outcome = notebook.run(setup, train)

    assert (outcome.steps, "set a seed" in outcome.notes) == (20, True)


def test_another_cell_with_another_optimizer_is_not_taken_for_an_edit(notebook):
    setup = f"{SETUP}other = torch.optim.SGD(model[2].parameters(), 0.1)"
    body = "for epoch in range(EPOCHS):\n    for x, y in loader:\n        model(x).sum().backward(); {}.step(); tick()"
    notebook.kill(setup, body.format("opt"))

    assert notebook.run(setup, body.format("other"), "").steps == 20


def test_a_sweep_has_a_run_for_each_value(notebook):
    setups = [edited(SETUP, "0.01", rate) for rate in ("0.01", "0.02", "0.03")]
    first = [notebook.finish(each).printed for each in setups]

    again = [notebook.run(each) for each in setups]

    assert [(each.printed, each.steps) for each in again] == [(each, 0) for each in first]
    assert len(set(first)) == len(notebook.runs) == 3


def test_a_copy_of_the_notebook_has_its_own_runs(notebook):
    notebook.kill(env={"JPY_SESSION_NAME": "first.ipynb"})

    assert notebook.run(env={"JPY_SESSION_NAME": "first-Copy1.ipynb"}).steps == 20
    assert notebook.run(env={"JPY_SESSION_NAME": "first.ipynb"}).steps < 12


def offered(outcome):
    """The first line of a cell, with the flag that the card offers."""
    return (
        f"%%guarded_train --checkpoint-every 0.0001 {outcome.notes[outcome.notes.index('--resume-from') :]}"
    )


def test_resume_from_goes_on_with_todays_settings_and_can_stay_in_the_cell(notebook):
    changed = edited(SETUP, "lr=0.01", "lr=0.003")
    result = "print(opt.param_groups[0]['lr'], len(history), int(opt.state[model[0].weight]['step']))"
    notebook.kill(at=8)
    copies = notebook.files()
    magic = offered(notebook.run(changed))

    notebook.kill(changed, at=8, magic=magic)
    outcome = notebook.run(changed, result=result, magic=magic)

    assert (outcome.printed, outcome.steps, outcome.codes) == ("0.003 20 20\n", 6, [])
    assert set(copies) < set(notebook.files())


def test_resume_from_moves_a_schedule_to_the_new_rate(notebook):
    setup = f"{SETUP}schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)"
    train = f"{TRAIN}    schedule.step()\n"
    notebook.kill(setup, train)
    magic = f"%%guarded_train --resume-from {notebook.runs[0].name}"

    outcome = notebook.run(edited(setup, "0.01", "0.16"), train, "print(opt.param_groups[0]['lr'])", magic)

    assert float(outcome.printed) == pytest.approx(0.01)


def test_resume_from_with_another_batch_size_begins_the_epoch_again(notebook):
    notebook.kill(at=14)
    magic = f"%%guarded_train --resume-from {notebook.runs[0].name}"

    outcome = notebook.run(edited(SETUP, "batch_size=8", "batch_size=4"), magic=magic)

    assert (outcome.steps, "begins again" in outcome.notes) == (20, True)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)",
            "nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 1)",
            "model[0].weight: shape [8, 4], now shape [9, 4]",
        ),
        (
            "nn.Linear(8, 1))",
            "nn.Linear(8, 1), nn.Linear(1, 1))",
            "the checkpoint does not have model[3].weight",
        ),
        ("optim.Adam", "optim.RMSprop", "opt: Adam, now RMSprop"),
    ],
)
def test_resume_from_refuses_what_does_not_fit_before_anything_is_overwritten(notebook, old, new, words):
    notebook.kill()
    copies = notebook.files()
    train = f"before = summary(model=model)\ntry:\n{TRAIN.replace(chr(10), chr(10) + '    ')}\nexcept Exception as error:\n    told = repr(error)"
    magic = f"%%guarded_train --resume-from {notebook.runs[0].name}"

    outcome = notebook.run(
        edited(SETUP, old, new), train, "print(before == summary(model=model), told)", magic
    )

    assert outcome.printed.startswith("True CheckpointError(")
    assert words in outcome.printed
    assert notebook.files() == copies


def test_resume_from_an_unknown_run_is_refused(notebook):
    outcome = notebook.attempt(magic="%%guarded_train --resume-from ../../etc")

    assert (outcome.steps, "There is no run '../../etc'" in outcome.error) == (0, True)


def test_auto_resumes_each_cell(notebook):
    setup = f"{SETUP}%nbguard auto --resume --checkpoint-every 0.0001"
    notebook.kill(setup, magic="")

    outcome = notebook.run(setup, magic="")

    assert (outcome.printed, outcome.steps < 12) == (notebook.plain().printed, True)


def test_a_cells_own_flags_win_over_autos(notebook):
    setup = f"{SETUP}%nbguard auto --resume"
    notebook.kill(setup, magic=f"{MAGIC} --checkpoint-dir elsewhere")

    afresh = notebook.run(setup, magic="%%guarded_train --checkpoint --checkpoint-dir elsewhere")

    assert (notebook.runs, len(list(notebook.folder.glob("elsewhere/*/*/run.json"))), afresh.steps) == (
        [],
        2,
        20,
    )


def test_a_with_block_in_a_cell_has_a_run_for_each_time(notebook):
    train = """
        import nbguard
        scores = []
        for name in ("first", "second"):
            with nbguard.guard(resume=True, checkpoint_every=0.0001):
                for epoch in range(2):
                    for x, y in loader:
                        score = step(x, y * len(name))
            scores.append(score)
    """
    result = "print(summary(model=model, scores=scores))"
    plain = notebook.plain(
        SETUP,
        train.replace("nbguard.guard(resume=True, checkpoint_every=0.0001)", "open(os.devnull)"),
        result,
    )
    notebook.kill(train=train, at=17, magic="")

    resumed = notebook.run(train=train, result=result, magic="")

    assert (resumed.printed, resumed.steps < 10, len(notebook.runs)) == (plain.printed, True, 2)


LIBRARY = """
def fit(model, opt, loader, epochs, tick):
    for epoch in range(epochs):
        for x, y in loader:
            opt.zero_grad(); (model(x) - y).square().mean().backward(); opt.step(); tick()
"""


def test_a_loop_in_a_library_says_so_and_starts_afresh(notebook):
    (notebook.folder / "site-packages").mkdir()
    (notebook.folder / "site-packages/coach.py").write_text(LIBRARY)
    cells = (
        f"{SETUP}import sys; sys.path.append(os.path.abspath('site-packages')); import coach",
        "history = coach.fit(model, opt, loader, 4, tick)",
    )
    plain = notebook.plain(*cells)

    caveats = notebook.kill(*cells)
    afresh = notebook.run(*cells)
    forced = notebook.run(
        *cells, "print(int(opt.state[model[0].weight]['step']))", offered(afresh).partition(" The loop")[0]
    )

    assert "inside a library" in caveats
    assert "write the loop over the epochs in your own cell" in caveats
    assert (afresh.printed, afresh.steps) == (plain.printed, 20)
    assert (forced.steps, 28 < int(forced.printed) < 33) == (20, True)


def test_a_single_backward_is_no_run(notebook):
    outcome = notebook.run(train="history = step(*data[:])", magic="%%guarded_train --resume", result=RESULT)

    assert (notebook.runs, outcome.checkpoint["caveats"]) == ([], [])
