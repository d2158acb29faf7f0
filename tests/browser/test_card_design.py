"""Every card of the gallery, measured in JupyterLab."""

import pytest

from tools.gallery import cards, reports

pytestmark = [pytest.mark.browser, pytest.mark.slow]

LAPTOP_HEIGHT = 600  # what a screen of 768 pixels leaves to a notebook
# The worst WCAG contrast of any text, from its colour, its opacity and each background behind it.
WORST_CONTRAST = """card => {
    const canvas = new OffscreenCanvas(1, 1).getContext('2d', {willReadFrequently: true});
    const paint = (colour, opacity = 1) => {
        canvas.globalAlpha = opacity;
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(part => part / 255)
            .map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    let worst = [21, ''];
    const texts = document.createTreeWalker(card, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const {data, parentElement} = texts.currentNode;
        if (!/[\\w]/.test(data) || !parentElement.checkVisibility()) continue;
        const styles = [];
        for (let each = parentElement; each; each = each.parentElement) styles.push(getComputedStyle(each));
        const behind = styles.toReversed().map(style => paint(style.backgroundColor)).at(-1);
        const ink = paint(styles[0].color, styles.reduce((all, style) => all * style.opacity, 1));
        const contrast = Math.max(ink / behind, behind / ink);
        if (contrast < worst[0]) worst = [contrast, data];
    }
    return worst;
}"""


def test_cards_are_legible_and_fit_the_screen(open_tab):
    tab = open_tab("", first="pass")
    tab.page.route("**/nbguard/card*", lambda route: route.abort())  # the server knows none of these runs
    card = tab.output(1).locator(".nbguard")
    everything = reports.healthy() | reports.of_findings()

    for name, report in everything.items():
        cards.show(tab, report)
        assert card.bounding_box()["height"] <= LAPTOP_HEIGHT, name
        assert card.evaluate("card => (card.style.width = '400px', card.scrollWidth)") <= 400, name

    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        tab.set_theme(theme)
        for name in ("training", "bad-sample", "worker-crashed", "worker-stuck", "slow-loader"):
            for trusted in (True, False):
                cards.show(tab, everything[name], trusted)
                contrast, words = card.evaluate(WORST_CONTRAST)
                assert contrast >= 4.5, (theme, name, trusted, words)
