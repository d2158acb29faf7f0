"""Evidence of the first loss that is not finite. It is gathered in the training's own thread."""

from __future__ import annotations

import functools
import math
import statistics
import sys
import time
import weakref
from dataclasses import replace
from typing import Any

from nbguard.agent.facts import frames_from
from nbguard.culprit import child, loop_arrays, not_finite
from nbguard.gather.observer import Moment, Observer, Poll
from nbguard.loader.losses import LateReader, LossTap
from nbguard.loader.pool import as_samples
from nbguard.loader.recent import LATE_BY
from nbguard.loader.track import Track
from nbguard.log import optional
from nbguard.model.code import own_frame
from nbguard.model.evidence import Evidence
from nbguard.model.training import BadLoss
from nbguard.run import interrupts
from nbguard.run.scene import Scene, user_frames

_FIRST = 3  # losses, from which the typical one is taken
_MOST_NODES = 200_000
_PATIENCE_S = 1.0  # for the search, before the warning goes out without it
_CHECK_EVERY_S = 5.0  # between checks of the weights, while they are still finite


def _weights_of(loss: Any) -> list[weakref.ref[Any]]:
    """Return weak references to the parameters in the loss's graph."""
    nodes = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = {loss.grad_fn}
    for node in nodes:  # the list grows as the graph is walked
        if len(seen) >= _MOST_NODES:
            break
        fresh = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= fresh
        nodes += fresh
    return [
        weakref.ref(node.variable)
        for node in nodes
        if type(getattr(node, "variable", None)).__name__ == "Parameter"
    ]


