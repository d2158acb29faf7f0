"""Workers are killed, stopped and hung at seeded random moments, and the loop must not notice.

NBGUARD_CHAOS_FAULTS=500 gives the long form.
"""

import os

import pytest

from tests.kernel import eventually

FAULTS = int(os.getenv("NBGUARD_CHAOS_FAULTS", "25"))
SHARES = {"fork": 0.6, "forkserver": 0.28, "spawn": 0.12}
pytestmark = [pytest.mark.linux, pytest.mark.slow, pytest.mark.timeout(120 + 8 * FAULTS), pytest.mark.sampled]

CHAOS = """
import gc, glob, psutil, random
multiprocessing.set_forkserver_preload(["torch"])

class Data(Dataset):
    def __len__(self): return 240
    def __getitem__(self, i):
        time.sleep(0.002)
        if os.path.exists(f"hang-{os.getpid()}"):
            os.read(os.pipe()[0], 1)
        return i, torch.full((64,), i), np.full(9000, i)  # through shared memory, and through the pipe

def collate(rows):
    ids, tensors, arrays = zip(*rows)
    return list(ids), torch.stack(tensors), np.stack(arrays)

def make(method, workers):
    options = dict(multiprocessing_context=method, persistent_workers=method != "fork") if workers else {}
    sampler = RandomSampler(Data(), generator=torch.Generator().manual_seed(0))
    return DataLoader(Data(), 4, sampler=sampler, num_workers=workers, collate_fn=collate, **options)

def strike(victim, how):
    global landed
    try:
        if how == "hang": open(f"hang-{victim.pid}", "w").close()
        else: os.kill(victim.pid, how)
        landed += 1
    except ProcessLookupError:
        pass

def run(loader, faults, seed):
    global landed
    dice, epochs, landed, victim, timer = random.Random(seed), [], 0, None, None
    while landed < faults or len(epochs) < 2:
        epochs.append([])
        for step, (ids, tensors, arrays) in enumerate(loader):
            assert tensors[:, -1].tolist() == arrays[:, -1].tolist() == ids
            epochs[-1] += ids
            workers = multiprocessing.active_children()
            calm = victim not in workers and not (timer and timer.is_alive())
            if calm and workers and step < 45 and landed < faults and dice.random() < 0.3:
                victim = dice.choice(sorted(workers, key=lambda worker: worker.name))
                how = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP, "hang"])
                timer = threading.Timer(dice.uniform(0, 0.02), strike, (victim, how))
                timer.start()
    return epochs

def leftovers():
    gc.collect()
    me = psutil.Process()
    mine = {f"torch_{pid}" for pid in PIDS}
    files = [path for path in glob.glob("/dev/shm/torch_*") if path[9:].rsplit("_", 2)[0] in mine]
    return me.num_fds(), len(me.children(recursive=True)), len(files)

PIDS, start = [], multiprocessing.process.BaseProcess.start
multiprocessing.process.BaseProcess.start = lambda self: (start(self), PIDS.append(self.pid))[0]
"""


@pytest.mark.parametrize("method", SHARES)
def test_no_sample_is_lost_repeated_or_reordered(start_kernel, method):
    kernel, faults = start_kernel(), round(FAULTS * SHARES[method])
    kernel.ok(CHAOS)
    kernel.quiet(f"%%guarded_train\nrun(make({method!r}, 2), 0, 0);")  # starts the helpers that stay
    before = kernel.ok("time.sleep(0.5); leftovers()").result

    cell = kernel.start(
        f"%%guarded_train --recover --timeout 1\nepochs = run(make({method!r}, 2), {faults}, 1)"
    )

    assert cell.wait(limit=100 + 8 * FAULTS).status == "ok", cell.text
    assert (cell.alarms, cell.report["notices"]) == (set(), [])
    # At any one moment, the watchdog may have a file of /proc open.
    eventually(lambda: kernel.ok(f"all(a <= b for a, b in zip(leftovers(), {before}))").result == "True")
    print(method, kernel.ok("landed, len(epochs)").result, [finding["title"] for finding in cell.findings])
    kernel.ok(f"""
        assert landed >= {faults}
        undisturbed = make(None, 0)
        assert epochs == [[i for ids, _, _ in undisturbed for i in ids] for _ in epochs]
    """)
