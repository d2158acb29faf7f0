"""bad-sample: the dataset or the collate function raised, and that ended the cell."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Error, own_frame
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.samples import BadSample

_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_MODES = {1: "L", 3: "RGB"}  # PIL's, by the number of channels
_SOMETIMES = {
    "load": Fix("Look for what changes between two reads: a random transform, a busy disk or a connection"),
    "collate": Fix("Look for a random transform that changes the shape, and resize or pad after it"),
}


@dataclass(frozen=True)
class _Story:
    """The parts of the finding that depend on whether one sample is to blame."""

    title: str
    explanation: str
    lines: list[str]
    fixes: list[Fix]


def _scan(loader: Loader) -> list[Fix]:
    """Return a fix that scans the dataset, if a cell can name it and it can be indexed."""
    name = loader.name or loader.data
    if not name or loader.iterable:
        return []
    return [Fix("Find every such sample at once", f"%nbguard scan {name}")]


def _about_the_sample(bad: BadSample, loader: Loader) -> list[str]:
    sample = wording.sample_of(loader, bad.samples[0])
    lines = [f"It is {sample}, which is {bad.inner}" if bad.inner else f"It is {sample}"]
    if bad.file:
        lines.append(f"Its file is {bad.file}")
    if bad.differs:
        first_word = "The" if bad.differs.startswith("sample ") else "Its"
        lines.append(f"{first_word} {bad.differs}")
    if len(bad.samples) > 1:
        lines.append(f"Samples {', '.join(map(str, bad.samples[1:16]))} of that batch have the same problem")
    if bad.tried:
        lines.append(f"{bad.tried - bad.alike} of {bad.tried} other samples load well")
    if bad.repeats is False:
        lines.append("It did not fail when it was read again, so the error happens only sometimes")
    return lines


def _image_mode(shape: tuple[int, ...], usual: tuple[int, ...]) -> str:
    """Return PIL's mode for the usual samples, if these are shapes of one image with different channels."""
    for axis in (0, -1):
        odd_channels, odd_size = _split(shape, axis)
        usual_channels, usual_size = _split(usual, axis)
        if odd_size == usual_size and odd_channels in (1, 2, 3, 4) and odd_channels != usual_channels:
            return _MODES.get(usual_channels, "")
    return ""


def _split(shape: tuple[int, ...], axis: int) -> tuple[int, list[int]]:
    """Return an image's channels, which are on this axis, and its size. What is no image has 0 channels."""
    lengths = list(shape)
    if len(lengths) == 2:
        return 1, lengths
    if len(lengths) == 3:
        return lengths.pop(axis), lengths
    return 0, lengths


def _make_it_fit(bad: BadSample) -> str:
    """Return the advice for a sample that differs from the rest."""
    advice = "Make it like the others as it is loaded"
    if bad.shape == bad.usual_shape:
        return advice
    mode = _image_mode(bad.shape, bad.usual_shape)
    if mode and (not bad.file or bad.file.lower().endswith(_IMAGES)):
        return f'{advice}: for an image, with .convert("{mode}")'
    if len(bad.shape) != len(bad.usual_shape):
        return f"{advice}: add or remove a dimension, so that its shape is {list(bad.usual_shape)}"
    if sorted(bad.shape) == sorted(bad.usual_shape):
        return f"{advice}: its axes may be in another order, and should give {list(bad.usual_shape)}"
    return f"{advice}: crop, pad or resize it to {list(bad.usual_shape)}"


def _one_sample(bad: BadSample, loader: Loader) -> _Story:
    first = bad.samples[0]
    if bad.stage == "load":
        title = f"Sample {first} could not be loaded"
        why = "The error comes from this one sample's data."
        repair = "Repair or replace that file" if bad.file else "Repair or replace that sample"
    else:
        title = f"Sample {first} does not fit in a batch with the others"
        why = "A batch is made by stacking samples, so all must have the same form."
        repair = _make_it_fit(bad)
    if bad.file:
        title += f": {bad.file}"
    lines = _about_the_sample(bad, loader)
    if bad.repeats is False:
        return _Story(
            title, "It works at other times, so another sample may be next.", lines, [_SOMETIMES[bad.stage]]
        )
    leave = Fix(
        "Or train without it, by giving the loader a Subset",
        wording.without_sample(loader, first),
        kind="leave-out",
    )
    return _Story(title, why, lines, [Fix(repair), *_scan(loader), leave])


def _collate_failed(bad: BadSample, loader: Loader, error: Error) -> _Story:
    """Tell of an error in the collate function for which no single sample is to blame."""
    if bad.varies:
        title = f"The samples differ in {bad.varies}, so they cannot be stacked"
        fix = Fix("Resize every sample to one shape, or give the loader a collate_fn that pads them")
        return _Story(title, "No single sample is the cause.", lines=[], fixes=[fix])
    own = own_frame(error.frames)
    return _Story(
        title="The collate function raised an error, and no single sample is the cause",
        explanation="",
        lines=wording.sample_lines(loader, bad.batch) if len(bad.batch) > 1 else [],
        fixes=[Fix(f"Fix {own.place if own else 'the collate_fn'}")],
    )


def _loading_failed(bad: BadSample, loader: Loader, error: Error) -> _Story:
    """Tell of an error in the dataset for which no single sample is to blame."""
    own = own_frame(error.frames)
    there = own.place if own else wording.loading_method(loader)
    lines = []
    if bad.file:
        lines.append(f"It was reading {bad.file}")
    if bad.alike:
        reads_files = bad.file or "Errno" in error.message or error.kind == "FileNotFoundError"
        folder = ", and the folder that it reads" if reads_files else ""
        return _Story(
            title="Many samples fail to load in the same way",
            explanation="So the code or the path is wrong, and not one single sample.",
            lines=[*lines, f"{bad.alike} of {bad.tried} other samples fail in the same way"],
            fixes=[Fix(f"Check {there}{folder}"), *_scan(loader)],
        )
    return _Story(
        title=f"{loader.dataset} raised an error while it was loading a batch",
        explanation="Which sample it was is not known.",
        lines=lines + wording.sample_lines(loader, bad.batch),
        fixes=[Fix(f"Look at {there}"), *_scan(loader)],
    )


def _explain(failure: Failure, evidence: Evidence) -> Finding | None:
    bad = evidence.blame.bad_sample
    loader = failure.loader
    error = failure.error
    if bad is None or loader is None or error is None:
        return None
    if loader.key != bad.loader or error is not loader.error:
        return None
    if bad.samples:
        story = _one_sample(bad, loader)
    elif bad.stage == "collate":
        story = _collate_failed(bad, loader, error)
    else:
        story = _loading_failed(bad, loader, error)
    lines = [*story.lines, wording.headline(error)]
    # The frames above torch's fetch() are the training loop's, and not the dataset's.
    fetch = next((index for index, frame in enumerate(error.frames) if frame.function == "fetch"), 0)
    frames = error.frames[fetch:]
    if own_frame(frames):
        lines += wording.whereabouts(frames)[:1]
    finding = failure.finding("bad-sample", story.title, story.explanation, lines, story.fixes, at=frames)
    return replace(finding, samples=bad.samples)


BAD_SAMPLE = Diagnosis(
    "bad-sample",
    priority=315,
    section="Data",
    manual="""The dataset or the collate function raised, and that ended the cell. The finding has the index,
    the file, and for a collate error how the odd one differs. 24 other samples are tried in a disposable
    process, and if a third of them fail alike, none is blamed. [`%nbguard scan`](usage.md#scanning-a-dataset)
    finds the rest.""",
    infer=_explain,
)
