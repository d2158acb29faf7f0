"""The sample behind a bad value, from a CPU's exact error and from a GPU's late and vague one."""

import pytest

ASSERT = "X.cu:1: kernel: block: [1,0,0], thread: [9,0,0] Assertion `{}` failed."
EMBEDDING = ASSERT.format("srcIndex < srcSelectDimSize")
LABEL = ASSERT.format("t >= 0 && t < n_classes")
BCE = ASSERT.format("input_val >= zero && input_val <= one")
HELPERS = """
import torch.nn.functional as F
import nbguard.run.current
torch.manual_seed(0)
nbguard.run.current.context_killed_by, sys.last_value = "", None
for name in ("model", "criterion", "step"): globals().pop(name, None)

def train(loader, step, late=None):
    # With `late`, as on a GPU: the assert prints, and the error comes three batches on.
    failed = None
    for number, batch in enumerate(loader):
        try: step(batch)
        except (IndexError, RuntimeError):
            if late is None: raise
            failed = number if failed is None else failed
        if failed is not None and number == failed + 3:
            os.write(2, (late + chr(10)).encode() * 32)
            raise RuntimeError(told)
told = "CUDA error: device-side assert triggered"
"""
TWO_TABLES = """
users, items = torch.randint(0, 500, (900,)), torch.randint(0, 700, (900,))
users[613] = {bad}
model = nn.Module()
model.by_item, model.by_user = nn.Embedding(700, 2), nn.Embedding(500, 2)
data = [dict(id=i, pair=dict(user=users[i], item=items[i])) for i in range(900)]
step = lambda batch: (model.by_item(batch["pair"]["item"]), model.by_user(batch["pair"]["user"]))
"""
MASKS = """
masks = torch.randint(0, 5, (900, 6, 6)).to(torch.uint8)
masks[:, 0] = 255
masks[613, 2, 3] = 9
model, data = nn.Conv2d(3, 5, 1), TensorDataset(torch.randn(900, 3, 6, 6), masks)
step = lambda batch: F.cross_entropy(model(batch[0]), batch[1].long(), ignore_index=255)
"""
NAN = """
x = torch.randn(900, 4)
x[613, 2] = float("nan")
model, criterion = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), nn.BCELoss()
data = TensorDataset(x, torch.randint(0, 2, (900, 1)).float())
step = lambda batch: criterion(model(batch[0]), batch[1])
"""
LABELS = """
labels = torch.randint(0, 10, (900,))
labels[::7], labels[613] = -100, 17
model, criterion = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 10)), nn.CrossEntropyLoss()
data = TensorDataset(torch.randn(900, 4), labels)
step = lambda batch: criterion(model(batch[0]), batch[1])
"""
TABLE = "model = step = nn.Embedding(99, 2)\n"


@pytest.fixture
def fail(kernel):
    def run(setup, late=None, options=""):
        kernel.ok(HELPERS)
        return kernel.run(f"%%guarded_train\n{setup}\ntrain(DataLoader(data, 16, {options}), step, {late!r})")

    return run


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("setup", "words", "code", "title"),
    [
        (
            TWO_TABLES.format(bad=503),
            EMBEDDING,
            "index",
            "has id 503, but model.by_user has 500 rows (0 to 499)",
        ),
        (
            TWO_TABLES.format(bad=-1),
            EMBEDDING,
            "index",
            "has id -1, but model.by_user has 500 rows (0 to 499)",
        ),
        (MASKS, LABEL, "label", "has label 9 at position (2, 3), but model scores 5 classes (0 to 4)"),
        (LABELS, LABEL, "label", "has label 17, but model[1] scores 10 classes (0 to 9)"),
        (NAN, BCE, "bce", "has NaN at position 2, which makes the model's output NaN"),
    ],
    ids=["two tables", "negative", "mask", "ignore_index", "NaN"],
)
def test_the_sample_is_found(fail, setup, words, code, title, on_gpu):
    cell = fail(setup, words if on_gpu else None)

    assert cell.finding["title"] == f"data[613] {title}"
    assert (cell.finding["code"], cell.finding["samples"]) == (f"{code}-out-of-range", [613])
    assert cell.finding["restart"] == on_gpu
    assert "is not the cause" in cell.text


