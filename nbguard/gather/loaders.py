"""Evidence of every DataLoader that the tap, our wrappers on torch's loader classes, has seen."""

from __future__ import annotations

from dataclasses import replace

from nbguard.gather.loader import LoaderReader
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.loader.repair import teardown
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding
from nbguard.model.traits import Trait
from nbguard.run.scene import Scene


class LoadersObserver(Observer):
    name = "loader observer"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._readers: dict[int, LoaderReader] = {}

    def open(self) -> None:
        self.scene.tap.install()
        self.scene.tap.note_older(self.scene.context.namespace)

    def close(self) -> None:
        self.scene.tap.remove()
        self.saw_something = bool(self.scene.progress.tracks)

    def poll(self, poll: Poll) -> None:
        for track in self.scene.progress.tracks:
            if not track.epoch:
                continue
            poll.news |= not self._readers  # so that the card shows the first one at once
            if track.key not in self._readers and (track.busy or track.error or track.emptiness):
                self._readers[track.key] = LoaderReader(track, self.scene)
                poll.news |= bool(track.pool)
            if reader := self._readers.get(track.key):
                poll.news |= reader.poll(poll.now, self.scene.options.timeout)
            poll.explained |= bool(track.waiter)

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        scene = self.scene
        tracks = [track for track in self.scene.progress.tracks if track.epoch]
        if evidence.error:
            teardown.await_deaths(tracks)
        tracks.sort(key=lambda track: (not track.waiter, -track.last_seen))
        self._readers = {t.key: self._readers.get(t.key) or LoaderReader(t, scene) for t in tracks}
        readers = self._readers.values()
        asked = bool(scene.stacks_wanted_by)
        failed = evidence.error is not None
        loaders = [
            each.observe(moment.now, evidence.limits.timeout, moment.final, failed, stacks=asked)
            for each in readers
        ]
        moment.cell_matters |= any(reader.looking for reader in readers)
        for reader in readers:
            for worker in reader.workers:
                for notice in worker.member.broken_probes:
                    scene.faults.notify(notice)
        return replace(evidence, loaders=tuple(loaders))

    def follow_up(self, evidence: Evidence, findings: dict[Finding, Trait], moment: Moment) -> Evidence:
        for finding, traits in findings.items():
            if Trait.SLOW in traits and finding.loader in self._readers:
                self._readers[finding.loader].profile.go_on()
        return evidence
