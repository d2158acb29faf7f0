"""The rules and parsers of limits and of `nbguard run`."""

import codecs
import io
import json
import math
import os
import random

import nbformat
import pytest
from nbformat import v3, v4

from nbguard.actions.slurm import JobEnd
from nbguard.cli import main
from nbguard.model.report import MIME, Finding, Report, Stop
from nbguard.run.durations import seconds_in
from nbguard.runner import files, outputs
from nbguard.runner.outcome import BadUsage
from nbguard.runner.retries import Reach, Retries, is_a_passing_hang, is_a_workers_death, seems_to_resume
from nbguard.runner.terminal import Terminal


def test_a_duration_is_the_sum_of_its_parts():
    chance = random.Random(0)
    for _ in range(500):
        units = [("d", 86400), ("h", 3600), ("m", 60), ("s", 1)]
        parts = [(chance.randint(1, 400) / 4, *unit) for unit in units if chance.random() < 0.6]
        if parts:
            text = "".join(f"{number:g}{name}" for number, name, _ in parts)
            assert seconds_in(text) == sum(number * length for number, _, length in parts)
    assert [seconds_in(each) for each in ("90", 90, "45M", "11h30m")] == [90, 90, 2700, 41400]


def test_any_text_is_a_positive_time_or_a_clear_error():
    chance = random.Random(0)
    for _ in range(3000):
        text = "".join(
            chance.choices("0123456789hms.d-e: \n\N{ARABIC-INDIC DIGIT ONE}", k=chance.randrange(7))
        )
        try:
            is_sound = 0 < seconds_in(text) < math.inf
        except ValueError as error:
            is_sound = "such as 90 (seconds), 45m or 11h30m" in str(error)
        assert is_sound, text


@pytest.mark.parametrize(
    "value", ["", "0", "-5", "1h30", "30m1h", "11:30", "nan", "inf", "9" * 400, True, [1]]
)
def test_what_is_no_duration_is_refused(value):
    with pytest.raises(ValueError, match="must be a time above 0"):
        seconds_in(value)


def copies_at(end, copy_takes=0):
    job = JobEnd(1000, {"SLURM_JOB_END_TIME": end})
    return [now for now in range(1000, 3000) if job.wants_a_copy(now, copy_takes)]


def test_copies_come_shortly_before_a_jobs_end_and_earlier_if_they_are_slow():
    assert copies_at("2000") == [1880, 1970, 1995]
    assert copies_at("2000", copy_takes=100) == [1680, 1770, 1795]
    assert copies_at("1020") == [1015]
    assert copies_at("1003") == [1000]


@pytest.mark.parametrize("end", ["", "UNLIMITED", "999", "0", "-1", "nan", "inf", "2026-01-01T00:00:00"])
def test_a_malformed_or_past_end_is_ignored(end):
    assert copies_at(end) == []


def attempts_made(reaches, limit=3):
    retries = Retries(limit)
    return next((count for count, reach in enumerate(reaches, 1) if not retries.allow_another(reach)), None)


def test_only_retries_that_get_no_further_count():
    assert attempts_made([Reach(2)] * 9) == 4
    assert attempts_made([Reach(2)], limit=0) == 1
    assert attempts_made([Reach(2, step, "a") for step in range(50)]) is None
    assert attempts_made([Reach(2, 9, "a"), Reach(0), Reach(2), Reach(3), Reach(1), Reach(2), Reach(3)]) == 7


def test_a_training_that_starts_afresh_each_time_gets_no_further():
    assert attempts_made([Reach(2, step, f"run {step}") for step in range(1, 9)]) == 4
    assert attempts_made([Reach(2, step, f"run {step}", has_resumed=True) for step in range(1, 9)]) is None


def ended_by(code, stop="", **more):
    finding = Finding(code, "error", "", (), (), stop=stop, **more)
    return Report((finding,), "stopped" if stop else "failed", stop=Stop(stop) if stop else None)


def test_only_deaths_and_hangs_that_may_pass_are_retried():
    assert is_a_passing_hang(ended_by("worker-stuck", "timeout"))
    assert not is_a_passing_hang(ended_by("endless-loop", "timeout"))
    assert not is_a_passing_hang(ended_by("batch-lost", "cannot-finish"))
    assert is_a_workers_death(ended_by("worker-killed", worker=0))
    assert not is_a_workers_death(ended_by("worker-killed", worker=0, repaired=True))
    assert not is_a_workers_death(ended_by("out-of-memory"))
    assert not is_a_workers_death(ended_by("bad-sample", worker=0))


def test_cells_that_resume_are_recognised():
    resuming = [
        "%%guarded_train --timeout 5 --resume\nfit()",
        "%load_ext nbguard\n%nbguard auto --resume",
        "with nbguard.guard(\n    checkpoint=Path('a'),\n    resume=True,\n):",
    ]
    others = ["%%guarded_train --checkpoint  # --resume", "!python train.py --resume", "guard(resume=False)"]

    assert all(map(seems_to_resume, resuming))
    assert not any(map(seems_to_resume, others))


def kept_of(added):
    kept = []
    trimmer = outputs.Trimmer()
    for output in added:
        kept.append(nbformat.NotebookNode(output))
        trimmer.tidy(kept)
    return kept


def stream(text, name="stdout"):
    return {"output_type": "stream", "name": name, "text": text}


