"""The doctor's checks, and the list of kernels, as text."""

from __future__ import annotations

from collections.abc import Iterable

from nbguard.model.check import Check
from nbguard.model.kernel import KernelStatus
from nbguard.views import status
from nbguard.views.text import printable


def render(checks: Iterable[Check]) -> str:
    lines = []
    for check in checks:
        mark = "PROBLEM" if check.status == "problem" else check.status
        lines.append(f"{mark:8}{check.name}: {check.detail}")
        lines += [f"{'':10}{check.fix}"] if check.fix else []
    return printable("\n".join(lines))


def kernel(each: KernelStatus) -> str:
    figures = status.figures(each.report) if each.report and each.state != "not-guarded" else []
    lines = [
        " · ".join(
            filter(
                None,
                [
                    f"pid {each.pid}",
                    "idle" if each.idle else each.state.replace("-", " "),
                    each.notebook,
                    *figures,
                ],
            )
        )
    ]
    lines += [f"  {each.problem}"] if each.problem else []
    lines += [f"  {f.severity} [{f.code}] {f.title}" for f in (each.report.findings if each.report else ())]
    return printable("\n".join(lines))
