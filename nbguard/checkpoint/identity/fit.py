"""Whether a copy can be loaded at all: the trained weights must be the same in number and in shape."""

from __future__ import annotations

from nbguard.checkpoint.identity import wording
from nbguard.checkpoint.identity.compare import Aspect, Comparison, Difference
from nbguard.checkpoint.identity.inputs import Inputs, Today
from nbguard.checkpoint.state.nodes import Graph, Kind, Ref
from nbguard.checkpoint.state.paths import path_to


def _has_lost_its_state(difference: Difference, saved: Graph, copy: Graph, pairs: dict[int, int]) -> bool:
    """Whether an object that the training had changed is gone, or is of another class."""
    before = difference.old_value
    if type(before) is not Ref or saved.nodes[before].kind is not Kind.OBJECT:
        return False
    seen = set(pairs)
    pending = [before]
    while pending:
        number = pending.pop()
        if number not in seen:
            seen.add(number)
            pending += saved.nodes[number].refs()
            # A layer that was only switched between training and evaluation has nothing to lose.
            if number in copy.nodes and "training" not in saved.nodes[number].attributes:
                return True
    return False


def misfits(
    saved: Inputs, copy: Graph, today: Today, comparison: Comparison, changes: list[Difference]
) -> list[str]:
    """`changes` are the differences that make it another experiment."""
    pairs = comparison.pairs
    trained = (saved.weights & copy.nodes.keys()) | saved.optimized
    found = []
    for each in comparison.differences:
        if each.aspect is Aspect.SHAPE and each.old in trained:
            shapes = (
                saved.graph.nodes[each.old].facts.get("shape"),
                today.walk.graph.nodes[each.new].facts.get("shape"),
            )
            if shapes[0] != shapes[1]:
                found.append(wording.difference(each, saved.graph, today.walk))
    for each in changes:
        if _has_lost_its_state(each, saved.graph, copy, pairs):
            found.append(wording.difference(each, saved.graph, today.walk))
    if lost := trained - pairs.keys():
        name = saved.owners[min(lost)].rpartition("/")[2]
        found.append(f"the copy has weights of {name} that this cell does not have")
    if new := today.inputs.optimized - {pairs.get(each) for each in saved.optimized}:
        found.append(f"the copy lacks {path_to(today.walk, min(new))}")
    return found
