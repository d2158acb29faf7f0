"""Take a picture of each card, as the output of a cell in JupyterLab."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from nbguard.model.report import Report
from nbguard.views.bundle import bundle
from tests.lab import Tab
from tools.gallery import reports
from tools.gallery.lab import THEMES, server_and_page

_MODEL = "jupyterapp.shell.currentWidget.content.widgets[1].model"
_SESSION = "jupyterapp.shell.currentWidget.node.dataset.nbguardSession"
_ADD = "data => %s.outputs.add({output_type: 'display_data', data, metadata: {}})"


def show(tab: Tab, report: Report, trusted: bool = True) -> None:
    """Make the report's card the only output of the tab's second cell."""
    card = tab.output(1).locator(".nbguard")
    tab.page.evaluate(f"{_MODEL}.outputs.clear()")
    card.wait_for(state="detached")
    tab.page.evaluate(f"trusted => {_MODEL}.trusted = trusted", trusted)
    if report.state != "died":  # the buttons that need the kernel show only on its own cards
        report = replace(report, kernel=tab.page.evaluate(_SESSION))
    tab.page.evaluate(_ADD % _MODEL, bundle(report))
    card.wait_for()


def pictures(folder: Path) -> list[tuple[str, Path, Path]]:
    """Return a caption, a light picture and a dark picture for each card."""
    cards = reports.healthy() | reports.of_findings()
    paths: dict[str, list[Path]] = {}
    with server_and_page() as (server, page):
        page.route("**/nbguard/card*", lambda route: route.abort())  # the server knows none of these runs
        tab = Tab(server, page, "", first="pass")

        def photograph(name: str, theme: str) -> None:
            path = folder / f"card-{name}-{theme}.png"
            tab.output(1).locator(".nbguard").screenshot(path=path)
            paths.setdefault(name, []).append(path)

        for theme, full_name in THEMES.items():
            tab.set_theme(full_name)
            for name, report in cards.items():
                show(tab, report)
                photograph(name, theme)
            for name in ("training", "bad-sample"):
                show(tab, cards[name], trusted=False)
                photograph(f"{name}-untrusted", theme)
                show(tab, cards[name])
                tab.output(1).locator(".nbguard").evaluate("card => card.style.width = '400px'")
                photograph(f"{name}-narrow", theme)
    return [(name, light, dark) for name, (light, dark) in paths.items()]
