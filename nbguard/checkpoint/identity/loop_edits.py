"""How the loop itself, its length and the seed differ from a saved run's."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

from nbguard.checkpoint.identity import wording
from nbguard.checkpoint.identity.inputs import Inputs
from nbguard.checkpoint.identity.verdict import Meaning
from nbguard.checkpoint.position.sites import Line

Change = tuple[Meaning, str]


def of_lines(before: Sequence[Line], now: Sequence[Line]) -> Iterator[Change]:
    """A rate, a batch size or a layer is a setting, also where it is written inside the loop."""
    matcher = difflib.SequenceMatcher(None, before, now, autojunk=False)
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if operation != "equal":
            old = before[old_start:old_end]
            new = now[new_start:new_end]
            is_dropped = {line.setting for line in old} - {line.setting for line in now} - {""}
            is_added = {line.setting for line in new} - {line.setting for line in before} - {""}
            yield Meaning.OTHER if is_dropped and is_added else Meaning.CODE, wording.edit(old, new)


def of_loop(saved: Inputs, today: Inputs) -> Iterator[Change]:
    before = saved.site
    now = today.site
    yield from of_lines(before.lines, now.lines)
    dropped = set(saved.objects_read) - set(today.objects_read) - set(before.assigns)
    added = set(today.objects_read) - set(saved.objects_read) - set(now.assigns)
    if dropped and added:
        yield Meaning.OTHER, f"the loop used {min(dropped)}, and now uses {min(added)}"
    if len(before.length_numbers) == len(now.length_numbers):
        for old, new in zip(before.length_numbers, now.length_numbers, strict=True):
            if old != new:
                yield Meaning.LENGTH if new > old else Meaning.OTHER, f"the loop's length: {old}, now {new}"


def of_seed(saved: Inputs, today: Inputs, has_another_random_state: bool) -> Iterator[Change]:
    if saved.seed != today.seed:
        before, now = ("not set" if seed is None else seed for seed in (saved.seed, today.seed))
        yield Meaning.OTHER, f"the seed: {before}, now {now}"
    elif saved.seed_origin != today.seed_origin and has_another_random_state:
        yield Meaning.OTHER, "the seed is set in another way"
