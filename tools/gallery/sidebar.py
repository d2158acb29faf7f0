"""Draw each state of the real sidebar, in a real JupyterLab whose answers from nbguard are made up."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from playwright.sync_api import Locator, Route, expect

from nbguard.server import details
from nbguard.server.accounts import Account
from tests.lab import Tab
from tools.gallery.lab import THEMES, server_and_page
from tools.gallery.sidebar_states import State, states

_WAIT_MS = 60_000
_KERNEL_ID = "jupyterapp.shell.currentWidget.sessionContext.session.kernel.id"
_STACKS = "Kernel (pid 4100):\n  Cell In[5], line 3: for x, y in train_loader:"


class StagedSidebar:
    """The sidebar of an open notebook, which can be put into any state."""

    def __init__(self, tab: Tab) -> None:
        self._page = tab.page
        self._kernel_id = self._page.evaluate(_KERNEL_ID)
        self._state = State("", "", None)
        self._answers = True
        self._page.route(re.compile("/nbguard/(kernels|card)"), self._answer)
        self.sidebar: Locator = tab.open_sidebar()

    def show(self, state: State) -> None:
        for close in self.sidebar.get_by_role("button", name="Close this result").all():
            close.click()
        self._state = state
        self._answers = True
        self.sidebar.evaluate("(node, width) => node.style.maxWidth = `${width}px`", state.width)
        # A click on the status bar asks the server at once.
        self._page.evaluate("document.querySelector('.nbg-status')?.click()")
        expect(self.sidebar.get_by_role("alert")).to_have_count(0, timeout=_WAIT_MS)
        if state.inspection:
            expect(self.sidebar.get_by_role("status")).to_contain_text("Not guarded", timeout=_WAIT_MS)
            self.sidebar.get_by_role("button", name="Why is this stuck?").click()
        expect(self.sidebar).to_contain_text(state.words, timeout=_WAIT_MS)
        if not state.answers:
            self._answers = False
            expect(self.sidebar.get_by_role("status")).to_contain_text("No answer", timeout=_WAIT_MS)
        self._page.mouse.move(0, 0)

    def widen(self) -> None:
        """Drag the sidebar's edge, until it is wide enough for every state."""
        box = self.sidebar.bounding_box()
        assert box
        self._page.mouse.move(box["x"] - 1, 400)
        self._page.mouse.down()
        self._page.mouse.move(box["x"] - 150, 400)
        self._page.mouse.up()

    def photograph(self, path: Path) -> None:
        box = self.sidebar.bounding_box()
        assert box
        end = self.sidebar.evaluate("node => node.lastElementChild.getBoundingClientRect().bottom")
        box["height"] = end - box["y"] + 12
        self._page.screenshot(path=path, clip=box, style=".Toastify { display: none }")

    def _answer(self, route: Route) -> None:
        if self._answers:
            route.fulfill(json=self._body(route.request.url.partition("?")[0].rpartition("/")[2]))
        else:
            route.abort()

    def _body(self, route_name: str) -> dict[str, Any]:
        state = self._state
        if route_name == "card":
            return Account(None, cell_id="deleted", source="fit()").to_json()
        if state.status is None:
            return {"kernels": []}
        status = replace(state.status, kernel_id=self._kernel_id)
        if state.death:
            status = replace(status, death=state.death.run)
        if route_name == "kernels":
            return {"kernels": [each.to_json() for each in (status, *state.others)]}
        if route_name == "inspect" and state.inspection:
            is_idle = not state.inspection.findings
            return {"idle": is_idle, "report": state.inspection.to_json(), "stacks": _STACKS, "markdown": ""}
        return details.to_json(status, state.output, state.death)


def pictures(folder: Path) -> list[tuple[str, Path, Path]]:
    """Write the pictures into `folder`. Return each state's caption, light picture and dark picture."""
    folder.mkdir(parents=True, exist_ok=True)
    with server_and_page(width=1100, scale=2) as (server, page):
        page.set_default_timeout(_WAIT_MS)
        tab = Tab(server, page, first="pass", name="train.ipynb")
        staged = StagedSidebar(tab)
        staged.widen()
        for theme, name in THEMES.items():
            tab.set_theme(name)
            for state in states():
                staged.show(state)
                staged.photograph(_path(folder, state, theme))
    return [
        (state.caption, _path(folder, state, "light"), _path(folder, state, "dark")) for state in states()
    ]


def _path(folder: Path, state: State, theme: str) -> Path:
    name = re.sub(r"\W+", "-", state.caption.lower())
    return folder / f"sidebar-{name}-{theme}.png"
