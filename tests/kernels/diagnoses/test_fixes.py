"""Every fix runs as pasted, and the save cell loses nothing."""

import pytest

pytestmark = pytest.mark.linux
LOSES = "list(DataLoader(Rows(threading.Lock), 4, num_workers=1, collate_fn=list))"
LABELS = "TensorDataset(torch.randn(40, 4), torch.arange(40) % 3 + 3 * (torch.arange(40) == 12))"
FIT = "def fit(loader):\n    for x, y in loader: nn.functional.cross_entropy(net(x), y)\nnet = nn.Linear(4, 3)\n"
FAILURES = {
    "a loader with no name": FIT + f"fit(DataLoader({LABELS}, 8))",
    "a loader in a dict": FIT + f"loaders = dict(val=DataLoader({LABELS}, 8)); fit(loaders['val'])",
    "a named dataset": FIT + f"rows = {LABELS}; fit(DataLoader(rows, 8))",
    "labels from 1": FIT + "fit(DataLoader(TensorDataset(torch.randn(40, 4), torch.arange(40) % 3 + 1), 8))",
    "a negative id": "for ids in DataLoader([0, -1]): nn.Embedding(5, 2)(ids)",
    "a large id": "for ids in DataLoader([0, 9]): nn.Embedding(5, 2)(ids)",
    "NaN": "for x in DataLoader(torch.tensor([0.5, torch.nan])): nn.BCELoss()(x, x.round().nan_to_num())",
    "a crash": "pair = (DataLoader(Rows(os.abort), 4, num_workers=1),); list(pair[0])",
    "an exit": "list(DataLoader(Rows(lambda: os._exit(1)), 4, num_workers=1))",
    "a lost batch": LOSES,
    "a stuck worker": "held = threading.Lock(); held.acquire()\nstuck = DataLoader(Rows(lambda: held.acquire(), 0), num_workers=1); list(stuck)",
    "a blocked cell": "queue.Queue().get()",
    "memory": "big = DataLoader(Rows(), 8, shuffle=True, num_workers=2)\nfor _ in big: raise MemoryError",
    "GPU memory": "for _ in DataLoader(Rows()): raise RuntimeError('CUDA out of memory.')",
    "open files": "for _ in DataLoader(Rows()): raise OSError(24, 'Too many open files')",
    "shared memory": "for _ in DataLoader(Rows(), num_workers=1): raise RuntimeError('insufficient shared memory (shm)')",
    "cuDNN": "raise RuntimeError('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR')",
}


@pytest.fixture
def fresh(kernel):
    kernel.ok(
        "usual = globals().get('usual') or {*globals(), 'usual'}; [globals().pop(name) for name in set(globals()) - usual if name[0] != '_'];"
    )
    return kernel


@pytest.mark.parametrize("failure", FAILURES)
def test_every_fix_runs_as_pasted_and_twice(fresh, failure):
    cell = fresh.run(f"%%guarded_train --timeout 1.5\n{FAILURES[failure]}")

    assert cell.finding["severity"] == "error"
    for fix in cell.finding["fixes"]:
        fresh.apply(fix)


def test_leaving_a_sample_out_cures_the_crash_and_never_drops_another(fresh):
    fresh.ok("loader = DataLoader(Rows(os.abort), num_workers=1)")
    loop = "%%guarded_train\nset(range(64)) - {int(row) for row in loader}"
    fix = fresh.run(loop).finding["fixes"][0]

    for _ in range(2):
        fresh.apply(fix)
        fresh.ok("loader = DataLoader(without_21, num_workers=1)")
        assert fresh.quiet(loop).result == "{21}"


def test_loading_without_workers_cures_a_lost_batch(fresh):
    cell = fresh.run(f"%%guarded_train\nlen({LOSES})")
    fix = next(fix for fix in cell.finding["fixes"] if fix["action"] == "workers-zero")

    assert [fresh.quiet(fix["cell"]).result for _ in range(2)] == ["16", "16"]


