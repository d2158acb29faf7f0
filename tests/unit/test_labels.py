"""An item's label is short, and runs none of the user's code."""

from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from nbguard.agent.labels import arguments_label, label


class Loud(str):
    def __repr__(self):
        raise AssertionError


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (PurePosixPath("data/a.jpg"), "'data/a.jpg'"),
        (np.int64(7), "7"),
        ((3, "a.wav", Loud(), 4), "(3, 'a.wav', <Loud>, …)"),
        ({"id": 5, "pixels": np.zeros(3)}, "(5, <ndarray>)"),
        ([], "()"),
    ],
)
def test_labels(item, words):
    assert label(item) == words


def test_a_long_path_keeps_its_end():
    assert arguments_label(("/data" * 90 + "/scan_13.dcm",)).endswith("/scan_13.dcm'")


ATOMS = (
    st.none()
    | st.integers()
    | st.floats()
    | st.text(st.characters(codec="ascii", min_codepoint=97), max_size=500)
)


@seed(1)
@given(st.recursive(ATOMS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_any_label_is_short(item):
    assert 0 < len(label(item)) < 420
