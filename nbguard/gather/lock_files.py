"""Evidence of a wait for a lock file. Libraries poll for those, so the wait looks like a sleep."""

from __future__ import annotations

import os
from dataclasses import replace
from types import FrameType

from nbguard.agent.facts import frames_from
from nbguard.agent.objects import is_a
from nbguard.children.awaited import beneath, working_threads
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.model.code import Frames
from nbguard.model.evidence import Evidence
from nbguard.probes.lock_files import LockProbe

_GAP_S = 1.5  # Hugging Face lets each try time out, and then tries again
_LOOK_AFTER_S = 1.0


def _has_the_users_limit(acquire: FrameType, frames: list[FrameType]) -> bool:
    """A library that sets a limit may only try again after it."""
    timeout = acquire.f_locals.get("timeout")
    is_the_users_call = str(frames[-1].f_globals.get("__name__")).startswith("filelock")
    return is_the_users_call and isinstance(timeout, (int, float)) and timeout >= 0


def _wanted_by(thread: int) -> tuple[str, bool, Frames] | None:
    """The file, whether its mere existence is the lock, and the thread's stack."""
    frames = beneath(thread)
    for frame in frames:
        module = str(frame.f_globals.get("__name__"))
        function = frame.f_code.co_name
        if (module, function) == ("torch.utils.file_baton", "wait"):
            return os.fspath(frame.f_locals["self"].lock_file_path), True, frames_from(frames[0])
        if (module.partition(".")[0], function) == ("filelock", "acquire"):
            lock = frame.f_locals.get("self")
            if is_a(lock, "filelock", "BaseFileLock") and not _has_the_users_limit(frame, frames):
                soft = is_a(lock, "filelock", "SoftFileLock")
                return os.fspath(getattr(lock, "lock_file", "")), soft, frames_from(frames[0])
    return None


class LockObserver(Observer):
    name = "lock file observer"
    in_every_cell = True
    _wanted: tuple[str, bool, Frames] | None = None
    _key: object = None
    _since = _seen_at = 0.0
    _probe: LockProbe | None = None
    _delivered = 0

    def poll(self, poll: Poll) -> None:
        before = self._delivered
        self._delivered = self.scene.progress.delivered
        wanted = (
            [_wanted_by(each) for each in working_threads(self.scene.thread)]
            if before == self._delivered
            else [None]
        )
        if wanted[0] and all(wanted):
            if (key := (wanted[0][0], self._delivered)) != self._key:
                self._key = key
                self._since = poll.now
                self._probe = None
            self._wanted = wanted[0]
            self._seen_at = poll.now
            poll.wary = True
        elif poll.now - self._seen_at > _GAP_S or before != self._delivered:
            self._wanted = self._key = None

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        if moment.final or self._wanted is None or self._seen_at - self._since < _LOOK_AFTER_S:
            return evidence
        path, by_existence, frames = self._wanted
        self._probe = self._probe or LockProbe(os.path.abspath(path), by_existence, os.getpid())
        lock = self._probe.observe(self._seen_at, self._seen_at - self._since)
        moment.cell_matters |= lock is not None and lock.holder_is == "this-kernel"
        return replace(evidence, lock=lock and replace(lock, frames=self.scene.sources.frames(frames)))
