"""A report as the HTML card."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import jinja2

from nbguard.model.report import Report
from nbguard.views import markdown, offers, status
from nbguard.views.text import printable


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        auto_reload=False,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(offers=offers, markdown=markdown.render)
    return environment.get_template(name)


def render(report: Report) -> str:
    return _template("card.html.j2").render(report=report, status=status)


def brief(report: Report) -> str:
    """Return the first alarm in a few lines, for the end of an output whose card is far above."""
    return _template("brief.html.j2").render(report=report, status=status)


def headline(panel: offers.Offers) -> str:
    """Return the panel's finding and its recommended fix, in two lines."""
    return _template("headline.html.j2").render(panel=panel)


def hint() -> str:
    """Return the words on how to use a fix where no button can insert it."""
    return _template("hint.html.j2").render()


def insert_button(label: str, source: str) -> str:
    """Return a button that makes JupyterLab insert a cell.

    The kernel itself can insert one only in its reply to a running cell.
    """
    commands = {
        "commands": ["notebook:insert-cell-below", "notebook:replace-selection"],
        "args": {"text": source},
    }
    return _template("insert.html.j2").render(label=label, commands=json.dumps(commands))


def copyable(text: str) -> str:
    """Return the text as HTML, with a Copy button that needs no kernel."""
    return _template("copy.html.j2").render(text=text)
