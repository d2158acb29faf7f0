"""Values survive a file, with their aliases, and a file can make nothing run."""

import collections
import copy
import json
import struct
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import nbguard
from nbguard.checkpoint.errors import CheckpointError
from nbguard.checkpoint.loss_check import LossCheck, Strictness, read_losses
from nbguard.checkpoint.state import baseline, changes, scopes, tensors
from nbguard.checkpoint.state.baseline import Baseline
from nbguard.checkpoint.state.nodes import Graph, Kind, Node, Ref, Token
from nbguard.checkpoint.state.restore import Restorer
from nbguard.checkpoint.state.scopes import Scope
from nbguard.checkpoint.storage import copies, disk, format1_files, state_dicts

SAMPLES = Path(__file__).parents[1] / "samples"
WORDS = st.text(max_size=7)  # a longer string that is in the environment is stored as its hash
ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.binary(max_size=7)
PLAIN = st.recursive(
    ATOMS
    | st.lists(st.floats(), min_size=70, max_size=80)
    | st.lists(st.integers(), min_size=70, max_size=80),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(WORDS | st.integers(), inner),
    max_leaves=12,
)
OFTEN = settings(deadline=None, suppress_health_check=list(HealthCheck))


def through_a_file(value, folder):
    state_dicts.write(folder / "saved", {"it": {"value": value}})
    return nbguard.load(folder / "saved")["it"]["value"]