@pytest.mark.linux
def test_with_workers_shuffling_and_an_assert_that_left_no_text(fail):
    cell = fail(LABELS, late="", options="shuffle=True, num_workers=2")

    assert (cell.finding["code"], cell.finding["samples"]) == ("label-out-of-range", [613])


@pytest.mark.parametrize("late", [None, LABEL], ids=["cpu", "gpu"])
def test_labels_counted_from_one(fail, late):
    cell = fail(LABELS + "labels.random_(1, 11)", late)

    assert "counted from 1" in cell.text
    assert "subtract 1 from each label" in cell.finding["fixes"][0]["summary"]


def test_padding_that_collate_adds(fail):
    data = "data = [torch.ones(1 + i % 3, dtype=torch.long) for i in range(64)]"

    cell = fail(TABLE + data, options="collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, True, -1)")

    assert cell.finding["title"].startswith("collate_fn adds token -1")


@pytest.mark.parametrize("late", [None, EMBEDDING], ids=["cpu", "gpu"])
def test_a_random_transform_makes_it_a_candidate(fail, late):
    cell = fail(TABLE + "data = Rows(lambda: 99 + np.random.randint(10**6), size=96)", late)

    assert cell.finding["title"].startswith("Candidate: data[21]")


def test_a_value_that_the_loop_makes_is_not_blamed_on_a_sample(fail):
    cell = fail(TABLE + "data, step = range(99), lambda batch: model(batch + 1)")

    assert (cell.finding["title"], cell.finding["samples"]) == (
        "model was given 99, but it has 99 rows (0 to 98)",
        [],
    )
    assert "made after loading" in cell.text


def test_an_assert_with_no_text_and_no_culprit(fail):
    assert (
        fail(TABLE + "data, step = range(99), lambda batch: [][0]", late="").finding["code"]
        == "device-assert"
    )


@pytest.mark.linux
@pytest.mark.parametrize("platform", ["linux", "darwin"], ids=["forked", "spawned"])
def test_the_search_leaves_the_kernel_alone(kernel, platform):
    kernel.ok(HELPERS)
    kernel.ok(f"""
        import nbguard.culprit.child, types
        nbguard.culprit.child.sys = types.SimpleNamespace(**vars(sys) | dict(platform={platform!r}))
        class Ids(Rows):
            def __getitem__(self, i):
                self.reads += 1
                return i + int(torch.rand(1))
        model, data = nn.Embedding(40, 2), Ids()
    """)
    loop = "torch.manual_seed(1); data.reads = 0\nfor batch in DataLoader(data, 8): model(batch)"
    after = "data.reads, torch.rand(1).item()"
    kernel.run(loop)
    expected = kernel.ok(after).result

    cell = kernel.run("%%guarded_train\n" + loop)

    assert kernel.ok(f"nbguard.culprit.child.sys = sys; {after}").result == expected
    assert cell.finding["samples"] == list(range(40, 48))


@pytest.mark.linux
def test_the_search_does_not_move_the_kernels_open_file(fail, kernel):
    kernel.ok("open('ids.bin', 'wb').write(bytes(range(200))); ids = open('ids.bin', 'rb', 0)")

    fail(TABLE + "data = Rows(lambda: ids.read(1)[0] + 99)")

    assert kernel.ok("ids.tell()").result == "1"


@pytest.mark.linux
@pytest.mark.parametrize(("act", "words"), [("time.sleep(999)", "took over 3 s"), ("os.abort()", "crashed")])
def test_a_sample_that_hangs_or_crashes_the_search(impatient, fail, act, words):
    cell = fail(TABLE + f"data = Rows(lambda me=os.getpid(): 99 if os.getpid() == me else {act})")

    assert (cell.finding["code"], cell.finding["samples"]) == ("index-out-of-range", [])
    assert words in cell.text


GATHER = ASSERT.format('idx_dim >= 0 && idx_dim < index_size && "index out of bounds"')
PLAIN_LABELS = LABELS + "labels.clamp_(min=0)\n"


@pytest.mark.parametrize("late", [None, GATHER], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    "call", ["F.one_hot(batch[1], 10)", "model(batch[0]).gather(1, batch[1].unsqueeze(1))"]
)
def test_behind_one_hot_and_gather(fail, call, late):
    cell = fail(PLAIN_LABELS + f"step = lambda batch: {call}", late)

    assert (cell.finding["samples"], cell.finding["title"][:13]) == ([613], "data[613] has")


