"""How a process ended, in words."""

from __future__ import annotations

from nbguard.model.evidence import Death
from nbguard.model.report import Fix

_FAULTS = {
    "SIGSEGV": "an invalid memory access",
    "SIGBUS": "a read of mapped memory that is gone, as when a mapped file is cut short",
    "SIGABRT": "native code gave up",
    "SIGFPE": "an arithmetic fault",
    "SIGILL": "an instruction that this CPU lacks",
    "SIGTRAP": "a trap in native code",
    "SIGSYS": "a forbidden system call",
}


FIND_THE_SENDER = Fix(
    "Find out who ended it: a job scheduler's limit, a monitoring program, or kill in a terminal. "
    "On a cluster, read the job's log; on Linux, the system's",
    "!journalctl -n 50 --no-pager",
)


def from_outside(death: Death) -> bool:
    return death.signal.startswith(("SIG", "signal", "STATUS_CONTROL_C")) and death.signal not in _FAULTS


def manner(death: Death) -> str:
    if death.signal in _FAULTS:
        return f"{death.signal} ({_FAULTS[death.signal]})"
    return death.signal or (f"exit code {death.exit_code}" if death.exit_code is not None else "an error")
