"""empty-loader: a loop over a loader that yields nothing."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.diagnoses.core import stuck, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Emptiness, Evidence, Loader
from nbguard.model.report import Finding, Fix, Severity
from nbguard.model.traits import Trait
from nbguard.model.units import counted


def _reason(loader: Loader, empty: Emptiness) -> tuple[str, list[Fix]]:
    """Return why the loader is empty ("" if that is not known), and the fixes."""
    if empty.used_up:
        return "this iterator has already been used up", [
            Fix("Loop over the DataLoader itself, or call iter() on it again for each epoch")
        ]
    keep = wording.with_settings(loader, "Keep the short batch", drop_last=False)
    if empty.samples and empty.drop_last and empty.batch_size and empty.samples < empty.batch_size:
        smaller = wording.with_settings(loader, "Or use smaller batches", batch_size=empty.samples)
        too_few = f"{counted(empty.samples, 'sample')} cannot fill one of {empty.batch_size:,}"
        return f"drop_last drops its only batch, since {too_few}", [keep, smaller]
    if empty.samples == 0:
        return "it has no samples", [
            Fix(f"Check the path, the filter or the split that made {wording.dataset_of(loader)}")
        ]
    if loader.iterable and loader.delivered:
        fix = Fix(
            f"Make the generator, or open the file, inside {wording.loading_method(loader)}, so that each "
            "epoch starts from the beginning"
        )
        return "its dataset was used up by an earlier epoch", [fix]
    if loader.iterable:
        fix = Fix(
            f"Check what {wording.loading_method(loader)} reads. A generator that has been used once is empty"
        )
        reason = "its dataset gave no sample"
        if empty.drop_last:
            return f"{reason}, or fewer than the {empty.batch_size:,} that drop_last needs", [fix, keep]
        return reason, [fix]
    return "", [Fix("Check its sampler")]


def _watch(evidence: Evidence) -> Iterator[Finding]:
    for loader in evidence.loaders:
        if (empty := loader.empty) is None:
            continue
        reason, fixes = _reason(loader, empty)
        # A library that resumes at an epoch's end skips every batch, through a sampler of its own.
        severity: Severity = "warning" if reason or empty.spinning_for else "note"
        lines = []
        if loader.site:
            lines.append(f"It is iterated at {loader.site.quoted}")
        if empty.times > 1:
            lines.append(f"It has been tried {empty.times:,} times in a row")
        finding = Finding(
            "empty-loader",
            severity,
            f"{loader.name or 'The loader'} yields nothing: {reason or 'its sampler gave no index'}",
            tuple(lines),
            tuple(fixes),
            "A loop over it ends at once, with no error, and one that starts it again never ends.",
            loader=loader.key,
            excerpt=loader.site.excerpt if loader.site else None,
        )
        if stuck.is_past_timeout(empty.spinning_for, evidence.limits):
            finding = stuck.timed_out(finding, evidence.limits)
        yield finding


EMPTY_LOADER = Diagnosis(
    "empty-loader",
    priority=294,
    section="Loader",
    manual="""A loader gave no batch. The finding says why: `drop_last` with too few samples, an empty
    dataset, or an iterator or generator that was used up. `--timeout` ends a loop that spins on it.""",
    watch=_watch,
    traits=Trait.MAY_STOP | Trait.POLLS,
)
