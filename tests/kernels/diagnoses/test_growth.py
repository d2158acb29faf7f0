"""The memory warning names what grows, and comes in time. The limit is a cgroup's, in a temporary folder."""

import re

import pytest

from tests.cgroups import Cgroup

pytestmark = [pytest.mark.linux, pytest.mark.slow]

FIT = """
    class Accuracy:
        def __init__(self): self.reset()
        def reset(self): self.preds = []
        def update(self, scores): self.preds.append(scores)
    def fit():
        model, total, kept, cache, accuracy = nn.Linear(1, 1), 0, [], {{}}, Accuracy()
        began = time.monotonic()
        for step, _ in enumerate(DataLoader(range(5000))):
            scores = torch.ones(100_000, 1)
            loss = model(scores).mean()
            {line}
            open("usage", "w").write(str(350 * 2**20 + step * 400_000))
            __import__("shutil").move("usage", {usage!r})
            time.sleep(0.02)
            if cache and step > 60 and time.monotonic() - began > 8: break
"""


@pytest.mark.parametrize(
    ("line", "name", "advice"),
    [
        ("kept.append(scores)", "kept", "Keep less in kept"),
        ("total += loss", "total", "# now: total += loss.item()"),
        ("accuracy.update(scores)", "accuracy", "accuracy.reset()"),
        ("cache[step] = scores", "", ""),
    ],
)
def test_what_grows(kernel, tmp_path, line, name, advice):
    group = Cgroup(tmp_path / "system", 2, limit=2**30)
    group.usage.write_text(str(350 * 2**20))
    kernel.ok(f"%config NbGuard.system_root = {str(group.root)!r}")
    kernel.ok("__import__('nbguard.patterns.trends').patterns.trends._TIME_TO_ACT_S = 999")  # on any machine
    kernel.ok(FIT.format(line=line, usage=str(group.usage)))

    cell = kernel.start("%%guarded_train\nfit()").wait(lambda cell: cell.alarms)
    text, alarms = cell.text, cell.alarms
    if alarms:
        kernel.manager.interrupt_kernel()
    cell.wait()

    assert (
        "in about" not in text or int(re.search(r"about ([\d,]+) batches", text)[1].replace(",", "")) > 1100
    )
    assert alarms == ({"out-of-memory"} if name else set())
    if name:
        assert f"because {name} keeps growing" in text
        assert f": {line}" in text
        assert advice in text
        assert " of 1 GiB" in text.splitlines()[0]