class LossObserver(Observer):
    name = "loss observer"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._tap = LossTap(scene.tap, self._see, self._on_fault)
        self._reader = LateReader()
        self._first: list[float] = []
        self._bad: BadLoss | None = None
        self._weights: list[weakref.ref[Any]] = []
        self._shown_from = 0.0  # until then, the bad loss is held back for the search
        self._checked_at = 0.0  # when the weights were last checked
        self._told: BadLoss | None = None  # what the last assessment was given

    def open(self) -> None:
        self._tap.install()

    def close(self) -> None:
        self._tap.remove()
        with optional("Reading the last losses"):  # the CUDA context may be dead
            self._reader.collect()
            if self._bad and not self._bad.bad_weights:
                self._check_weights("bad_weights")
        self.saw_something = self._bad is not None

    def _on_fault(self, error: Exception) -> None:
        hits_the_training_too = "CUDA" in str(error) or "DataLoader worker" in str(error)
        if not hits_the_training_too:
            self.scene.faults.notify(f"nbguard's check of the loss is off; the run goes on. ({error!r})")

    def _see(self, loss: Any, scaled: bool) -> None:
        """At a call of `backward()`, ask for the loss's value. `_take` gets it once it can be read."""
        if not (self.scene.running and loss.numel() == 1):  # in a forked child, the scene does not run
            return
        tap = self.scene.tap
        track = tap.latest
        tap.steps = tap.steps + 1
        self._reader.collect()
        if self._bad and not self._bad.bad_weights and time.monotonic() - self._checked_at > _CHECK_EVERY_S:
            self._checked_at = time.monotonic()
            self._weights = self._weights or _weights_of(loss)
            self._check_weights("bad_weights")
        if tap.bad_losses and not tap.has_nan_weights and self.scene.options.stop_on_nan:
            self._look_for_nan(loss)
        # Some frameworks fetch a batch or more ahead of the step.
        ahead = min(LATE_BY - 1, max(0, track.batch - (tap.steps - track.steps_before)))
        batches = [] if self._bad else track.recent.delivered(track.batch)
        weights = []
        if loss.is_cpu and not self._bad and not math.isfinite(loss.item()):
            weights = _weights_of(loss)
        self._reader.ask(
            loss, functools.partial(self._take, tap.steps, scaled, track, batches, ahead, weights)
        )

    def _look_for_nan(self, loss: Any) -> None:
        """Ask whether this loss's weights hold NaN. Infinity does not count, since a mask may be -inf."""
        tap = self.scene.tap

        def note(has_nan: float) -> None:
            tap.has_nan_weights = bool(has_nan and tap.bad_losses)

        weights = [weight.detach() for each in _weights_of(loss) if (weight := each()) is not None]
        plain = [each for each in weights if type(each).__name__ == "Tensor" and each.device == loss.device]
        if flags := [each.isnan().any() for each in plain]:
            self._reader.ask(sys.modules["torch"].stack(flags).any(), note)

    def _note_finite(self, value: float) -> None:
        self._tap.recent.append(value)
        if len(self._first) < _FIRST:
            self._first.append(abs(value))
        self._tap.calm = len(self._first) == _FIRST

    def _take(
        self,
        step: int,
        scaled: bool,
        track: Track,
        batches: list[Any],
        ahead: int,
        weights: list[Any],
        value: float,
    ) -> None:
        """Take a loss's value. The other arguments are what `_see` noted at its step."""
        tap = self.scene.tap
        if math.isfinite(value):
            tap.bad_losses = 0
            tap.has_nan_weights = False
        else:
            tap.bad_losses += 1
        if self._bad:
            if not math.isfinite(value):
                self._bad = replace(self._bad, count=self._bad.count + 1)
        elif math.isfinite(value):
            self._note_finite(value)
        else:
            self._tap.calm = False
            site = own_frame(self.scene.sources.frames(frames_from(sys._getframe())))
            self._shown_from = time.monotonic() + _PATIENCE_S
            self._weights = weights
            typical = statistics.median(self._first or [0])
            name = "NaN" if math.isnan(value) else str(value)
            self._bad = BadLoss(
                value=name,
                step=step,
                before=tuple(self._tap.recent),
                typical=typical,
                site=site,
                loader=track.key or None,
                epoch=track.own_epoch or track.epoch,
                mixed_precision=scaled,
            )
            self._check_weights("bad_weights_before")
            self._search(track, list(map(as_samples, batches)), ahead)
            if not self._bad.searched:
                arrays = loop_arrays.search(self.scene.context.namespace, user_frames(None))
                self._bad = replace(self._bad, arrays=arrays)
            self._shown_from = 0.0

    def _check_weights(self, field: str) -> None:
        """Ask whether any weight is NaN or infinite, and put the answer in this field of the `BadLoss`."""

        def note(finite: float) -> None:
            changes: dict[str, Any] = {field: not finite}
            if self._bad:
                self._bad = replace(self._bad, **changes)

        weights = [weight.detach() for each in self._weights if (weight := each()) is not None]
        if flags := [each.isfinite().all() for each in weights if each.device == weights[0].device]:
            self._reader.ask(sys.modules["torch"].stack(flags).all(), note)

    def _search(self, track: Track, batches: list[tuple[int, ...]], ahead: int) -> None:
        """Search the batches that may have caused the bad loss for samples that are not finite."""
        bad = self._bad
        if bad is None or track.iterable or (bad.bad_weights_before and bad.step == 1):
            return
        end = len(batches)
        if bad.bad_weights_before:  # weights that held NaN already are the work of the step before
            end -= 1
        start = max(0, end - 1 - ahead)
        suspects = batches[start:end]
        passed = batches[max(0, start - 4) : start]
        self._bad = bad = replace(bad, batch=suspects[0] if suspects else ())
        if bad.batch and (source := track.recent.source):
            job = functools.partial(not_finite.search, source, suspects, passed)
            found, trouble = child.run(job, source, interrupts.is_owed)
            self._bad = replace(bad, non_finite=next(iter(found), None), searched=not trouble)

    def poll(self, poll: Poll) -> None:
        told = self._told
        bad = self._bad
        poll.news |= bad is not None and (told is None or replace(told, count=bad.count) != bad)

    def observe(self, evidence: Evidence, moment: Moment) -> Evidence:
        may_show = moment.final or time.monotonic() >= self._shown_from
        self._told = self._bad if may_show else None
        bad_loss = self._told and replace(self._told, in_a_row=self.scene.tap.bad_losses)
        return replace(evidence, training=replace(evidence.training, bad_loss=bad_loss))
