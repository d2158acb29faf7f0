import re

import pytest
from playwright.sync_api import expect

from tests.lab import Server
from tests.nvml import GIB, StandIn

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow]


@pytest.fixture
def nvml(tmp_path):
    stand_in = StandIn(tmp_path)
    stand_in.server = Server(tmp_path, env=stand_in.env)
    yield stand_in
    stand_in.server.close()


def test_the_panel_follows_the_driver_and_memory_can_be_freed(open_tab, nvml):
    nvml.script(others=2 * GIB)
    tab = open_tab(
        """
        %%guarded_train
        def train(activations):
            while not os.path.exists("over"): time.sleep(0.1)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        train(torch.empty(2**24))
        """,
        server=nvml.server,
    )
    output, sidebar = tab.run(1), tab.open_sidebar()
    panel = sidebar.get_by_role("region", name="GPU")

    for words in ("GPU 1: Stand-in 16GB", "87%", "6.0 GiB of 16.0 GiB", "Others2.0 GiB", "180 of 250 W"):
        expect(panel).to_contain_text(words)
    expect(panel.get_by_role("img", name=re.compile("GPU busy over"))).to_be_visible()
    nvml.script(heat=96, throttle=0x40)
    expect(sidebar).to_contain_text("is being slowed down by heat")

    (nvml.server.folder / "notebooks/over").touch()
    output.get_by_role("button", name="Free GPU memory").first.click()
    expect(output).to_contain_text("Freed 64 MiB")
