"""A sample that raises or does not fit, and the scan that finds all of them."""

import re

import pytest

FILES = """
    paths = [f"clip_{i:03}.npy" for i in range(60)]
    for path in paths:
        np.save(path, np.zeros(16, "float32"))
    os.truncate(paths[37], 150)
    class Clips(Dataset):
        def __init__(self, folder="."):
            self.folder = folder
        def __len__(self):
            return 60
        def __getitem__(self, i):
            return np.load(os.path.join(self.folder, paths[i]))
    class InBatches(Clips):
        def __getitems__(self, indices):
            return [self[i] for i in indices]
    def rows(odd):
        return [odd if i == 21 else {"x": torch.zeros(3, 2), "y": 1} for i in range(64)]
"""


@pytest.fixture(autouse=True)
def files(kernel):
    kernel.ok(FILES)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("data", "index"),
    [
        ("Clips()", 37),
        ("InBatches()", 37),
        ("Subset(Subset(Clips(), range(10, 60)), range(5, 50))", 22),
        ("ConcatDataset([Subset(Clips(), range(9)), Clips()])", 46),
    ],
)
def test_a_broken_file(kernel, data, index, workers):
    loop = f"for batch in DataLoader(data, 8, shuffle=True, num_workers={workers}): pass"
    plain = kernel.run(f"data = {data}\n{loop}")

    cell = kernel.run(f"%%guarded_train\n{loop}")

    assert (cell.alarms, cell.finding["samples"]) == ({"bad-sample"}, [index])
    assert cell.finding["title"].endswith("clip_037.npy")
    assert cell.error.splitlines()[-1] == plain.error.splitlines()[-1]
    assert ("item 37 of its Clips" in cell.text) == ("Subset" in data)
    kernel.apply(cell.finding["fixes"][-1])
    kernel.ok(f"list(DataLoader(without_{index}, 8));")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ("{'x': torch.zeros(1, 2), 'y': 1}", "sample['x'] has shape [1, 2], where the others have [3, 2]"),
        ("{'x': torch.zeros(3, 2)}", "sample['y'] is missing"),
        ("{'x': torch.zeros(3, 2), 'y': 'cat'}", "sample['y'] is a str, where in the others it is a number"),
        ("None", "sample is None"),
    ],
)
def test_the_odd_one_out(kernel, odd, words, workers):
    cell = kernel.run(f"%%guarded_train\nlist(DataLoader(rows({odd}), 2, num_workers={workers}))")

    assert (cell.finding["code"], cell.finding["samples"]) == ("bad-sample", [21])
    assert words in cell.text


@pytest.mark.parametrize(
    ("loader", "title"),
    [
        ("Clips('absent'), 8", "Many samples fail to load in the same way"),
        (
            "[torch.zeros(i % 7) for i in range(64)], 8",
            "The samples differ in sample, so they cannot be stacked",
        ),
        (
            "rows({'x': torch.zeros(1), 'y': 1})[16:], 8, collate_fn=lambda rows: 1 / 0",
            "The collate function raised an error, and no single sample is the cause",
        ),
    ],
)
def test_no_sample_is_blamed_for_the_codes_fault(kernel, loader, title):
    cell = kernel.run(f"%%guarded_train\nlist(DataLoader({loader}))")

    assert (cell.finding["title"], cell.finding["samples"]) == (title, [])


def test_an_error_that_the_loop_catches_is_no_finding(kernel):
    cell = kernel.run("""
        %%guarded_train
        batches = iter(DataLoader(Clips(), 40))
        try:
            next(batches)
        except ValueError:
            pass
        {}["lr"]
    """)

    assert cell.findings == []
    assert "no known cause for KeyError: 'lr'" in cell.text


@pytest.mark.linux
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_scan_finds_each_kind_and_leaves_them_out(kernel, method):
    kernel.ok(f"""
        class Mixed(Clips):
            def __getitem__(self, i):
                clip = super().__getitem__(i)
                if i == 5: ctypes.string_at(0)
                if i == 11: time.sleep(99)
                if i == 20: clip[3] = np.nan
                return clip[: 9 if i == 44 else 16], i
        loaders = {{"train": DataLoader(Mixed(), 8, num_workers=2, multiprocessing_context="{method}")}}
    """)

    said = kernel.ok("%nbguard scan loaders['train'] --timeout 2").stdout

    found = re.findall(r"^(\w[\w ]+), 1 sample: .*\n.*dataset\[(\d+)\] .*clip_0(\d+)", said, re.M)
    kinds = {"Crashing": 5, "Hanging": 11, "Not finite": 20, "Raising": 37, "Unlike the rest": 44}
    assert {kind: (int(index), int(file)) for kind, index, file in found} == {
        k: (n, n) for k, n in kinds.items()
    }
    assert "tried all 60 samples" in said
    for _ in range(2):  # the second time, its numbers would mean other samples
        kernel.ok(said.partition("sound_samples:\n")[2])
        kernel.ok("loaders['train'] = DataLoader(sound_samples, 8)")
        assert kernel.ok("sum(len(y) for _, y in loaders['train'])").result == "55"


@pytest.mark.linux
@pytest.mark.slow
@pytest.mark.parametrize("holds", ["torch.ones(1).as_subclass(OnGpu)", "None"])
def test_a_scan_does_not_fork_for_a_dataset_that_uses_the_gpu(kernel, holds):
    kernel.ok(f"""
        class OnGpu(torch.Tensor):
            is_cuda = True
        class Resident(Rows):
            def __getitem__(self, i):
                if "ipykernel" not in sys.modules:
                    return i
                if self.mean is not None:
                    os.abort()
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        resident = Resident()
        resident.mean = {holds}
    """)

    said = kernel.ok("%nbguard scan resident").stdout

    assert "does not fork" in said
    assert "None of them raises" in said


@pytest.mark.linux
def test_an_interrupted_scan_keeps_what_it_found(kernel):
    kernel.ok("slow = ConcatDataset([Clips(), Rows(lambda: time.sleep(99), at=0)])")
    cell = kernel.start("%nbguard scan slow --workers 1 --timeout 99")
    cell.wait(lambda cell: "60 of 124" in str(cell.messages))
    kernel.manager.interrupt_kernel()

    assert cell.wait().error.startswith("KeyboardInterrupt")
    assert "slow[37]  ./clip_037.npy" in cell.stdout
    assert kernel.ok("multiprocessing.active_children()").result == "[]"


@pytest.mark.linux
def test_a_scan_of_sound_data_blames_nothing(kernel):
    kernel.ok(
        "texts = [{'ids': torch.ones(i % 90 + 1), 'mask': torch.tensor([0, -torch.inf]), 'y': np.nan if i % 2 else 1.0} for i in range(999)]"
    )

    said = kernel.ok("%nbguard scan texts").stdout

    assert "sample['ids'] has no usual shape" in said
    assert "fine if the loss masks it" in said
    assert "Subset" not in said


@pytest.mark.parametrize("line", ["", "absent", "os", "paths --workers 0", "print(1)", "paths --bogus"])
def test_a_scan_that_cannot_be(kernel, line):
    cell = kernel.run(f"%nbguard scan {line}")

    assert (cell.status, "UsageError" in cell.stderr) == ("error", True)
