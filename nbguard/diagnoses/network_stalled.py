"""network-stalled: the cell waits on a connection, and no byte moves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import stuck, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import duration, size
from nbguard.patterns import waits

_AGAIN = Fix("Unless the server is known to be this slow, stop the cell and run it again")
_A_LIMIT = Fix("Give the call a time limit, so that it fails and can be tried again: most take timeout=60")
_REACH = Fix(
    "Check that this machine may reach that address: a firewall, a proxy or a VPN can drop the attempt"
)


def _watch(evidence: Evidence) -> Iterator[Finding]:
    if (wait := evidence.waits.socket) is None:
        return
    length = duration(wait.seconds)
    if wait.connecting:
        title = f"{wait.peer} has not answered for {length}"
        fixes = [_REACH]
    else:
        title = f"Nothing has come from {wait.peer} for {length}"
        fixes = [_AGAIN]
    if not wait.has_limit:
        fixes.append(_A_LIMIT)
    lines = wording.whereabouts(wait.frames)
    if wait.received:
        lines.append(f"{size(wait.received)} had come over this connection")
    why = "A connection whose other end has gone quiet raises no error, and can stay open for hours."
    finding = Finding(
        "network-stalled",
        "warning",
        title,
        tuple(lines),
        tuple(fixes),
        why,
        excerpt=wording.excerpt(wait.frames),
    )
    # A wait that has a timeout of its own gets no warning. --timeout still ends it, since libraries set
    # their own timeouts and then try again.
    warn_after = math.inf if wait.has_limit else waits.BUSY_S
    if judged := stuck.judged(finding, wait.seconds, warn_after, evidence.limits):
        yield judged
    elif wait.seconds >= (evidence.limits.glimpse or waits.BLOCKED_S):
        yield replace(finding, severity="note")


NETWORK_STALLED = Diagnosis(
    "network-stalled",
    priority=293,
    section="Commands, locks and the network",
    manual="""The cell, or a command that it runs, waits on a TCP connection where no byte moves: a note
    after 10 s, and a warning after 60 s unless the call has a timeout of its own.
    The finding has the peer, your line and, on Linux, the bytes so
    far. A server on this machine that is at work does not count. Downloads in native code, such as
    `hf_xet`'s, are not seen.""",
    watch=_watch,
    traits=Trait.MAY_STOP | Trait.STALL | Trait.POLLS,
)
