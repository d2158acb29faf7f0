"""The phrases and fixes that several diagnoses share.

Where a function takes `cell`, that is the guarded cell's source, which is empty in a script.
"""

from __future__ import annotations

from dataclasses import replace

from nbguard.diagnoses.core import cell_fixes
from nbguard.model.code import Error, Excerpt, Frame, Frames, own_frame
from nbguard.model.evidence import Limits, Loader, LostBatch, Worker
from nbguard.model.report import Fix

_MOST_CALLERS = 3


def whereabouts(frames: Frames) -> list[str]:
    """Return lines that show the user's own line, the lines of theirs that led to it, and what it calls."""
    own = own_frame(frames)
    if own is None:
        return [f"At {frames[-1].quoted}"] if frames else []
    at = max(index for index, frame in enumerate(frames) if frame is own)
    callers = [frame for frame in frames[:at] if frame.origin == "user" and frame.source != own.source]
    lines = [f"At {own.quoted}"]
    lines += [f"Called from {frame.quoted}" for frame in reversed(callers[-_MOST_CALLERS:])]
    if frames[-1] is not own:
        lines.append(f"Innermost: {frames[-1].quoted}")
    return lines


def excerpt(frames: Frames) -> Excerpt | None:
    """Return the user's own line in a stack, with the lines around it."""
    own = own_frame(frames)
    return own.excerpt if own else None


def headline(error: Error) -> str:
    """Return an error's first line, without the paragraphs of advice that torch appends."""
    return error.text.strip().partition("\n")[0][:400]


def who(worker: int | None) -> str:
    """Return "Worker 3", or "A worker" if its number is unknown, as it mostly is in a log."""
    return "A worker" if worker is None or worker < 0 else f"Worker {worker}"


def dataset_of(loader: Loader | None) -> str:
    """Return an expression for the loader's dataset if there is one, and else describe it in words."""
    if loader is None:
        return "the dataset"
    if loader.data:
        return loader.data
    kind = loader.dataset or "dataset"
    if loader.site:
        return f"the {kind} that is iterated at {loader.site.place}"
    return f"the {kind}"


def sample_of(loader: Loader | None, sample: int) -> str:
    """Return an expression for one sample if there is one, and else describe it in words."""
    if loader and loader.data:
        return f"{loader.data}[{sample}]"
    return f"sample {sample} of {dataset_of(loader)}"


def at_place(frame: Frame | None) -> str:
    """Return " at <place>" to put into a title, or "" if there is no frame."""
    return f" at {frame.place}" if frame else ""


def loading_method(loader: Loader | None) -> str:
    if loader is None or not loader.dataset:
        return "your dataset"
    return f"{loader.dataset}.{'__iter__' if loader.iterable else '__getitem__'}"


def sample_lines(loader: Loader, samples: tuple[int, ...], inner: int | None = None) -> list[str]:
    """Return a line that names the samples, if any. `inner` is a single sample's index below any Subset."""
    if not samples:
        return []
    if len(samples) == 1:
        subject = "The sample" if loader.data else "It"
        line = f"{subject} is {sample_of(loader, samples[0])}"
        if inner is not None:
            line += f", which is item {inner} of the whole {loader.dataset}"
        return [line]
    shown = ", ".join(map(str, samples[:16]))
    if len(samples) > 16:
        shown += ", …"
    return [f"The batch holds samples {shown} of {dataset_of(loader)}"]


def worker_samples(loader: Loader, worker: Worker) -> list[str]:
    return sample_lines(loader, worker.samples, worker.inner_sample)


def remade(loader: Loader | None, **changes: object) -> str:
    """Return code that makes the loader again with these settings changed, or "" if that cannot be done."""
    if loader is None or not loader.settings:
        return ""
    settings = dict(setting.split("=", 1) for setting in loader.settings) | changes
    arguments = [loader.data, *(f"{name}={value}" for name, value in settings.items())]
    return f"import torch\n\n{loader.name} = torch.utils.data.DataLoader({', '.join(arguments)})"


def with_settings(loader: Loader | None, summary: str, **changes: object) -> Fix:
    """Return a fix that gives the DataLoader these settings."""
    told = ", ".join(f"{name}={value}" for name, value in changes.items())
    return Fix(f"{summary}: give the DataLoader {told}", remade(loader, **changes))


def has_setting(loader: Loader | None, name: str, value: object) -> bool:
    """Return whether the loader is known to have been made with this argument."""
    return loader is not None and f"{name}={value}" in loader.settings


def smaller_batches(loader: Loader | None) -> Fix:
    if loader and loader.settings:
        batch_size = int(loader.settings[0].partition("=")[2])  # always the first setting
        if batch_size > 1:
            return with_settings(loader, "Use smaller batches", batch_size=batch_size // 2)
    return Fix("Use smaller batches")


def without_sample(loader: Loader, sample: int) -> str:
    """Return code that makes a Subset without that sample, or "" if no expression gives the dataset."""
    if not loader.data:
        return ""
    kept = f"[i for i in range(len({loader.data})) if i != {sample}]"
    name = f"without_{sample}"
    return (
        "import torch\n\n"
        f'if {loader.data} is not globals().get("{name}"):  # else it is left out already\n'
        f"    {name} = torch.utils.data.Subset({loader.data}, {kept})"
    )


def edit(frame: Frame, new: str) -> str:
    """Show a change to one of the user's lines. That line would not run by itself, so it is all comment."""
    text = f"# {frame.place}\n# was: {frame.source}"
    if new != frame.source:
        text += f"\n# now: {new}"
    return text


def with_workers(cell: str, count: int, summary: str) -> Fix:
    """Return a fix that runs the cell again with that many workers. In a script it only names the setting."""
    if not cell:
        setting = f"num_workers={count}"
        return Fix(summary if setting in summary else f"{summary} ({setting})")
    fix = cell_fixes.with_flags(cell, f"--workers {count}", summary)
    return fix if count else replace(fix, action="workers-zero")


def workers_zero(cell: str, loader: Loader | None) -> Fix:
    summary = "Or load without workers, with num_workers=0 (slower)"
    if loader and loader.has_init_fn:
        summary += ". Caution: your worker_init_fn will not run"
    return with_workers(cell, 0, summary)


def fewer_workers(cell: str, loader: Loader | None, why: str) -> list[Fix]:
    """Return a fix that halves the workers, if there are two or more, and then one that uses none."""
    if loader is None or not loader.num_workers:
        return []
    fixes = []
    if half := loader.num_workers // 2:
        fixes.append(with_workers(cell, half, f"Use {half} of {loader.num_workers} workers: {why}"))
    fixes.append(workers_zero(cell, loader))
    return fixes


def runner(cell: str, limits: Limits) -> str:
    """Return what to call the code that is running. A kernel seen from outside runs an unknown cell."""
    return "The cell" if cell or limits.glimpse else "The program"


def could_not_send(lost: LostBatch, what: str = "") -> str:
    batch = "a batch" if lost.batch is None else f"batch {lost.batch}"
    return f"{who(lost.worker)} could not send {what}{batch}"
