"""The real packages, with no edits to the user's code. `python dev.py frameworks` installs and runs them."""

import importlib.util

import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.linux]

COMMON = """
import logging, random, tempfile
logging.disable(logging.WARNING)
class Points(Dataset):
    def __init__(self, act=None): self.act = act
    def __len__(self): return 64
    def sample(self, i): return torch.randn(4) + np.random.rand() + random.random(), i % 2
    def __getitem__(self, i):
        x, y = self.sample(i)
        return self.act(x) if self.act and i == 21 else x, y
class Spoiled(torch.Tensor):  # it collates, and cannot be sent
    def __reduce_ex__(self, protocol): raise TypeError("cannot pickle 'Spoiled' object")
def lose(x):
    # Stack with no shared `out`, so that the batch keeps the class. This is one worker's own copy.
    if get_worker_info():
        stack, cat = torch.stack, torch.cat
        torch.stack = lambda parts, dim=0, out=None: stack(parts, dim)
        torch.cat = lambda parts, dim=0, out=None: cat(parts, dim)
    return x.as_subclass(Spoiled) if get_worker_info() else x
stick = lambda x: queue.Queue().get()
def net():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
def weights(model): return [p.tolist() for p in model.parameters()]
loss_of = nn.functional.cross_entropy
def fit(model, batches, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad(); backward(loss_of(model(x), y)); optimizer.step()
"""
LIGHTNING = """
import lightning as L
class Task(L.LightningModule):
    def __init__(self): super().__init__(); self.net = net()
    def training_step(self, batch, _): return loss_of(self.net(batch[0]), batch[1])
    def validation_step(self, batch, _): self.log("loss", loss_of(self.net(batch[0]), batch[1]))
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
def train(act=None, **options):
    L.seed_everything(0, workers=True)
    task, trainer = Task(), L.Trainer(max_epochs=2, logger=False, default_root_dir=tempfile.mkdtemp(dir="."), **options)
    trainer.fit(task, DataLoader(Points(act), 8, shuffle=True, num_workers=2), DataLoader(Points(), 8, num_workers=1))
    return weights(task)
"""
FRAMEWORKS = {
    "lightning": LIGHTNING,
    "transformers": """
from transformers import Trainer, TrainingArguments
class Model(nn.Module):
    def __init__(self): super().__init__(); self.net = net()
    def forward(self, x, labels): return {"loss": loss_of(self.net(x), labels)}
def train(act=None):
    arguments = TrainingArguments(tempfile.mkdtemp(dir="."), num_train_epochs=2, dataloader_num_workers=2, use_cpu=True,
                                  eval_strategy="epoch", save_strategy="epoch", report_to=[], remove_unused_columns=False)
    collate = lambda rows: dict(zip(("x", "labels"), default_collate(rows)))
    trainer = Trainer(Model(), arguments, collate, Points(act), Points())
    trainer.train()
    return weights(trainer.model)
""",
    "accelerate": """
from accelerate import Accelerator
def train(act=None):
    accelerator = Accelerator(cpu=True)
    model, loader, valid = accelerator.prepare(
        net(), DataLoader(Points(act), 8, shuffle=True, num_workers=2), DataLoader(Points(), 8, num_workers=1))
    for epoch in range(2):
        fit(model, loader, accelerator.backward), list(valid), accelerator.save_state(tempfile.mkdtemp(dir="."))
    return weights(model)
""",
    "fastai": """
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastLoader
from fastai.learner import Learner
import fastai.callback.progress
def train(act=None):
    model = net()
    loaders = DataLoaders(FastLoader(Points(act), bs=8, shuffle=True, num_workers=2), FastLoader(Points(), bs=8, num_workers=1))
    learner = Learner(loaders, model, loss_func=loss_of)
    learner.fit(2)
    learner.save("checkpoint")
    return weights(model)
""",
    "torchdata": """
from torchdata.stateful_dataloader import StatefulDataLoader
def train(act=None):
    model, loader = net(), StatefulDataLoader(Points(act), 8, shuffle=True, num_workers=2, persistent_workers=True)
    for epoch in range(2):
        fit(model, loader), list(StatefulDataLoader(Points(), 8))
    next(iter(loader))
    resumed = StatefulDataLoader(Points(), 8, shuffle=True, num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    fit(model, resumed)
    return weights(model)
""",
    "torch_geometric": """
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
class Graphs(Points):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return Data(x=x[None], y=torch.tensor([y]), edge_index=torch.zeros(2, 1, dtype=torch.long))
def train(act=None):
    model, loader = net(), GraphLoader(Graphs(act), 8, shuffle=True, num_workers=2)
    for epoch in range(2):
        fit(model, ((graphs.x, graphs.y) for graphs in loader)), list(GraphLoader(Graphs(), 8))
        torch.save(model.state_dict(), "checkpoint.pt")
    return weights(model)
""",
}


