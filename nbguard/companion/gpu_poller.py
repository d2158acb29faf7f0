"""In the companion: read the GPUs once a second while a guard runs, and note them in the record."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbguard.model import codec
from nbguard.model.gpu import Gpu
from nbguard.probes.nvml import NoNvml, Nvml
from nbguard.record import layout
from nbguard.record.notes import Notes

EVERY_S = 1.0
_IDLE_S = 5.0  # after this long between guards, Xid events that have queued up are another program's


def _encoded(gpu: Gpu) -> dict[str, Any]:
    """Only the kernel can tell which processes are its own, so all are listed, in as few bytes as will do."""
    users = [{"pid": user.pid, "memory": user.memory} for user in gpu.users]
    return {**codec.encode(replace(gpu, users=())), "users": users}


class GpuPoller:
    def __init__(self, notes: Notes, guard: Callable[[], tuple[int, bool]]) -> None:
        """`guard` gives the number of the latest guard, and whether it still runs."""
        self._notes = notes
        self._guard = guard
        self.begun = threading.Event()
        self._run = 0
        self._ecc: dict[int, int] = {}
        self._xids: list[tuple[tuple[int, str], int]] = []
        self._throttled_since: dict[int, float] = {}

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._notes.words[layout.CALL_BEGAN] = int(time.time() * 1000)
        try:
            yield
        finally:
            self._notes.words[layout.CALL_BEGAN] = 0

    def run(self) -> None:
        self.begun.wait()
        try:
            with self._calling():
                nvml = Nvml()
            self._poll(nvml)
        except NoNvml as reason:
            self._notes.note("none", why=str(reason))
        except Exception as error:
            self._notes.note("none", why=f"nbguard's GPU probe is off. ({error!r})")

    def _poll(self, nvml: Nvml) -> None:
        last = time.monotonic()
        while self.begun.wait():
            self.begun.clear()
            run, running = self._guard()
            if running:  # so there is always one more reading after the end, for a late Xid
                self.begun.set()
            at = time.time()
            with self._calling():
                gpus = list(nvml.read())
                xids = nvml.xids()
            if run != self._run:
                self._run = run
                self._ecc = {}
                self._xids = []
                self._throttled_since = {}
                xids = xids if time.monotonic() - last < _IDLE_S else []
            self._xids = list(dict.fromkeys(self._xids + xids))[:32]
            last = time.monotonic()
            self._notes.note("gpus", at=at, gpus=[_encoded(self._in_run(gpu, last)) for gpu in gpus])
            time.sleep(EVERY_S)

    def _in_run(self, gpu: Gpu, now: float) -> Gpu:
        if not set(gpu.throttles) - {"power cap"}:
            self._throttled_since.pop(gpu.index, None)
        else:
            gpu = replace(gpu, throttled_for=round(now - self._throttled_since.setdefault(gpu.index, now), 1))
        if gpu.ecc_errors is not None:
            gpu = replace(gpu, ecc_errors=gpu.ecc_errors - self._ecc.setdefault(gpu.index, gpu.ecc_errors))
        return replace(gpu, xids=tuple(xid for struck, xid in self._xids if struck == (gpu.index, gpu.uuid)))