@seed(2)
@OFTEN
@given(PLAIN)
def test_plain_values(tmp_path, value):
    assert repr(through_a_file(value, tmp_path)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        collections.deque([1.5], 3),
        collections.defaultdict(list, loss=[np.float32(0.1), np.bool_(True), np.uint64(2**63)]),
        collections.Counter("aab"),
        {1},
        np.arange(6, dtype="uint32").reshape(2, 3).T,
        np.zeros((0, 2)),
        np.array([(1, 2.5)], dtype=[("a", "i2"), ("b", "f4")]),
        np.array(["2020-01-01"], dtype="datetime64[D]"),
        np.array([None, "a", [1]], dtype=object),
        [torch.ones(2, dtype=torch.bfloat16), torch.empty(0), torch.tensor(1j).conj()],
        torch.arange(3).expand(2, 3),
        bytes(range(256)) * 20,
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values(tmp_path, value):
    assert repr(through_a_file(value, tmp_path)) == repr(value)


def test_an_empty_tensor_does_not_hide_damage_before_it(tmp_path):
    state_dicts.write(tmp_path / "saved", {"it": {"a": torch.ones(4), "z": torch.empty(0)}})
    content = bytearray((tmp_path / "saved").read_bytes())
    content[8 + int.from_bytes(content[:8], "little")] ^= 1
    (tmp_path / "saved").write_bytes(content)

    with pytest.raises(CheckpointError, match="checksum is wrong"):
        nbguard.load(tmp_path / "saved")


@seed(3)
@OFTEN
@given(st.data())
def test_any_damage_is_found(tmp_path, data):
    state_dicts.write(tmp_path / "saved", {"it": {"a": torch.ones(4), "b": [1, "x"]}})
    content = bytearray((tmp_path / "saved").read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    content[at:] = data.draw(st.sampled_from([b"", bytes([content[at] ^ 1]) + content[at + 1 :]]))
    (tmp_path / "saved").write_bytes(content)

    with pytest.raises(CheckpointError):
        nbguard.load(tmp_path / "saved")


def test_a_newer_format_is_refused(tmp_path):
    header = json.dumps({"__metadata__": {"nbguard": json.dumps({"format": 3})}}).encode()
    (tmp_path / "saved").write_bytes(struct.pack("<Q", len(header)) + header)

    with pytest.raises(CheckpointError, match="from a newer nbguard"):
        nbguard.load(tmp_path / "saved")


def test_format_1():
    path = SAMPLES / "checkpoint-format-1.safetensors"
    facts, found = format1_files.read(path)

    assert nbguard.load(path)["model"]["weight"].tolist() == [[-3.0]]
    assert format1_files.decode(facts["variables"]["<module>"]["history"]["value"], found) == [0, 1, 2]
    assert [level["count"] for level in facts["position"]] == [3]


def test_format_2():
    saved = nbguard.load(SAMPLES / "saved-format-2.safetensors")

    assert saved["model"]["weight"].tolist() == [[-3.0]]
    assert saved["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.999)


@pytest.mark.parametrize(
    "node",
    [
        Node(Kind.OBJECT, "this:Anything"),
        Node(Kind.OBJECT, "subprocess:Popen"),
        Node(Kind.LIST, "builtins:list", items=[Token("function", ("os:system",))]),
        Node(Kind.LIST, "builtins:list", items=[Token("module", ("this",))]),
        Node(
            Kind.ARRAY,
            "numpy:ndarray",
            facts={"dtype": "|O", "shape": [1], "strides": [8]},
            data=lambda: bytearray(8),
        ),
    ],
)
def test_a_file_imports_nothing_and_hands_over_no_function(node):
    graph = Graph({0: Node(Kind.SCOPE, attributes={"value": Ref(1)}), 1: node}, {"": 0})
    scope = Scope({"value": []})

    Restorer(Graph(), baseline.snapshot({"": Scope({})}), {}).restore(graph, {"": scope})

    assert (scope.variables, "this" in sys.modules) == ({"value": []}, False)


def restored(make, train):
    """The variables of `make()`, given all that `train` has changed in another set of them."""
    first, second = {"": Scope(make())}, {"": Scope(make())}
    start = Baseline(baseline.snapshot(first))
    train(first[""].variables)
    found = changes.capture(start, first, check_later=False)[0].graph
    today = baseline.snapshot(second)
    Restorer(start.graph, today, {number: number for number in start.graph.nodes}).restore(found, second)
    return first[""].variables, second[""].variables


EDITS = st.lists(st.tuples(st.sampled_from("aosdt"), st.integers(0, 99), st.integers(0, 99)), max_size=25)


def shape_of(value, seen):
    """Equal for two graphs only if they have the same values and the same aliases."""
    if not isinstance(value, (list, tuple)):
        return value
    if isinstance(value, list) and id(value) in seen:
        return ("again", seen[id(value)])
    seen.setdefault(id(value), len(seen)) if isinstance(value, list) else None
    return [type(value).__name__, *(shape_of(each, seen) for each in value)]


@seed(4)
@OFTEN
@given(EDITS)
def test_aliases_and_circles_survive_any_edits(edits):
    def make():
        shared = [1]
        return {"a": [shared, 2], "b": shared, "c": [(shared, [3])]}

    def train(variables):
        for edit, first, second in edits:
            lists = list(variables.values())
            lists += [each for one in lists for each in one if isinstance(each, list)]
            one, other = lists[first % len(lists)], lists[second % len(lists)]
            if edit == "s":
                variables["abcd"[first % 4]] = other
            elif edit == "d":
                del one[-1:]
            else:
                one.append({"a": other, "o": [second], "t": (other, second)}[edit])

    first, second = restored(make, train)

    assert shape_of([second[name] for name in first], {}) == shape_of(list(first.values()), {})


def test_new_views_share_the_memory_that_they_shared():
    def train(variables):
        weight = variables["weight"]
        weight += 1
        variables.update(row=weight[1], column=weight.numpy()[:, 2], own=torch.ones(4))
        variables["half"] = variables["own"][2:]

    _, second = restored(lambda: {"weight": torch.arange(6.0).view(2, 3)}, train)
    second["weight"] += 10
    second["own"] += 1

    assert (second["row"].tolist(), second["column"].tolist()) == ([14, 15, 16], [13, 16])
    assert second["half"].tolist() == [2, 2]


def test_an_optimizers_state_follows_its_weight_to_another_device():
    def make(device):
        weight = torch.nn.Parameter(torch.ones(2, device=device))
        return {"": Scope({"weight": weight, "optimizer": torch.optim.Adam([weight])})}

    first, second = make("cpu"), make("meta")
    start = Baseline(baseline.snapshot(first))
    first[""].variables["weight"].sum().backward()
    first[""].variables["optimizer"].step()
    found = changes.capture(start, first, check_later=False)[0].graph

    Restorer(start.graph, baseline.snapshot(second), {each: each for each in start.graph.nodes}).restore(
        found, second
    )

    (state,) = second[""].variables["optimizer"].state.values()
    assert (state["exp_avg"].device.type, state["step"].device.type) == ("meta", "cpu")


def test_the_random_state_of_apples_gpu_is_kept():
    states = [torch.tensor([1], dtype=torch.uint8)]
    backend = mock.Mock(get_rng_state=lambda: states[-1], set_rng_state=states.append)
    with (
        mock.patch.object(torch, "mps", backend),
        mock.patch("torch.backends.mps.is_available", return_value=True),
    ):
        scopes._device_generator.cache_clear()
        running = {scopes.RANDOM: scopes.running({})[scopes.RANDOM]}
        today = baseline.snapshot(running)
        start = Baseline(today)
        states.append(torch.tensor([2], dtype=torch.uint8))
        found = copy.deepcopy(changes.capture(start, running, check_later=False)[0].graph)
        states.append(torch.tensor([3], dtype=torch.uint8))

        Restorer(start.graph, today, {each: each for each in start.graph.nodes}).restore(found, running)
    scopes._device_generator.cache_clear()

    assert states[-1].tolist() == [2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_gpus_checksum_sees_one_changed_number(dtype):
    values = torch.ones(50_001, dtype=dtype)[1:]
    before = tensors.row_sums(values)

    changed = []
    for at in (0, 30_000, 49_999):
        values[at] = 2
        changed.append(not tensors.row_sums(values).equal(before))
        values[at] = 1

    assert (changed, tensors.row_sums(values).equal(before)) == ([True] * 3, True)


def test_the_draws_of_an_iterator_survive_a_graph():
    draws = {
        5: {"torch": {"state": torch.arange(3, dtype=torch.uint8)}, "python": (3, tuple(range(625)), None)}
    }

    assert repr(copies.value_of(copies.graph_of(draws))) == repr(draws)


@pytest.mark.parametrize(
    ("strictness", "now", "agrees"),
    [
        (Strictness.EXACT, 1.0, True),
        (Strictness.EXACT, 1.001, False),
        (Strictness.EXACT, float("nan"), False),
        (Strictness.DEVICE, 1.001, True),
        (Strictness.DEVICE, 1.1, False),
        (Strictness.WORKERS, 1.5, True),
        (Strictness.WORKERS, 9.0, False),
    ],
)
def test_the_loss_check(strictness, now, agrees):
    check = LossCheck([1.0] * 5, strictness, [], "")

    while not check.is_done:
        check.see(now, 7)

    assert (check.mismatch is None, bool(check.in_words())) == (agrees, agrees)
    assert ("loosely" in check.in_words()) == (agrees and now != 1)


def test_a_loss_that_was_cut_short_is_not_compared(tmp_path):
    (tmp_path / "losses").write_text("0.25\n0.1")

    assert read_losses(tmp_path / "losses") == [0.25]


def test_a_rename_is_tried_again(tmp_path):
    (tmp_path / "file").write_text("old")
    failures = [PermissionError(), PermissionError()]
    stock = disk.os.replace

    def replace(*paths):
        if failures:
            raise failures.pop()
        stock(*paths)

    with mock.patch("os.replace", replace), disk.replacing(tmp_path / "file") as draft:
        draft.write_text("new")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_a_deleted_file_takes_no_room_in_a_trash(tmp_path):
    (tmp_path / "copy").write_bytes(bytes(1000))

    with mock.patch.object(Path, "unlink", lambda path: path.rename(tmp_path / "trash")):
        disk.delete(tmp_path / "copy")

    assert (tmp_path / "trash").stat().st_size == 0


def test_a_drive_that_is_not_mounted_is_refused(tmp_path):
    wanted = tmp_path / "drive/MyDrive/runs"
    disk.check_mounted(tmp_path / "runs", tmp_path)
    with mock.patch("os.path.ismount", return_value=True):
        disk.check_mounted(wanted, tmp_path)

    with pytest.raises(CheckpointError, match="not mounted"):
        disk.check_mounted(wanted, tmp_path)
