"""Write the gallery's page into build/gallery. With --docs, also renew the pictures in docs/images."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

import jinja2

from tools.gallery import cards, sidebar, walkthrough

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "gallery"
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>nbguard's gallery</title>
<style>
body { font-family: sans-serif; margin: 24px }
.pair { display: grid; grid-template-columns: 1fr 1fr }
.pair div { padding: 12px }
.pair div + div { background: #111 }
img { max-width: 100% }
</style>
{% for heading, pictures in sections.items() %}
<h1>{{ heading }}</h1>
{% for caption, light, dark in pictures %}
<h2>{{ caption }}</h2>
<div class="pair">
<div><img src="{{ light.name }}" alt="{{ caption }}, light"></div>
<div><img src="{{ dark.name }}" alt="{{ caption }}, dark"></div>
</div>
{% endfor %}
{% endfor %}
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python dev.py gallery", description=__doc__)
    parser.add_argument("--docs", action="store_true")
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    sections = {
        "Real cells": walkthrough.pictures(FOLDER),
        "Cards, from made-up evidence": cards.pictures(FOLDER),
        "The sidebar, from made-up answers": sidebar.pictures(FOLDER),
    }
    page = FOLDER / "index.html"
    page.write_text(jinja2.Template(_PAGE, autoescape=True).render(sections=sections), encoding="utf-8")
    if arguments.docs:
        for picture in (ROOT / "docs" / "images").glob("*.png"):
            shutil.copyfile(FOLDER / picture.name, picture)
    print(page.as_uri())


if __name__ == "__main__":
    main()
