"""A value that its layer cannot take: index-out-of-range, label-out-of-range and bce-out-of-range.

The `Culprit` is the result of the search for the sample that holds that value.
"""

from __future__ import annotations

import re
from dataclasses import replace

from nbguard.diagnoses.core import cuda_context, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import own_frame
from nbguard.model.culprit import INDEXED, ONE_HOT, Culprit, Kind
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import counted
from nbguard.patterns.bad_values import ANY_INDEX, PHRASES, kinds_in
from nbguard.patterns.errors import CUDA, says

# The title and the explanation for each kind of value. The title is used when no value was found.
_GENERAL: dict[Kind, tuple[str, str]] = {
    "index": (
        "An index is outside an embedding, or another tensor",
        "An embedding of N rows takes the ids 0 to N - 1.",
    ),
    "label": (
        "A label is outside the model's classes",
        "With N classes, the labels must run from 0 to N - 1.",
    ),
    "probability": (
        "Binary cross-entropy got a value that is not between 0 and 1",
        "BCELoss takes probabilities and targets from 0 to 1, and NaN is neither.",
    ),
}
_LATE = " A GPU reports this late, so the traceback may point at the wrong line."


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    if failure.error is None or failure.printed or failure.lost or failure.dead or evidence.gpu.died_earlier:
        return None
    if failure.worker is not None and not failure.logged:
        return None
    on_gpu = cuda_context.is_dead(failure, evidence.gpu, evidence.blame)
    asserts = evidence.gpu.asserts if on_gpu else ()
    searched = evidence.blame.culprit
    stated = kinds_in("\n".join(asserts) or failure.text)
    # Where nothing says that an assert has failed, a mere candidate is no reason to think so.
    if searched and searched.samples and (stated or on_gpu or not says(failure.text, CUDA)):
        kind = searched.kind
    elif stated:
        kind = stated[0]
    else:
        return None
    culprit = searched or Culprit(kind)
    loader = next((each for each in evidence.loaders if each.key == culprit.loader), failure.loader)

    lines = _search_lines(culprit, loader) if searched else []
    lines += asserts[:1]
    headline = wording.headline(failure.error)
    if not (asserts and "Assertion" in headline):
        lines.append(headline)
    frames = () if on_gpu else failure.error.frames
    if own := own_frame(frames):
        lines.append(f"At {own.quoted}")

    general_title, explanation = _GENERAL[kind]
    fixes = _fixes(culprit, loader, on_gpu)
    if on_gpu and not evidence.gpu.launch_blocking:
        explanation += _LATE
        if not culprit.certain:
            fixes.append(cuda_context.LAUNCH_BLOCKING)
    title = _title(kind, culprit, loader) or general_title
    # A title may begin with a variable's name, whose case must stay.
    title = re.sub(r"^(the|sample) ", lambda word: word[0].capitalize(), title)
    finding = failure.finding(_BY_KIND[kind].code, title, explanation, lines, fixes, at=frames)
    return replace(finding, samples=culprit.samples)


def _title(kind: Kind, culprit: Culprit, loader: Loader | None) -> str:
    """Return a title that names the bad value, or "" if the search found neither it nor its sample."""
    if culprit.samples:
        sentence = _sentence(culprit, loader)
        return sentence if culprit.certain else f"Candidate: {sentence}"
    if not culprit.value:
        return ""
    if kind == "label":
        return f"The loss was given label {culprit.value}{_but(culprit, _layer(culprit))}"
    return f"{_layer(culprit)} was given {culprit.value}{_but(culprit, 'it')}"


def _layer(culprit: Culprit) -> str:
    if culprit.layer:
        return culprit.layer
    return "the embedding" if culprit.kind == "index" else "the model"


def _but(culprit: Culprit, subject: str) -> str:
    """Return the end of a title, which says what the layer can take. `subject` is what to call the layer."""
    if culprit.size is None:
        return ", which is not between 0 and 1"
    verb = "takes" if culprit.layer == ONE_HOT else "scores"
    classes = counted(culprit.size, "class", "classes")
    has = f"has {culprit.size} rows" if culprit.kind == "index" else f"{verb} {classes}"
    return f", but {subject} {has} (0 to {culprit.size - 1})"


def _sentence(culprit: Culprit, loader: Loader | None) -> str:
    """Say which sample has which value, and why that value is wrong."""
    if culprit.by_collate:
        source = "collate_fn adds"
    else:
        source = f"{wording.sample_of(loader, culprit.samples[0])} has"
    value = culprit.value
    if len(culprit.position) == 1:
        value += f" at position {culprit.position[0]}"
    elif culprit.position:
        value += f" at position {culprit.position}"
    if culprit.kind == "probability":
        if "input" in culprit.layer:
            return f"{source} {value}, which makes the model's output NaN"
        return f"{source} {value}, but a target must be from 0 to 1"
    if culprit.kind == "label":
        noun = "label"
    elif culprit.position:
        noun = "token"
    else:
        noun = "id"
    return f"{source} {noun} {value}{_but(culprit, _layer(culprit))}"


