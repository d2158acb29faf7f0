"""Under `auto`, a cell looks as it does without nbguard, apart from the card."""

import re

import pytest
from playwright.sync_api import expect

from tests.kernel import MIME

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow]

SETUP = """
import io, ipywidgets, tqdm, tqdm.auto
import matplotlib.pyplot as plt
from IPython.display import clear_output, display
loader = DataLoader(Rows(size=12), num_workers=1)
def fit(batches, pause=0.06):
    for batch in batches:
        time.sleep(pause)
"""
COMMON = [
    "fit(tqdm.tqdm(loader))",
    "for epoch in 'ab':\n    fit(tqdm.tqdm(loader, desc=epoch), 0.03)\n    print('loss', epoch)",
    "for epoch in tqdm.trange(3):\n    fit(loader, 0.03)",
    "for step, batch in tqdm.tqdm(enumerate(loader), total=12):\n    time.sleep(0.06)",
    "fit(tqdm.auto.tqdm(loader))",
    "for batch in loader:\n    print(f'\\rstep {int(batch)}', end='', flush=True), time.sleep(0.06)",
    "plt.plot([1, 2]), plt.show(), clear_output(wait=True)\nfit(loader)",
    "for n in range(2):\n    fit(loader, 0.04)\n    clear_output(wait=True), plt.plot([1, n]), plt.show()",
    "box = ipywidgets.Output()\ndisplay(box)\nwith box:\n    print('inside'), fit(loader)\nprint('outside')",
    "%%time\nfit(loader)\n'the result'",
    "%%capture\nprint('unseen'), fit(loader)",
    "for _ in range(4):\n    os.write(2, b'the same again\\n')\nfit(loader)",
]
FRAMEWORKS = [
    """
    import lightning as L, logging
    logging.disable(logging.WARNING), warnings.simplefilter("ignore")
    class Task(L.LightningModule):
        def __init__(self): super().__init__(); self.net = nn.Linear(1, 1)
        def training_step(self, batch, _): return time.sleep(0.06) or self.net(batch.float()).sum()
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)
    def lightning(*bars):
        trainer = L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, callbacks=list(bars))
        trainer.fit(Task(), loader)
    lightning()
    """,
    "lightning(L.pytorch.callbacks.TQDMProgressBar())",
    """
    from transformers import Trainer, TrainingArguments
    class Model(nn.Module):
        def __init__(self): super().__init__(); self.net = nn.Linear(1, 1)
        def forward(self, x): return time.sleep(0.06) or {"loss": self.net(x).sum()}
    rows = [{"x": torch.ones(1)}] * 96
    arguments = TrainingArguments("out", num_train_epochs=2, use_cpu=True, save_strategy="no")
    Trainer(Model(), arguments, train_dataset=rows).train();
    """,
    "import datasets\ndatasets.Dataset.from_dict({'a': range(12)}).map(lambda row: time.sleep(0.06) or row);",
]
# What each output shows, with a picture as its tag.
SEEN = """area => [...area.querySelectorAll(':scope > .jp-OutputArea-child')]
    .filter(output => !output.querySelector('.nbguard'))
    .map(output => output.querySelector('.jp-OutputArea-output'))
    .map(output => output.querySelector('img') ? '<img>' : output.innerText)
"""


def lines_of(output):
    """Times differ from one run to the next, and the card may part two lines of one stream."""
    lines = "\n".join(output.evaluate(SEEN)).splitlines()
    timeless = (re.sub(r"\[\d\d:.*|[\d.:]+ ?([mμµn]?s\b|it/s)|\d+:\d\d:\d\d", "", line) for line in lines)
    return [" ".join(line.split()) for line in timeless if line.strip()]


def run_each(tab, indices):
    seen = []
    for index in indices:
        output = tab.finish(index)
        tab.page.wait_for_timeout(300)  # for widgets to be drawn
        seen.append(lines_of(output))
    return seen


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "cells", [COMMON, pytest.param(FRAMEWORKS, marks=pytest.mark.frameworks)], ids=["common", "frameworks"]
)
def test_the_same_outputs_with_auto_and_without(open_tab, cells):
    tab = open_tab(SETUP, "%nbguard auto", *cells)
    indices = range(3, 3 + len(cells))
    tab.finish(1)

    without = run_each(tab, indices)
    tab.finish(2)

    assert run_each(tab, indices) == without
    saved = tab.save().cells[3:]
    assert not [output for cell in saved for output in cell.outputs if output.output_type == "error"]
    cards = [[o.data[MIME]["state"] for o in cell.outputs if MIME in o.get("data", {})] for cell in saved]
    assert all(states in ([], ["finished"]) for states in cards)
    assert cards[0] == ["finished"]
    assert not any(states for states, source in zip(cards, cells, strict=True) if "%%capture" in source)


@pytest.mark.long
def test_a_stuck_loop_inside_an_output_widget_has_its_warning_and_stop(open_tab):
    tab = open_tab(
        "%nbguard auto",
        """
        import ipywidgets
        display(box := ipywidgets.Output())
        with box:
            for batch in DataLoader(Rows(lambda: queue.Queue().get()), num_workers=1):
                pass
        """,
    )
    tab.finish(1)
    output = tab.run(2)

    expect(output).to_contain_text("Worker 0 is stuck on sample 21")
    output.get_by_role("button", name="Stop the cell").click()

    expect(output).to_contain_text("the cell was interrupted at")
    expect(output).not_to_contain_text("went on")
    expect(output.locator(".nbguard")).to_have_count(1)
