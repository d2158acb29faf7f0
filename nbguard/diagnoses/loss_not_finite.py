"""loss-not-finite: the loss has become NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.samples import NonFiniteArray
from nbguard.model.training import BadLoss, NonFiniteSamples

_BLOWN_UP = 1000  # a loss has blown up once it is this many times the first losses
_USUAL = "a log or a root of 0 or less, a division by 0, or the mean of nothing"

_ANOMALY = Fix(
    "To learn which operation makes it, run this and then the training again. It is slow, so turn it off "
    "afterwards",
    "import torch\n\ntorch.autograd.set_detect_anomaly(True)",
)


@dataclass(frozen=True)
class _Story:
    """The parts of the finding that depend on the cause."""

    cause: str  # the end of the title
    explanation: str
    lines: tuple[str, ...] = ()
    fixes: tuple[Fix, ...] = ()
    samples: tuple[int, ...] = ()


def _story(bad: BadLoss, loader: Loader | None) -> _Story:
    if bad.bad_weights_before and bad.step == 1:
        cause = ", because the weights held NaN or inf before this cell"
        return _Story(cause, "An earlier run has left them like this.")
    batch_lines = wording.sample_lines(loader, bad.batch) if loader else []
    if len(bad.before) >= 2 and abs(bad.before[-1]) > _BLOWN_UP * max(bad.typical, 1e-3):
        return _overflowed(bad, batch_lines)
    if bad.non_finite and loader:
        return _from_a_sample(bad.non_finite, loader, batch_lines)
    if bad.arrays:
        return _from_an_array(bad.arrays, batch_lines)
    return _in_one_step(bad, batch_lines)


def _overflowed(bad: BadLoss, batch_lines: list[str]) -> _Story:
    why = "Each step overshot by more than the last. The learning rate is the usual cause, not a sample."
    lines = (f"It began at about {bad.typical:.3g}", *batch_lines)
    fixes = (
        Fix("Lower the learning rate, to a tenth at first"),
        Fix("Or scale the inputs and targets to about 1, or call nn.utils.clip_grad_norm_ before each step"),
    )
    return _Story(", after it had grown until it overflowed", why, lines, fixes)


def _from_a_sample(found: NonFiniteSamples, loader: Loader, batch_lines: list[str]) -> _Story:
    first = found.samples[0]
    lines = [f"{wording.sample_of(loader, first)} has {found.value} in {found.part}"]
    if len(found.samples) > 1:
        lines.append(f"So do samples {', '.join(map(str, found.samples[1:16]))}")
    if found.file:
        lines.append(f"Its file is {found.file}")
    fixes = [Fix("Fill in or drop the missing values before training")]
    if name := loader.name or loader.data:
        fixes.append(Fix("Find every such sample at once", f"%nbguard scan {name}"))
    return _Story(
        cause=f", because sample {first} holds {found.value}",
        explanation="One such value spreads through the gradient to every weight.",
        lines=(*lines, *batch_lines),
        fixes=tuple(fixes),
        samples=found.samples,
    )


def _from_an_array(arrays: tuple[NonFiniteArray, ...], batch_lines: list[str]) -> _Story:
    lines = []
    for array in arrays:
        scope = f", in {array.function}()," if array.function else ""
        line = f"{array.path}{list(array.first)}{scope} is {array.value}"
        if array.count > 1:
            line += f", as are {array.count - 1:,} more of its values"
        lines.append(line)
    fill = Fix("Fill in or drop the missing values before training, where the data is read or scaled")
    masked = replace(
        _ANOMALY, summary=f"If your loss leaves them out already, the cause is elsewhere. {_ANOMALY.summary}"
    )
    return _Story(
        cause=f", and {arrays[0].path} holds {arrays[0].value}",
        explanation="One such value in a batch spreads through the gradient to every weight.",
        lines=(*lines, *batch_lines),
        fixes=(fill, masked),
    )


def _in_one_step(bad: BadLoss, batch_lines: list[str]) -> _Story:
    lines = list(batch_lines)
    if bad.searched:
        lines.append("Read again, all of its values are finite or masked")
    fixes = [_ANOMALY]
    if bad.mixed_precision:
        fixes.insert(0, Fix("Try it in float32 or bfloat16: float16 overflows at 65,504"))
    if bad.bad_weights_before:
        cause = ", because the step before had a gradient that was not finite"
    elif bad.searched:
        cause = ", in one step from finite inputs"
    else:
        cause = ", in one step"
    why = f"Look for {_USUAL}."
    if not bad.searched:
        why = f"The batch could not be read again, so it may hold NaN itself. If not, look for {_USUAL}."
        fixes.insert(0, Fix("Check each tensor of the batch before the model gets it, with torch.isfinite"))
    return _Story(cause, why, tuple(lines), tuple(fixes))


def _watch(evidence: Evidence) -> Iterator[Finding]:
    if (bad := evidence.training.bad_loss) is None:
        return
    loader = next((each for each in evidence.loaders if each.key == bad.loader), None)
    story = _story(bad, loader)
    lines = list(story.lines)
    fixes = list(story.fixes)
    if bad.before:
        losses = ", ".join(f"{loss:.4g}" for loss in bad.before)
        lines.append(f"The losses before it: {losses}")
    if bad.site:
        lines.append(f"It was given to backward() at {bad.site.quoted}")
    if bad.count > 1:
        lines.append(f"{bad.count:,} steps have had such a loss")
    if bad.bad_weights or bad.bad_weights_before:
        lines.append("The weights already hold NaN or inf, so further training is wasted")
        again = "Make the model and its optimizer again, or load a checkpoint from before this"
        fixes.append(Fix(again, follows=True))
    elif bad.bad_weights is False:
        lines.append("The weights are still finite")
    else:
        lines.append("It is not yet known whether the weights hold NaN or inf")
    yield Finding(
        "loss-not-finite",
        "warning",
        title=f"The loss became {bad.value} at step {bad.step:,}{story.cause}",
        evidence=tuple(lines),
        fixes=tuple(fixes),
        explanation=story.explanation,
        samples=story.samples,
        loader=bad.loader,
        excerpt=bad.site.excerpt if bad.site else None,
    )


LOSS_NOT_FINITE = Diagnosis(
    "loss-not-finite",
    priority=305,
    section="Data",
    manual="""A loss that was given to `backward()` is NaN or infinite. The finding says whether a sample
    holds such a value, the loss grew until it overflowed, or one step made it, and whether the weights are
    damaged. For a batch that is made by hand, it names the loop's arrays in main memory that hold one.
    It stops the cell only with `--stop-on-nan`. The training pauses once, while that batch is read again.
    Under a `GradScaler` it is the unscaled loss that counts. On CUDA it is read a step or so late, with no
    wait for the GPU; on other accelerators it is not read.""",
    watch=_watch,
)
