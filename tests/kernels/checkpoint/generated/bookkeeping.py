"""Counts a training's steps, kills it, and describes its result. It is copied beside the notebook.

A resume restores whatever changes in the namespace, so this module has no variables. It keeps its counts in
files, and takes its orders from the environment.
"""

import hashlib
import json
import os
import signal
from collections import deque
from pathlib import Path

STEPS = "steps.log"  # one byte for each step
FIRST_COPY = "first-copy.json"  # the caveats, as they were when a copy was first seen
COPY_AT = "TEST_COPY_AT_STEP"
KILL_AT = "TEST_KILL_AT_STEP"

SLOW_STEPS = 4


def install(folder):
    """Let a notebook in `folder` import this module."""
    Path(folder, "bookkeeping.py").write_text(Path(__file__).read_text("utf-8"), "utf-8")


def plan_death(dice, total):
    """Return the environment variables that kill a run of `total` steps at a random step."""
    kill_at = dice.randint(6, total)
    copy_at = kill_at - dice.choice([0, 0, 1, 3])
    return {COPY_AT: str(copy_at), KILL_AT: str(kill_at)}


def take_steps(folder):
    """Return the number of steps since the last call."""
    path = Path(folder, STEPS)
    if not path.exists():
        return 0
    count = path.stat().st_size
    path.unlink()
    return count


def first_caveats(folder):
    """Return the caveats at the killed run's first copy, or None if it made no copy."""
    path = Path(folder, FIRST_COPY)
    if not path.exists():
        return None
    return json.loads(path.read_text("utf-8"))


def tick():
    """A training calls this once for each backward()."""
    with open(STEPS, "ab") as file:
        file.write(b".")
    if KILL_AT not in os.environ:
        return

    step = os.path.getsize(STEPS)
    copy_at = int(os.environ[COPY_AT])
    # These steps are far quicker than the writer. With no wait, every run would resume from its first step.
    if copy_at - SLOW_STEPS < step <= copy_at:
        wait_for_writer()
    _note_first_copy()

    if step == int(os.environ[KILL_AT]):
        if not _last_copy():
            wait_for_writer()
        _note_first_copy()
        os.kill(os.getpid(), signal.SIGKILL)


def _last_copy():
    from nbguard.run import current

    checkpoint = current.guard.scene.checkpoint()
    if checkpoint and checkpoint.at:
        return checkpoint
    return None


def wait_for_writer():
    """Then the latest copy is on disk, and the next boundary finds the writer free."""
    from nbguard.run import current

    current.guard.scene.tap.after_backward.__self__.context.writer.wait()


def _note_first_copy():
    copy = _last_copy()
    if copy and not os.path.exists(FIRST_COPY):
        Path(FIRST_COPY).write_text(json.dumps(list(copy.caveats)), "utf-8")


def summary(**values):
    """Return a line for each value, which changes if a bit of the value does, or its type."""
    lines = []
    for name, value in values.items():
        text = _describe(value)
        if len(text) > 80:
            text = f"{text[:60]}... {_hash(text.encode())}"
        lines.append(f"{name} = {text}")
    return "\n".join(lines)


def _describe(value):
    kind = type(value).__name__
    if hasattr(value, "state_dict"):
        return f"{kind}({_describe(value.state_dict())})"
    if isinstance(value, dict):
        items = [f"{key!r}: {_describe(item)}" for key, item in value.items()]
        return f"{kind}({', '.join(items)})"
    if isinstance(value, list | tuple | deque):
        return f"{kind}({', '.join(map(_describe, value))})"
    if isinstance(value, set):
        return f"{kind}({sorted(value)})"
    if hasattr(value, "tolist"):
        numbers = repr(value.tolist())
        assert "nan" not in numbers, "the training has diverged, so any two results would be equal"
        return f"{kind}({_hash(numbers.encode())}, {value.dtype})"
    assert isinstance(value, bool | int | float | str | None), f"cannot describe a {kind}"
    return repr(value)


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:10]
