import re
from pathlib import Path

from nbguard.rules import CODES

ROOT = Path(__file__).parents[2]


def test_every_code_has_an_entry():
    assert sorted(re.findall(r"^### (.*)", (ROOT / "docs/findings.md").read_text("utf-8"), re.M)) == sorted(
        CODES
    )


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))
    ]

    assert [link for page, link in links if not (page.parent / link).exists()] == []
