"""endless-loop: a `for` loop has gone past the length of its dataset, and nothing ends it."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.diagnoses.core import stuck
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence
from nbguard.model.progress import Overrun
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted


def _watch(evidence: Evidence) -> Iterator[Finding]:
    overrun = evidence.training.overrun
    if overrun is None:
        return
    finding = _of_a_dataset(overrun) if overrun.is_indexed else _of_an_iterable(overrun)
    if not overrun.may_end_early and stuck.is_past_timeout(overrun.seconds, evidence.limits):
        finding = stuck.timed_out(finding, evidence.limits)
    yield finding


def _lines(overrun: Overrun) -> tuple[str, ...]:
    lines = [f"The loop is at {overrun.site.quoted}"]
    if overrun.may_end_early:
        lines.append("It has a break, a return or a raise, which may still end it")
    return tuple(lines)


def _of_a_dataset(overrun: Overrun) -> Finding:
    name = overrun.name
    return Finding(
        code="endless-loop",
        severity="note" if overrun.may_end_early else "warning",
        title=f"The loop is at sample {overrun.reached:,}, but len({name}) is {overrun.length:,}",
        evidence=_lines(overrun),
        fixes=(
            Fix(f"Loop with for i in range(len({name})), and use {name}[i] in the loop"),
            Fix(f"Or begin {overrun.dataset}.__getitem__ with: if index >= len(self): raise IndexError"),
            Fix(f"Or loop over DataLoader({name}, batch_size=None), which stops at the length"),
        ),
        explanation="A for loop over a dataset does not use __len__. It ends only when __getitem__ raises "
        f"IndexError, and {overrun.dataset}.__getitem__ has not raised it.",
        excerpt=overrun.site.excerpt,
    )


def _of_an_iterable(overrun: Overrun) -> Finding:
    expected = counted(overrun.batches, "batch", "batches")
    return Finding(
        code="endless-loop",
        severity="note" if overrun.may_end_early else "warning",
        title=f"This epoch is at step {overrun.reached:,}, but the dataset's length allows only {expected}",
        evidence=(*_lines(overrun), f"{overrun.dataset}.__len__ gives {overrun.length:,}"),
        fixes=(
            Fix(f"Make {overrun.dataset}.__iter__ end after {counted(overrun.length, 'item')}"),
            Fix(f"Or end each epoch yourself: loop over itertools.islice({overrun.name}, {overrun.batches})"),
        ),
        explanation="A loop does not use __len__. An epoch ends only when __iter__ does.",
        loader=overrun.loader,
        excerpt=overrun.site.excerpt,
    )


ENDLESS_LOOP = Diagnosis(
    "endless-loop",
    priority=296,
    section="Loader",
    manual="""A `for` loop over a dataset has gone past its `len()`, because `__getitem__` never raises
    `IndexError`. Or the first epoch over an iterable dataset has had more than twice the batches that its
    `__len__` gives, counting each worker. `--timeout` ends such a loop. One that has a `break`, `return` or
    `raise` gets only a note, and a `while` loop is never reported. nbguard does not call your `__len__`,
    and can read only one that is a single `return` of stored values, their lengths, and arithmetic.""",
    watch=_watch,
    traits=Trait.MAY_STOP | Trait.POLLS,
)
