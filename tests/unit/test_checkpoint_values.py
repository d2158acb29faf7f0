"""Variables survive JSON, and a checkpoint of each format opens."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, seed
from hypothesis import strategies as st

from nbguard.checkpoint import files, values

ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
PLAIN = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
)


def round_trip(value):
    tensors = {}
    return values.decode(json.loads(json.dumps(values.encode(value, "x", tensors), allow_nan=False)), tensors)


@seed(2)
@given(PLAIN)
def test_plain_values(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        collections.deque([1.5], 3),
        collections.defaultdict(list, loss=[np.float32(0.1)]),
        collections.Counter("aab"),
        {1},
        np.arange(6, dtype="uint32").reshape(2, 3).T,
        np.zeros((0, 2)),
        [torch.ones(2, dtype=torch.bfloat16)],
    ],
)
def test_other_values(value):
    assert repr(round_trip(value)) == repr(value)


def test_an_object_is_not_plain():
    with pytest.raises(values.NotPlain, match="object"):
        round_trip([object()])


def test_format_1():
    copy = files.read(Path(__file__).parents[1] / "samples/checkpoint-format-1.safetensors")

    assert copy.tensors["model/weight"].tolist() == [[-3.0]]
    assert values.decode(copy.facts["variables"]["<module>"]["history"]["value"], copy.tensors) == [0, 1, 2]
    assert [level["count"] for level in copy.facts["position"]] == [3]
