"""In a rank, hand each report to the job's store as a small, redacted status."""

from __future__ import annotations

import functools
import time
from dataclasses import replace

from nbguard.actions.action import Action, Findings, Handler
from nbguard.agent.facts import frames_from
from nbguard.model.code import Frames, own_frame
from nbguard.model.evidence import Evidence
from nbguard.model.ranks import LOST_CONNECTION, Collective, Place
from nbguard.model.report import Report, State
from nbguard.nodes import status
from nbguard.nodes.job import Job
from nbguard.nodes.link import ROLL_CALL_S, Link
from nbguard.nodes.status import Alarm, Call, Line, Status
from nbguard.patterns import waits
from nbguard.record.place import may_have_addresses
from nbguard.run.scene import Scene
from nbguard.views.redact import redact

_LAST_WORD_S = 0.25  # a store that answers takes a few milliseconds
_PRINTING_S = 0.5  # for a reader to print what its roll call has found


class ShareStatus(Action):
    name = "sharing with other ranks"

    def __init__(self, scene: Scene, commands: dict[str, Handler]) -> None:
        self.scene = scene
        self._evidence = Evidence()

    def consider(self, findings: Findings, evidence: Evidence, state: State) -> Findings:
        if self.scene.link:
            self._evidence = evidence
        return findings

    def act(self, report: Report, evidence: Evidence) -> None:
        link = self.scene.link
        if link is None:
            return
        place = evidence.distributed.place
        if place and place.collective:
            frames = place.collective.frames
        else:
            frames = self.scene.sources.frames(frames_from(self.scene.top_frame()))
        self._offer(link, report, evidence, frames)

    def after_all(self, report: Report, error: BaseException | None) -> None:
        link = self.scene.link
        if link is None:
            return
        failure = self._evidence.error
        has_lost_a_rank = failure is not None and LOST_CONNECTION.search(failure.text)
        lingers = has_lost_a_rank and link.job.store_outlives_ranks and link.works and not link.roster
        try:
            self._offer(link, report, self._evidence, failure.frames if failure else ())
        finally:
            link.close(_LAST_WORD_S)
        if lingers:  # once this rank exits, torchrun ends the one that is finding out who failed first
            time.sleep(ROLL_CALL_S + _PRINTING_S)

    def _offer(self, link: Link, report: Report, evidence: Evidence, frames: Frames) -> None:
        alerts = link.job.rank == 0 and self.scene.options.notify is not False and may_have_addresses()
        latest = replace(describe(link.job, report, evidence, frames), alerts=alerts)
        link.offer(functools.partial(status.dumps, latest, redact))


def describe(job: Job, report: Report, evidence: Evidence, frames: Frames) -> Status:
    """Return the status of this rank, which is at these frames."""
    place = evidence.distributed.place or Place()
    process = evidence.kernel
    own = own_frame(frames)
    loader = next(iter(report.loaders), None)
    error = evidence.error
    of_this_rank = [each for each in report.alarms if each.rank is None and not each.code.startswith("rank-")]
    return Status(
        rank=job.rank,
        host=job.host,
        node=job.node,
        state=report.state,
        one_block=place.one_block,
        nccl=place.nccl,
        steps=report.progress.steps if report.progress else 0,
        delivered=sum(each.delivered for each in evidence.loaders),
        epoch=loader.epoch if loader else 0,
        batch=loader.batch if loader else 0,
        total=loader.total if loader else None,
        still_for=round(min(each.still_for for each in (process, *process.children)), 1),
        blocked=waits.is_blocked_for_good(process, place.by_torchrun),
        line=Line(own.label or own.file, own.line, own.function, own.source) if own else None,
        call=_call(place.collective, job.world) if place.collective else None,
        recorded=place.recorded,
        error_kind=error.kind if error else "",
        error_message=error.message if error else "",
        alarms=tuple(
            Alarm(each.code, each.severity, each.title, each.evidence[: status.MOST_LINES])
            for each in of_this_rank[: status.MOST_ALARMS]
        ),
    )


def _call(collective: Collective, world: int) -> Call:
    """Return the collective with no list of ranks that grows with the job."""
    call = Call(collective.name, round(collective.seconds, 1), round(collective.usual, 1))
    if len(collective.needs) == world:
        return replace(call, group=collective.group)
    if len(collective.needs) <= status.MOST_ITEMS:
        return replace(call, needs=collective.needs, group=collective.group)
    return call
