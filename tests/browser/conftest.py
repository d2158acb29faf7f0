import os

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.lab import CHROMIUM_FLAGS, Server, Tab, find_chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    if not find_chromium():
        (pytest.fail if os.getenv("CI") else pytest.skip)("no Chromium on PATH or in NBGUARD_CHROMIUM")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        yield launched
        launched.close()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("server"))
    yield started
    started.close()


@pytest.fixture
def open_tab(browser, server):
    context = browser.new_context(
        viewport={"width": 1400, "height": 1600}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.set_default_timeout(60_000)
    yield lambda *cells, **options: Tab(options.pop("server", server), context.new_page(), *cells, **options)
    context.close()
    server.end_kernels()
