"""What a move or a new diagnosis could break with no error."""

import importlib.util
import io
import re
from pathlib import Path

import pytest

import nbguard
from nbguard.diagnoses import stalls
from nbguard.diagnoses.core.diagnosis import catalogue
from nbguard.diagnoses.core.engine import diagnose
from nbguard.loader.repair.replace import Replacer
from nbguard.model.code import Error
from nbguard.model.evidence import Evidence
from nbguard.outside.explaining import explain
from nbguard.patterns.errors import GAP

PACKAGE = Path(nbguard.__file__).parent
SOURCE = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))


def test_names_that_stand_in_strings_exist():
    modules = set(re.findall(r"[\"` ](nbguard(?:\.\w+){2,})", SOURCE))
    files = set(re.findall(r'"/nbguard/([\w/.]+)"', SOURCE))

    assert "nbguard.companion.main" in modules
    assert [name for name in modules if importlib.util.find_spec(name) is None] == []
    assert [name for name in files if not (PACKAGE / name).exists()] == []
    assert [name for name in stalls._CHORES if not hasattr(Replacer, name)] == [
        "_shutdown_workers"
    ]  # torch's


def test_the_public_guard_is_not_hidden_by_a_folder():
    assert isinstance(nbguard.guard(), nbguard.guard)


def test_codes_and_priorities_are_distinct():
    assert len(re.findall(r"= Diagnosis\(", SOURCE)) == len({each.priority for each in catalogue().values()})


@pytest.mark.parametrize(
    "phrase", sorted({phrase for each in catalogue().values() for phrase in each.phrases})
)
def test_whatever_a_live_error_shows_a_log_shows_too(phrase):
    error = Error("RuntimeError", phrase.replace(GAP, "7"))

    live = [finding.code for finding in diagnose(Evidence(error=error))]
    pasted = [finding.code for finding in explain(io.BytesIO(error.text.encode())).findings]

    assert pasted[: len(live)] == live
