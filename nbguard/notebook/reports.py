"""Show a report when no guard is running: for `%nbguard report`, and for the last kernel's death."""

from __future__ import annotations

import uuid
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbguard.diagnoses.core.engine import diagnose
from nbguard.diagnoses.core.status import exception_words
from nbguard.guarding.assessment import environment
from nbguard.model.evidence import Evidence
from nbguard.model.report import Report
from nbguard.outside.postmortem import untold_death
from nbguard.views import markdown
from nbguard.views.bundle import bundle

if TYPE_CHECKING:
    from nbguard.notebook.session import Session


def _publish(shell: Any, report: Report) -> None:
    data = bundle(replace(report, retold=True))
    shell.display_pub.publish(data, transient={"display_id": uuid.uuid4().hex})


def show_last(session: Session) -> None:
    if error := session.failure:
        session.failure = None
        findings = diagnose(Evidence(error=error))
        session.last = Report(findings, "failed", environment=environment(), error=exception_words(error))
    if session.last is None:
        print("nbguard has no report yet. Put %%guarded_train at the top of a cell, and run it.")
        return
    if session.in_kernel:
        _publish(session.shell, session.last)
    print(markdown.render(session.last), end="")


def tell_of_last_kernel(session: Session) -> None:
    if report := untold_death(session.resources.owner()):
        session.last = report
        _publish(session.shell, report)
