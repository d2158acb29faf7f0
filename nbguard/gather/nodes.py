"""In a rank, link to the job's store. In one that reads it, add the other ranks to the evidence.

Rank 0 reads. So does the first rank of a node that a cell has started, since the cell reports for it.
"""

from __future__ import annotations

import os
import time
from dataclasses import replace

from nbguard.gather.collectives import PlaceObserver
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.model.evidence import Evidence, Rank
from nbguard.model.process import Death
from nbguard.model.ranks import LOST_CONNECTION, Place
from nbguard.nodes import job as jobs
from nbguard.nodes.link import ROLL_CALL_S, Link
from nbguard.patterns import waits
from nbguard.run.scene import Scene

_LOOK_EVERY_S = 0.1


class NodeObserver(Observer):
    name = "observer of other machines"
    needs = (PlaceObserver,)

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._under_a_cell = scene.context.program is not None
        self._job: jobs.Job | None = None
        self._delivered = 0

    def poll(self, poll: Poll) -> None:
        """Ask for an assessment each second while no batch comes, since each makes one status."""
        before = self._delivered
        self._delivered = self.scene.progress.delivered
        poll.wary |= self.scene.link is not None and before == self._delivered

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        place = evidence.distributed.place
        if place is None or place.world < 2:
            return evidence
        job = jobs.of_this_process()
        if job and job != self._job and not moment.final:
            self._join(job)
        link = self.scene.link
        if link is None:
            return evidence
        self.saw_something = True
        link.note_stall(_stalled_for(evidence, place))
        remote: tuple[Rank, ...] = ()
        error = evidence.error
        has_lost_a_rank = moment.final and error is not None and bool(LOST_CONNECTION.search(error.text))
        if has_lost_a_rank:
            link.hurry()
        if not (link.is_lost() or (has_lost_a_rank and not link.works)):
            remote = self._others(link, has_lost_a_rank)
        elif job or has_lost_a_rank:  # after destroy_process_group, the store's end is no news
            self.scene.faults.notify(
                f"The job's store at {link.job.store_host}:{link.job.store_port} has stopped answering. "
                "Its machine may be down. While that lasts, this rank reports alone."
            )
        place = replace(
            place,
            recorded=link.recorded,
            sees_the_job=bool(remote),
            rank_0_alerts=bool(remote) and _sends_alerts(remote[0]),
        )
        return replace(evidence, distributed=replace(evidence.distributed, place=place, remote=remote))

    def _join(self, job: jobs.Job) -> None:
        self._job = job
        if self.scene.link:
            self.scene.link.close()
            self.scene.link = None
        if self._under_a_cell and os.getenv("LOCAL_WORLD_SIZE") == str(job.world):
            return  # the cell reads every rank's record
        if job.store_port:
            is_first_here = self._under_a_cell and os.getenv("LOCAL_RANK") == "0"
            self.scene.link = Link(job, reads=job.rank == 0 or is_first_here)
        elif job.rank == 0 and not self._under_a_cell:
            self.scene.faults.notify(
                f"This job has a {job.store_kind}, and nbguard can use only a TCPStore. "
                "So each rank reports alone."
            )

    def _others(self, link: Link, has_lost_a_rank: bool) -> tuple[Rank, ...]:
        roster = link.roster
        if roster is None:
            return ()
        if roster.has_newer_format:
            self.scene.faults.notify(
                "Another rank has a newer nbguard, and cannot be seen. Upgrade this one."
            )
        ranks = roster.ranks(time.monotonic())
        if self._under_a_cell and all(rank.remote and rank.remote.nearby for rank in ranks):
            return ()
        if has_lost_a_rank:  # the training is over, so this wait holds nothing up
            deadline = time.monotonic() + ROLL_CALL_S
            while link.works and time.monotonic() < deadline and not any(map(_explains_a_loss, ranks)):
                time.sleep(_LOOK_EVERY_S)
                ranks = roster.ranks(time.monotonic())
            return tuple(map(_dead_if_unanswered, ranks))
        return tuple(map(_without_an_old_wait, ranks))


def _stalled_for(evidence: Evidence, place: Place) -> float:
    """Return for how long this rank has been in one collective, blocked, or waiting for one batch."""
    if place.collective:
        return place.collective.seconds
    if waits.is_blocked(evidence.kernel):
        return evidence.kernel.still_for
    return max((each.wait.seconds for each in evidence.loaders if each.wait and each.wait.by_cell), default=0)


def _sends_alerts(rank: Rank) -> bool:
    remote = rank.remote
    return rank.place.rank == 0 and remote is not None and remote.alerts and not remote.silent_for


def _explains_a_loss(rank: Rank) -> bool:
    """Return whether the rank has failed by itself, which would break the others' connections to it."""
    error = rank.evidence.error
    return error is not None and not LOST_CONNECTION.search(error.text)


def _dead_if_unanswered(rank: Rank) -> Rank:
    if rank.remote and rank.remote.ping == "unanswered":
        return replace(rank, alive=False, death=Death(None))
    return rank


def _without_an_old_wait(rank: Rank) -> Rank:
    """Forget the collective that a silent rank was last seen in, since it may have left that."""
    if not (rank.remote and rank.remote.silent_for and rank.place.collective):
        return rank
    distributed = replace(rank.evidence.distributed, place=replace(rank.place, collective=None))
    return replace(rank, evidence=replace(rank.evidence, distributed=distributed))
