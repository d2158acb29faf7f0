"""A real JupyterLab in Chromium, to take pictures of."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from tests.lab import CHROMIUM_FLAGS, Server, find_chromium

THEMES = {"light": "JupyterLab Light", "dark": "JupyterLab Dark"}


@contextlib.contextmanager
def server_and_page(width: int = 1250, scale: int = 1) -> Iterator[tuple[Server, Page]]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        server = stack.enter_context(contextlib.closing(Server(Path(folder))))
        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        stack.callback(browser.close)
        page = browser.new_page(viewport={"width": width, "height": 1500}, device_scale_factor=scale)
        page.set_default_timeout(60_000)
        yield server, page
