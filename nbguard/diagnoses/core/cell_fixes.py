"""Build each fix that changes the guarded cell, and replace one that cannot work there by advice that can.

Where a function takes `cell`, that is the guarded cell's source, which is empty in a script.
"""

from __future__ import annotations

from dataclasses import replace

from nbguard.model.cell_change import CellChange
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix


def with_flags(cell: str, flags: str, summary: str) -> Fix:
    """Return a fix that adds these flags to those that the cell has."""
    change = CellChange.of_flags(flags)
    if not cell:
        return Fix(summary, change.magic_line(cell))
    return Fix(summary, change.magic_line(cell), change.apply(cell), change=change)


def with_line(fix: Fix, cell: str, old: str, new: str) -> Fix:
    """Give the fix a cell in which one line is changed. If that line is in another cell, leave it as is."""
    change = CellChange(old=old, new=new)
    changed = change.apply(cell)
    return replace(fix, cell=changed, change=change) if changed else fix


def without_observe(cell: str, summary: str) -> Fix:
    """Return a fix that turns --observe off, which the cell may also have from `%nbguard auto`."""
    return with_flags(cell, "--no-observe", summary) if cell else Fix(summary, "%%guarded_train")


def resuming(evidence: Evidence, flags: str, saved: str) -> Fix:
    """Return a fix that resumes with these flags. `saved` is a sentence on what the checkpoint holds."""
    if "block" not in evidence.block_options:  # which only a block that keeps checkpoints has
        summary = f"{saved} Run your set-up cells, and then this cell with {flags}"
        return with_flags(evidence.cell, flags, summary)
    flag, *values = flags.split()
    argument = f'resume_from="{values[0]}"' if flag == "--resume-from" else "resume=True"
    return Fix(f"{saved} Give nbguard.guard() {argument}, and run your code again from its start")


def workable(finding: Finding, evidence: Evidence) -> Finding:
    """Return the finding with advice in place of each flag that would have no effect."""
    return replace(finding, fixes=tuple(_workable(fix, finding, evidence) for fix in finding.fixes))


def _workable(fix: Fix, finding: Finding, evidence: Evidence) -> Fix:
    advice = _advice_in_place_of(fix.change.flags, finding, evidence) if fix.change else ""
    if not advice:
        return fix
    return replace(fix, summary=f"{fix.summary}. {advice}", code="", cell="", action="", change=None)


def _advice_in_place_of(flags: str, finding: Finding, evidence: Evidence) -> str:
    """Return what to do if these flags cannot work, and "" if they can."""
    flag, _, value = flags.partition(" ")
    if flag == "--no-observe" and "observe" in evidence.block_options:
        return "For that, give nbguard.guard() observe=False"
    if flag != "--workers":
        return ""
    loaders = [loader for loader in evidence.loaders if finding.loader in (None, loader.key)]
    if any(loader.made_earlier for loader in loaders):
        setting = f"num_workers={value}"
        if value == "0":
            setting += " (and no persistent_workers, prefetch_factor or timeout)"
        return (
            "The loader's iterator was made earlier, and running this code again does not change it. "
            f"So make the DataLoader again with {setting}, and then make its iterator again"
        )
    if "workers" in evidence.block_options:
        return f"For that, give nbguard.guard() workers={value}"
    return ""
