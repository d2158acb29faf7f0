"""Ten tiny trainings, each with the structure of a well-known tutorial or library, on synthetic data.

Each calls `tick()` once for each backward(). `result` holds the arguments of a call of `summary`.
"""

from dataclasses import dataclass

PRELUDE = """
    import collections, copy, itertools, math, random, time
    import numpy as np
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset
    from bookkeeping import summary, tick

    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)

    def pictures(count, channels=1):
        labels = torch.randint(3, (count,))
        return TensorDataset(torch.randn(count, channels, 8, 8) + 0.3 * labels.view(-1, 1, 1, 1), labels)
"""


@dataclass(frozen=True)
class Loop:
    setup: str
    train: str
    result: str
    libraries: tuple[str, ...] = ()
    must_be_exact: bool = True


CLASSIFIER = Loop(
    setup="""
        trainloader = DataLoader(pictures(48, channels=3), batch_size=4, shuffle=True, num_workers=2)

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv = nn.Conv2d(3, 4, 3)
                self.hidden = nn.Linear(36, 12)
                self.head = nn.Linear(12, 3)

            def forward(self, images):
                features = F.max_pool2d(self.conv(images).relu(), 2).flatten(1)
                return self.head(self.hidden(features).relu())

        net = Net()
        criterion = nn.CrossEntropyLoss()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    """,
    train="""
        for epoch in range(3):
            running_loss = 0.0
            for i, data in enumerate(trainloader, 0):
                images, labels = data
                optimizer.zero_grad()
                loss = criterion(net(images), labels)
                loss.backward()
                optimizer.step()
                tick()
                running_loss += loss.item()
                if i % 5 == 4:
                    print(f"epoch {epoch + 1}, batch {i + 1}: {running_loss / 5:.3f}")
                    running_loss = 0.0
        print("Done")
    """,
    result="net=net, optimizer=optimizer, running_loss=running_loss",
)

TRANSFER_LEARNING = Loop(
    setup="""
        class Flipped(torch.utils.data.Dataset):
            def __init__(self, rows):
                self.rows = rows

            def __len__(self):
                return len(self.rows)

            def __getitem__(self, index):
                image, label = self.rows[index]
                if torch.rand(1) < 0.5:
                    image = image.flip(-1)
                return image, label

        image_sets = {"train": Flipped(pictures(32)), "val": pictures(16)}
        dataloaders = {phase: DataLoader(rows, batch_size=4, shuffle=True) for phase, rows in image_sets.items()}
        sizes = {phase: len(rows) for phase, rows in image_sets.items()}

        def train_model(model, criterion, optimizer, scheduler, num_epochs):
            since = time.time()
            best_weights = copy.deepcopy(model.state_dict())
            best_accuracy = 0.0
            for epoch in range(num_epochs):
                for phase in ["train", "val"]:
                    training = phase == "train"
                    model.train(training)
                    total_loss = 0.0
                    correct = 0
                    for images, labels in dataloaders[phase]:
                        optimizer.zero_grad()
                        with torch.set_grad_enabled(training):
                            logits = model(images)
                            loss = criterion(logits, labels)
                            if training:
                                loss.backward()
                                optimizer.step()
                                tick()
                        total_loss += loss.item() * len(images)
                        correct += (logits.argmax(1) == labels).sum()
                    if training:
                        scheduler.step()
                    accuracy = correct.double() / sizes[phase]
                    print(f"{epoch} {phase}: loss {total_loss / sizes[phase]:.3f}, accuracy {accuracy:.3f}")
                    if not training and accuracy > best_accuracy:
                        best_accuracy = accuracy
                        best_weights = copy.deepcopy(model.state_dict())
            print(f"Best accuracy {best_accuracy:.3f}, after {time.time() - since:.0f} s")
            model.load_state_dict(best_weights)
            return model

        backbone = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        for parameter in backbone.parameters():
            parameter.requires_grad = False
        tuned = nn.Sequential(collections.OrderedDict(backbone=backbone, fc=nn.Linear(24, 3)))
        head_optimizer = torch.optim.SGD(tuned.fc.parameters(), lr=0.03, momentum=0.9)
        decay = torch.optim.lr_scheduler.StepLR(head_optimizer, step_size=2, gamma=0.3)
    """,
    train="""
        tuned = train_model(tuned, nn.CrossEntropyLoss(), head_optimizer, decay, num_epochs=5)
    """,
    result="model=tuned, optimizer=head_optimizer, scheduler=decay",
)

