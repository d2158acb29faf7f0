"""What the GPU's own readings show: gpu-hardware, gpu-throttled and gpu-stuck."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import Gpu, GpuState, GpuWait
from nbguard.model.report import Finding, Fix
from nbguard.model.units import counted, duration
from nbguard.rules import context, wording

STUCK_S, TIMES_LONGEST = 60.0, 10
_THROTTLED_S, _SILENT_S = 3.0, 5.0

PROGRAM_XIDS = {
    13: "an exception in a kernel",
    31: "a bad memory address",
    43: "a stopped channel",
    45: "tidying up",
}
HARDWARE_XIDS = {
    48: "a double-bit memory error",
    64: "bad memory that could not be retired",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "the GPU's firmware timed out",
    120: "an error in the GPU's firmware",
}
_WEAR_XIDS = {63: "a page of bad memory was retired", 92: "many single-bit memory errors"}
HARDWARE_FIXES = (
    Fix(
        "This is no fault of your code. Reboot the machine, or ask for another node, and go on from a "
        "checkpoint"
    ),
    Fix(
        "If it comes back, check the card's power and cooling, and show its administrator this output",
        "!nvidia-smi -q",
    ),
)
HARDWARE_WHY = "The GPU, or its driver, reports a fault of its own. Results computed since then may be wrong."
COOLING = Fix(
    "Clear the vents and fans, keep a laptop on mains power, and check the card's power cables",
    "!nvidia-smi -q -d PERFORMANCE,TEMPERATURE",
)


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu.index}" + (f" ({gpu.name})" if gpu.name else "")


def xid_line(xid: int) -> str:
    if xid in PROGRAM_XIDS:
        return f"Xid {xid} ({PROGRAM_XIDS[xid]}) points to a program, not to the hardware"
    if meaning := HARDWARE_XIDS.get(xid) or _WEAR_XIDS.get(xid):
        return f"Xid {xid}: {meaning}"
    return f"Xid {xid}, which could be a program's fault or the hardware's"


def hardware_faults(state: GpuState, assumed: bool = False) -> list[str]:
    """Of the GPUs that the kernel is known to use, or else of those that it only may."""
    lines = []
    for gpu in (gpu for gpu in state.devices if gpu.assumed == assumed):
        lines += [f"{_name(gpu)} no longer answers: {gpu.lost}"] if gpu.lost else []
        lines += [f"{_name(gpu)} reports {xid_line(xid)}" for xid in gpu.xids if xid in HARDWARE_XIDS]
        if gpu.ecc_errors:
            lines.append(
                f"{_name(gpu)} had {counted(gpu.ecc_errors, 'uncorrected ECC error')} during this run"
            )
    return lines


def silence(state: GpuState) -> list[str]:
    line = f"The NVIDIA driver has not answered a query for {duration(state.silent_for)}"
    return [line] if state.silent_for >= _SILENT_S else []


def watch(evidence: Evidence) -> Iterator[Finding]:
    state = evidence.gpu
    worn = [
        f"{_name(gpu)} reports {xid_line(x)}" for gpu in state.devices for x in gpu.xids if x in _WEAR_XIDS
    ]
    if faults := hardware_faults(state):
        yield Finding("gpu-hardware", "warning", faults[0], tuple(faults[1:]), HARDWARE_FIXES, HARDWARE_WHY)
    elif strangers := hardware_faults(state, assumed=True):
        fix = Fix("This run may be on another GPU, and unharmed. Tell whoever keeps the machine")
        yield Finding("gpu-hardware", "note", strangers[0], (), (fix,))
    elif worn:
        yield Finding(
            "gpu-hardware", "note", worn[0], (), (Fix("The run is unharmed. Tell whoever keeps the machine"),)
        )
    yield from (
        _throttled(gpu)
        for gpu in state.devices
        if not gpu.assumed and gpu.throttled_for >= _THROTTLED_S and gpu.utilisation != 0
    )
    if state.wait and state.wait.seconds >= max(STUCK_S, TIMES_LONGEST * state.wait.longest_step):
        yield _stuck(state.wait, state)


def _throttled(gpu: Gpu) -> Finding:
    hot = "heat" in gpu.throttles or "hardware heat" in gpu.throttles
    cause = "heat" if hot else "a power brake" if "power brake" in gpu.throttles else "its hardware"
    readings = [f"{gpu.temperature} °C"] * (gpu.temperature is not None) + [f"{gpu.power or 0:.0f} W"] * bool(
        gpu.power
    )
    return Finding(
        "gpu-throttled",
        # A laptop lowers its clocks in software as a matter of course. The hardware's brake halves them.
        "note" if set(gpu.throttles) <= {"heat", "power cap"} else "warning",
        f"{_name(gpu)} is being slowed down by {cause}",
        (", ".join([f"For {duration(gpu.throttled_for)} now", *readings]),),
        (COOLING,),
        "The results are still right, but the training takes longer.",
    )


def _stuck(wait: GpuWait, state: GpuState) -> Finding:
    own = own_frame(wait.frames)
    lines = wording.whereabouts(wait.frames)
    lines += [f"The longest step before took {duration(wait.longest_step)}"] if wait.longest_step else []
    for gpu in state.devices:
        if gpu.utilisation is not None:
            power = (
                f", at {gpu.power:.0f} of {gpu.power_limit:.0f} W" if gpu.power and gpu.power_limit else ""
            )
            lines.append(f"{_name(gpu)} reads {gpu.utilisation}% busy{power}")
        lines += map(xid_line, () if gpu.assumed else gpu.xids)
    return Finding(
        "gpu-stuck",
        "warning",
        f"The cell has waited {duration(wait.seconds)} for the GPU" + (f" at {own.place}" if own else ""),
        (*lines, *silence(state)),
        (
            Fix("Restart the kernel: an interrupt cannot end this wait. If the GPU stays busy, reboot"),
            context.LAUNCH_BLOCKING,
        ),
        "Work that was sent to the GPU earlier has not finished. A busy GPU and a busy core are no sign of "
        "progress: a hung GPU reads 100% too, and the wait itself spins a core.",
    )
