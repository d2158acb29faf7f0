"""In JupyterLab, a bar stays in one piece under `auto`, and an alarm is seen below a long log."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow]

SETUP = """
import tqdm
from nbguard.run import current
def step():
    '''Under a guard, it lasts until there is a status to show.'''
    list(DataLoader(Rows()))
    while current.guard and not current.guard.report.trains:
        time.sleep(0.05)
def bar(count, **options):
    return tqdm.trange(count, bar_format="{n}/{total}", mininterval=0, **options)
"""
BARS = [
    "for _ in bar(2): step()",
    "for _ in bar(2):\n    for _ in bar(2, leave=False): step()",
    "for _ in bar(2):\n    for _ in bar(2): step()",
    "for _ in bar(2): step(), tqdm.tqdm.write('a line')",
    "for _ in bar(2): pass",
]
HANG = """
%%guarded_train
print("a line\\n" * 100, end="", flush=True)
for batch in tqdm.tqdm(DataLoader(Rows(lambda: queue.Queue().get()), num_workers=1)): pass
"""
# The text of each output that takes any room, apart from the card.
SEEN = """area => [...area.querySelectorAll(':scope > .jp-OutputArea-child')]
    .filter(output => output.offsetHeight && !output.querySelector('.nbguard'))
    .map(output => output.innerText)
"""


def test_bars_and_the_reminder(open_tab):
    tab = open_tab(SETUP, "%nbguard auto", HANG, *BARS)
    indices = range(4, 4 + len(BARS))
    tab.finish(1)
    without = [tab.finish(index).evaluate(SEEN) for index in indices]
    tab.finish(2)

    assert [tab.finish(index).evaluate(SEEN) for index in indices] == without
    for index in indices[:-1]:
        expect(tab.output(index).locator(".jp-OutputArea-child").first).to_contain_text("finished")

    output = tab.run(3)
    last = output.locator(".jp-OutputArea-child").last
    expect(output.locator(".nbguard-brief")).to_contain_text("Worker 0 is stuck")
    expect(last).to_contain_text("/64")
    assert output.inner_text().count("/64 [") == 1
    tab.command("notebook:interrupt-kernel")
    expect(output.locator(".nbguard-brief")).to_have_count(0)
