"""An edit that looks like chance, chance that looks like an edit, and state in odd places."""

import textwrap

import pytest

from tests.kernels.checkpoint.notebook import SETUP, TRAIN, UNSEEDED, edited

pytestmark = [pytest.mark.linux, pytest.mark.sampled]


def cases(names, **each):
    return pytest.mark.parametrize(names, list(each.values()), ids=list(each))


def with_end(lines, before=""):
    """TRAIN, with lines at the end of each epoch."""
    return before + TRAIN + textwrap.indent(lines, "    ") + "\n"


@cases(
    "lines, old, new",
    loop=("for t in data.tensors: t.mul_(2)", "mul_(2)", "mul_(3)"),
    alias=("X = data.tensors[0]\nX *= 2", "*= 2", "*= 3"),
    helper=("def scale(t): t.mul_(2)\nscale(data.tensors[0])", "mul_(2)", "mul_(3)"),
    method=(
        "class Data:\n    def prepare(self, k): self.X = data.tensors[0] * k\n"
        "dm = Data()\ndm.prepare(2)\nloader = DataLoader(TensorDataset(dm.X, data.tensors[1]), 8)",
        "prepare(2)",
        "prepare(3)",
    ),
    scaler_fit=(
        "from sklearn.preprocessing import StandardScaler\nX = data.tensors[0].numpy()\n"
        "scaler = StandardScaler()\nscaler.fit(X)\n"
        "loader = DataLoader(TensorDataset(torch.tensor(scaler.transform(X)), data.tensors[1]), 8)",
        "fit(X)",
        "fit(X[:20])",
    ),
)
def test_edited_preprocessing_is_not_taken_for_chance(notebook, lines, old, new):
    changed = SETUP + edited(lines, old, new)
    notebook.kill(SETUP + lines)
    outcome = notebook.run(changed)
    assert outcome.printed == notebook.plain(changed).printed, outcome.notes


def test_a_corrected_data_file_is_not_overwritten_with_the_old_values(notebook):
    setup = (
        SETUP
        + "X = torch.tensor(np.loadtxt('x.txt')).float()\nloader = DataLoader(TensorDataset(X, data.tensors[1]), 8)"
    )
    (notebook.folder / "x.txt").write_text("1 2 3 4\n" * 40)
    notebook.kill(setup)
    (notebook.folder / "x.txt").write_text("0 1 0 1\n" * 40)
    outcome = notebook.run(setup)
    assert outcome.printed == notebook.plain(setup).printed, outcome.notes


@cases(
    "lines",
    init_in_a_loop="for p in model.parameters(): nn.init.constant_(p, 0.1)",
    edited_apply="def init(m):\n    if isinstance(m, nn.Linear): m.weight.data.fill_(0.1), m.bias.data.zero_()\nmodel.apply(init)",
    other_pretrained_file="torch.save({k: torch.full_like(v, 0.1) for k, v in model.state_dict().items()}, 'pre.pt')\n"
    "model.load_state_dict(torch.load('pre.pt'))",
)
def test_with_no_seed_edited_starting_weights_are_another_run(notebook, lines):
    setup = UNSEEDED + "loader = DataLoader(data, 8)\n"
    notebook.finish(setup + lines)
    outcome = notebook.run(setup + edited(lines, "0.1", "0.3"))
    assert outcome.steps == 20, outcome.notes


