"""When a cell is stopped, and what is left afterwards."""

import pytest

pytestmark = pytest.mark.linux
LOSES = "DataLoader(Rows(threading.Lock), 4, num_workers=2, collate_fn=list{})"


def test_stopping_keeps_variables_and_leaves_no_worker(kernel):
    cell = kernel.run("""
        %%guarded_train
        data = Rows(lambda: 21 if os.path.exists("mended") else threading.Lock())
        loader = DataLoader(data, 4, num_workers=2, collate_fn=list, persistent_workers=True)
        for step, batch in enumerate(loader): pass
    """)

    assert cell.error.startswith("TrainingStopped")
    assert kernel.ok("step, multiprocessing.active_children()").result == "(4, [])"
    kernel.write("mended", "")
    assert kernel.ok("n = [len(list(loader)) for _ in range(2)]; del loader; n").result == "[16, 16]"


def test_a_retry_loop_cannot_swallow_the_stop(kernel):
    cell = kernel.run(f"""
        %%guarded_train
        while True:
            try: list({LOSES.format("")})
            except Exception: pass
    """)

    assert cell.error.startswith("TrainingStopped")


def test_a_lost_batch_that_the_loop_never_reaches_is_only_a_warning(kernel):
    cell = kernel.ok(f"""
        %%guarded_train
        for step, batch in enumerate({LOSES.format("")}):
            if step == 3:
                time.sleep(1.5)
                break
    """)

    assert cell.alarms == {"batch-lost"}
    assert all(finding["severity"] != "error" for finding in cell.findings)


@pytest.mark.parametrize("flags", ["", "--recover"])
def test_a_batch_that_fails_because_its_worker_is_leaving_is_not_lost(kernel, flags):
    """After a `break`, a worker removes its temporary folder while its other thread still needs it."""
    kernel.ok("""
        from multiprocessing import util
        class Late:
            def __reduce__(self):
                util.Finalize(None, time.sleep, (0.5,), exitpriority=0)
                open("packing", "w").close()
                while not util.is_exiting(): time.sleep(0.01)
                raise FileNotFoundError(2, "No such file or directory")
    """)

    cell = kernel.ok(f"""
        %%guarded_train {flags}
        for _ in DataLoader(Rows(Late, at=1), num_workers=2, collate_fn=list):
            while not os.path.exists("packing"): time.sleep(0.01)
            break
        os.remove("packing")
    """)

    assert (cell.report["findings"], cell.stderr) == ([], "")


def test_the_loaders_own_timeout_is_left_to_raise(kernel):
    cell = kernel.run(f"%%guarded_train\nlist({LOSES.format(', timeout=2')})")

    assert cell.error.startswith("RuntimeError: DataLoader timed out")
    assert (cell.finding["code"], cell.finding["severity"]) == ("batch-lost", "error")


def test_observe_never_stops(kernel):
    cell = kernel.start(f"%%guarded_train --observe --timeout 1\nlist({LOSES.format('')})")
    cell.wait(lambda cell: cell.cards and cell.report["elapsed"] > 4)
    kernel.manager.interrupt_kernel()

    assert cell.wait().error.startswith("KeyboardInterrupt")
    assert cell.finding["code"] == "batch-lost"


def test_the_offered_cell_saves_a_model_that_a_function_made(kernel):
    cell = kernel.run(f"""
        %%guarded_train
        def train():
            net = nn.Linear(3, 1)
            optimizer = torch.optim.Adam(net.parameters())
            list({LOSES.format("")})
        train()
    """)
    kernel.ok(next(fix["cell"] for fix in cell.finding["fixes"] if fix["action"] == "save"))

    (saved,) = kernel.folder.glob("checkpoint-*.safetensors")
    names = kernel.ok(f"import safetensors.torch; sorted(safetensors.torch.load_file({saved.name!r}))").result
    assert names == repr(["nbguard.checksum", "nbguard.data", "nbguard.state", "net/bias", "net/weight"])


def test_workers_zero_warns_of_a_skipped_init_function(kernel):
    cell = kernel.run(f"%%guarded_train\nlist({LOSES.format(', worker_init_fn=id')})")

    assert "your worker_init_fn will not run" in cell.text


def test_time_at_input_does_not_count(kernel):
    cell = kernel.start("%%guarded_train --timeout 1\nlist(DataLoader(Rows(input, 0, 1), collate_fn=list))")
    kernel.client.get_stdin_msg(timeout=30)
    cell.wait(lambda cell: cell.cards and cell.report["elapsed"] > 3)
    kernel.client.input("yes")

    assert (cell.wait().result, cell.alarms) == ("[['yes']]", set())
