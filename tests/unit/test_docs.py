import re
from pathlib import Path

from tools import findings_page

ROOT = Path(__file__).parents[2]


def test_the_findings_page_is_up_to_date():
    assert findings_page.PAGE.read_text("utf-8") == findings_page.render(), "run: python dev.py docs"


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))
    ]

    assert [link for page, link in links if not (page.parent / link).exists()] == []
