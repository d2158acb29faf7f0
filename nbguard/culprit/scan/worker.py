"""One process of `%nbguard scan`. It says where it is through shared memory, and sends only what is odd."""

from __future__ import annotations

import collections
import os
import signal
import time
import traceback
from collections.abc import Iterable
from typing import Any

from nbguard.agent import failing, shapes
from nbguard.agent.facts import describe
from nbguard.culprit import child, isolation, records
from nbguard.hooks import registry
from nbguard.hooks.installer import install_for_good
from nbguard.loader.recent import Source

STARTING = -1
FINISHED = -2  # in place of an index
MOST_NAMED = 200  # samples for one form of one part
_MOST_FORMS = 64
_TELL_EVERY_S = 0.25  # past so many forms, a part has no usual one


def work(source: Source, indices: Iterable[int], place: Any, file: Any, pipe: Any, forked: bool) -> None:
    install_for_good(registry.SEARCH_INTERRUPT, signal.SIGINT, signal.SIG_IGN)
    install_for_good(registry.SEARCH_NO_CRASH_LOG)
    if forked:
        isolation.unshare_descriptors(but=pipe.fileno())
    isolation.silence_streams()
    try:
        child.pose_as_worker(source)
    except Exception as error:
        pipe.send(("trouble", f"worker_init_fn raised {type(error).__name__}: {error}"))
        return

    def note_file(path: str) -> None:
        file.value = os.fsencode(path)[-len(file) + 1 :]

    records.on_each_open(note_file)
    _SampleTester(source.dataset, file, pipe).run(indices, place)


class _SampleTester:
    def __init__(self, dataset: Any, file: Any, pipe: Any) -> None:
        self._dataset = dataset
        self._file = file
        self._pipe = pipe
        self._seen: dict[str, dict[shapes.Form, int]] = collections.defaultdict(dict)
        self._untold: collections.Counter[tuple[str, Any]] = collections.Counter()
        self._news: list[tuple[str, Any, int, str]] = []

    def run(self, indices: Iterable[int], place: Any) -> None:
        told_at = time.monotonic()
        usual: dict[str, shapes.Form] = {}
        for index in indices:
            place[0] = index
            self._file.value = b""
            try:
                parts = list(shapes.parts(records.load(self._dataset, index)))
            except Exception as error:
                self._raised(index, error)
                continue
            usual = usual or {path: form for path, form, _ in parts}
            self._examine(index, parts, usual)
            if self._news or time.monotonic() - told_at > _TELL_EVERY_S:  # the next sample may crash it
                told_at = self._tell()
        self._tell()
        place[0] = FINISHED

    def _file_of(self, index: int) -> str:
        return os.fsdecode(self._file.value) or records.listed_file(self._dataset, index)

    def _raised(self, index: int, error: Exception) -> None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][2:]
        file = failing.file_in(error, frames) or self._file_of(index)
        self._pipe.send(("raises", describe(error, depth=0).text.partition("\n")[0][:200], index, file))

    def _examine(
        self, index: int, parts: list[tuple[str, shapes.Form, Any]], first: dict[str, shapes.Form]
    ) -> None:
        forms = {path: form for path, form, _ in parts}
        for path, form, value in parts:
            if (name := shapes.not_finite(form, value)) and name != "-inf":
                self._pipe.send(("not-finite", f"{path} holds {name}", index, self._file_of(index)))
        first.update((path, form) for path, form in forms.items() if path not in first and len(first) < 256)
        for path in first:
            form = forms.get(path, shapes.MISSING)
            seen = self._seen[path]
            if form not in seen and len(seen) >= _MOST_FORMS:
                form = "varying"
            count = seen[form] = seen.get(form, 0) + 1
            self._untold[path, form] += 1
            if count <= MOST_NAMED:
                self._news.append((path, form, index, self._file_of(index)))

    def _tell(self) -> float:
        self._pipe.send(("forms", self._news, self._untold))
        self._news = []
        self._untold = collections.Counter()
        return time.monotonic()
