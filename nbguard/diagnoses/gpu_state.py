"""What the GPU's own readings show: gpu-throttled and gpu-stuck."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from nbguard.diagnoses.core import cuda_context, wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, in_a_log
from nbguard.diagnoses.core.gpu_wording import name_of, silence, xid_line
from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence
from nbguard.model.gpu import Gpu, GpuState, GpuWait
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import duration

STUCK_S = 60.0  # a wait for the GPU is reported after this long
TIMES_LONGEST = 10  # it must also have lasted this many times as long as the longest step before
_THROTTLED_S = 3.0  # a slowdown is reported after this long

_SLOWER = "The results are still right, but the training takes longer."
COOLING = Fix(
    "Clear the vents and fans, keep a laptop on mains power, and check the card's power cables",
    "!nvidia-smi -q -d PERFORMANCE,TEMPERATURE",
)


def watch(evidence: Evidence) -> Iterator[Finding]:
    state = evidence.gpu
    for gpu in state.devices:
        if not gpu.assumed and gpu.throttled_for >= _THROTTLED_S and gpu.utilisation != 0:
            yield _throttled(gpu)
    if state.wait and state.wait.seconds >= max(STUCK_S, TIMES_LONGEST * state.wait.longest_step):
        yield _stuck(state.wait, state)


def _throttled(gpu: Gpu) -> Finding:
    if "heat" in gpu.throttles or "hardware heat" in gpu.throttles:
        cause = "heat"
        fix = replace(COOLING, summary="Clear the vents and fans, and give the machine room for air")
    elif "power brake" in gpu.throttles:
        cause = "a power brake"
        fix = replace(COOLING, summary="Keep a laptop on mains power, and check the card's power cables")
    else:
        cause = "its hardware"
        fix = COOLING
    fix = replace(fix, summary=f"{fix.summary}. This command shows the driver's reasons")
    readings = []
    if gpu.temperature is not None:
        readings.append(f"{gpu.temperature} °C")
    if gpu.power:
        readings.append(f"{gpu.power:.0f} W")
    return Finding(
        "gpu-throttled",
        # A laptop lowers its clocks in software as a matter of course. The hardware's brake halves them.
        "note" if set(gpu.throttles) <= {"heat", "power cap"} else "warning",
        f"{name_of(gpu)} is being slowed down by {cause}",
        (", ".join([f"For {duration(gpu.throttled_for)} now", *readings]),),
        (fix,),
        _SLOWER,
    )


def _stuck(wait: GpuWait, state: GpuState) -> Finding:
    own = own_frame(wait.frames)
    lines = wording.whereabouts(wait.frames)
    if wait.longest_step:
        lines.append(f"The longest step before took {duration(wait.longest_step)}")
    for gpu in state.devices:
        if gpu.utilisation is not None:
            line = f"{name_of(gpu)} reads {gpu.utilisation}% busy"
            if gpu.power and gpu.power_limit:
                line += f", at {gpu.power:.0f} of {gpu.power_limit:.0f} W"
            lines.append(line)
        if not gpu.assumed:
            lines += map(xid_line, gpu.xids)
    return Finding(
        "gpu-stuck",
        "warning",
        f"The cell has waited {duration(wait.seconds)} for the GPU{wording.at_place(own)}",
        (*lines, *silence(state)),
        (
            Fix(
                "Restart the kernel: an interrupt cannot end this wait. If the GPU stays busy, reboot",
                kind="restart",
            ),
            cuda_context.LAUNCH_BLOCKING,
        ),
        "Work that was sent to the GPU earlier has not finished. A busy GPU and a busy core are no sign of "
        "progress: a hung GPU reads 100% too, and the wait itself keeps a CPU core busy.",
        excerpt=wording.excerpt(wait.frames),
    )


GPU_STUCK = Diagnosis(
    "gpu-stuck",
    priority=240,
    section="GPU",
    manual="""The cell has waited [too long](usage.md#slow-or-stuck) in one CUDA synchronisation.
    `--timeout` does not apply, since nothing can end that wait but a restart.""",
    watch=watch,
    traits=Trait.STALL,
)


GPU_THROTTLED = Diagnosis(
    "gpu-throttled",
    priority=320,
    section="GPU",
    manual="""Heat or a power brake has slowed the GPU for 3 s or more. It is a note when the driver does
    it, as on most laptops, and a warning when the hardware does. The ordinary power cap is neither.""",
    phrases=("Thermal Slowdown : Active", "Power Brake Slowdown : Active"),
    explain=in_a_log(
        "gpu-throttled",
        "The GPU is being slowed down by heat or a power brake",
        _SLOWER,
        COOLING,
        severity="warning",
    ),
    watch=watch,
    traits=Trait.SLOW,
)
