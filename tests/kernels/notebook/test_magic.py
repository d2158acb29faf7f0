"""A guarded cell behaves as the same cell does unguarded."""

import re

import psutil
import pytest

from tests.kernel import eventually


def test_the_last_expression_is_the_result(kernel):
    assert kernel.quiet("%%guarded_train\nx = 6\nx * 7").result == "42"


def test_top_level_await(kernel):
    assert (
        kernel.quiet("%%guarded_train\nimport asyncio\nawait asyncio.sleep(0.3, 'woke')").result == "'woke'"
    )


@pytest.mark.parametrize("body", ["%time y = 1", "%%time\ny = 1", "\n%%time\ny = 1"])
def test_magics_inside(kernel, body):
    assert "Wall time" in kernel.quiet(f"%%guarded_train\n{body}").stdout


def test_an_error_stops_run_all_and_keeps_its_line_number(kernel):
    cell = kernel.run("%%guarded_train\nx = 1\n\nraise ValueError('mine')")

    assert (cell.status, cell.error, cell.findings) == ("error", "ValueError: mine", [])
    assert "-> 4 raise" in re.sub(r"\x1b\[[\d;]*m", "", "".join(cell.traceback))


def test_debug_opens_in_the_frame_that_failed(kernel):
    kernel.run("%%guarded_train\ndef f():\n    secret = 1234\n    1 / 0\nf()")
    cell = kernel.start("%debug")
    for answer in ("p secret", "q"):
        kernel.client.get_stdin_msg(timeout=30)
        kernel.client.input(answer)

    assert "1234\n" in cell.wait().stdout


def test_a_syntax_error_leaves_no_guard_running(kernel):
    assert kernel.run("%%guarded_train\nfor").error.startswith("SyntaxError")
    assert kernel.ok("nbguard.run.current.guard is None").result == "True"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--timeut 5", "--timeut"),
        ("--timeout", "expected one argument"),
        ("--timeout 0", "above 0"),
        ("--timeout nan", "above 0"),
        ("--workers -1", "from 0 to"),
        ("--workers two", "'two'"),
        ("--observe --recover", "cannot go with"),
    ],
)
def test_a_wrong_flag_runs_nothing(kernel, flags, words):
    cell = kernel.run(f"%%guarded_train {flags}\nprint('ran')")

    assert (cell.status, cell.stdout) == ("error", "")
    assert words in cell.stderr
    assert "Usage: %%guarded_train" in cell.stderr


def test_flags_as_pasted_from_a_web_page(kernel):
    cell = kernel.quiet(
        "%%guarded_train \N{EN DASH}workers 0  # why\r\nlen(list(DataLoader(Rows(), num_workers=2)))"
    )

    assert cell.result == "64"
    assert cell.report["loaders"][0]["workers"] == []


@pytest.mark.linux
def test_training_gives_the_same_bits(kernel):
    train = """
import random
torch.manual_seed(0), random.seed(0), np.random.seed(0)
class Noisy(Dataset):
    def __len__(self): return 64
    def __getitem__(self, i): return torch.randn(4) + random.random() + np.random.rand()
net = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
opt = torch.optim.SGD(net.parameters(), 0.1)
for workers in (0, 2):
    for x in DataLoader(Noisy(), batch_size=8, shuffle=True, num_workers=workers):
        opt.zero_grad(); net(x).square().mean().backward(); opt.step()
net[0].weight.tolist(), torch.rand(1).item(), random.random(), np.random.rand()
"""
    assert kernel.quiet("%%guarded_train" + train).result == kernel.ok(train).result


@pytest.mark.linux
def test_an_interrupt_is_no_finding_and_leaves_the_loader_usable(kernel):
    cell = kernel.start("""
        %%guarded_train
        kept = DataLoader(Rows(), num_workers=2, persistent_workers=True)
        for batch in kept:
            if batch == 1:  # a worker that is interrupted as it starts makes torch raise another error
                print("going", flush=True)
                time.sleep(60)
    """)
    cell.wait(lambda cell: cell.stdout)
    kernel.manager.interrupt_kernel()

    assert cell.wait().error.startswith("KeyboardInterrupt")
    assert (cell.report["state"], cell.alarms) == ("interrupted", set())
    assert kernel.ok("count = len(list(kept)); del kept; count").result == "64"


