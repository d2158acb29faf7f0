"""Follow the getting-started page with a real kernel, and take a picture of each step."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Locator, Page, expect

from tests.lab import Server, Tab
from tools.gallery.lab import THEMES, server_and_page

_PAGE = Path(__file__).parents[2] / "docs" / "getting-started.md"
_SHORTEN_PATHS = r"""cell => {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        texts.currentNode.data = texts.currentNode.data.replace(/\/\S*(?=\/multiprocessing\/)/g, '…');
    }
}"""
_PATIENCE_MS = 60_000


def follow(server: Server, page: Page, look: Callable[[Tab, Locator, str], object]) -> None:
    """Do what the page says, and check what it promises. `look` is given each step's cell and name."""
    dataset, loop, load, guarded = re.findall(r"```python\n(.*?)\n```", _PAGE.read_text("utf-8"), re.DOTALL)
    tab = Tab(server, page, loop, load, guarded, first=dataset)

    def shows(index: int, words: str) -> Locator:
        expect(tab.output(index)).to_contain_text(words, timeout=_PATIENCE_MS)
        cell = page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')
        cell.evaluate(_SHORTEN_PATHS)
        return cell

    tab.run(1)
    look(tab, shows(1, "0 1 2 3 4"), "hang")
    tab.command("notebook:interrupt-kernel")
    shows(1, "KeyboardInterrupt")

    tab.finish(2)
    tab.finish(3)
    shows(3, "Worker 1 could not send batch 5")
    shows(3, "Rerun with num_workers=0")
    look(tab, shows(3, "['note']"), "card")

    tab.edit(0, re.sub("note = .*", 'note = ""', dataset))
    tab.finish(0)
    tab.finish(3)
    shows(3, "14 15")
    look(tab, shows(3, "finished"), "fixed")


def pictures(folder: Path) -> list[tuple[str, Path, Path]]:
    """Return a caption, a light picture and a dark picture for each step."""
    taken = []

    def photograph(tab: Tab, cell: Locator, step: str) -> None:
        paths = []
        for theme, full_name in THEMES.items():
            tab.set_theme(full_name)
            paths.append(folder / f"start-{step}-{theme}.png")
            cell.screenshot(path=paths[-1])
        light, dark = paths
        taken.append((f"Getting started: {step}", light, dark))

    with server_and_page() as (server, page):
        follow(server, page, photograph)
    return taken
