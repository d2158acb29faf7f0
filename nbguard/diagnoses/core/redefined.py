"""Explain pickle's "it's not the same object": a class or function was replaced after something took it."""

from __future__ import annotations

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Error, own_frame
from nbguard.model.report import Finding, Fix

_MOST_NAMED = 3
_SAVE_THE_WEIGHTS = Fix(
    "For a model, save only its weights, which needs no class and loses no training: give torch.save the "
    "model's .state_dict() in place of the model"
)


def finding(code: str, failure: Failure, error: Error, dotted: str, outdated: tuple[str, ...]) -> Finding:
    """Make the finding. `dotted` is the name in the error, and `outdated` are the old class's objects."""
    module, _, name = dotted.rpartition(".")
    if module == "__main__":
        how = f"when the cell that defines {name} is run again, or a decorator replaces it"
    else:
        how = f"when {module} is reloaded, as %autoreload does, or is changed by an install or a patch"
    lines = [f"{path} was made from the old {name}" for path in outdated[:_MOST_NAMED]]
    lines.append(wording.headline(error))
    if own := own_frame(error.frames):
        lines.append(f"At {own.quoted}")

    fixes = []
    if any(frame.within("/torch/serialization.py") for frame in error.frames):
        fixes.append(_SAVE_THE_WEIGHTS)
    what = outdated[0] if outdated else f"whatever uses {name}"
    again = f"Make {what} again from the new {name}, and then everything that holds it"
    if code != "unpicklable-dataset":
        again += ". For a trained model, copy the old one's weights with load_state_dict"
    fixes.append(Fix(again))
    if module != "__main__":
        fixes.append(Fix(f"If you did not reload {module} yourself, save your work and restart the kernel"))
    return failure.finding(
        code,
        f"{name} was defined again, so what uses the old {name} cannot be pickled",
        "pickle saves a class or a function by its name, and that name now means a new one. "
        f"This happens {how}.",
        lines,
        fixes,
        at=error.frames,
    )