def test_auto_shows_a_card_only_for_a_cell_with_a_loader(kernel):
    kernel.ok("%nbguard auto --workers 0")
    plain, loading = kernel.ok("1 + 1"), kernel.ok("n = len(list(DataLoader(Rows(), num_workers=2)))")
    kernel.ok("%nbguard off")

    assert not plain.cards
    assert loading.report["loaders"][0]["workers"] == []
    assert not kernel.ok("n = len(list(DataLoader(Rows())))").cards


def test_reloading_keeps_auto_and_its_flags(kernel):
    kernel.ok("%nbguard auto --workers 0"), kernel.ok("%reload_ext nbguard")
    cell = kernel.ok("{each for each in DataLoader(Rows(os.getpid, 0, 1), None, num_workers=1)}")
    kernel.ok("%nbguard off")

    assert (cell.result, cell.report["state"]) == (str({kernel.pid}), "finished")


def test_a_comment_above_the_magic_gets_a_hint(kernel):
    cell = kernel.run("# train\n%%guarded_train\nran = True")

    assert "must be the very first line" in cell.stderr
    assert kernel.ok("'ran' in dir()").result == "False"


def test_config_gives_defaults_and_refuses_nonsense(kernel):
    kernel.ok("%config NbGuard.workers = 0")
    default = kernel.quiet("%%guarded_train\nlist(DataLoader(Rows(size=2), num_workers=2));")
    flagged = kernel.quiet("%%guarded_train --workers 1\nlist(DataLoader(Rows(size=2), num_workers=2));")
    kernel.ok("%config NbGuard.workers = None")

    assert [len(cell.report["loaders"][0]["workers"]) for cell in (default, flagged)] == [0, 1]
    assert "above 0" in kernel.run("%config NbGuard.timeout = -1").stderr


def test_report_shows_the_last_card_again(kernel):
    kernel.run("%%guarded_train\nlist(DataLoader(Rows(threading.Lock), num_workers=1, collate_fn=list))")
    cell = kernel.ok("%nbguard report")

    assert cell.finding["code"] == "batch-lost"
    assert cell.stdout.startswith("### Worker 0 could not send batch 21")


def test_guard_as_a_block_in_a_cell(kernel):
    cell = kernel.run("""
        with nbguard.guard(timeout=60) as watch:
            list(DataLoader(Rows(threading.Lock), num_workers=1, collate_fn=list))
    """)

    assert cell.error.startswith("TrainingStopped")
    assert kernel.ok("watch.report['findings'][0]['code']").result == "'batch-lost'"


def test_loading_imports_no_torch_and_a_later_import_is_watched(start_kernel):
    kernel = start_kernel(prelude="import sys")
    assert kernel.quiet("%%guarded_train\n'torch' in sys.modules").result == "False"

    cell = kernel.quiet("%%guarded_train\nimport torch\nlist(torch.utils.data.DataLoader(range(5)));")

    assert cell.report["loaders"][0]["batch"] == 5


def test_unloading_leaves_the_kernel_as_it_was(start_kernel):
    kernel = start_kernel(load=False)
    state = """
        loaders = torch.utils.data.dataloader
        (id(DataLoader.__iter__), id(loaders._BaseDataLoaderIter.__next__), os.fstat(2).st_ino,
         id(threading.excepthook), len(get_ipython().input_transformers_cleanup), len(sys.meta_path),
         [t.name for t in threading.enumerate() if t.name.startswith("nbguard")])
    """
    before = kernel.ok(state).result
    for magic in ("%load_ext", "%reload_ext"):
        kernel.ok(f"{magic} nbguard")
        cell = kernel.quiet("%%guarded_train\nlist(DataLoader(Rows(size=4)));")
        assert sum(message["msg_type"] == "display_data" for message in cell.messages) == 1
    kernel.ok("%unload_ext nbguard")

    eventually(lambda: kernel.ok(state).result == before)
    assert not psutil.Process(kernel.pid).children()
    assert not kernel.records
    assert "not found" in kernel.run("%%guarded_train\n1").stderr


@pytest.mark.parametrize("first", ["%%guarded_train", "pass"])
def test_the_report_of_a_failed_cell_has_its_exception(kernel, first):
    kernel.quiet("%%guarded_train\npass")
    kernel.run(f"{first}\n{{}}['lr']")

    said = kernel.ok("%nbguard report").stdout

    assert ("KeyError: 'lr'" in said, "no known cause" in said, "nothing wrong" in said) == (
        True,
        True,
        False,
    )