@cases(
    "lines, x, old, new",
    autocast=(
        "import contextlib\nctx = contextlib.nullcontext()\nstock = step\ndef step(x, y):\n    with ctx: return stock(x, y)",
        "x",
        "contextlib.nullcontext()",
        "torch.autocast('cpu')",
    ),
    pil_images=(
        "from PIL import Image\nimage = Image.new('L', (4, 8), 1)",
        "x + torch.tensor(np.array(image))",
        "8), 1)",
        "8), 2)",
    ),
    cycled_loader=(
        "it = itertools.cycle(DataLoader(data, 8))",
        "x + next(it)[0].mean()",
        "data, 8",
        "data, 4",
    ),
    generator=("noise = (i / 20 for i in range(20))", "x + next(noise)", "/ 20", "/ 5"),
    regex=("import re\npattern = re.compile('a')", "x * len(pattern.findall('aab'))", "('a')", "('b')"),
    ufunc=("f = np.sin", "torch.tensor(f(x.numpy()))", "sin", "cos"),
    timestamp=(
        "import pandas as pd\ncutoff = pd.Timestamp(2020, 1, 1)",
        "x * cutoff.month",
        "1, 1)",
        "3, 1)",
    ),
    tensor_hook=("model[0].weight.register_hook(lambda g: g.clamp(-0.01, 0.01))", "x", "0.01, 0.01", "1, 1"),
)
def test_an_edited_opaque_input_is_another_run(notebook, lines, x, old, new):
    train = edited(TRAIN, "step(x,", f"step({x},")
    changed = SETUP + edited(lines, old, new)
    notebook.finish(SETUP + lines, train)
    outcome = notebook.run(changed, train)
    assert outcome.printed == notebook.plain(changed, train).printed, outcome.notes


def test_the_inverse_of_a_kept_vocabulary_is_kept_too(notebook):
    setup = SETUP + (
        "words = 'the quick brown fox jumps over a lazy dog'.split()\n"
        "stoi = {w: i for i, w in enumerate(set(words))}\n"
        "itos = {i: w for w, i in stoi.items()}\n"
        "X = torch.tensor([[stoi[w] / 9] * 4 for w in (words * 5)[:40]])\n"
        "loader = DataLoader(TensorDataset(X, data.tensors[1]), 8)"
    )
    notebook.kill(setup)
    outcome = notebook.run(setup, result="print([itos[stoi[w]] for w in words] == words)")
    assert outcome.printed == "True\n", outcome.notes


def test_a_rate_that_is_edited_inside_a_loop_over_folds_starts_afresh(notebook):
    train = """
history = []
for fold in range(3):
    model = nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        for x, y in loader:
            history.append(step(x, y))
"""
    notebook.kill(train=train)
    outcome = notebook.run(train=edited(train, "0.1", "0.01"))
    assert outcome.printed == notebook.plain(train=edited(train, "0.1", "0.01")).printed, outcome.notes


def test_a_batch_size_that_is_edited_in_the_loops_header_starts_afresh(notebook):
    notebook.kill(train=edited(TRAIN, "in loader", "in DataLoader(data, 8)"))
    outcome = notebook.run(train=edited(TRAIN, "in loader", "in DataLoader(data, 4)"))
    assert outcome.steps == 40, outcome.notes


@cases(
    "imports, item",
    pil=("from PIL import Image", "Image.new('L', (2, 2), epoch)"),
    matplotlib=("import matplotlib; matplotlib.use('agg'); import matplotlib.pyplot as plt", "plt.imshow(x)"),
)
def test_frames_of_an_animation_are_kept_or_named(notebook, imports, item):
    setup, train = SETUP + imports, with_end(f"frames.append({item})", "frames = []")
    notebook.kill(setup, train)  # its first copy may come before the first frame
    outcome = notebook.run(setup, train, "print(len(frames))")
    caveats = " ".join(outcome.checkpoint["caveats"])
    assert (outcome.printed == "4\n", "frames" in caveats) == ("Image" in item, "Image" not in item)


def test_a_progress_bar_that_counts_the_steps(notebook):
    setup = SETUP + "from tqdm import tqdm"
    train = "history = []\nbar = tqdm(total=20)\nwhile bar.n < 20:\n    history.append(step(*data[0]))\n    bar.update()"
    notebook.kill(setup, train)
    outcome = notebook.run(setup, train, "print(len(history))")
    assert (outcome.printed, outcome.steps) == ("20\n", 8), outcome.notes


@cases(
    "lines, end",
    datetime_min=("seen = datetime.datetime.min", "seen"),
    jagged=(
        "",
        "batch = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=getattr(torch, 'jagged', None))",
    ),
)
def test_an_unusual_value_does_not_end_the_checkpoints(notebook, lines, end):
    outcome = notebook.run(SETUP + lines, with_end(end))
    assert "not written" not in outcome.notes
    assert notebook.files()


