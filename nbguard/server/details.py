"""All that the sidebar shows of one kernel."""

from __future__ import annotations

from typing import Any

from nbguard.model.kernel import KernelStatus
from nbguard.probes import nvml
from nbguard.views import markdown, text
from nbguard.views.bundle import bundle


def to_json(status: KernelStatus, output: str = "", death: KernelStatus | None = None) -> dict[str, Any]:
    """Return the status with its hidden output, and with the death of the kernel's last process, if any."""
    report = status.report
    is_earlier = death is not None and death.run != status.run
    return status.to_json() | {
        "output": text.printable(output),
        "card": bundle(report) if report else None,
        "markdown": markdown.render(report) if report else "",
        "has_no_gpu": report is not None and report.gpu_note in nvml.NO_GPU,
        "earlier_death": death.to_json() if death and is_earlier else None,
    }