@pytest.fixture
def prepared(start_kernel):
    def start(package, source):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
        kernel = start_kernel()
        kernel.ok(COMMON + source)
        return kernel

    return start


@pytest.mark.parametrize("package", FRAMEWORKS)
def test_healthy_then_a_lost_batch_then_a_stuck_worker(prepared, package):
    kernel = prepared(package, FRAMEWORKS[package])
    unguarded = kernel.ok("train()").result

    healthy = kernel.quiet("%%guarded_train\ntrain()")
    lost = kernel.run("%%guarded_train\ntrain(lose)")
    rerun = kernel.quiet("%%guarded_train --workers 0\ntrain(lose);")
    stuck = kernel.run("%%guarded_train --timeout 4\ntrain(stick)")

    assert (healthy.result, healthy.findings) == (unguarded, [])
    assert any(
        loader["total"] == 8 and loader["batch"] >= 7 and loader["workers"]
        for loader in healthy.report["loaders"]
    )
    assert (lost.status, lost.finding["code"]) == ("error", "batch-lost")
    assert "Spoiled" in lost.text
    assert not any(loader["workers"] for loader in rerun.report["loaders"])
    assert (stuck.status, stuck.finding["code"]) == ("error", "worker-stuck")
    assert "queue.Queue().get()" in stuck.text


def test_lightnings_ddp_notebook(prepared):
    kernel = prepared("lightning", LIGHTNING + "os.environ['GLOO_SOCKET_IFNAME'] = 'lo'")
    launch = "train({}, accelerator='cpu', devices=2, strategy='ddp_notebook')"

    healthy = kernel.quiet("%%guarded_train\n" + launch.format(None))
    lost = kernel.run("%%guarded_train\n" + launch.format("lose"))

    assert healthy.result == kernel.ok(launch.format(None)).result
    assert [rank["name"] for rank in healthy.report["ranks"]] == ["Rank 0", "Rank 1"]
    assert (lost.status, lost.finding["code"]) == ("error", "batch-lost")


def test_accelerates_notebook_launcher(prepared):
    kernel = prepared("accelerate", FRAMEWORKS["accelerate"] + "from accelerate import notebook_launcher")
    kernel.ok("""
        import socket
        with socket.create_server(("127.0.0.1", 0)) as probe: port = str(probe.getsockname()[1])
        os.environ.update(GLOO_SOCKET_IFNAME="lo", ACCELERATE_USE_CPU="true")
    """)

    cell = kernel.quiet("%%guarded_train\nnotebook_launcher(train, num_processes=2, use_port=port)")

    assert [rank["name"] for rank in cell.report["ranks"]] == ["Rank 0", "Rank 1"]


@pytest.mark.timeout(400)
def test_compiling_is_no_hang(prepared):
    kernel = prepared("torch", "os.environ['TORCHINDUCTOR_CACHE_DIR'] = os.path.abspath('cache')")

    cell = kernel.start(
        "%%guarded_train --timeout 5\nfit(torch.compile(net()), DataLoader(Points(), 8, num_workers=2))"
    )

    assert (cell.wait(limit=350).status, cell.alarms) == ("ok", set())


def test_tqdm_looks_as_it_did(prepared):
    kernel = prepared("tqdm", "from tqdm import tqdm")
    loop = (
        "for _ in tqdm(DataLoader(Points(), 8, num_workers=2), bar_format='{n}/{total}', mininterval=0, "
        "miniters=1): pass"
    )

    assert kernel.quiet(f"%%guarded_train\n{loop}").stderr == kernel.ok(loop).stderr != ""
