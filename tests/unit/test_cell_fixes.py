import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbguard.diagnoses.core import cell_fixes, wording
from nbguard.model.cell_change import CellChange
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix, Report
from nbguard.notebook import flags
from nbguard.views import html
from nbguard.views.offers import offers_for
from tests.cell_changes import CASES

OTHER_FLAGS = st.lists(
    st.sampled_from(
        [
            "--timeout 77",
            "--timeout=5",
            "--workers 4",
            "--workers=2",
            "\N{EM DASH}workers 3",
            "--checkpoint",
            "--resume",
            "--resume-from run-1",
            "--checkpoint-every 3",
            r'--checkpoint-dir "C:\My --workers #1\new"',
            "--checkpoint-dir='a b'",
            "--observe",
        ]
    )
)


@settings(derandomize=True)
@given(
    OTHER_FLAGS,
    st.sampled_from(["", "  # it's --workers 9"]),
    st.sampled_from(
        ["--workers 0", "--timeout 9", "--recover", "--no-observe", "--resume", "--resume-from b"]
    ),
)
def test_a_fix_sets_its_flags_and_keeps_all_that_can_go_with_them(others, comment, added):
    line = " ".join(others) + comment
    change = CellChange.of_flags(added)

    fixed = change.apply(f"%%guarded_train {line}\n%%time\nfit()")

    first, _, body = fixed.partition("\n")
    after = flags.parse(first.removeprefix("%%guarded_train"), "%%")
    wanted = {name: value for name, value in flags.parse(added, "%%").items() if value is not None}
    rivals = {}
    if added.startswith("--resume"):
        rivals = {"checkpoint": None, "resume": None, "resume_from": None}
    elif added == "--recover":
        rivals = {"observe": None}
    assert after == flags.parse(line, "%%") | rivals | wanted
    assert first.endswith(comment)
    assert body == "%%time\nfit()"
    assert change.apply(fixed) == fixed


@pytest.mark.parametrize(("change", "before", "after"), CASES)
def test_a_change_leaves_the_rest_of_the_cell(change, before, after):
    assert change.apply(before) == after


def finding_with(*fixes, **more):
    return Finding("batch-lost", "error", "Lost", (), fixes, **more)


ZERO = wording.workers_zero("fit()", None)


def test_workers_are_offered_only_for_a_loader_that_the_flag_reaches():
    evidence = Evidence(loaders=(Loader(1, "A", made_earlier=True), Loader(2, "B")))

    [earlier] = cell_fixes.workable(finding_with(ZERO, loader=1), evidence).fixes
    [fresh] = cell_fixes.workable(finding_with(ZERO, loader=2), evidence).fixes

    assert (earlier.code, earlier.cell, earlier.action) == ("", "", "")
    assert "make its iterator again" in earlier.summary
    assert fresh == ZERO


@pytest.mark.parametrize(
    ("given_flags", "argument"),
    [('--resume --checkpoint-dir "a b"', "resume=True"), ("--resume-from r1", 'resume_from="r1"')],
)
def test_a_block_is_resumed_by_its_own_argument(given_flags, argument):
    fix = cell_fixes.resuming(Evidence(cell="fit()", block_options=("block",)), given_flags, "Saved.")

    assert f"nbguard.guard() {argument}," in fix.summary
    assert not fix.cell


def labels(report):
    return re.findall(r"<button[^>]*>([^<]*)</button>", html.render(report))


@pytest.mark.parametrize(
    ("facts", "reruns"),
    [
        ({}, True),
        ({"state": "running"}, False),
        ({"state": "died"}, False),
        ({"state": "ended"}, False),
        ({"cuda_is_dead": True}, False),
        ({"retold": True}, False),
        ({"kernel": ""}, False),
        ({"findings": (finding_with(ZERO, restart=True),)}, False),
        ({"findings": (finding_with(Fix("Mend it"), ZERO),)}, True),
    ],
)
def test_rerun_is_offered_once_and_only_where_it_can_work(facts, reruns):
    report = Report(**{"findings": (finding_with(ZERO),), "state": "stopped", "kernel": "k"} | facts)

    assert labels(report).count("Rerun with num_workers=0") == reruns
    assert bool(offers_for(report).rerun) == reruns
    assert "Insert the fixed cell" in labels(report)


@pytest.mark.parametrize(
    ("code", "has_a_button"),
    [("!nvidia-smi", True), ("# was: a\n\n# now: b", False), ("%%guarded_train", False), ("", False)],
)
def test_only_code_that_runs_has_a_button(code, has_a_button):
    note = Finding("slow-loader", "note", "Slow", (), (Fix("Try", code),))

    assert bool(labels(Report((note,), "finished"))) == has_a_button
