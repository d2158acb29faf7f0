"""How each state of the sidebar looks. The server's answers are the gallery's."""

import re

import pytest
from playwright.sync_api import expect

from tests.lab import Tab
from tools.gallery.lab import THEMES
from tools.gallery.sidebar import StagedSidebar
from tools.gallery.sidebar_states import states

pytestmark = [pytest.mark.browser, pytest.mark.linux, pytest.mark.slow]

STATES = {state.caption: state for state in states()}
# Each text and its contrast, with every background beneath it blended in.
CONTRASTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
    const luminance = colours => {
        for (const colour of ['white', ...colours]) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map(value => value / 255)
            .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    return [...document.querySelectorAll('#nbguard-sidebar *, .nbg-status, .nbg-status *')]
        .filter(node => [...node.childNodes].some(child => child.nodeType === 3 && child.data.trim()))
        .map(node => {
            const styles = [];
            for (let each = node; each; each = each.parentElement) styles.unshift(getComputedStyle(each));
            if (styles.some(style => style.opacity !== '1')) return [node.textContent, 0];
            const beneath = styles.map(style => style.backgroundColor);
            const ratio = luminance([...beneath, styles.at(-1).color]) / luminance(beneath);
            return [node.textContent, Math.max(ratio, 1 / ratio)];
        });
}"""


@pytest.fixture(scope="module")
def tab(browser, server):
    context = browser.new_context(
        viewport={"width": 1100, "height": 1500}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.set_default_timeout(60_000)
    opened = Tab(server, context.new_page(), first="pass")
    opened.staged = StagedSidebar(opened)
    opened.staged.widen()
    yield opened
    context.close()
    server.end_kernels()


def show(tab, caption):
    tab.staged.show(STATES[caption])
    return tab.staged.sidebar


@pytest.mark.parametrize("theme", THEMES)
def test_every_state_is_legible_and_fits(tab, theme):
    tab.set_theme(THEMES[theme])
    for caption in STATES:
        sidebar = show(tab, caption)

        contrasts = tab.page.evaluate(CONTRASTS)
        assert len(contrasts) >= 2, caption
        assert [(text, ratio) for text, ratio in contrasts if ratio < 4.5] == [], caption
        assert sidebar.evaluate("node => node.scrollWidth <= node.clientWidth"), caption
        assert not re.search(r"`|undefined|NaN|nbguard (died|failed)", sidebar.text_content()), caption


def test_a_finding_has_its_line_and_then_one_fix(tab):
    finding = show(tab, "Stuck").get_by_role("article")

    assert re.search(
        r"stuck on sample.*line 9.*urlopen.*What to do\s+Load that sample.*2 other fixes\s+Evidence\s*$",
        finding.inner_text(),
        re.DOTALL,
    )
    expect(finding.locator("mark code")).to_have_text("data = urlopen(url).read()")
    expect(finding.get_by_text("Give the download a time limit")).to_be_hidden()


def test_the_keyboard_reaches_the_fixes(tab):
    sidebar = show(tab, "Stuck")
    sidebar.get_by_role("button", name="Copy the report").focus()

    for key in ("Tab", "Tab", "Enter", "Tab", "Enter"):
        tab.page.keyboard.press(key)

    assert tab.page.evaluate("navigator.clipboard.readText()") == "train_loader.dataset[2117]"
    expect(sidebar.get_by_text("Give the download a time limit")).to_be_visible()
    assert tab.page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"


@pytest.mark.parametrize("caption", ["Stuck", "Stuck, at the narrowest"])
def test_buttons_line_up(tab, caption):
    buttons = show(tab, caption).locator("header button").all()
    boxes = [button.bounding_box() for button in buttons]

    assert len(boxes) == 5
    assert len({(round(box["width"]), box["height"]) for box in boxes}) == 1
    assert len({box["x"] for box in boxes}) == 2
    assert all(button.evaluate("node => node.scrollWidth <= node.clientWidth") for button in buttons)


def test_a_healthy_run_has_a_bar_and_charts_with_scales(tab):
    sidebar = show(tab, "Training")

    done = sidebar.get_by_role("progressbar").evaluate("bar => bar.position")
    assert done == pytest.approx((3 + 614 / 1400) / 12)
    expect(sidebar.locator(".nbg-values span")).to_have_text(["0.9", "0.4", "10/s", "0", "4 GiB", "0"])
    expect(sidebar.locator(".nbg-times").first.locator("span")).to_have_text(["10 min 35 s", "12 min 34 s"])
    expect(sidebar).not_to_contain_text("GPU")
    expect(show(tab, "A GPU that is lost")).to_contain_text("The NVIDIA driver has not answered")
