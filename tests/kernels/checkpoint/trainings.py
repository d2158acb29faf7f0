"""Trainings in the shapes that people write them, for the tests of checkpoints. `fault()` runs in each step."""

BUILD = """
import random
from tqdm import tqdm
class Noisy(Dataset):
    def __len__(self): return 96
    def __getitem__(self, i): return torch.full((6,), i / 96) + torch.randn(6) + np.random.rand() + random.random(), i % 3
def build(seed=0, workers=0, width=16):
    global model, optimizer, scheduler, loaders
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    loaders = {"train": DataLoader(Noisy(), 8, shuffle=True, num_workers=workers, generator=torch.Generator().manual_seed(seed)), "val": DataLoader(Noisy(), 48)}
    model = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    plan()
# The test's own counts are in the environment, since a resume would restore a variable.
def plan(at=0, act="1 / 0"):
    os.environ.update(STEPS="0", ACT_AT=str(at), ACT=act)
def steps():
    return int(os.environ["STEPS"])
def context():
    keeper = nbguard.run.current.guard and nbguard.run.current.guard.scene.tap.after_backward
    return keeper and keeper.__self__.context
def fault():
    if os.getenv("WAITS") and context():  # so that the last copy is always of the step before
        context().writer.wait()
    os.environ["STEPS"] = str(steps() + 1)
    if steps() == int(os.environ["ACT_AT"]):
        run_text(os.environ["ACT"], globals_of(fault))
run_text, globals_of = exec, __import__("operator").attrgetter("__globals__")
loss_of = nn.functional.cross_entropy
def evaluate(model):
    model.eval()
    with torch.no_grad():
        return np.mean([loss_of(model(x), y).item() for x, y in loaders["val"]])
def train_one_epoch(model, loader, optimizer):
    model.train()
    total = 0.0
    for x, y in tqdm(loader, disable=True):
        fault()
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)
def fit(model, epochs):
    own, log = torch.optim.SGD(model.parameters(), 0.01, 0.9), {"train": [], "val": []}
    for epoch in range(epochs):
        log["train"].append(train_one_epoch(model, loaders["train"], own))
        log["val"].append(evaluate(model))
    return log
class Coach:
    def __init__(self):
        self.seen, self.net = 0, model
    def run(self):
        while self.seen < 3:
            train_one_epoch(self.net, loaders["train"], optimizer)
            self.seen += 1
        return self.seen
def outcome():
    import hashlib
    return hashlib.md5(repr(([each.tolist() for each in model.state_dict().values()], history)).encode()).hexdigest()
"""

SHAPES = {
    "flat": """
epochs, history, best = 3, [], float("inf")
for epoch in range(epochs):
    model.train()
    total = torch.zeros(())
    for step, ((x, y), weight) in enumerate(zip(tqdm(loaders["train"], disable=True), torch.rand(12))):
        fault()
        loss = loss_of(model(x), y) * weight
        loss.backward()
        total += loss.detach()
        if step % 3 == 2:
            optimizer.step(), optimizer.zero_grad()
    scheduler.step()
    best = min(best, evaluate(model))
    history.append((total.item(), best))
""",
    "an epoch function": """
history = []
for epoch in range(3):
    history.append((train_one_epoch(model, loaders["train"], optimizer), evaluate(model)))
    scheduler.step()
""",
    "fit": "\nhistory = fit(model, 3)\n",
    "two fits": "\nfirst = fit(model, 1)\nhistory = first, fit(model, 2)\n",
    "a method's while": "\ncoach = Coach()\nhistory = coach.run()\n",
    "no loader": """
data, history = torch.arange(576.0).view(96, 6) / 500, []
for epoch in range(3):
    order = torch.randperm(96)
    for rows in order.split(8):
        fault()
        optimizer.zero_grad(), (loss := model(data[rows]).square().mean()).backward(), optimizer.step()
        history += [loss.item()]
""",
}
