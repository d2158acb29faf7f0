"""A report as the HTML card."""

from __future__ import annotations

import json
from pathlib import Path

import jinja2

from nbguard.model.report import Report
from nbguard.views import curve, highlight, layout, markdown, offers, status
from nbguard.views.text import printable

# They are read now, since a card is needed most when no more files can be opened.
_SOURCES = {path.name: path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("*.j2")}
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.DictLoader(_SOURCES),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_ENVIRONMENT.globals.update(
    curve=curve,
    layout=layout,
    markdown=markdown.render,
    offers=offers,
    status=status,
    tokens=highlight.tokens,
)
_template = _ENVIRONMENT.get_template


def render(report: Report) -> str:
    return _template("card.html.j2").render(report=report)


def brief(report: Report) -> str:
    """Return the first alarm in a few lines, for the end of an output whose card is far above."""
    return _template("brief.html.j2").render(report=report)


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
