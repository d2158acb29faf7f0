"""Decide on recoveries, in the watchdog's thread, and keep the list of them."""

from __future__ import annotations

import collections
from dataclasses import replace

from nbguard import rules
from nbguard.loader.mending import Mender
from nbguard.loader.tap import Tap
from nbguard.loader.track import Track
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding
from nbguard.rules import recovery
from nbguard.rules.recovery import Recovery

_KEPT = 200


class Recoverer:
    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self.enabled = False
        self._done: collections.deque[Recovery] = collections.deque(maxlen=_KEPT)
        self._counts: collections.Counter[str] = collections.Counter()
        self._refused: dict[int, Finding] = {}
        self._settled: dict[int, int] = {}

    def before_looking(self) -> None:
        """Evidence that is gathered while workers are being replaced shows only that."""
        menders = self._tap.repairs.by_track
        self._settled = {
            t.key: t.mendings for t in self._tap.tracks if not getattr(menders.get(t.key), "due", False)
        }

    def consider(self, findings: tuple[Finding, ...], evidence: Evidence, final: bool) -> tuple[Finding, ...]:
        """The findings, without those that are being recovered from."""
        if not self.enabled:
            return findings
        tracks = {track.key: track for track in self._tap.tracks}
        for loader in (loader for loader in evidence.loaders if loader.key in tracks):
            track, mender = tracks[loader.key], self._tap.repairs.by_track.get(loader.key)
            self._note_unsent(track, loader, evidence, None if final else mender)
            own = [f for f in findings if f.loader == loader.key and recovery.concerns(f, loader)]
            if loader.key in self._refused:
                refused = self._refused[loader.key]
                findings = (refused, *(f for f in findings if f.code != refused.code and f not in own))
            elif final and loader.iterable and evidence.error:  # torch has raised before we could
                why = recovery.NOT_RESUMABLE
                dead = [f for f in findings if f.loader == loader.key and f.code in recovery.TAINTING]
                findings = tuple(recovery.given_up(f, why) if f in dead else f for f in findings)
            elif own and (mender or loader.iterable or track.key in self._tap.repairs.mended):
                kept = [] if final else self._act(own[0], loader, track, mender, evidence)
                harmless = (
                    not final
                    or bool(mender and mender.due)
                    or (evidence.error is None and not loader.iterable)
                )
                findings = (*kept, *(f for f in findings if f not in own or not harmless))
        return findings

    def _act(
        self, finding: Finding, loader: Loader, track: Track, mender: Mender | None, evidence: Evidence
    ) -> list[Finding]:
        if self._settled.get(track.key) != track.mendings or (mender and mender.due):
            return []
        if recovery.is_premature(finding, loader, evidence.timeout) or not (mender or loader.iterable):
            return []
        if loader.iterable and finding.severity == "warning" and finding.code != "worker-stuck":
            return [finding]  # the loop may never get as far as that batch
        room = recovery.smaller(mender.size) if mender and finding.code in recovery.SHORTAGES else None
        earlier = [each for each in self._done if each.finding.loader == loader.key]
        if not room and (why := recovery.refusal(finding, loader, earlier)):
            self._refused[loader.key] = recovery.given_up(finding, why)
            return [self._refused[loader.key]]
        if finding.code in recovery.TAINTING and not loader.lost:
            track.tainted.update(finding.samples)
        if mender:
            mender.order(room)
            self._add(Recovery(finding, loader.epoch, loader.delivered, True, room))
        return []

    def _note_unsent(self, track: Track, loader: Loader, evidence: Evidence, mender: Mender | None) -> None:
        while track.unsent:
            alone = replace(loader, lost=(track.unsent.popleft(),), workers=(), wait=None, error=None)
            for finding in rules.diagnose(Evidence(cell=evidence.cell, loaders=(alone,), host=evidence.host)):
                if finding.worker is None:
                    continue
                self._add(Recovery(finding, loader.epoch, loader.delivered, False))
                settled = mender and not mender.due and self._settled.get(track.key) == track.mendings
                if (
                    mender
                    and settled
                    and finding.code in recovery.SHORTAGES
                    and (room := recovery.smaller(mender.size))
                ):
                    mender.order(room)
                    self._add(Recovery(finding, loader.epoch, loader.delivered, True, room))

    def _add(self, done: Recovery) -> None:
        self._done.append(done)
        self._counts[done.finding.code] += 1

    def with_notes(self, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        if not self._counts:
            return findings
        return tuple(sorted(recovery.with_notes(findings, self._done, self._counts), key=rules.rank))
