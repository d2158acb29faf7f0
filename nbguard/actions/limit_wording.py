"""What the card and the exception say of a stop at a limit: why it came, and how to go on."""

from __future__ import annotations

from nbguard.model.checkpoint import Checkpoint
from nbguard.model.report import Stop
from nbguard.model.units import duration
from nbguard.run.scene import Scene

RUN_IS_OUT_OF_TIME = Stop("max-time", "Stopped as planned: the --max-time of nbguard run is over.")
RUN_IS_TERMINATED = Stop("terminated", "Stopped, because nbguard run was told to end.")
OBSERVING = "--observe never stops a cell, so --max-time and --stop-on-nan do nothing here."
CAUGHT = "The cell caught TrainingStopped, and went on."
IN_PLACE = "The cell was not at the end of a step, so it was stopped where it was."


def out_of_time(seconds: float) -> Stop:
    return Stop("max-time", f"Stopped as planned: the --max-time of {duration(seconds)} is over.")


def not_finite(in_a_row: int) -> Stop:
    why = f"Stopped by --stop-on-nan: the loss was NaN or infinite for {in_a_row:,} steps in a row."
    return Stop("not-finite", why)


def how_to_go_on(stop: Stop, scene: Scene) -> str:
    checkpoint = scene.checkpoint()
    if checkpoint is None or not checkpoint.at:
        return _with_no_checkpoint(stop, scene)
    if stop.reason == "not-finite":
        return (
            f"The last checkpoint with finite weights is kept, from {checkpoint.place}. To go on from it, "
            f"fix the cause, and run it again with {_flags(checkpoint, scene, by_name=True)}"
        )
    holds = f"A checkpoint holds the training up to {checkpoint.place}."
    by_name = checkpoint.flags.startswith("--resume-from")
    if scene.options.resume and not by_name:
        return f"{holds} To go on, run it again."
    return f"{holds} To go on, run it again with {_flags(checkpoint, scene, by_name)}"


def _with_no_checkpoint(stop: Stop, scene: Scene) -> str:
    if stop.reason == "not-finite":
        return "There is no checkpoint. Fix the cause, make the model again, and train from the start."
    if scene.options.keeps_checkpoints and scene.progress.steps:
        return "No checkpoint was saved."
    if scene.progress.steps:
        flag = "--resume" if scene.context.cell else "resume=True"
        return f"There is no checkpoint. To be able to go on from such a stop, use {flag}"
    return "To let it finish, run it again with more time."


def _flags(checkpoint: Checkpoint, scene: Scene, by_name: bool) -> str:
    """Return the flags, or the argument of `nbguard.guard`, that resume from the checkpoint."""
    if scene.options.block:
        return f'resume_from="{checkpoint.run}"' if by_name else "resume=True"
    flags = f"--resume-from {checkpoint.run}" if by_name else "--resume"
    if scene.options.checkpoint_dir:
        flags += f' --checkpoint-dir "{scene.options.checkpoint_dir}"'
    return flags