DCGAN = Loop(
    setup="""
        latent = 6
        dataloader = DataLoader(pictures(32), batch_size=8, shuffle=True)

        def initialise(layer):
            if isinstance(layer, (nn.Conv2d, nn.ConvTranspose2d)):
                nn.init.normal_(layer.weight, std=0.02)

        netG = nn.Sequential(nn.ConvTranspose2d(latent, 8, 4), nn.BatchNorm2d(8), nn.ReLU(True), nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Tanh())
        netD = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, True), nn.Conv2d(8, 1, 4), nn.Sigmoid())
        netG.apply(initialise)
        netD.apply(initialise)
        criterion = nn.BCELoss()
        fixed_noise = torch.randn(4, latent, 1, 1)
        optimizerD = torch.optim.Adam(netD.parameters(), lr=0.002, betas=(0.5, 0.999))
        optimizerG = torch.optim.Adam(netG.parameters(), lr=0.002, betas=(0.5, 0.999))
        num_epochs = 4
    """,
    train="""
        img_list = []
        G_losses = []
        D_losses = []
        iters = 0
        for epoch in range(num_epochs):
            for i, data in enumerate(dataloader, 0):
                real = data[0]
                label = torch.ones(len(real))
                netD.zero_grad()
                real_loss = criterion(netD(real).view(-1), label)
                real_loss.backward()
                tick()

                fake = netG(torch.randn(len(real), latent, 1, 1))
                label.fill_(0)
                fake_loss = criterion(netD(fake.detach()).view(-1), label)
                fake_loss.backward()
                tick()
                optimizerD.step()

                netG.zero_grad()
                label.fill_(1)
                generator_loss = criterion(netD(fake).view(-1), label)
                generator_loss.backward()
                tick()
                optimizerG.step()

                G_losses.append(generator_loss.item())
                D_losses.append((real_loss + fake_loss).item())
                is_last = epoch == num_epochs - 1 and i == len(dataloader) - 1
                if iters % 3 == 0 or is_last:
                    with torch.no_grad():
                        img_list.append(netG(fixed_noise).cpu())
                iters += 1
    """,
    result="netG=netG, netD=netD, img_list=img_list, G_losses=G_losses, D_losses=D_losses, iters=iters",
)

DQN = Loop(
    libraries=("gymnasium",),
    setup="""
        import gymnasium as gym

        env = gym.make("CartPole-v1")
        env.reset(seed=0)
        env.action_space.seed(0)
        Transition = collections.namedtuple("Transition", "state action next_state reward")
        BATCH_SIZE = 16
        GAMMA = 0.95
        TAU = 0.05

        class ReplayMemory:
            def __init__(self, capacity):
                self.transitions = collections.deque(maxlen=capacity)

            def __len__(self):
                return len(self.transitions)

            def push(self, *fields):
                self.transitions.append(Transition(*fields))

            def sample(self, count):
                return random.sample(self.transitions, count)

        def q_network():
            return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))

        policy_net = q_network()
        target_net = q_network()
        target_net.load_state_dict(policy_net.state_dict())
        optimizer = torch.optim.AdamW(policy_net.parameters(), lr=0.003, amsgrad=True)
        memory = ReplayMemory(60)
        steps_done = 0
        episode_durations = []

        def select_action(state):
            global steps_done
            epsilon = 0.1 + 0.8 * math.exp(-steps_done / 80)
            steps_done += 1
            if random.random() < epsilon:
                return torch.tensor([[env.action_space.sample()]])
            with torch.no_grad():
                return policy_net(state).argmax(1, keepdim=True)

        def optimize_model():
            if len(memory) < BATCH_SIZE:
                return
            batch = Transition(*zip(*memory.sample(BATCH_SIZE)))
            goes_on = torch.tensor([state is not None for state in batch.next_state])
            future = torch.zeros(BATCH_SIZE)
            with torch.no_grad():
                next_states = torch.cat([state for state in batch.next_state if state is not None])
                future[goes_on] = target_net(next_states).amax(1)
            values = policy_net(torch.cat(batch.state)).gather(1, torch.cat(batch.action)).squeeze(1)
            loss = F.smooth_l1_loss(values, torch.cat(batch.reward) + GAMMA * future)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_value_(policy_net.parameters(), 10)
            optimizer.step()
            tick()
    """,
    train="""
        for episode in range(7):
            observation, info = env.reset()
            state = torch.tensor(observation)[None]
            for t in itertools.count():
                action = select_action(state)
                observation, reward, terminated, truncated, _ = env.step(action.item())
                next_state = None if terminated else torch.tensor(observation)[None]
                memory.push(state, action, next_state, torch.tensor([reward]))
                state = next_state
                optimize_model()

                target_weights = target_net.state_dict()
                policy_weights = policy_net.state_dict()
                for key in policy_weights:
                    target_weights[key] = torch.lerp(target_weights[key], policy_weights[key], TAU)
                target_net.load_state_dict(target_weights)

                if terminated or truncated:
                    episode_durations.append(t + 1)
                    break
    """,
    result="policy=policy_net, target=target_net, memory=memory.transitions, steps=steps_done, durations=episode_durations",
)

