"""child-wants-input: a command is reading a keyboard that a notebook does not have."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbguard.diagnoses.core import stuck, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import duration

_SECRET = re.compile(r"passw|passphrase|token|username|login|api.?key", re.IGNORECASE)
_YES_OR_NO = re.compile(r"\by(es)?\b|continue|proceed|overwrite|replace|sure", re.IGNORECASE)
# For each pattern of command, the option that answers its questions in advance.
_FLAGS = {
    r"\bunzip\b": "unzip takes -o to replace files, or -n to keep them",
    r"\b(apt|apt-get|conda|mamba|pip3? uninstall|7z|ffmpeg)\b": "this command takes -y",
    r"\b(cp|mv|rm|gzip|gunzip)\b": "this command takes -f",
}


def _fixes(command: str, prompt: str) -> tuple[Fix, ...]:
    if _SECRET.search(prompt):
        return (
            Fix("Log in once from a terminal, where you can type, and then run the cell again"),
            Fix(
                "Or ask for the secret with getpass.getpass() in a cell, "
                "and pass it in an environment variable"
            ),
        )
    flag = next((f": {hint}" for pattern, hint in _FLAGS.items() if re.search(pattern, command)), "")
    asks_for_a_value = prompt.rstrip().endswith(":") and not _YES_OR_NO.search(prompt)
    if flag or not asks_for_a_value:
        piped = Fix('Or answer yes to all of its questions, by putting "yes |" before the command that asks')
    else:
        piped = Fix('Or put "echo", your answer and "|" before the command that asks')
    return Fix(f"Answer in advance, with an option{flag}"), piped


def _watch(evidence: Evidence) -> Iterator[Finding]:
    script = evidence.waits.script
    if script is None or not script.keyboard or script.can_be_answered or script.has_limit:
        return
    seconds = min(script.seconds, *(process.still_for for process in script.processes))
    if script.prompt:
        question = f"It asks: {script.prompt}"
    else:
        question = f"Process {script.keyboard} is reading the keyboard"
    finding = Finding(
        "child-wants-input",
        "warning",
        title=f"{script.command} has been waiting for an answer for {duration(seconds)}",
        evidence=(question, *wording.whereabouts(script.frames)[:1]),
        fixes=_fixes(script.command, script.prompt),
        explanation="A notebook shows what a command prints, but cannot type into it.",
        excerpt=wording.excerpt(script.frames),
    )
    if judged := stuck.judged(finding, seconds, stuck.blocked_limit(evidence.limits), evidence.limits):
        yield judged


CHILD_WANTS_INPUT = Diagnosis(
    "child-wants-input",
    priority=292,
    section="Commands, locks and the network",
    manual="""A command that the cell waits for is at a prompt, as when `!unzip` asks whether to replace a
    file. The finding has the command and its question. Only Linux shows this; elsewhere the status line says
    that the cell waits for the command.""",
    watch=_watch,
    traits=Trait.MAY_STOP | Trait.STALL | Trait.POLLS,
)
