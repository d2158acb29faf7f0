"""Whatever the training changes comes back, wherever it is kept."""

import pytest

from tests.kernels.checkpoint.notebook import RESULT, SETUP, TRAIN

pytestmark = [pytest.mark.linux, pytest.mark.sampled]


def each_step(line):
    return f"{TRAIN}        {line}\n"


def each_epoch(line):
    return f"{TRAIN}    {line}\n"


# The set-up after SETUP, the training, and what is printed.
CASES = {
    "lazy layers": (
        "model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1))\n"
        "opt = torch.optim.Adam(model.parameters())",
        TRAIN,
        "model=model, kind=type(model[0]).__name__, inputs=model[0].in_features",
    ),
    "a fused optimizer on channels_last": (
        "model = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Linear(2, 1))\n"
        "model = model.to(memory_format=torch.channels_last)\n"
        "opt = torch.optim.Adam(model.parameters(), **{'fused': True} if torch.__version__ >= '2.4' else {})",
        TRAIN,
        "model=model, strides=opt.state[model[2].weight]['exp_avg'].stride()",
    ),
    "float8, complex and empty tensors": (
        "kind = getattr(torch, 'float8_e4m3fn', torch.bfloat16)\n"
        "model.register_buffer('small', torch.zeros(3).to(kind)); waves = torch.zeros(2, dtype=torch.complex128)",
        each_step("model.small.copy_(x[0, :3]); waves += x[0, 0] * 1j; nothing = x[:0].clone()"),
        "small=model.small.float(), waves=torch.view_as_real(waves), nothing=nothing",
    ),
    "sparse gradients": (
        "table = nn.Embedding(9, 1, sparse=True); other = torch.optim.SparseAdam(table.parameters())",
        each_step("other.zero_grad(); table(torch.randint(9, (3,))).sum().backward(); other.step()"),
        "table=table, gradient=table.weight.grad.to_dense()",
    ),
    "TorchScript": (
        "model = torch.jit.script(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))\n"
        "opt = torch.optim.Adam(model.parameters())",
        TRAIN,
        "model=model",
    ),
    "layers that are unfrozen on the way": (
        "model[0].requires_grad_(False); opt = torch.optim.Adam(model[2].parameters())",
        each_epoch(
            "if epoch == 1: model[0].requires_grad_(True); opt.add_param_group({'params': model[0].parameters()})"
        ),
        "model=model, opt=opt",
    ),
    "a layer that is added on the way": (
        "",
        each_epoch(
            "if epoch == 0: model.append(nn.Linear(1, 1)); opt = torch.optim.SGD(model.parameters(), 0.01)"
        ),
        "model=model",
    ),
    "schedulers and an average": (
        "schedules = [torch.optim.lr_scheduler.LambdaLR(opt, lambda at: 0.9**at), torch.optim.lr_scheduler.CosineAnnealingLR(opt, 20)]\n"
        "average = torch.optim.swa_utils.AveragedModel(model)",
        each_step("[each.step() for each in schedules]; average.update_parameters(model)"),
        "model=model, average=average",
    ),
    "a sparse write to a large frozen weight": (
        "bank = nn.Parameter(torch.zeros(200_000, 8), requires_grad=False)",
        each_step("bank.data[random.randrange(200_000), 3] = history[-1]"),
        "bank=bank.nonzero(), total=bank.sum()",
    ),
    "a sparse write through numpy": (
        "ring = torch.zeros(3_000_000); cells = ring.numpy()",
        each_step("cells[len(history) * 70_001] = history[-1]"),
        "ring=ring.nonzero(), total=ring.sum()",
    ),
    "one item of a long list": (
        "rows = [[number, str(number)] for number in range(5000)]",
        each_step("rows[len(history) * 7][0] = -1"),
        "rows=rows",
    ),
    "a table of results": (
        "import pandas as pd\nlog = pd.DataFrame(columns=['epoch', 'loss', 'tag']); alias = log; parts = pd.DataFrame()",
        each_epoch(
            "log.loc[len(log)] = [epoch, history[-1], f'e{epoch}']; "
            "parts = pd.concat([parts, pd.DataFrame({'at': [epoch], 'kind': pd.Categorical(['a'])})])"
        ),
        "log=alias.to_csv(), parts=parts.to_csv(), kinds=str(log.dtypes) + str(parts.dtypes)",
    ),
    "values that JSON lacks": (
        "import enum\nclass Phase(enum.Enum): WARM = 1; MAIN = 2\nseen = set(); counts = collections.Counter(); raw = bytearray()",
        each_step(
            "seen.add((epoch, 'a')); counts[frozenset({epoch})] += 1; raw.append(epoch)\n"
            "        if len(history) == 3: odd = [Phase.MAIN, pathlib.Path('a/b'), np.float32(0.1), np.int8(3), 2**80, -0.0, float('inf'), b'x', range(3), torch.float16]"
        ),
        "seen=seen, counts=counts, raw=list(raw), odd=repr(odd)",
    ),
    "a tuple that is replaced": (
        "best = ([0], 0.0)",
        each_step("best = None; best = ([len(history)], best)"),
        "best=best",
    ),
    "a deep chain of objects": (
        "class Link:\n    def __init__(self, rest): self.rest = rest\nchain = None\n"
        "def length(link):\n    count = 0\n    while link: link, count = link.rest, count + 1\n    return count",
        each_step("for _ in range(200): chain = Link(chain)"),
        "length=length(chain)",
    ),
    "a mutable default and a function's attribute": (
        "def note(value, seen=[]):\n    seen.append(value); note.calls += 1\n    return len(seen)\nnote.calls = 0",
        each_step("count = note(epoch)"),
        "count=count, calls=note.calls",
    ),
    "a hook that counts": (
        "calls = []\nmodel[0].register_forward_hook(lambda layer, given, result: calls.append(result.sum().item()))",
        TRAIN,
        "calls=calls",
    ),
    "a function that reads locals()": (
        "def fit():\n    total = 0\n    for epoch in range(4):\n        for x, y in loader:\n"
        "            total += step(x, y)\n    return '{total}'.format(**locals())",
        "history = fit()",
        "history=history",
    ),
    "a generator that goes round the loader": (
        "def endless(loader):\n    while True:\n        yield from loader",
        "history = []\nfor _, (x, y) in zip(range(20), endless(loader)):\n    history.append(step(x + torch.randn(1), y))",
        "model=model, history=history",
    ),
    "persistent workers with no randomness": (
        "loader = DataLoader(data, 8, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context='fork')",
        TRAIN,
        "model=model, history=history",
    ),
    "a model for each fold": (
        "def make(): return nn.TransformerEncoderLayer(4, 1, 8)",
        """
scores = []
for fold in range(2):
    net = make(); own = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(own, lambda at: 0.5**at)
    for epoch in range(2):
        for x, y in DataLoader(Subset(data, range(fold, 40)), 8, shuffle=True):
            own.zero_grad(); loss = net(x).mean(1, True).sub(y).square().mean(); loss.backward(); own.step(); tick()
        schedule.step()
    scores.append(loss.item())
""",
        "net=net, scores=scores",
    ),
    "a result in hand while the epoch trains": (
        "def score(): return model(data[:][0]).sum().item()\ndef one_epoch():\n    for x, y in loader: step(x, y)",
        "history = []\nfor epoch in range(4):\n    history.append((score(), one_epoch()))",
        "model=model, history=history",
    ),
    "a limit that is passed in mid-epoch": (
        "done = 0",
        "while True:\n    if done >= 11: break\n    for x, y in loader:\n        done += 1; step(x, y)",
        "model=model, done=done",
    ),
    "a step that is handed in": (
        "def fit(work, batches):\n    for epoch in range(4):\n        for batch in batches: work(*batch)",
        "fit(functools.partial(step), loader)",
        "model=model",
    ),
    "autograd.grad and no optimizer": (
        "w = torch.randn(4, 1, requires_grad=True)",
        "for at in range(20):\n    x, y = data[at]\n    (slope,) = torch.autograd.grad((x @ w - y).square().sum(), w)\n"
        "    w.data -= 0.01 * slope; tick()",
        "w=w",
    ),
    "a large output, which is left out": (
        "",
        each_step("output = model(torch.ones(300_000, 4)).expand(-1, 8) * 2"),
        "model=model, output=output.sum()",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_ends_as_the_plain_run_does(notebook, name):
    setup, train, shown = CASES[name]
    setup, result = SETUP + setup, f"print(summary({shown}))"
    plain = notebook.plain(setup, train, result)

    caveats = notebook.kill(setup, train)
    resumed = notebook.run(setup, train, result)
    restored = notebook.run(setup, train, result)

    assert resumed.printed == plain.printed, resumed.notes
    assert resumed.steps < plain.steps, resumed.notes
    assert (resumed.codes, "could not" in resumed.notes) == ([], False)
    assert caveats == "" or "persistent" in name
    assert (restored.printed, restored.steps) == (plain.printed, 0), restored.notes


def test_a_loop_in_the_users_own_file(notebook):
    (notebook.folder / "engine.py").write_text(
        "calls = 0\n"
        "def fit(step, loader):\n"
        "    global calls\n"
        "    for epoch in range(4):\n"
        "        for x, y in loader:\n"
        "            calls += 1\n"
        "            step(x, y)\n"
    )
    cells = f"{SETUP}import engine", "engine.fit(step, loader)"
    result = "print(summary(model=model, calls=engine.calls))"
    plain = notebook.plain(*cells, result)
    notebook.kill(*cells)

    resumed = notebook.run(*cells, result)

    assert (resumed.printed, resumed.steps < 12) == (plain.printed, True)


@pytest.mark.parametrize(
    ("setup", "line", "words"),
    [
        ("noise = (random.random() for _ in itertools.count())", "next(noise)", "noise (a generator)"),
        ("log = open('log.txt', 'a')", "log.write('.')", "log (a TextIOWrapper)"),
        (
            "store = np.memmap('ring', 'f4', 'w+', shape=5_000_000)",
            "store[len(history)] = 1",
            "store (too large to watch for changes)",
        ),
    ],
)
def test_what_cannot_be_kept_is_named_at_the_first_copy(notebook, setup, line, words):
    caveats = notebook.kill(f"{SETUP}{setup}", each_step(line))

    assert f"cannot keep {words}" in caveats
    assert notebook.run(f"{SETUP}{setup}", each_step(line)).steps < 12


def test_bars_loggers_and_what_the_loop_never_reads_are_not_named(notebook):
    setup = f"{SETUP}import logging, re, tqdm\nunused = iter(loader); log = logging.getLogger(); digits = re.compile('1')"
    train = (
        TRAIN.replace("in loader:", "in (bar := tqdm.tqdm(loader)):") + "        log.debug(digits.pattern)\n"
    )

    assert notebook.kill(setup, train) == ""


def test_withheld_state_is_noticed_and_the_old_copies_stay(notebook):
    setup = f"{SETUP}drift = itertools.count()"
    train = TRAIN.replace("step(x, y)", "step(x, y + next(drift))")
    notebook.kill(setup, train)
    before = notebook.files()

    resumed = notebook.run(setup, train)

    (finding,) = resumed.report["findings"]
    assert (finding["code"], finding["severity"]) == ("resume-differs", "warning")
    assert f"step {resumed.checkpoint['resumed_at'] + 1} " in finding["evidence"][0]
    assert "drift (a count)" in " ".join(finding["evidence"])
    assert set(before) < set(notebook.files())


def test_after_the_cause_is_removed_the_offered_flag_resumes_exactly(notebook):
    train = TRAIN.replace("step(x, y)", "step(x, y + float(pathlib.Path('shift').read_text()))")
    (notebook.folder / "shift").write_text("0")
    plain = notebook.plain(train=train)
    notebook.kill(train=train)
    (notebook.folder / "shift").write_text("5")
    fix = notebook.run(train=train).report["findings"][0]["fixes"][1]["summary"]
    (notebook.folder / "shift").write_text("0")

    again = notebook.run(train=train, magic=f"%%guarded_train {fix[fix.index('--resume-from') :]}")

    assert (again.printed, again.steps, again.codes) == (plain.printed, 8, [])


def test_losses_that_agree_are_said_to(notebook):
    notebook.kill()

    resumed = notebook.run()

    assert "Checked: the losses of the next" in resumed.notes
    assert resumed.codes == []


def test_with_no_recorded_loss_no_check_is_claimed(notebook):
    notebook.kill()
    for path in notebook.files("*.losses"):
        path.unlink()

    outcome = notebook.run()

    assert outcome.checkpoint["resumed_at"] is not None
    assert "Checked" not in outcome.notes


STAGES = """
history, between = [], []
for epoch in range(2):
    for x, y in loader: history.append(step(x, y))
between.append(model[0].weight.sum().item())
opt.param_groups[0]["lr"] = SECOND_RATE
for epoch in range(2):
    for x, y in loader: history.append(step(x, y))
"""


def test_code_between_two_trainings_sees_the_first_ones_result(notebook):
    cells = f"{SETUP}SECOND_RATE = 0.001", STAGES, f"print(between); {RESULT}"
    plain = notebook.plain(*cells)
    notebook.kill(*cells[:2], at=17)

    resumed = notebook.run(*cells)

    assert (resumed.printed, resumed.steps < 10) == (plain.printed, True)


def test_an_edit_of_the_second_training_keeps_the_first_and_the_old_run(notebook):
    first, second = (f"{SETUP}SECOND_RATE = {rate}" for rate in (0.001, 0.002))
    plain = [notebook.plain(each, STAGES).printed for each in (first, second)]
    notebook.finish(first, STAGES)

    outcomes = [notebook.run(each, STAGES) for each in (second, first, second)]

    assert [(each.printed, each.steps) for each in outcomes] == [(plain[1], 10), (plain[0], 0), (plain[1], 0)]


def test_a_loop_whose_end_was_not_kept_runs_again(notebook):
    setup = f"{SETUP}SECOND_RATE = 0.001\nimport nbguard.checkpoint.storage.runs as runs; runs.EARLIER_ENDS_LIMIT = 1"
    plain = notebook.plain(setup, STAGES)
    notebook.kill(setup, STAGES, at=17)

    resumed = notebook.run(setup, STAGES)

    assert (resumed.printed, 10 < resumed.steps < 20) == (plain.printed, True)
