"""What a card says, and in which order."""

import html as escaping
import math
import re
import time
from dataclasses import replace

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbguard.diagnoses.core.diagnosis import catalogue, manual_entry
from nbguard.loops.curve import Curve
from nbguard.model.code import Excerpt
from nbguard.model.progress import Count, Progress
from nbguard.model.report import Finding, Fix, Report, WorkerStatus
from nbguard.views import html, text
from nbguard.views.bundle import bundle
from nbguard.views.highlight import tokens
from tools.gallery import reports
from tools.lint_style import backticks_in

CARDS = reports.of_findings()


def words_of(page):
    return escaping.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", "", page, flags=re.DOTALL))


@pytest.mark.parametrize("code", catalogue())
def test_the_gallery_has_each_finding_and_its_card_is_whole(code):
    finding = CARDS[code].findings[0]
    shown = words_of(html.render(CARDS[code]))

    assert finding.code == code
    assert finding.title in shown
    assert finding.fixes[0].summary in shown
    assert "`" not in shown + manual_entry(code)
    if finding.alarm:
        assert all(fix.summary in shown for fix in finding.fixes)
    if finding.excerpt and code != "gpu-out-of-memory":  # the line that it shows is one that it names
        assert finding.excerpt.place in "\n".join(finding.evidence)
    assert Report.from_json(CARDS[code].to_json()) == CARDS[code]


@pytest.mark.parametrize("code", ["index-out-of-range", "device-assert", "cuda-fault"])
def test_no_line_is_shown_for_an_error_that_a_gpu_reports_late(code):
    assert CARDS[code].findings[0].excerpt is None


@pytest.mark.parametrize("view", [text.render, lambda report: words_of(html.render(report))])
def test_a_finding_has_its_headline_then_the_line_then_one_fix_and_then_the_rest(view):
    shown = view(CARDS["bad-sample"])
    expected = [
        "Sample 613 could not be loaded",
        "image = Image.open(path)",
        "Fix: Repair or replace that file",
        "24 of 24 other samples load well",
        "Find every such sample at once",
    ]

    assert sorted(expected, key=shown.index) == expected
    assert shown.count("Fix:") == 1


def test_a_restart_that_is_needed_is_not_among_the_alternatives():
    shown = text.render(CARDS["index-out-of-range"])

    assert shown.index("And: Restart the kernel") < shown.index("What else you can do")


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs"])) | st.sampled_from(['"<b>', "# </div>", "{{1}}"])
)
def test_the_users_line_stays_text_when_it_is_highlighted(line):
    line = f"x = {line};"
    excerpt = Excerpt("Cell In[1], line 1", 1, 1, (line,))
    page = html.render(Report((Finding("bad-sample", "error", "t", (), (Fix("f"),), excerpt=excerpt),)))

    assert "".join(piece for _, piece in tokens(line)) == line
    assert line in words_of(page)


@pytest.fixture
def zone(monkeypatch):
    def use(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield use
    monkeypatch.undo()
    time.tzset()


@pytest.mark.linux
@pytest.mark.parametrize(
    ("state", "name", "words"),
    [
        ("failed", "UTC", "the cell failed at 15:06 UTC"),
        ("stopped", "CET-1", "the cell was stopped at 16:06 CET"),
        ("finished", "<+0545>-5:45", "the cell finished at 20:51 UTC+0545"),
        ("died", "JST-9", "the kernel died at 00:06 JST on 16 Jun"),
    ],
)
def test_it_says_what_happened_to_the_cell_or_the_kernel_and_when(zone, state, name, words):
    zone(name)

    assert text.render(Report(state=state, ended_at=1_750_000_000)) == f"nbguard: {words}"


@pytest.mark.parametrize(
    ("counts", "evaluation", "share"),
    [
        ((Count("epoch", 3, 4), Count("step", 5, 10)), None, 0.625),
        ((Count("epoch", 3, 4), Count("step", 5)), None, 0.5),
        ((Count("epoch", 3, 4),), Count("batch", 1, 2), 0.5),
        ((Count("step", 10, 10),), None, 1),
        ((Count("epoch", 3), Count("step", 5, 10)), None, None),
        ((), None, None),
    ],
)
def test_the_bar_shows_the_whole_run_or_is_left_out(counts, evaluation, share):
    progress = Progress(counts, evaluation=evaluation)

    assert progress.share_done == share
    assert ("progressbar" in html.render(Report(progress=progress))) == (share is not None)


def test_the_curve_keeps_the_whole_night_in_a_few_points():
    curve = Curve()
    for second in range(40_000):
        curve.add(second, math.nan if second % 1000 == 7 else 2 - second / 40_000)

    assert 16 <= len(curve.points) <= 32
    assert list(curve.points) == sorted(curve.points, reverse=True)
    assert curve.points[0] > 1.95
    assert curve.points[-1] < 1.05


@pytest.mark.parametrize("state", ["running", "finished"])
@pytest.mark.parametrize("workers", [4, 16, 64])
def test_a_healthy_card_stays_under_8_kb_in_the_saved_notebook(state, workers):
    report = reports.healthy()["with-checkpoints"]
    health = "busy" if state == "running" else "ended"
    crew = tuple(WorkerStatus(n, 10**6 + n, health, 87.5, 2**30, 10**6, 10**7) for n in range(workers))
    loaders = tuple(replace(report.loaders[0], key=key, workers=crew) for key in range(2))
    progress = replace(report.progress, steps=10**8, curve=tuple(1.234e-05 * n for n in range(32)))
    report = replace(
        report, state=state, elapsed=10**6, loaders=loaders, progress=progress, gpus=report.gpus * 8
    )
    output = nbformat.v4.new_output("display_data", bundle(report))
    saved = nbformat.writes(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])]))

    assert len(saved.encode()) < 8000


def test_lint_finds_backticks_in_a_message_but_not_in_a_manual():
    source = '"""A `docstring`."""\nDiagnosis(manual="Use `del`.")\nFix(f"Run `kill {pid}`")'

    assert [line for line, _ in backticks_in(source)] == [3]