def test_a_progress_bar_keeps_its_last_state_however_it_is_cut_up():
    text = "a\r\n" + "".join(f"\r{percent}%" for percent in range(50)) + "\r\nend\r"
    chance = random.Random(0)
    for _ in range(50):
        cuts = [0, *sorted(chance.sample(range(1, len(text)), 20)), len(text)]
        (kept,) = kept_of(stream(text[cuts[at] : cuts[at + 1]]) for at in range(21))
        assert kept.text == "a\r\n49%\r\nend\r"


def test_a_night_of_output_keeps_its_start_its_end_and_its_card():
    card = {"output_type": "display_data", "data": {MIME: {}}}
    lines = [stream(f"{n}\n", ["stdout", "stderr"][n % 2]) for n in range(5000)]
    pictures = [{"output_type": "display_data", "data": {"image/png": "x" * 10**6}}] * 100

    (text,) = kept_of(stream(f"{n}{'.' * 9999}\n") for n in range(200))
    mixed = kept_of([*lines[:100], card, *lines[100:]])

    assert len(text.text) < 501_000
    assert text.text.startswith("0...")
    assert "\n199..." in text.text
    assert text.text.count("left out") == 1
    assert len(mixed) <= outputs.MOST_OUTPUTS
    assert (mixed[0].text, mixed[-1].text) == ("0\n", "4999\n")
    assert card in mixed
    assert str(mixed).count("left out") == 1
    assert len(kept_of(pictures)) < 25


def test_a_log_gets_few_lines_and_a_terminal_one_that_is_redrawn():
    class Screen(io.StringIO):
        def isatty(self):
            return True

    now = [0]
    log = io.StringIO()
    screen = Screen()
    for terminal in (Terminal(log, lambda: now[0]), Terminal(screen, lambda: now[0])):
        now[0] = 0
        terminal.begin_cell("cell 1 of 2", "token = 'secret'")
        for now[0] in range(0, 12 * 3600, 10):
            terminal.show(Report(elapsed=now[0]))

    assert 100 < log.getvalue().count("\n") < 200
    assert "\r" not in log.getvalue()
    assert "secret" not in log.getvalue()
    assert screen.getvalue().count("\n") == 1
    assert screen.getvalue().endswith("\rCell 1 of 2: running · 11 h 59 min")


CELL = {"cell_type": "code", "source": ["a = 1\n", "a"], "metadata": {}, "outputs": [{"output_type": "?"}]}


def saved(minor=4, cells=(CELL,), **metadata):
    return json.dumps({"nbformat": 4, "nbformat_minor": minor, "metadata": metadata, "cells": cells})


OLD = v3.new_notebook(worksheets=[v3.new_worksheet(cells=[v3.new_code_cell("a = 1\na")])])
INPUTS = {
    "no ids": (saved().encode(), ("",)),
    "a byte order mark": (codecs.BOM_UTF8 + saved().encode(), ("",)),
    "UTF-16": (saved().encode("utf-16"), ("",)),
    "format 3": (v3.writes_json(OLD).encode(), ("",)),
    "ids in an old format": (saved(cells=[CELL | {"id": "one"}]).encode(), ("one",)),
    "the same id twice": (saved(5, [CELL | {"id": "one"}] * 2).encode(), ("", "")),
    "half a kernelspec": (saved(kernelspec={"name": "python3"}, widgets={"a": 1}).encode(), ("",)),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_a_notebook_is_read_however_it_was_saved(tmp_path, kind):
    content, ids = INPUTS[kind]
    (tmp_path / "a.ipynb").write_bytes(content)

    source = files.read(tmp_path / "a.ipynb")
    source.notebook.cells[0].outputs.append(v4.new_output("stream", text="\udc80"))
    files.write(tmp_path / "b.ipynb", source.notebook)

    written = nbformat.read(tmp_path / "b.ipynb", as_version=4)
    nbformat.validate(written)
    assert source.ids == ids
    assert written.cells[0].source == "a = 1\na"
    assert len(written.cells[0].outputs) == 1
    assert "widgets" not in written.metadata


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "not JSON"),
        ("import torch", "not JSON"),
        ("[1]", "no nbformat number"),
        ('{"nbformat": 5}', "reads up to 4"),
        ('{"nbformat": 4}', "not a valid notebook"),
        (saved(cells=[7]), "not a valid notebook"),
    ],
)
def test_what_is_no_notebook_is_refused(tmp_path, capsys, content, complaint):
    (tmp_path / "a.ipynb").write_text(content)

    assert main(["run", str(tmp_path / "a.ipynb")]) == 2
    assert complaint in capsys.readouterr().err


def test_a_folder_and_an_output_that_cannot_be_written_are_refused(tmp_path, capsys):
    notebook = tmp_path / "a.ipynb"
    notebook.write_text(saved())

    assert main(["run", str(tmp_path)]) == 2
    assert "is a folder" in capsys.readouterr().err
    assert main(["run", str(tmp_path / "b.ipynb")]) == 2
    assert "cannot be read" in capsys.readouterr().err
    assert main(["run", str(notebook), "--output", str(notebook / "b.ipynb")]) == 2
    assert "cannot be written" in capsys.readouterr().err


@pytest.mark.linux
def test_the_output_is_never_the_input(tmp_path):
    notebook = tmp_path / "a.ipynb"
    notebook.write_text(saved())
    (tmp_path / "a.output.ipynb").symlink_to(notebook)
    os.link(notebook, tmp_path / "hard.ipynb")

    for output in (None, f"{tmp_path}/hard.ipynb", f"{tmp_path}/new/../a.ipynb"):
        with pytest.raises(BadUsage, match="is the input notebook itself"):
            files.output_path(notebook, output)
