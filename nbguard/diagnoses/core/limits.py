"""What the diagnoses of the machine's limits share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nbguard.diagnoses.core import (
    growth,
    wording,
    worker_groups,
)
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.code import Frames
from nbguard.model.evidence import Evidence, Holder, Loader, Resource
from nbguard.model.report import Finding, Fix
from nbguard.patterns import trends


@dataclass(frozen=True)
class Advice:
    """The parts of a finding that are the same whether the limit has been reached, or only soon will be."""

    explanation: str
    lines: list[str]
    fixes: list[Fix]
    cause: str = ""  # the end of the title
    at: Frames = ()  # the user's line that is to blame


@dataclass(frozen=True)
class Limit:
    """One of the machine's limits. It makes the finding when that is reached, and the warning before."""

    code: str
    title: str
    advise: Callable[[Evidence, Loader | None], Advice]
    resource: Resource | None = None  # which gauge measures it, if any does
    noun: str = ""  # what the warning says will run out

    def _with_cause(self, title: str, holders: tuple[Holder, ...], advice: Advice) -> str:
        if holders and self.resource != "memory":
            return f"{title.partition(',')[0]}, because {holders[0].path} keeps the loader's batches"
        return title + advice.cause

    def explain(
        self, failure: Failure, evidence: Evidence, proof: str = "", advice: Advice | None = None
    ) -> Finding | None:
        """Blame the failure on this limit. `proof` is the line that shows it, if the error's text doesn't."""
        if failure.printed:
            return None
        if advice is None:
            advice = self.advise(evidence, failure.loader)
        if not proof and failure.error:
            # torch's advice is cut off, since it only delays the failure.
            proof = wording.headline(failure.error).partition(". Communication with")[0]
        lines = [*advice.lines, proof]
        fixes = advice.fixes
        if failure.lost:
            lines.append(f"{wording.could_not_send(failure.lost)}, so the loop will never get it")
        if failure.member:
            lines += worker_groups.task_lines(failure.member)
            fixes = [
                Fix("Give the pool fewer workers or smaller pieces of work: each worker needs its own memory")
            ]
        if failure.dead and failure.loader:
            lines += wording.worker_samples(failure.loader, failure.dead)
        title = self._with_cause(self.title, evidence.host.holders, advice)
        return failure.finding(self.code, title, advice.explanation, lines, fixes, at=advice.at)

    def watch(self, evidence: Evidence) -> Iterator[Finding]:
        loader = evidence.loaders[0] if evidence.loaders else None
        growers = evidence.training.growers
        early = self.resource == "memory" and any(map(growth.is_unbounded, growers))
        for gauge in evidence.host.gauges:
            if gauge.resource != self.resource:
                continue
            if forecast := trends.forecast(gauge, loader, early):
                advice = self.advise(evidence, loader)
                title, trend = trends.forecast_lines(self.noun, gauge, forecast)
                yield Finding(
                    self.code,
                    "warning",
                    title=self._with_cause(title, evidence.host.holders, advice),
                    evidence=(trend, *advice.lines),
                    fixes=tuple(advice.fixes),
                    explanation=advice.explanation,
                    forecast=True,
                    excerpt=wording.excerpt(advice.at),
                )


def victim(failure: Failure) -> str:
    """Return the name of the command or the worker that has died."""
    if failure.child:
        return failure.child.command
    if failure.member:
        return failure.member.name
    return wording.who(failure.worker)