NANOGPT = Loop(
    setup="""
        vocabulary = 20
        block_size = 8
        batch_size = 4
        micro_steps = 3
        max_iters = 16
        warmup_iters = 4
        eval_interval = 5
        for split, length in [("train", 900), ("val", 200)]:
            (np.random.randint(3, size=length).cumsum() % vocabulary).astype(np.uint16).tofile(f"{split}.bin")

        def get_batch(split):
            tokens = np.memmap(f"{split}.bin", dtype=np.uint16, mode="r")
            starts = torch.randint(len(tokens) - block_size, (batch_size,)).tolist()
            windows = torch.from_numpy(np.stack([tokens[at : at + block_size + 1] for at in starts]).astype(np.int64))
            return windows[:, :-1], windows[:, 1:]

        class GPT(nn.Module):
            def __init__(self, width=16):
                super().__init__()
                self.tokens = nn.Embedding(vocabulary, width)
                self.positions = nn.Embedding(block_size, width)
                self.block = nn.TransformerEncoderLayer(width, 2, 32, dropout=0.1, batch_first=True, norm_first=True)
                self.head = nn.Linear(width, vocabulary, bias=False)
                self.tokens.weight = self.head.weight
                self.register_buffer("mask", torch.ones(block_size, block_size).triu(1).bool())

            def forward(self, tokens, targets):
                logits = self.head(self.block(self.tokens(tokens) + self.positions.weight, self.mask))
                return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())

        model = GPT()
        matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
        vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
        optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}])
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        iter_num = 0
        best_val_loss = math.inf

        @torch.no_grad()
        def estimate_loss():
            model.eval()
            means = {}
            for split in ["train", "val"]:
                losses = torch.zeros(3)
                for k in range(3):
                    losses[k] = model(*get_batch(split))[1]
                means[split] = losses.mean()
            model.train()
            return means

        def get_lr(iteration):
            if iteration < warmup_iters:
                return 0.01 * (iteration + 1) / warmup_iters
            progress = (iteration - warmup_iters) / (max_iters - warmup_iters)
            return 0.001 + 0.0045 * (1 + math.cos(math.pi * progress))
    """,
    train="""
        X, Y = get_batch("train")
        t0 = time.time()
        while True:
            lr = get_lr(iter_num)
            for param_group in optimizer.param_groups:
                param_group["lr"] = lr

            if iter_num % eval_interval == 0:
                losses = estimate_loss()
                if losses["val"] < best_val_loss:
                    best_val_loss = losses["val"]
                    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": iter_num}
                    torch.save(checkpoint, "ckpt.pt")

            for micro_step in range(micro_steps):
                logits, loss = model(X, Y)
                loss = loss / micro_steps
                X, Y = get_batch("train")
                scaler.scale(loss).backward()
                tick()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)

            t1 = time.time()
            dt = t1 - t0
            t0 = t1
            print(f"{iter_num}: loss {loss.item() * micro_steps:.3f} in {dt * 1000:.1f} ms")
            iter_num += 1
            if iter_num > max_iters:
                break
    """,
    result="model=model, optimizer=optimizer, best=best_val_loss, iter_num=iter_num, saved=torch.load('ckpt.pt')",
)

OPTUNA = Loop(
    libraries=("optuna",),
    setup="""
        import optuna

        train_loader = DataLoader(pictures(24), batch_size=6, shuffle=True)
        valid_loader = DataLoader(pictures(12), batch_size=6)

        def define_model(trial):
            width = trial.suggest_int("width", 4, 16)
            dropout = trial.suggest_float("dropout", 0.1, 0.4)
            return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 3))

        def objective(trial):
            model = define_model(trial)
            kind = trial.suggest_categorical("optimizer", ["Adam", "SGD"])
            optimizer = getattr(torch.optim, kind)(model.parameters(), lr=trial.suggest_float("lr", 1e-3, 1e-1, log=True))
            for epoch in range(3):
                model.train()
                for images, labels in train_loader:
                    optimizer.zero_grad()
                    F.cross_entropy(model(images), labels).backward()
                    optimizer.step()
                    tick()

                model.eval()
                score = 0.0
                with torch.no_grad():
                    for images, labels in valid_loader:
                        score += F.cross_entropy(model(images), labels).item()
                trial.report(score, epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned()
            return score
    """,
    train="""
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=3)
        study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
        study.optimize(objective, n_trials=6)
    """,
    result="""
        values=[trial.value for trial in study.trials],
        states=[trial.state.name for trial in study.trials],
        settings=[trial.params for trial in study.trials],
        reports=[trial.intermediate_values for trial in study.trials],
    """,
)

