"""--resume with other libraries: Lightning, the Trainer, torchao and papermill."""

import subprocess
import sys

import nbformat
import pytest

from tests.kernel import environment
from tests.kernels.checkpoint.conftest import notebook, servers  # noqa: F401
from tests.kernels.checkpoint.generated import bookkeeping
from tests.kernels.checkpoint.notebook import PRELUDE, SETUP, TRAIN, edited

pytestmark = [pytest.mark.frameworks, pytest.mark.linux, pytest.mark.timeout(600)]
# ruff: noqa: F811

LIGHTNING = """
import lightning as L
seed(0)
class Task(L.LightningModule):
    def __init__(self, rate, token="hf_aB3aB3aB3aB3aB3aB3aB3"):
        super().__init__(); self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    def training_step(self, batch, _): return (self.net(batch[0]) - batch[1]).square().mean()
    def validation_step(self, batch, _): self.log("loss", self.net(batch[0]).mean())
    def on_after_backward(self): tick()
    def configure_optimizers(self):
        opt = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [opt], [torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)]
data = TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
model = Task(0.01)
"""
FIT = "trainer = L.Trainer(max_epochs=4, accelerator='cpu')\ntrainer.fit(model, DataLoader(data, 8, True), DataLoader(data, 20))"
TRANSFORMERS = """
import transformers
seed(0)
class Net(nn.Sequential):
    def forward(self, x, labels): return {"loss": (super().forward(x) - labels).square().mean()}
class Ticks(transformers.TrainerCallback):
    def on_optimizer_step(self, *given, **named): tick()
model = Net(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
rows = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(40)]
"""
CALL = """
options = transformers.TrainingArguments("out", learning_rate=0.01, max_steps=18, use_cpu=True, hub_token="hf_aB3aB3aB3aB3aB3aB3aB3")
trainer = transformers.Trainer(model, options, train_dataset=rows, callbacks=[Ticks()])
outcome = trainer.train()
"""
CELLS = {"lightning": (LIGHTNING, FIT), "transformers": (TRANSFORMERS, CALL)}
RESULT = "print(summary(model=model))"


@pytest.mark.parametrize(("name", "at"), [("lightning", 11), ("transformers", 11), ("transformers", 13)])
def test_it_resumes_exactly_and_a_finished_run_is_restored(notebook, name, at):
    pytest.importorskip(name)
    plain = notebook.plain(*CELLS[name], RESULT)

    caveats = notebook.kill(*CELLS[name], at=at)
    resumed = notebook.run(*CELLS[name], RESULT)
    restored = notebook.run(*CELLS[name], RESULT)

    assert "its own checkpoint" in caveats
    assert (resumed.printed, resumed.steps, resumed.codes) == (plain.printed, plain.steps - at + 1, [])
    assert (restored.printed, restored.steps) == (plain.printed, 0), restored.notes
    files = [path for path in notebook.folder.glob("nbguard-checkpoints/**/*") if path.is_file()]
    assert [path.name for path in files if b"aB3aB3" in path.read_bytes()] == []


@pytest.mark.parametrize("name", CELLS)
def test_another_rate_starts_afresh(notebook, name):
    pytest.importorskip(name)
    notebook.kill(*CELLS[name])

    outcome = notebook.run(*(cell.replace("0.01", "0.02") for cell in CELLS[name]), RESULT)

    assert (outcome.checkpoint["resumed_at"], "rate: 0.01, now 0.02" in outcome.notes) == (None, True)


@pytest.mark.parametrize("name", CELLS)
def test_with_no_seed_it_resumes(notebook, name):
    pytest.importorskip(name)
    cells = CELLS[name][0].replace("seed(0)", ""), CELLS[name][1]
    notebook.kill(*cells, at=11)

    outcome = notebook.run(*cells, RESULT)

    assert (outcome.checkpoint["resumed_at"], outcome.codes) == (10, []), outcome.notes


def test_lightning_goes_on_to_more_epochs(notebook):
    pytest.importorskip("lightning")
    longer = FIT.replace("max_epochs=4", "max_epochs=6")
    notebook.finish(LIGHTNING, FIT, RESULT)

    outcome = notebook.run(LIGHTNING, longer, RESULT)

    assert (outcome.printed, outcome.steps) == (notebook.plain(LIGHTNING, longer, RESULT).printed, 10)


def test_an_explicit_checkpoint_wins(notebook):
    pytest.importorskip("lightning")
    notebook.plain(
        LIGHTNING, FIT.replace("max_epochs=4", "max_epochs=1") + "\ntrainer.save_checkpoint('mine.ckpt')", ""
    )
    notebook.kill(LIGHTNING, FIT)

    outcome = notebook.run(LIGHTNING, FIT.removesuffix(")") + ", ckpt_path='mine.ckpt')", RESULT)

    assert (outcome.steps, "You gave ckpt_path" in outcome.notes) == (15, True)


