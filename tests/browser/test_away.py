"""What a user learns who has left the page: while it is hidden, and after it was closed."""

import json

import pytest
from playwright.sync_api import expect

from tests.kernel import eventually
from tests.lab import Tab

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow]

LOAD = """%load_ext nbguard
import ctypes, os, threading, time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
"""
# A headless browser is never hidden, and has nowhere to show a notification.
STAND_INS = """
window.told = [];
window.asked = 0;
window.Notification = class {
    static permission = 'default';
    static async requestPermission() { asked++; this.permission = 'granted'; }
    constructor(title, {body}) { told.push(`${title}. ${body}`); }
    close() {}
};
window.setHidden = hidden => {
    Object.defineProperty(document, 'hidden', {value: hidden, configurable: true});
    document.dispatchEvent(new Event('visibilitychange'));
};
"""


def test_a_hidden_page_tells_of_an_end_a_hang_and_a_death(browser, server):
    setting = "lab/api/settings/nbguard:plugin"
    server.request(setting, {"raw": json.dumps({"notifyAfterSeconds": 3})}, method="PUT")
    cells = (
        "time.sleep(3.2)",
        "time.sleep(3.2)\nraise KeyError('private')",
        "%%guarded_train\nlock = threading.Lock()\nlock.acquire(), lock.acquire()",
        "%%guarded_train\ntime.sleep(3.5)\nctypes.string_at(0)",
    )
    with browser.new_page() as page:
        page.set_default_timeout(60_000)
        page.add_init_script(STAND_INS)
        try:
            tab = Tab(server, page, *cells, first=LOAD)
            sidebar = tab.open_sidebar()
            tab.finish(1)  # in view, so it is no news
            assert page.evaluate("[asked, told]") == [0, []]
            sidebar.get_by_role("button", name="Notify me when I am away").click()
            expect(sidebar).not_to_contain_text("Notify me")
            page.evaluate("setHidden(true)")

            tab.finish(1)
            eventually(lambda: page.title().startswith("✓ "))
            tab.run(3)
            eventually(lambda: page.title().startswith("▲ "), 90)
            tab.command("notebook:interrupt-kernel")
            expect(tab.output(3)).to_contain_text("KeyboardInterrupt")
            tab.finish(2)
            tab.run(4)
            eventually(lambda: "SIGSEGV" in page.evaluate("told.join()"), 90)

            finished, stuck, failed, *deaths = page.evaluate("told")
            assert finished.startswith(f"{tab.name}: The cell finished after")
            assert "needs attention. The cell has been blocked" in stuck
            assert "The cell failed" in failed
            assert failed.endswith(". KeyError")
            assert all("The kernel died" in death for death in deaths)
            assert page.title().startswith("✕ ")
            page.evaluate("setHidden(false)")
            assert page.title()[0] not in "✕▲✓"
        finally:
            server.request(setting, {"raw": "{}"}, method="PUT")
            server.end_kernels()


@pytest.mark.parametrize("is_saved", [True, False])
def test_after_a_closed_page_the_card_has_the_last_lines_and_the_end(open_tab, server, is_saved):
    go = f"go-{is_saved}"
    cell = f"""
        %%guarded_train
        print("epoch 1 <b>")
        time.sleep(1), wait_for("{go}")
        print("epoch 2 <i>\\nbest: 0.93", end="")
        raise KeyError("late")
    """
    tab = open_tab(cell, first=LOAD)
    output = tab.run(1)
    expect(output).to_contain_text("epoch 1")
    if is_saved:
        tab.save()

    tab.page.goto("about:blank")
    (server.folder / "notebooks" / go).touch()
    eventually(lambda: server.request("nbguard/kernels")[1]["kernels"][0]["report"]["state"] == "failed")
    tab.open()

    card = output.locator(".nbguard")
    expect(card).to_contain_text("the cell failed at")
    expect(card).to_contain_text("KeyError: 'late'")
    missed = "epoch 2 <i>\nbest: 0.93" if is_saved else "epoch 1 <b>\nepoch 2 <i>\nbest: 0.93"
    assert card.locator("pre").inner_text() == missed