@pytest.mark.parametrize(
    ("failure", "sample"),
    [
        ("a loader in a dict", "loaders['val'].dataset[12] has"),
        ("a named dataset", "rows[12] has"),
        ("a loader with no name", "Sample 12 of the TensorDataset that is iterated at Cell In["),
    ],
)
def test_the_sample_is_called_what_reaches_it(fresh, failure, sample):
    fresh.ok("loader, model = DataLoader(range(40)), nn.Linear(4, 3)")

    title = fresh.run(f"%%guarded_train\n{FAILURES[failure]}").finding["title"]

    assert title.startswith(sample)
    assert title.endswith("but net scores 3 classes (0 to 2)")


def test_the_remade_loader_keeps_its_settings_and_works(fresh):
    fresh.ok(
        "norm, loaders = nn.BatchNorm1d(1), [DataLoader(torch.ones(33, 1), 8, True, num_workers=1, collate_fn=torch.stack)]"
    )
    loop = "%%guarded_train\n[len(norm(batch)) for batch in loaders[0]]"

    fresh.apply(fresh.run(loop).finding["fixes"][0])

    assert fresh.quiet(loop).result == "[8, 8, 8, 8]"
    assert (
        fresh.ok("type(loaders[0].sampler).__name__, loaders[0].num_workers").result == "('RandomSampler', 1)"
    )


def test_the_file_of_a_cells_class_can_be_imported(fresh):
    fresh.ok(
        "SIZE = 4\nclass Noise(Dataset):\n    def __len__(self): return SIZE\n    def __getitem__(self, i): return np.zeros(SIZE)"
    )
    cell = fresh.ok(
        "%%guarded_train\nnext(iter(DataLoader(Noise(), num_workers=1, multiprocessing_context='spawn')))"
    )

    for fix in cell.finding["fixes"]:
        fresh.apply(fix)

    assert (
        fresh.ok("moved = Noise; del Noise; moved.__module__, len(moved()[0])").result == "('my_dataset', 4)"
    )


def saved(kernel, cell):
    """An expression for what the card's save cell has saved."""
    offered = next(fix["cell"] for fix in cell.finding["fixes"] if fix["action"] == "save")
    path = kernel.ok(f"{offered} saved.pt").stdout.strip().rpartition(" to ")[2]
    return f"torch.load({path!r})"


@pytest.mark.parametrize("name", ["model", "net"])
def test_a_second_run_saves_its_own_model_even_after_another_error(fresh, name):
    fresh.ok(f"""
        def fit(weight, hang):
            {name} = nn.Linear(1, 1, bias=False)
            opt = torch.optim.SGD({name}.parameters(), 0.1)
            nn.init.constant_({name}.weight, weight)
            hang and {LOSES}
            return {name}, opt
        model, opt = fit(1, False)
    """)
    cell = fresh.run("%%guarded_train\nmodel, opt = fit(2, True)")
    fresh.run("loader.dataset[0]")
    fresh.ok("%%guarded_train\nnext(iter(DataLoader(Rows()))), __import__('gc').collect()")

    checkpoint = saved(fresh, cell)

    assert (
        fresh.ok(f"sorted({checkpoint}), {checkpoint}[{name!r}]['weight'].item()").result
        == f"([{name!r}, 'opt'], 2.0)"
    )


def test_attributes_and_schedulers_are_saved_and_no_name_is_rebound(fresh):
    cell = fresh.run(f"""
        %%guarded_train
        class Trainer:
            def __init__(self):
                self.nets = dict(G=nn.Sequential(nn.Linear(1, 1)))
                self.optimizer = torch.optim.SGD(self.nets["G"].parameters(), 0.1)
            def fit(self):
                scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
                {LOSES}
        trainer, clock, time = Trainer(), time, "mine"
        trainer.fit()
    """)

    names = fresh.ok(f"sorted({saved(fresh, cell)})").result

    assert names == repr(["scheduler", "trainer.nets['G']", "trainer.optimizer"])
    assert fresh.ok("mine, time = time, clock; mine").result == "'mine'"


@pytest.mark.parametrize("first", ["%%guarded_train", "pass"])
def test_saving_after_an_error_with_no_finding(fresh, first):
    cell = fresh.run(f"{first}\n(lambda critic: (critic(torch.ones(1)).backward(), 1 / 0))(nn.Linear(1, 1))")

    assert first == "pass" or "run %nbguard save" in cell.text
    assert "critic" in fresh.ok("%nbguard save").stdout
    assert "could not be written" in fresh.run("%nbguard save no/such/folder/a.safetensors").stderr