def test_quantised_weights_and_a_quantised_optimizer(notebook):
    pytest.importorskip("torchao")
    setup = f"""{SETUP}
import torchao.optim
from torchao.quantization import Int8WeightOnlyConfig, quantize_
base = nn.Sequential(nn.Linear(4, 4)).requires_grad_(False); quantize_(base, Int8WeightOnlyConfig())
model = nn.Sequential(base, nn.Linear(4, 1024), nn.Linear(1024, 1))
torch.compiler.set_stance("force_eager")
opt = torchao.optim.AdamW8bit(model[1:].parameters(), 0.001)
"""
    result = "print(summary(model=model[1:], history=history))"
    plain = notebook.plain(setup, TRAIN, result)

    caveats = notebook.kill(setup)
    resumed = notebook.run(setup, TRAIN, result)
    saved = notebook.run(setup, TRAIN, "%nbguard save")
    loaded = notebook.plain(setup, saved.printed, "print(summary(model=model[1:]))")

    assert (resumed.printed, resumed.steps, caveats) == (plain.printed, 8, "")
    assert loaded.printed in plain.printed


WITH_A_CALLBACK = (
    SETUP
    + """
import lightning as L
from lightning.pytorch.callbacks import *
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)
    def training_step(self, batch, i): return (self.net(batch[0]) - batch[1]).pow(2).mean()
    def validation_step(self, batch, i): self.log('val', self.training_step(batch, i))
    def on_after_backward(self): tick()
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), 0.01)
model, history = Net(), []
trainer = L.Trainer(max_epochs=4, enable_progress_bar=False, callbacks=[CALLBACK])
"""
)
FIT_AND_VALIDATE = "trainer.fit(model, loader, DataLoader(data, 8))"
STOPS_EARLY = (
    SETUP
    + """
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
class Net(nn.Linear):
    def forward(self, x, labels): return {'loss': (super().forward(x) - labels).pow(2).mean()}
class Tick(TrainerCallback):
    def on_step_end(self, *args, **kwargs): tick()
rows = [{'x': x, 'labels': y} for x, y in data]
model, history = Net(4, 1), []
args = TrainingArguments('out', num_train_epochs=4, eval_strategy='epoch', save_strategy='epoch',
                         load_best_model_at_end=True, report_to=[], disable_tqdm=True, use_cpu=True)
trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[Tick(), EarlyStoppingCallback(2, 10.0)])
"""
)


def test_lightning_a_run_that_stopped_early_is_not_trained_further(notebook):
    pytest.importorskip("lightning")
    setup = edited(WITH_A_CALLBACK, "CALLBACK", "EarlyStopping('val', patience=1, min_delta=10)")
    first = notebook.finish(setup, FIT_AND_VALIDATE)
    outcome = notebook.run(setup, FIT_AND_VALIDATE)
    assert (outcome.steps, outcome.printed) == (0, first.printed), outcome.notes


def test_lightning_an_edited_callback_is_another_run(notebook):
    pytest.importorskip("lightning")
    notebook.finish(
        edited(WITH_A_CALLBACK, "CALLBACK", "GradientAccumulationScheduler({0: 1})"), FIT_AND_VALIDATE
    )
    outcome = notebook.run(
        edited(WITH_A_CALLBACK, "CALLBACK", "GradientAccumulationScheduler({0: 5})"), FIT_AND_VALIDATE
    )
    assert outcome.steps == 20, outcome.notes


def test_lightning_a_restored_run_has_its_metrics(notebook):
    pytest.importorskip("lightning")
    setup, result = edited(WITH_A_CALLBACK, "CALLBACK", ""), "print(trainer.callback_metrics)"
    first = notebook.finish(setup, FIT_AND_VALIDATE, result)
    assert notebook.run(setup, FIT_AND_VALIDATE, result).printed == first.printed


def test_trainer_early_stopping_keeps_its_count(notebook):
    pytest.importorskip("transformers")
    notebook.kill(STOPS_EARLY, "trainer.train()")
    outcome = notebook.run(STOPS_EARLY, "trainer.train()", "print(trainer.state.global_step)")
    assert outcome.printed == "15\n", outcome.notes  # as the plain run


def test_trainer_an_edited_callback_is_another_run(notebook):
    pytest.importorskip("transformers")
    notebook.finish(STOPS_EARLY, "trainer.train()")
    outcome = notebook.run(edited(STOPS_EARLY, "(2, 10.0)", "(9, 10.0)"), "trainer.train()")
    assert outcome.steps == 20, outcome.notes


def test_a_papermill_sweep_has_a_run_for_each_parameter(notebook):
    pytest.importorskip("papermill")
    parameters = nbformat.v4.new_code_cell("MODE = 'a'", metadata={"tags": ["parameters"]})
    train = edited(TRAIN, "step(x, y)", "step(x, y * len(MODE))")
    sources = ["%load_ext nbguard", PRELUDE, SETUP, f"%%guarded_train --resume{train}"]
    cells = [parameters, *map(nbformat.v4.new_code_cell, sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), notebook.folder / "sweep.ipynb")

    def steps_with(mode):
        command = [
            sys.executable,
            "-m",
            "papermill",
            "sweep.ipynb",
            "out.ipynb",
            "-k",
            "python3",
            "-l",
            "python",
        ]
        options = {"cwd": notebook.folder, "env": environment(notebook.folder), "timeout": 120}
        subprocess.run([*command, "-p", "MODE", mode], check=True, **options)
        return bookkeeping.take_steps(notebook.folder)

    assert [steps_with(mode) for mode in ("one", "other", "one")] == [20, 20, 0]