def test_a_key_in_a_bytearray_reaches_no_file(notebook):
    key = b"hf_AbCdEfGhIjKlMnOpQrStUvWxYz01234567"
    notebook.kill(SETUP + f"key = bytearray({key!r})", with_end("len(key)"))
    assert notebook.files()
    assert not [path.name for path in notebook.files("*") if path.is_file() and key in path.read_bytes()]


@cases(
    "lines",
    slices="X, Y = torch.randn(50, 4), torch.randn(50, 1)\nloader = DataLoader(TensorDataset(X[:40], Y[:40]), 8)",
    randperm="X = torch.arange(200.).view(50, 4) / 99\norder = torch.randperm(50)\n"
    "train, val = order[:40], order[40:]\nloader = DataLoader(TensorDataset(X[train], X[train, :1]), 8)",
)
def test_random_data_that_is_sliced_resumes(notebook, lines):
    notebook.kill(UNSEEDED + lines)
    outcome = notebook.attempt(UNSEEDED + lines)
    assert (outcome.error, outcome.steps) == ("", 8)


@cases(
    "lines, end",
    torch_compile=("model = torch.compile(model, backend='eager')", "pass"),
    uuid=("import uuid\nrun_id = uuid.uuid4()", "print(run_id)"),
    elapsed=("began = time.time()\nsum(range(99999))\nloading_s = time.time() - began", "print(loading_s)"),
    process_time=("began = time.process_time()", "print(time.process_time() - began)"),
)
def test_a_value_that_differs_in_each_kernel_is_no_difference(notebook, lines, end):
    notebook.kill(SETUP + lines, with_end(end))
    outcome = notebook.run(SETUP + lines, with_end(end))
    assert outcome.steps == 8, outcome.notes


@cases(
    "lines",
    mean_of_the_split="train, val = random_split(data, [32, 8])\nloader = DataLoader(train, 8)\n"
    "mean = torch.stack([x for x, _ in train]).mean().item()",
    mask="loader, mean = DataLoader(TensorDataset(*data[torch.rand(4000) < random.uniform(0.81, 0.99)]), 800), 0",
)
def test_what_follows_from_a_random_split_resumes_or_advises_a_seed(notebook, lines):
    size = 4000 if "4000" in lines else 40
    setup = (
        UNSEEDED
        + f"data = TensorDataset(torch.linspace(0, 1, {size * 4}).view(-1, 4) ** 2, torch.ones({size}, 1))\n"
        + lines
    )
    train = edited(TRAIN, "step(x,", "step(x - mean,")
    notebook.kill(setup, train)
    notes = notebook.run(setup, train).notes
    assert ("set a seed" if size == 4000 else "values are back") in notes, notes


def test_a_lambda_schedule_that_the_training_makes(notebook):
    train = with_end(
        "if epoch == 0: schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda e: 0.5 ** e)\nelse: schedule.step()"
    )
    notebook.kill(train=train)
    outcome = notebook.run(train=train)
    assert (outcome.printed, outcome.steps) == (notebook.plain(train=train).printed, 8), outcome.notes


def test_a_path_that_the_training_makes_under_a_stamped_folder(notebook):
    setup = SETUP + "folder = f'run_{time.time_ns()}'\nos.makedirs(folder)\nbest = None"
    train = with_end("if epoch == 0: best = os.path.join(folder, 'best.pt'); torch.save(1, best)")
    notebook.kill(setup, train)
    outcome = notebook.run(setup, train, "print(torch.load(best))")
    assert (outcome.printed, outcome.steps) == ("1\n", 8), outcome.notes


def test_a_set_in_a_config_is_not_called_random_values_of_the_model(notebook):
    setup = SETUP + "model.targets = {'query', 'key', 'value', 'dense'}"  # as PEFT's target_modules
    notebook.kill(setup)
    outcome = notebook.run(setup)
    assert outcome.checkpoint["resumed_at"] is not None
    assert "other values" not in outcome.notes
