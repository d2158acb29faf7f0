"""--max-time and --stop-on-nan, in a real kernel."""

import pytest

SET_UP = """
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    x = torch.randn(64, 4)
    loader = DataLoader(x, batch_size=4, shuffle=True)
    begun = ended = 0
    weights = lambda: [each.tolist() for each in model.parameters()]
"""
PLAIN = """
for i in range(10**9):
    begun += 1
    model(x).square().mean().backward()
    time.sleep(0.01)
    opt.step()
    opt.zero_grad()
    ended += 1
"""
LOOPS = {
    "no loader": PLAIN,
    "accumulation in fit()": """
def fit():
    global begun, ended
    while True:
        for batch in loader:
            begun += 1
            model(batch).square().mean().backward()
            time.sleep(0.01)
            if begun % 7 == 0:
                for each in [opt, torch.optim.SGD([torch.zeros(1)], lr=1)]:
                    each.step()
                ended += 7
fit()
""",
    "updates by hand": """
del opt
while True:
    begun += 1
    model(x).square().mean().backward()
    time.sleep(0.05)
    for weight in model.parameters():
        weight.data -= 0.001 * weight.grad
        weight.grad = None
    ended += 1
""",
    "an evaluation": """
model(x).sum().backward()
opt.step()
with torch.no_grad():
    for batch in DataLoader(range(10**9)):
        begun += 1
        time.sleep(0.01)
        ended += 1
""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_time_limit_stops_between_two_steps(kernel, loop):
    kernel.ok(SET_UP)

    cell = kernel.run(f"%%guarded_train --max-time 1.5\n{LOOPS[loop]}")

    assert cell.error.startswith("TrainingStopped: Stopped as planned: the --max-time of 1.5 s is over.")
    assert (cell.report["state"], cell.report["stop"]["reason"]) == ("stopped", "max-time")
    assert "Stopped as planned" in cell.text
    assert "use --resume" in cell.text
    assert not cell.alarms
    assert not cell.report["notices"]
    assert kernel.ok("begun - ended, sys.gettrace()").result == "(0, None)"


def test_under_a_debugger_it_stops_before_the_next_backward(kernel):
    kernel.ok(SET_UP)

    cell = kernel.run(f"%%guarded_train --max-time 1.5\nsys.settrace(mine := lambda *_: None)\n{PLAIN}")
    after = kernel.ok("kept = sys.gettrace() is mine; sys.settrace(None); kept, model[0].bias.grad")

    assert cell.report["stop"]["reason"] == "max-time"
    assert after.result == "(True, None)"


def test_a_resume_after_the_time_limit_ends_with_the_undisturbed_weights(kernel):
    train = """
for epoch in range(6):
    for i, batch in enumerate(loader):
        model(batch).square().mean().backward()
        if (epoch, i) == (0, 5) and os.path.exists("dawdle"):
            time.sleep(4)
        if i % 4 == 3:
            opt.step()
            opt.zero_grad()
"""
    kernel.ok(SET_UP)
    expected = kernel.ok(train + "weights()").result
    kernel.ok(SET_UP)
    kernel.write("dawdle", "")

    stopped = kernel.run(f"%%guarded_train --checkpoint --max-time 4\n{train}")
    kernel.ok(SET_UP)
    resumed = kernel.quiet(f"%%guarded_train --resume\n{train}")

    step = stopped.report["checkpoint"]["step"]
    assert step == stopped.report["progress"]["steps"] * 4
    assert "To go on, run it again with --resume" in stopped.text
    assert resumed.report["checkpoint"]["resumed_at"] == step
    assert kernel.ok("weights()").result == expected


def test_a_stop_in_a_long_evaluation_has_the_epoch_before_it_in_a_checkpoint(kernel):
    kernel.ok(SET_UP)

    cell = kernel.run("""
        %%guarded_train --checkpoint --max-time 3
        from unittest import mock
        with mock.patch("nbguard.actions.limits._COPY_WAIT_S", 1):
            for epoch in range(2):
                for batch in loader:
                    model(batch).sum().backward()
                    opt.step()
                for batch in DataLoader(range(10**9)):
                    time.sleep(0.02)
    """)

    assert cell.report["stop"]["reason"] == "max-time"
    assert cell.report["checkpoint"]["step"] == 16


def test_a_cell_with_no_steps_is_stopped_where_it_is_with_its_command(kernel):
    kernel.write("waits.py", "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(600)")
    kernel.ok("%nbguard auto --max-time 3s")
    try:
        cell = kernel.run("subprocess.run([sys.executable, 'waits.py'])")
    finally:
        kernel.ok("%nbguard off")

    assert "stopped where it was" in cell.text
    assert kernel.ok("import psutil; psutil.pid_exists(int(open('pid').read()))").result == "False"


def test_a_block_has_its_own_time_and_what_follows_a_caught_stop_is_left_alone(kernel):
    kernel.ok(SET_UP)
    kernel.ok("def fit():\n    while True:\n        model(x).sum().backward(); opt.step(); time.sleep(0.01)")

    cell = kernel.ok("""
        %%guarded_train --max-time 1h
        try:
            with nbguard.guard(max_time="1s"):
                fit()
        except nbguard.TrainingStopped:
            for batch in loader:
                model(batch).sum().backward()
                opt.step()
                time.sleep(0.03)
    """)

    assert cell.report["state"] == "finished"
    assert "caught TrainingStopped" in cell.text


def test_observing_never_stops_and_bad_values_are_refused(kernel):
    kernel.ok("%config NbGuard.max_time = '0.1s'")
    try:
        observed = kernel.ok("%%guarded_train --observe\ntime.sleep(0.7)")
        stopped = kernel.run("%%guarded_train\ntime.sleep(600)")
    finally:
        kernel.ok("%config NbGuard.max_time = None")

    assert "--observe never stops" in observed.text
    assert stopped.report["stop"]["reason"] == "max-time"
    assert "--max-time must be a time above 0" in kernel.run("%%guarded_train --max-time 1h30\npass").stderr
    assert "max_time must be a time above 0" in kernel.run("nbguard.guard(max_time='soon')").error


@pytest.mark.parametrize("spoiler", ["nan", "inf"])
def test_a_loss_that_stays_nan_is_stopped_and_the_last_finite_copy_is_kept(kernel, spoiler):
    train = f"""
for i in range(80):
    opt.zero_grad()
    model(x).square().mean().backward()
    if i == 20 and os.path.exists("spoil"):
        model[0].bias.grad[0] = float("{spoiler}")
    opt.step()
    time.sleep(0.02 if i < 30 else 0)
"""
    flags = f"--stop-on-nan --checkpoint-every 0.001 --checkpoint-dir {spoiler}"
    kernel.ok(SET_UP)
    expected = kernel.ok(train + "weights()").result
    kernel.ok(SET_UP)
    kernel.write("spoil", "")

    cell = kernel.run(f"%%guarded_train {flags}\n{train}")
    stopped_at = int(kernel.ok("i").result)
    (kernel.folder / "spoil").unlink()
    kernel.ok(SET_UP)
    _, _, advised = cell.report["stop"]["advice"].partition("run it again with ")
    kernel.quiet(f"%%guarded_train {advised}\n{train}")

    assert cell.error.startswith("TrainingStopped: Stopped by --stop-on-nan")
    assert cell.finding["code"] == "loss-not-finite"
    assert 20 < stopped_at < 40
    assert 0 < cell.report["checkpoint"]["step"] <= 20
    assert kernel.ok("weights()").result == expected


def test_bad_batches_that_a_scaler_skips_stop_nothing_unless_they_never_end(kernel):
    if kernel.ok("hasattr(torch.amp, 'GradScaler')").result == "False":
        pytest.skip("this torch has no GradScaler for the CPU")
    train = """%%guarded_train --stop-on-nan
scaler = torch.amp.GradScaler("cpu")
for i in range(200):
    opt.zero_grad()
    scaler.scale(model(x * (float("nan") if {} else 1)).square().mean()).backward()
    scaler.step(opt)
    scaler.update()
"""
    kernel.ok(SET_UP)

    healthy = kernel.ok(train.format("i % 3 == 2 or 50 < i < 60"))
    lost = kernel.run(train.format("i > 10"))

    assert healthy.report["stop"] is None
    assert lost.report["stop"]["reason"] == "not-finite"
