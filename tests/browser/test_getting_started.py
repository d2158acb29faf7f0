"""The getting-started page, followed in JupyterLab."""

import pytest

from tools.gallery import walkthrough

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.linux]


def test_from_the_hang_to_its_fix(browser, server):
    steps = []
    with browser.new_page(viewport={"width": 1250, "height": 1500}) as page:
        page.set_default_timeout(60_000)
        try:
            walkthrough.follow(server, page, lambda tab, cell, step: steps.append(step))
        finally:
            server.end_kernels()

    assert steps == ["hang", "card", "fixed"]
