"""The getting-started page, followed in JupyterLab. NBGUARD_PICTURES=docs/images writes its pictures."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.linux]
PAGE = Path(__file__).parents[2] / "docs/getting-started.md"
SHORTEN_PATHS = r"""cell => {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        texts.currentNode.data = texts.currentNode.data.replace(/\/\S*(?=\/multiprocessing\/)/g, '…');
    }
}"""


def test_from_the_hang_to_its_fix(open_tab, tmp_path):
    dataset, loop, load, guarded = re.findall(r"```python\n(.*?)\n```", PAGE.read_text("utf-8"), re.DOTALL)
    tab = open_tab(loop, load, guarded, first=dataset)
    tab.page.set_viewport_size({"width": 1250, "height": 1500})

    def photograph(index, name):
        cell = tab.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')
        cell.evaluate(SHORTEN_PATHS)
        cell.screenshot(path=Path(os.getenv("NBGUARD_PICTURES", tmp_path), f"start-{name}.png"))

    expect(tab.run(1)).to_contain_text("0 1 2 3 4")
    photograph(1, "hang")
    tab.command("notebook:interrupt-kernel")
    expect(tab.output(1)).to_contain_text("KeyboardInterrupt")

    tab.finish(2)
    expect(tab.finish(3)).to_contain_text("Worker 1 could not send batch 5")
    expect(tab.output(3)).to_contain_text("['note']")
    expect(tab.output(3).get_by_role("button", name="Rerun with num_workers=0").first).to_be_visible()
    photograph(3, "card")

    tab.edit(0, re.sub("note = .*", 'note = ""', dataset))
    tab.finish(0)
    expect(tab.finish(3)).to_contain_text("14 15")
    expect(tab.output(3)).to_contain_text("finished")
    photograph(3, "fixed")
