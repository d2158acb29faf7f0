"""What it takes to leave `auto` on."""

import ast

import pytest

from tests.kernel import environment, run_command


def test_enable_and_disable_touch_one_file(start_kernel, tmp_path):
    env, profile = environment(tmp_path), tmp_path / "ipythondir/profile_default"
    profile.mkdir()
    (profile / "ipython_config.py").write_text("c.NbGuard.workers = 0")
    loop = "n = len(list(DataLoader(Rows(), num_workers=2)))"

    assert run_command("enable", env=env).returncode == run_command("enable", env=env).returncode == 0
    kernel = start_kernel(load=False)
    assert kernel.ok(loop).report["loaders"][0]["workers"] == []
    assert [message["msg_type"] for message in kernel.ok("x = 1").messages] == [
        "status",
        "execute_input",
        "status",
    ]
    kernel.run("ctypes.string_at(0) if sys.platform != 'win32' else os.abort()")
    assert kernel.restart(now=True).finding["code"] == "kernel-crashed"

    assert run_command("disable", env=env).returncode == 0
    assert not start_kernel(load=False).ok(loop).cards
    assert (profile / "ipython_config.py").read_text() == "c.NbGuard.workers = 0"


def test_a_file_of_the_users_own_is_left_alone(tmp_path):
    env, file = environment(tmp_path), tmp_path / "ipythondir/profile_default/startup/50-nbguard.py"
    file.parent.mkdir(parents=True)
    file.write_text("mine")

    assert [run_command(command, env=env).returncode for command in ("enable", "disable")] == [1, 1]
    assert file.read_text() == "mine"


@pytest.mark.linux
@pytest.mark.parametrize("flags", ["", "--recover", "--workers 1"])
@pytest.mark.parametrize("ending", ["pass", "break", "model(batch + 99)"])
def test_nothing_is_held_once_the_cell_ends(kernel, ending, flags):
    kernel.run(f"""
        %%guarded_train {flags}
        import gc, weakref
        gc.disable()
        model, data = nn.Embedding(99, 2), Rows(size=8)
        loader = DataLoader(data, 4, num_workers=2)
        for batch in loader:
            time.sleep(0.6)
            refs = [weakref.ref(each) for each in (model, data, loader, batch)]
            {ending}
    """)
    kernel.run("1 / 0")  # IPython itself keeps the last error

    collect = "gc.collect()" if "model" in ending else ""  # and its traceback is a cycle
    cell = kernel.ok(f"del model, data, loader, batch\n{collect}\ngc.enable()\n[ref() for ref in refs]")

    assert cell.result == "[None, None, None, None]"


def test_one_watchdog_thread_serves_every_cell(kernel):
    cell = "%%guarded_train\n[t.native_id for t in threading.enumerate() if t.name == 'nbguard-watchdog']"

    first, second = (ast.literal_eval(kernel.quiet(cell).result) for _ in range(2))

    assert (first, len(first)) == (second, 1)


@pytest.mark.linux
def test_a_slot_that_is_used_again_shows_nothing_of_its_last_worker(kernel):
    cell = kernel.run("""
        %%guarded_train
        rows = Rows(size=32)
        for rows.act in (None, None, threading.Lock):
            list(DataLoader(rows, num_workers=2, collate_fn=list))
    """)

    assert (cell.finding["code"], cell.finding["samples"]) == ("batch-lost", [21])
    assert max(worker["delivered"] for worker in cell.report["loaders"][0]["workers"]) <= 16
    assert not list(kernel.records[0].glob("*.slot"))