ACCELERATE = Loop(
    libraries=("accelerate",),
    setup="""
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, 3))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=16)
        loader = DataLoader(pictures(44), batch_size=4, shuffle=True)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    """,
    train="""
        updates = 0
        for epoch in range(4):
            model.train()
            for images, labels in loader:
                with accelerator.accumulate(model):
                    loss = F.cross_entropy(model(images), labels)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                        updates += 1
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                tick()
            accelerator.print(f"epoch {epoch}: {loss.item():.3f}")
    """,
    result="model=model, optimizer=optimizer, rate=scheduler.get_last_lr(), updates=updates",
)

SENTENCES = """
        import transformers

        def sentences(count):
            rows = []
            for _ in range(count):
                tokens = torch.randint(1, 30, (8,))
                rows.append({"input_ids": tokens, "labels": tokens[0] % 2})
            return rows

        config = transformers.BertConfig(vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, max_position_embeddings=8)
        model = transformers.BertForSequenceClassification(config)
"""

PEFT = Loop(
    libraries=("transformers", "peft"),
    setup=SENTENCES
    + """
        from peft import LoraConfig, get_peft_model
        from tqdm import tqdm

        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=4, lora_dropout=0.1))
        train_loader = DataLoader(sentences(40), batch_size=4, shuffle=True)
        eval_loader = DataLoader(sentences(8), batch_size=4)
        num_epochs = 4
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 4, num_epochs * len(train_loader))
    """,
    train="""
        eval_losses = []
        for epoch in range(num_epochs):
            model.train()
            total_loss = 0
            for step, batch in enumerate(tqdm(train_loader)):
                outputs = model(**batch)
                loss = outputs.loss
                total_loss += loss.detach().float()
                loss.backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                tick()

            model.eval()
            eval_loss = 0
            for step, batch in enumerate(tqdm(eval_loader)):
                with torch.no_grad():
                    outputs = model(**batch)
                eval_loss += outputs.loss.item()
            eval_losses.append(eval_loss / len(eval_loader))
    """,
    result="model=model, optimizer=optimizer, total_loss=total_loss, eval_losses=eval_losses",
)

LIGHTNING = Loop(
    libraries=("lightning",),
    must_be_exact=False,
    setup="""
        import lightning as L

        class AutoEncoder(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.encoder = nn.Sequential(nn.Linear(64, 12), nn.ReLU(), nn.Linear(12, 3))
                self.decoder = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 64))

            def training_step(self, batch, batch_index):
                pixels = batch[0].flatten(1)
                loss = F.mse_loss(self.decoder(self.encoder(pixels)), pixels)
                self.log("train_loss", loss)
                return loss

            def on_after_backward(self):
                tick()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), lr=0.01)

        model = AutoEncoder()
        train_loader = DataLoader(pictures(40), batch_size=4, shuffle=True)
    """,
    train="""
        trainer = L.Trainer(max_epochs=4)
        trainer.fit(model, train_loader)
    """,
    result="model=model, steps=trainer.global_step",
)

TRAINER = Loop(
    libraries=("transformers", "accelerate"),
    must_be_exact=False,
    setup=SENTENCES
    + """
        class Ticks(transformers.TrainerCallback):
            def on_optimizer_step(self, args, state, control, **others):
                tick()

        train_rows = sentences(96)
    """,
    train="""
        arguments = transformers.TrainingArguments("output")
        trainer = transformers.Trainer(model, arguments, train_dataset=train_rows, callbacks=[Ticks()])
        trainer.train()
    """,
    result="model=model, steps=trainer.state.global_step",
)

LOOPS = {
    "classifier": CLASSIFIER,
    "transfer-learning": TRANSFER_LEARNING,
    "dcgan": DCGAN,
    "dqn": DQN,
    "nanogpt": NANOGPT,
    "optuna": OPTUNA,
    "accelerate": ACCELERATE,
    "peft": PEFT,
    "lightning": LIGHTNING,
    "trainer": TRAINER,
}
