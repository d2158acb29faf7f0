import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbguard.model.report import Finding, Fix, LoaderStatus, Report, WorkerStatus
from nbguard.views import html, markdown, text
from nbguard.views.redact import redact


def saying(words):
    finding = Finding("batch-lost", "error", words, (words,), (Fix(words, words),), words)
    return Report(
        (finding,), loaders=(LoaderStatus(1, words, words), LoaderStatus(2, "", "")), notices=(words,)
    )


def tags(page):
    return re.findall(r"<[^>]*>", page)


@given(
    st.lists(st.sampled_from(["<img src=x>", "</div>", '"', "&", "{{ 1 }}"]) | st.text(), min_size=1).map(
        "".join
    )
)
def test_the_users_text_adds_no_tag(words):
    assert tags(html.render(saying("a" + words))) == tags(html.render(saying("a")))


def test_markdown_keeps_markup_as_text():
    page = markdown.render(saying("```\n<b>[x](y)"))

    assert page.startswith(r"### \`\`\` \<b\>\[x\](y)")
    assert "````text\n```\n<b>[x](y)\n````" in page


def test_plain_text_loses_terminal_codes():
    said = text.render(saying("before\x1b[2Jafter\x1b]0;x\x07"))

    assert "beforeafter" in said
    assert "\x1b" not in said


def test_a_healthy_run_is_one_line():
    workers = (WorkerStatus(0, 1, "busy"), WorkerStatus(1, 2, "idle"))
    report = Report(elapsed=75, loaders=(LoaderStatus(1, "a", "A", 2, 30, 782, 18.9, 0.04, "fork", workers),))

    assert text.render(report) == (
        "nbguard: running · 1 min 15 s · epoch 2 · batch 30 of 782 · 18.9 batches/s · "
        "4% waiting for data · workers: ● 1 loading, ○ 1 ready"
    )


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ("/home/me/data/a.png", "~/data/a.png"),
        (r"C:\Users\Some One\data", r"~\data"),
        (r"'C:\\Users\\me\\data'", r"'~\\data'"),
        ("http://localhost:8888/?token=0123456789abcdef", "http://localhost:8888/?token=[removed]"),
        ("https://me:pw@example.org/x", "https://[removed]@example.org/x"),
        ("login('hf_" + "a" * 30 + "')", "login('[removed]')"),
        ("api_key = 'sesame'", "api_key = '[removed]'"),
        ("!hf login --token abc123 --quiet", "!hf login --token [removed] --quiet"),
        ("['tool', '--api-key', 'a b']", "['tool', '--api-key', '[removed]']"),
        ("train.py --max-tokens 512 --tokenizer bert", "train.py --max-tokens 512 --tokenizer bert"),
        ("token = batch[0]", "token = batch[0]"),
        ('wandb.login(key="a1b2c3")', 'wandb.login(key="[removed]")'),
        ("login('a1b2c3')", "login('[removed]')"),
        ("sorted(rows, key=len)", "sorted(rows, key=len)"),
        ("KeyError for key: 'label'", "KeyError for key: 'label'"),
    ],
)
def test_redaction(private, public):
    assert redact(private, {}) == public


def test_a_home_folder_before_a_full_stop():
    text = "No room in /data/ana. But /data/ana.old has some."

    assert redact(text, {"HOME": "/data/ana"}) == "No room in ~. But /data/ana.old has some."
