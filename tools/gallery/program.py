"""The made-up notebook that the gallery's failures happen in."""

from __future__ import annotations

from dataclasses import replace

from nbguard.model.code import Frame, Frames, Thread
from nbguard.model.evidence import Evidence, Loader, Training, Worker
from nbguard.model.process import Process
from nbguard.model.progress import Count, Progress
from nbguard.probes.cell_text import StoredCells
from nbguard.probes.sources import Sources
from nbguard.record.flight import Cell

DATASET = """class Photos(Dataset):
    def __getitem__(self, index):
        path, label = self.files[index % len(self.files)]
        with self.lock:
            image = Image.open(path).resize((224, 224))
        pixels = decoder.decode(image, mode="fast")  # native code
        return to_tensor(pixels).to(device), label"""
LOOP = """%%guarded_train
for epoch in range(40):
    for images, labels in loader:
        scores = model(images.view(32, -1))
        loss = criterion(scores, labels)
        loss.backward()
        optimizer.step()
        all_labels.append(labels)
        print("loss", loss.item())
    torch.save(model.state_dict(), f"epoch-{epoch}.pt")"""
SET_UP = """%%guarded_train
!unzip photos.zip
weights = urlopen(WEIGHTS_URL).read()
fused = cpp_extension.load("fused", ["fused.cpp"])
for image, label in photos:
    total += image.mean()
batch = results.get()
!python train.py"""
SCRIPT = """loader = DataLoader(Photos(), batch_size=32, num_workers=4)
for images, labels in loader:
    loss = criterion(model(images), labels)
    dist.all_reduce(loss)"""

_FILES = {
    "Cell In[3]": DATASET,
    "Cell In[5]": LOOP,
    "Cell In[6]": SET_UP,
    "train.py": SCRIPT,
}
_SOURCES = Sources(StoredCells(Cell(name, name, source) for name, source in _FILES.items()))
GIB = 2**30


def line_with(words: str, file: str = "Cell In[5]", function: str = "<module>") -> Frames:
    """Return a stack of one frame, at the first line of the file that has these words."""
    lines = _FILES[file].split("\n")
    number = next(number for number, line in enumerate(lines, 1) if words in line)
    return (_SOURCES.frame(Frame(file, number, function)),)


def in_the_dataset(words: str) -> Frames:
    return line_with(words, "Cell In[3]", "__getitem__")


def blocked_at(frames: Frames, pid: int = 4100) -> Process:
    """Return a process that has waited for a lock for 14 s."""
    thread = Thread("MainThread", frames, "subject", wchan="futex_wait", timed=False, private=True)
    return Process(pid, still_for=14, threads=(thread,))


WORKERS = tuple(
    Worker(number, Process(4201 + number, cpu_percent=80, rss=GIB // 4), "loading" if number else "idle", 420)
    for number in range(4)
)
LOADER = Loader(
    key=1,
    dataset="Photos",
    name="loader",
    data="photos",
    settings=("batch_size=32", "shuffle=True", "num_workers=4"),
    num_workers=4,
    start_method="fork",
    site=line_with("in loader")[0],
    epoch=3,
    batch=120,
    total=782,
    delivered=1684,
    rate=3.9,
    wait_share=0.04,
    active_for=430,
    workers=WORKERS,
)
PROGRESS = Progress(
    counts=(Count("epoch", 3, 40), Count("step", 120, 782)),
    steps=1684,
    loss=0.41,
    curve=(2.3, 1.9, 1.52, 1.31, 1.04, 0.97, 0.8, 0.77, 0.63, 0.66, 0.55, 0.5, 0.52, 0.45, 0.43, 0.42),
)
RUN = Evidence(
    cell=LOOP, elapsed=432, kernel=Process(4100), loaders=(LOADER,), training=Training(PROGRESS), cores=8
)
OTHER_CELL = Evidence(cell=SET_UP, elapsed=14, kernel=Process(4100))


def with_loader(loader: Loader) -> Evidence:
    return replace(RUN, loaders=(loader,))


def with_worker(worker: Worker) -> Loader:
    """Return the loader with this worker in place of the one that has its number."""
    return replace(LOADER, workers=tuple(worker if each.id == worker.id else each for each in WORKERS))
