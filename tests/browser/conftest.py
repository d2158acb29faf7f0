import pytest

from tests.lab import Server, Tab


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