@pytest.mark.parametrize("late", ["", EMBEDDING], ids=["no text", "text"])
def test_behind_an_allocation_failure(fail, late):
    cell = fail(TWO_TABLES.format(bad=-1) + "told = 'CUDA error: CUBLAS_STATUS_ALLOC_FAILED'", late)

    assert (cell.alarms, cell.finding["samples"], cell.finding["restart"]) == (
        {"index-out-of-range"},
        [613],
        True,
    )


def test_an_assert_that_surfaces_inside_the_loader(fail):
    cell = fail(
        LABELS
        + f"""
def to_gpu(rows):
    if step.failed and os.getpid() == me:
        os.write(2, b"{LABEL}\\n")
        raise RuntimeError(told)
    return default_collate(rows)
step, me = lambda batch: setattr(step, "failed", 17 in batch[1]), os.getpid()
step.failed = False""",
        options="collate_fn=to_gpu",
    )

    assert cell.finding["samples"] == [613]


def test_an_assert_of_another_kind_blames_no_sample(fail):
    cell = fail(NAN, ASSERT.format("probability tensor contains either `inf`, `nan` or element < 0"))

    assert (cell.finding["code"], cell.finding["samples"]) == ("device-assert", [])


@pytest.mark.parametrize("late", ["", LABEL], ids=["no text", "text"])
def test_samples_on_the_gpu_are_not_called_clean(fail, late):
    on_gpu = "class OnGpu(torch.Tensor): is_cuda = True\ndata.tensors = [t.as_subclass(OnGpu) for t in data.tensors]"

    cell = fail(LABELS + on_gpu, late)

    assert "the samples are on the GPU" in cell.text


@pytest.mark.linux
def test_batches_that_arrive_out_of_order(fail, kernel):
    kernel.needs("in_order")
    slow_start = "def collate(rows):\n    time.sleep(3 * (rows[0] == 0))\n    return torch.tensor(rows)\n"

    cell = fail(
        slow_start + "model = step = nn.Embedding(63, 2); data = range(64)",
        options="num_workers=2, in_order=False, collate_fn=collate",
    )

    assert cell.finding["samples"] == [63]


def test_a_model_with_one_output_is_offered_all_that_its_labels_need(fail):
    cell = fail(LABELS + "model = nn.Linear(4, 1); labels.copy_(torch.arange(900) // 8 % 4)")

    assert "give model at least 4 outputs: nn.Linear(4, 4)" in cell.text


@pytest.mark.parametrize("late", [None, LABEL], ids=["cpu", "gpu"])
def test_without_a_graph_the_model_that_the_code_uses_is_named(fail, late):
    unused = "net, model = model, nn.Linear(4, 10)\n"

    cell = fail(LABELS + unused + "step = lambda batch: criterion(net(batch[0]).detach(), batch[1])", late)

    assert "but net[1] scores 10 classes" in cell.finding["title"]


def test_a_collate_fn_that_sorts_its_samples(fail):
    cell = fail(
        LABELS, options="collate_fn=lambda rows: default_collate(sorted(rows, key=lambda row: -row[1]))"
    )

    assert cell.finding["samples"] == [613]


def test_a_short_last_batch_under_data_parallel(kernel):
    kernel.ok(HELPERS)
    cell = kernel.run("""
        %%guarded_train
        model = nn.DataParallel(nn.Linear(1, 1))
        model.device_ids = [0, 1]
        for batch in DataLoader(range(11522), 32):
            if len(batch) == 2:
                raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
    """)

    assert cell.alarms == {"short-last-batch"}
    for words in ("11,522 samples = 360 batches of 32", "as 1 + 1", "drop_last=True", "batch_size=31"):
        assert words in cell.text


@pytest.mark.parametrize("mistake", ["{}['accuracy']", "undefined", "raise ValueError('bad size')"])
def test_an_ordinary_error_on_the_last_batch_has_no_finding(kernel, mistake):
    cell = kernel.run(
        f"%%guarded_train\nfor batch in DataLoader(range(33), 8):\n  if len(batch) == 1:\n    {mistake}"
    )

    assert (cell.status, cell.findings) == ("error", [])
