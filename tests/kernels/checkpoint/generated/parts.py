"""The pieces that programs are made of.

`$name` is a variable whose home the generator chooses: a global, a local, an attribute, an item and so on.
A step can read `x`, `y` and, after the forward pass, `loss`. An epoch's end can read `epoch` and `running`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    needs: str = ""  # "module" for an nn.Module as the model, or "optimizer"
    define: str = ""  # goes to a cell or to the user's module, so it reads no variable of the notebook
    setup: str = ""  # always goes to a cell
    create: str = ""  # binds the $names
    before: str = ""  # in each step, before the forward pass
    after: str = ""  # in each step, after the update
    epoch_end: str = ""
    result: str = ""  # an expression
    code: str = ""  # a model's forward pass, an optimizer's call or a loader's iterable


IMPORTS = """
    import collections, copy, dataclasses, functools, itertools, math, random, types
    import numpy as np
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, Dataset, TensorDataset
    from tqdm import tqdm
"""

DATA = """
    inputs = torch.randn(24, 4)
    targets = inputs.sum(1, keepdim=True).tanh()
    dataset = TensorDataset(inputs, targets)
    validation = DataLoader(TensorDataset(inputs[:8] * 0.9, targets[:8]), 4)
"""

MODULES = {
    "two layers": Part(
        create="$model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))",
    ),
    "batch norm and dropout": Part(
        create="$model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))",
    ),
    "frozen layer": Part(
        create="$model = nn.Sequential(nn.Linear(4, 6).requires_grad_(False), nn.Dropout(0.1), nn.Linear(6, 1))",
    ),
    "tied weights": Part(
        create="""
            $model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1))
            $model[2].weight = $model[0].weight
        """,
    ),
    "module with state outside its state_dict": Part(
        define="""
            class WarmNet(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.layer = nn.Linear(4, 1)
                    self.calls = 0
                    self.register_buffer("centre", torch.zeros(4), persistent=False)
                def forward(self, x):
                    if self.training:
                        self.calls += 1
                        self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
                    return self.layer(x - self.centre) * self.calls / (self.calls + 3)
        """,
        create="$model = WarmNet()",
    ),
}

PLAIN_WEIGHTS = Part(
    create="""
        $weight = (torch.randn(4, 1) * 0.3).requires_grad_()
        $bias = torch.zeros(1, requires_grad=True)
    """,
    result="[$weight, $bias]",
    code="(x @ $weight + $bias)",
)

OPTIMIZERS = [
    "torch.optim.SGD(PARAMETERS, lr=0.02)",
    "torch.optim.SGD(PARAMETERS, lr=0.01, momentum=0.8)",
    "torch.optim.Adam(PARAMETERS, lr=0.01)",
    "torch.optim.AdamW(PARAMETERS, lr=0.01, amsgrad=True)",
    "torch.optim.RMSprop(PARAMETERS, lr=0.003)",
]

UPDATE_BY_HAND = """
    with torch.no_grad():
        for parameter in PARAMETERS:
            if parameter.grad is not None:
                parameter -= 0.02 * parameter.grad
                parameter.grad.zero_()
"""

LOADERS = {
    "loader in order": Part(create="$loader = DataLoader(dataset, 4)", code="$loader"),
    "shuffled loader": Part(create="$loader = DataLoader(dataset, 4, shuffle=True)", code="$loader"),
    "loader made in each epoch": Part(code="DataLoader(dataset, 4, shuffle=True)"),
    "loader with its own generator": Part(
        create="$loader = DataLoader(dataset, 4, shuffle=True, generator=torch.Generator().manual_seed(5))",
        code="$loader",
    ),
    "random augmentation": Part(
        define="""
            class Jittered(Dataset):
                def __init__(self, rows):
                    self.rows = rows
                def __len__(self):
                    return len(self.rows)
                def __getitem__(self, index):
                    x, y = self.rows[index]
                    return x + 0.05 * torch.randn(4) + 0.05 * random.random(), y
        """,
        create="$loader = DataLoader(Jittered(dataset), 4, shuffle=True)",
        code="$loader",
    ),
    "sampler that counts its epochs": Part(
        define="""
            class Rotating:
                def __init__(self, size):
                    self.size = size
                    self.passes = 0
                def __len__(self):
                    return self.size
                def __iter__(self):
                    self.passes += 1
                    return iter([(index + 5 * self.passes) % self.size for index in range(self.size)])
        """,
        create="$loader = DataLoader(dataset, 4, sampler=Rotating(24))",
        code="$loader",
    ),
    "sampler that is told the epoch": Part(
        create="""
            $sampler = torch.utils.data.DistributedSampler(dataset, num_replicas=1, rank=0)
            $loader = DataLoader(dataset, 4, sampler=$sampler)
        """,
        epoch_end="$sampler.set_epoch(epoch + 1)",
        code="$loader",
    ),
    "list shuffled in place": Part(
        create="$batches = list(zip(inputs.split(4), targets.split(4)))",
        epoch_end="random.shuffle($batches)",
        code="$batches",
    ),
    "generator function": Part(
        define="""
            def minibatches(inputs, targets):
                for rows in torch.randperm(len(inputs)).split(4):
                    yield inputs[rows], targets[rows]
        """,
        code="minibatches(inputs, targets)",
    ),
}

WORKERS = Part(
    define=LOADERS["random augmentation"].define,
    create="$loader = DataLoader(Jittered(dataset), 4, shuffle=True, num_workers=2, multiprocessing_context='fork')",
    code="$loader",
)

# A program has at most one of these.
SCHEDULES = {
    "StepLR": Part(
        needs="optimizer",
        create="$scheduler = torch.optim.lr_scheduler.StepLR($optimizer, 1, gamma=0.7)",
        epoch_end="$scheduler.step()",
        result="$scheduler.get_last_lr()",
    ),
    "cosine schedule": Part(
        needs="optimizer",
        create="$scheduler = torch.optim.lr_scheduler.CosineAnnealingLR($optimizer, 200)",
        after="$scheduler.step()",
        result="$scheduler.get_last_lr()",
    ),
    "OneCycleLR": Part(
        needs="optimizer",
        create="$scheduler = torch.optim.lr_scheduler.OneCycleLR($optimizer, 0.02, total_steps=300)",
        after="$scheduler.step()",
        result="$scheduler.get_last_lr()",
    ),
    "LambdaLR": Part(
        needs="optimizer",
        create="$scheduler = torch.optim.lr_scheduler.LambdaLR($optimizer, lambda n: (n + 1) / (n + 8))",
        after="$scheduler.step()",
        result="$scheduler.get_last_lr()",
    ),
    "ReduceLROnPlateau": Part(
        needs="optimizer",
        create="$scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau($optimizer, patience=1, threshold=0.5)",
        epoch_end="$scheduler.step(running)",
        result="[$scheduler.best, $scheduler.num_bad_epochs]",
    ),
    "rate set through param_groups": Part(
        needs="optimizer",
        epoch_end="""
            for group in $optimizer.param_groups:
                group["lr"] *= 0.8
        """,
    ),
    "rate set through an alias": Part(
        needs="optimizer",
        create="$first_group = $optimizer.param_groups[0]",
        after="$first_group['lr'] *= 0.98",
        result="$first_group is $optimizer.param_groups[0]",
    ),
}

STATE = {
    "counter": Part(
        create="$seen = 0",
        before="x = x * (1 + 0.001 * $seen)",
        after="$seen += 1",
        result="$seen",
    ),
    "tensor that is bound again": Part(
        create="$smooth = torch.zeros(())",
        after="$smooth = 0.9 * $smooth + 0.1 * loss.detach()",
        result="$smooth",
    ),
    "None at first": Part(
        create="$previous = None",
        before="""
            if $previous is not None:
                x = 0.9 * x + 0.1 * $previous
            $previous = x
        """,
        result="$previous",
    ),
    "text log": Part(
        create="$log = ''",
        epoch_end="$log += f'{epoch}:{running:.6f};'",
        result="$log",
    ),
    "dict of lists": Part(
        create="$curves = {'loss': [], 'epochs': []}",
        after="$curves['loss'].append(loss.item())",
        epoch_end="$curves['epochs'].append({'epoch': epoch, 'total': running})",
        result="$curves",
    ),
    "deque": Part(
        create="$recent = collections.deque(maxlen=5)",
        before="x = x + 0.001 * sum($recent)",
        after="$recent.append(loss.item())",
        result="$recent",
    ),
    "defaultdict": Part(
        create="$by_sign = collections.defaultdict(list)",
        after="$by_sign[tuple((x[0] > 0).tolist())].append(loss.item())",
        result="$by_sign",
    ),
    "Counter and set": Part(
        create="""
            $votes = collections.Counter()
            $visited = set()
        """,
        after="""
            $votes[int(x.argmax())] += 1
            $visited.add(round(x[0, 0].item(), 2))
        """,
        result="[$votes, $visited]",
    ),
    "replay of namedtuples": Part(
        define="Sample = collections.namedtuple('Sample', 'x y')",
        create="$replay = collections.deque(maxlen=7)",
        before="""
            $replay.append(Sample(x, y))
            x = 0.9 * x + 0.1 * random.choice($replay).x
        """,
        result="$replay",
    ),
    "dataclass": Part(
        define="""
            @dataclasses.dataclass
            class Progress:
                steps: int = 0
                losses: list = dataclasses.field(default_factory=list)
        """,
        create="$progress = Progress()",
        after="""
            $progress.steps += 1
            $progress.losses.append(loss.item())
        """,
        result="dataclasses.asdict($progress)",
    ),
    "frozen dataclasses made by the training": Part(
        define="""
            @dataclasses.dataclass(frozen=True)
            class Entry:
                epoch: int
                total: float
        """,
        create="$entries = []",
        epoch_end="$entries.append(Entry(epoch, running))",
        result="[dataclasses.astuple(entry) for entry in $entries]",
    ),
    "slots": Part(
        define="""
            class Meter:
                __slots__ = ("count", "total")
                def __init__(self):
                    self.count = 0
                    self.total = 0.0
                def update(self, value):
                    self.count += 1
                    self.total += value
        """,
        create="$meter = Meter()",
        after="$meter.update(loss.item())",
        result="[$meter.count, $meter.total]",
    ),
    "class attribute": Part(
        define="""
            class Tally:
                total = 0.0
                @classmethod
                def add(cls, value):
                    cls.total += value
        """,
        after="Tally.add(loss.item())",
        result="Tally.total",
    ),
    "closure": Part(
        define="""
            def make_average():
                mean = 0.0
                def average(value):
                    nonlocal mean
                    mean = 0.8 * mean + 0.2 * value
                    return mean
                return average
        """,
        create="$average = make_average()",
        after="$average(loss.item())",
        result="$average(0.0)",
    ),
    "mutable default": Part(
        define="""
            def remember(value, values=[]):
                values.append(value)
                return sum(values)
        """,
        after="remember(loss.item())",
        result="remember(0.0)",
    ),
    "helper that changes a global": Part(
        define="""
            noise_level = 0.2
            def next_noise_level():
                global noise_level
                noise_level *= 0.95
                return noise_level
        """,
        before="x = x + next_noise_level() * torch.randn_like(x)",
        result="next_noise_level()",
    ),
    "helper that fills a global": Part(
        setup="""
            journal = {}
            def note(value):
                journal[len(journal)] = value
        """,
        after="note(loss.item())",
        result="journal",
    ),
    "callable object": Part(
        define="""
            class Normalise:
                def __init__(self):
                    self.mean = torch.zeros(4)
                def __call__(self, x):
                    self.mean.lerp_(x.mean(0), 0.1)
                    return x - self.mean
        """,
        create="$normalise = Normalise()",
        before="x = $normalise(x)",
        result="$normalise.mean",
    ),
    "partial": Part(
        define="""
            def accumulate(totals, value):
                totals[0] += value
                return totals[0]
        """,
        create="$add_loss = functools.partial(accumulate, [0.0])",
        after="$add_loss(loss.item())",
        result="$add_loss(0.0)",
    ),
    "bound method": Part(
        define="""
            class Peak:
                highest = 0.0
                def see(self, value):
                    self.highest = max(0.99 * self.highest, value)
                    return self.highest
        """,
        create="$see = Peak().see",
        after="$see(loss.item())",
        result="$see(0.0)",
    ),
    "list's own append": Part(
        create="""
            $recorded = []
            $record = $recorded.append
        """,
        after="$record(loss.item())",
        result="$recorded",
    ),
    "numpy ring buffer": Part(
        create="""
            $ring = np.zeros((9, 4), dtype=np.float32)
            $cursor = 0
        """,
        before="""
            $ring[$cursor] = x[0].numpy()
            $cursor = ($cursor + 1) % len($ring)
            x = x - 0.1 * torch.from_numpy($ring.mean(0))
        """,
        result="[$ring, $cursor]",
    ),
    "numpy array that grows": Part(
        create="""
            $trace = np.empty(0)
            $spread = np.float64(0)
        """,
        after="""
            $trace = np.append($trace, loss.item())
            $spread = $trace.std()
        """,
        result="[$trace, $spread]",
    ),
    "memory bank": Part(
        create="$bank = torch.zeros(500, 4)",
        after="$bank[random.randrange(500)] = x[0]",
        result="$bank",
    ),
    "torch generator": Part(
        create="$generator = torch.Generator().manual_seed(3)",
        before="x = x + 0.05 * torch.randn(x.shape, generator=$generator)",
        result="$generator.get_state()",
    ),
    "numpy generator": Part(
        create="$rng = np.random.default_rng(3)",
        before="x = x * $rng.uniform(0.9, 1.1)",
        result="$rng.random()",
    ),
    "RandomState": Part(
        create="$random_state = np.random.RandomState(3)",
        before="x = x + 0.05 * $random_state.randn()",
        result="$random_state.randn()",
    ),
    "random.Random": Part(
        create="$coin = random.Random(3)",
        before="x = x + $coin.gauss(0, 0.05)",
        result="$coin.gauss(0, 1)",
    ),
    "global random numbers": Part(before="x = x + 0.05 * np.random.randn() + random.gauss(0, 0.05)"),
    "two names for a list": Part(
        create="""
            $losses = []
            $same_losses = $losses
        """,
        after="$same_losses.append(loss.item())",
        result="[$losses, $losses is $same_losses]",
    ),
    "alias made by the training": Part(
        create="""
            $rows = [[]]
            $open_row = $rows[0]
        """,
        after="$open_row.append(loss.item())",
        epoch_end="""
            $open_row = []
            $rows.append($open_row)
        """,
        result="[$rows, $open_row is $rows[-1]]",
    ),
    "swap": Part(
        create="""
            $front = torch.zeros(4)
            $back = torch.ones(4)
        """,
        after="""
            $front.add_(x[0])
            $front, $back = $back, $front
        """,
        result="[$front, $back]",
    ),
    "tensor view": Part(
        create="""
            $table = torch.zeros(3, 4)
            $column = $table[:, 1]
        """,
        after="$column.add_(loss.detach())",
        result="[$table, $column]",
    ),
    "view taken by the training": Part(
        create="""
            $grid = torch.zeros(3, 4)
            $line = $grid[0]
        """,
        after="$line.add_(x[0])",
        epoch_end="$line = $grid[(epoch + 1) % 3]",
        result="[$grid, $line]",
    ),
    "array and tensor on one memory": Part(
        create="""
            $array = np.zeros(4, dtype=np.float32)
            $over_array = torch.from_numpy($array)
        """,
        after="$over_array.add_(x[0])",
        result="[$array, $over_array]",
    ),
    "EMA copy": Part(
        needs="module",
        create="$ema = copy.deepcopy($model)",
        after="""
            for slow, fast in zip($ema.parameters(), $model.parameters()):
                slow.data.lerp_(fast.data, 0.1)
        """,
        result="$ema",
    ),
    "AveragedModel": Part(
        needs="module",
        create="$averaged = torch.optim.swa_utils.AveragedModel($model)",
        epoch_end="$averaged.update_parameters($model)",
        result="$averaged",
    ),
    "best model by deepcopy": Part(
        needs="module",
        create="""
            $best_model = None
            $best_loss = math.inf
        """,
        epoch_end="""
            if running < 0.7 * $best_loss:
                $best_loss = running
                $best_model = copy.deepcopy($model)
        """,
        result="[$best_model, $best_loss]",
    ),
    "cloned state_dict": Part(
        needs="module",
        create="$snapshots = []",
        epoch_end="$snapshots.append(copy.deepcopy($model.state_dict()))",
        result="$snapshots",
    ),
    "state_dict that is not cloned": Part(
        needs="module",
        create="$kept_state = None",
        epoch_end="""
            if $kept_state is None:
                $kept_state = $model.state_dict()
        """,
        result="$kept_state",
    ),
}

EARLY_STOPPER = Part(
    define="""
        class EarlyStopper:
            def __init__(self, patience):
                self.patience = patience
                self.best = math.inf
                self.waited = 0
            def should_stop(self, value):
                if value < 0.5 * self.best:
                    self.best = value
                    self.waited = 0
                else:
                    self.waited += 1
                return self.waited >= self.patience
    """,
    create="$stopper = EarlyStopper(2)",
    result="vars($stopper)",
)

# No copy can hold these, so a warning is all that is asked for.
CANNOT_BE_KEPT = {
    "generator read with next()": Part(
        define="""
            def drift():
                level = 0.0
                while True:
                    level += 0.01
                    yield level
        """,
        create="$drifting = drift()",
        before="x = x + next($drifting)",
    ),
    "loader read with next()": Part(
        create="$extra = iter(DataLoader(TensorDataset(torch.randn(1200, 4)), 4, shuffle=True))",
        before="x = x + 0.1 * next($extra)[0]",
    ),
}

# A word in capitals on a line of its own stands for a block. Every loop counts in `epoch`.
EPOCH_LOOPS = {
    "for": """
        for epoch in range(epochs):
            EPOCH
    """,
    "tqdm over epochs": """
        for epoch in tqdm(range(epochs)):
            EPOCH
    """,
    "for and else": """
        for epoch in range(epochs):
            EPOCH
        else:
            $history.append("no early stop")
    """,
    "while": """
        epoch = 0
        while epoch < epochs:
            EPOCH
            epoch += 1
    """,
    "while True": """
        epoch = 0
        while True:
            epoch += 1
            EPOCH
            if epoch == epochs:
                break
    """,
}

BATCH_LOOPS = {
    "batches": """
        for x, y in LOADER:
            STEP
    """,
    "enumerate": """
        for index, (x, y) in enumerate(LOADER):
            x = x + 0.01 * index
            STEP
    """,
    "tqdm over batches": """
        for x, y in tqdm(LOADER, leave=False):
            STEP
    """,
    "named progress bar": """
        bar = tqdm(enumerate(LOADER), total=6)
        for index, batch in bar:
            x, y = batch
            STEP
            bar.set_postfix(loss=loss.item())
    """,
    "zip": """
        for (x, y), (other, _) in zip(LOADER, DataLoader(dataset, 4, shuffle=True)):
            x = 0.9 * x + 0.1 * other
            STEP
    """,
    "break after five batches": """
        for index, (x, y) in enumerate(LOADER):
            if index == 5:
                break
            STEP
    """,
    "permutation": """
        order = torch.randperm(24)
        for start in range(0, 24, 4):
            x = inputs[order[start : start + 4]]
            y = targets[order[start : start + 4]]
            STEP
    """,
    "two inner loops": """
        for x, y in LOADER:
            STEP
        for x, y in validation:
            STEP
    """,
    "training, then validation": """
        TRAIN_MODE
        for x, y in LOADER:
            STEP
        EVAL_MODE
        with torch.no_grad():
            for x, y in validation:
                running += (FORWARD - y).abs().mean().item()
    """,
    "phases": """
        for phase in ["train", "val"]:
            if phase == "train":
                TRAIN_MODE
            else:
                EVAL_MODE
            for x, y in (LOADER if phase == "train" else validation):
                if phase == "train":
                    STEP
                else:
                    with torch.no_grad():
                        running += (FORWARD - y).abs().mean().item()
    """,
    "micro-steps": """
        for whole, y in LOADER:
            for micro in range(2):
                x = whole + 0.05 * torch.randn_like(whole)
                BACKWARD
            UPDATE
    """,
}

FLAT_LOOPS = {
    "flat for": """
        running = 0.0
        for step in range(6 * epochs):
            picked = torch.randint(24, (4,))
            x = inputs[picked]
            y = targets[picked]
            STEP
            if step % 6 == 5:
                epoch = step // 6
                EPOCH_END
    """,
    "flat while": """
        running = 0.0
        step = 0
        while step < 6 * epochs:
            picked = np.random.choice(24, 4)
            x = inputs[picked]
            y = targets[picked]
            STEP
            step += 1
            if step % 6 == 0:
                epoch = step // 6
                EPOCH_END
    """,
    "flat count()": """
        running = 0.0
        for step in itertools.count(1):
            x = torch.randn(4, 4)
            y = x.sum(1, keepdim=True).tanh()
            STEP
            if step % 6 == 0:
                epoch = step // 6
                EPOCH_END
            if step == 6 * epochs:
                break
    """,
}