def _search_lines(culprit: Culprit, loader: Loader | None) -> list[str]:
    """Return lines that tell what the search for the sample found, and how sure that is."""
    reader = f"the file reader ({culprit.reader})" if culprit.reader else "the file reader"
    shared = [handle.path for handle in loader.handles] if loader else []
    suspect = [f"The workers share {path}, so {reader} may be the cause" for path in shared[:1]]
    if not culprit.samples:
        why = culprit.doubt or f"none of the last {culprit.examined} holds such a value"
        lines = [f"The sample was not found: {why}"]
        if culprit.repeatable is False:
            lines.append("The samples read differently each time, so a random transform may have made it")
        elif culprit.examined and not (culprit.doubt or shared):
            lines.append("So the value is probably made after loading, by your loop or inside the model")
        return lines + suspect
    lines = [f"The value is in {culprit.part}"]
    if culprit.inner_sample is not None and loader:
        lines.append(f"That sample is item {culprit.inner_sample} of the whole {loader.dataset}")
    if len(culprit.samples) > 1 and not culprit.by_collate:
        lines.append(f"The same batch has {counted(len(culprit.samples) - 1, 'more such sample')}")
    if culprit.from_one:
        lines.append("None of them is 0, so they seem to be counted from 1")
    if not culprit.certain:
        lines.append(f"This is not certain: {culprit.doubt}")
    if culprit.repeatable and not shared:
        lines.append(f"It reads the same each time, so it is in the data, and {reader} is not the cause")
    return lines + suspect


def _fixes(culprit: Culprit, loader: Loader | None, on_gpu: bool) -> list[Fix]:
    value = culprit.value
    look = []
    if culprit.samples and not culprit.by_collate:
        when = " after the restart" if on_gpu else ""
        code = wording.sample_of(loader, culprit.samples[0]) if loader and loader.data else ""
        look.append(Fix(f"Look at the sample{when}, and fix it or leave it out", code))
    if value in ("NaN", "inf", "-inf"):
        clean = Fix(
            "Replace missing values before training, as torch.nan_to_num does. A sigmoid does not remove NaN"
        )
        diverged = Fix(
            "The training may have diverged: lower the learning rate, and look for log(0) or 0 / 0"
        )
        if culprit.samples:
            return [*look, clean]
        samples_are_finite = culprit.examined and not culprit.doubt and culprit.repeatable is not False
        return [diverged] if samples_are_finite else [diverged, clean]
    if culprit.kind == "probability":
        if "target" in culprit.layer:
            return [
                Fix("Make the targets 0 or 1. From 0/255 or -1/1, (targets > 0).float() does that"),
                *look,
            ]
        raw = Fix("Give the raw scores to nn.BCEWithLogitsLoss, which applies the sigmoid itself")
        if value:
            return [raw]
        return [raw, Fix("If the model ends in a sigmoid already, look for NaN in its input")]
    if culprit.from_one:
        what = "label" if culprit.kind == "label" else "id"
        return [Fix(f"Count from 0: subtract 1 from each {what}, where the data is made or read")]
    number = int(value) if value.lstrip("-").isdecimal() else None
    if culprit.kind == "label":
        may_be_padding = number is not None and (number < 0 or number == 255)
        if may_be_padding and culprit.layer == ONE_HOT:
            return [Fix(f"If {value} means padding or no label, leave those out before one_hot"), *look]
        if may_be_padding:
            return [Fix(f"If {value} means padding or no label, give the loss ignore_index={value}"), *look]
        fixes = [*look, _enlarge(culprit, "output", "label")]
        if not value:
            fixes.append(Fix("Check for labels that start at 1, or are -1"))
        return fixes
    if number is not None and number < 0 and culprit.layer == INDEXED:
        return [Fix(f"If {value} means padding, replace it with 0 and mask the result"), *look]
    if number is not None and number < 0:
        return [Fix("Ids cannot be negative: pad with 0, and give the embedding padding_idx=0"), *look]
    return [_enlarge(culprit, "row", "id"), *look]


def _enlarge(culprit: Culprit, unit: str, value: str) -> Fix:
    """Return the advice to make the layer larger.

    It has no code, since a layer that took the old one's place would lose its weights and its optimizer.
    """
    if culprit.highest is None:
        return Fix(
            f"If the {value}s are right, give {_layer(culprit)} one {unit} for each, where you make it"
        )
    size = culprit.highest + 1
    unit = "classes" if culprit.layer == ONE_HOT else unit + "s"
    recipe = f": nn.{culprit.recipe.format(size)}" if culprit.recipe else ""
    return Fix(
        f"The {value}s reach {culprit.highest}. If they are right, give {_layer(culprit)} at least "
        f"{size} {unit}{recipe}"
    )


INDEX_OUT_OF_RANGE = Diagnosis(
    "index-out-of-range",
    priority=130,
    section="Data",
    manual="""An id is outside an embedding's rows, or an index from a sample is outside a tensor.""",
    phrases=PHRASES["index"],
    details=ANY_INDEX,
    infer=explain,
    traits=Trait.NEEDS_RESTART,
)


LABEL_OUT_OF_RANGE = Diagnosis(
    "label-out-of-range",
    priority=140,
    section="Data",
    manual="""A label is outside 0 to N - 1. The finding says when labels seem to be counted from 1, and
    offers `ignore_index` for padding values.""",
    phrases=PHRASES["label"],
    infer=explain,
    traits=Trait.NEEDS_RESTART,
)


BCE_OUT_OF_RANGE = Diagnosis(
    "bce-out-of-range",
    priority=150,
    section="Data",
    manual="""Binary cross-entropy got a value outside 0 to 1. Use `BCEWithLogitsLoss` for raw scores. If
    the value is NaN, no sigmoid cures it.""",
    phrases=PHRASES["probability"],
    infer=explain,
    traits=Trait.NEEDS_RESTART,
)
_BY_KIND: dict[Kind, Diagnosis] = {
    "label": LABEL_OUT_OF_RANGE,
    "probability": BCE_OUT_OF_RANGE,
    "index": INDEX_OUT_OF_RANGE,
}
