"""A loss that is not finite, and the trainings that only look as if it would be."""

import pytest

from tests.kernel import Cell

FIT = """
    def data():
        torch.manual_seed(0)
        return torch.randn(400, 5), torch.randn(400, 1)
    def fit(x, y, lr=0.01, loss_of=nn.functional.mse_loss, ahead=False, **options):
        global model, loader
        model, loader = nn.Linear(5, 1), DataLoader(TensorDataset(x, y), 8, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for x, y in (before for before, _ in __import__("itertools").pairwise(loader)) if ahead else loader:
            optimizer.zero_grad()
            loss_of(model(x), y).backward()
            optimizer.step()
        return model.weight.tolist()
    masked = lambda out, y: (out - y)[~y.isnan()].square().sum() / 8
"""


@pytest.fixture(autouse=True)
def fit(kernel):
    kernel.ok(FIT + "\n    x, y = data()")


@pytest.mark.parametrize("options", ["shuffle=True", "num_workers=2", "ahead=True"])
def test_a_sample_that_holds_one(kernel, options):
    cell = kernel.ok(f"%%guarded_train\nx[171, 3] = torch.nan\nfit(x, y, {options})")

    assert (cell.finding["code"], cell.finding["severity"], cell.finding["samples"]) == (
        "loss-not-finite",
        "warning",
        [171],
    )
    assert "loader.dataset[171] has NaN in sample[0]" in cell.text
    assert "weights already hold NaN or inf" in cell.text


def test_a_loss_that_grows_blames_no_masked_target(kernel):
    cell = kernel.ok("%%guarded_train\ny[::9] = torch.nan\nfit(x, y, lr=9, loss_of=masked)")

    assert (cell.finding["title"].endswith("until it overflowed"), cell.finding["samples"]) == (True, [])


def test_finite_inputs_that_make_it_in_one_step(kernel):
    cell = kernel.ok(
        "%%guarded_train\ny = y.abs(); y[83] = -1\nfit(x, y, loss_of=lambda out, y: (out - y.log()).abs().mean())"
    )

    assert cell.finding["title"] == "The loss became NaN at step 11, in one step from finite inputs"
    assert (cell.finding["samples"], "samples 80, 81, 82, 83" in cell.text) == ([], True)
    kernel.ok(cell.finding["fixes"][0]["code"] + "\ntorch.autograd.set_detect_anomaly(False)")


def test_a_gradient_that_damages_the_weights_first(kernel):
    leaky = "lambda out, y: torch.where(y.isnan(), 0, (out - y) ** 2).mean()"

    cell = kernel.ok(f"%%guarded_train\ny[83] = torch.nan\nfit(x, y, loss_of={leaky})")

    assert (cell.finding["samples"], "step 12" in cell.finding["title"]) == ([83], True)
    again = kernel.ok("%%guarded_train\nfor x, _ in loader: model(x).sum().backward()")
    assert again.finding["title"].endswith("the weights held NaN or inf before this cell")


def test_masks_and_skipped_steps_are_healthy_and_nothing_changes(kernel):
    source = """
        x, y = data()
        y[::9] = torch.nan
        weights = fit(x, y, loss_of=lambda out, y: masked(out, y) + torch.cat([out, out - torch.inf]).softmax(0)[0, 0])
        scaler, optimizer = torch.amp.GradScaler("cpu", 2.0**127), torch.optim.SGD(model.parameters(), 0.01)
        for x, _ in loader:
            optimizer.zero_grad()
            scaler.scale(model(x).square().sum()).backward(), scaler.step(optimizer), scaler.update()
        weights, model.weight.tolist(), scaler.get_scale() < 2.0**127
    """
    if kernel.ok("hasattr(torch.amp, 'GradScaler')").result == "False":
        pytest.skip("this torch has no scaler for a CPU")

    cell = kernel.quiet(f"\n        %%guarded_train{source}")

    assert (cell.result, cell.findings) == (kernel.ok(source).result, [])
    assert cell.result.endswith("True)")


def test_a_warning_reaches_the_log_where_there_is_no_user(kernel):
    cell = Cell(kernel, "%%guarded_train\nx[0] = torch.nan\nfit(x, y)", allow_stdin=False).wait()

    assert cell.stderr.count("nbguard WARNING [loss-not-finite]") == 1
    assert "nbguard WARNING [loss-not-finite]" in kernel.terminal
