"""The agent in a pool's worker or a Process: which task it has, and how it ends."""

from __future__ import annotations

import contextlib
import functools
import itertools
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nbguard.agent import libraries, worker
from nbguard.agent.facts import drop_own_frame
from nbguard.agent.labels import arguments_label, label, name_of
from nbguard.hooks import registry
from nbguard.hooks.faults import has_foreign_runtime
from nbguard.hooks.installer import Installer, install_for_good
from nbguard.record import slot as word
from nbguard.record.slot import Slot

# Naming an item takes a microsecond. Past an allowance, items that are quicker than _WORTH_S are named
# only by the block that they are in, and those quicker than _TRIVIAL_S by their chunk.
_ALLOWANCE = 512
_WORTH_S = 200e-6
_TRIVIAL_S = 4e-6
_BLOCK = 256
_write_function, _write_item = (struct.Struct(f"{at[1]}s").pack_into for at in (word.FUNCTION, word.ITEM))


class TaskWatch:
    def __init__(self, agent: worker.Agent, tasks: Any, results: Any) -> None:
        self._words = agent.slot.words
        self._function = ""
        self._paid_until = time.perf_counter() - _ALLOWANCE * _WORTH_S
        self._chunk = "", 0, 0.0  # the one before: its function, its length, and when it began
        words = self._words
        get = tasks.get
        put = results.put
        receive = tasks._reader.recv_bytes

        def received(*args: Any) -> Any:
            data = receive(*args)
            words[word.TASK] = -1
            words[word.PHASE] = word.LOADING
            return data

        def get_task(*args: Any, **kwargs: Any) -> Any:
            words[word.PHASE] = word.IDLE
            try:
                task = get(*args, **kwargs)
            except Exception as error:
                if words[word.PHASE] == word.LOADING:  # some pools catch it, and exit
                    agent.note_fatal(error)
                drop_own_frame(error)
                raise
            if task is None:
                words[word.PHASE] = word.DONE
                return None
            try:
                return self._pool_task(task) if type(task) is tuple else self._executor_task(task)
            except Exception:  # it is not built as we expect, and goes unnamed
                return task

        def put_result(*args: Any, **kwargs: Any) -> None:
            put(*args, **kwargs)
            if words[word.TASK] >= 0:
                words[word.PHASE] = word.IDLE

        install_for_good(registry.WORKER_QUEUES, tasks._reader, "recv_bytes", received)
        install_for_good(registry.WORKER_QUEUES, tasks, "_recv_bytes", received)
        install_for_good(registry.WORKER_QUEUES, tasks, "get", get_task)
        install_for_good(registry.WORKER_QUEUES, results, "put", put_result)

    def _pool_task(self, task: tuple[Any, ...]) -> Any:
        job, place, function, arguments, options = task
        self._words[word.TASK] = job
        self._words[word.POSITION] = place
        is_a_map = libraries.POOL_MAP.is_(function)
        if is_a_map or libraries.POOL_STARMAP.is_(function):
            ((mapped, chunk),) = arguments
            self._name(name_of(mapped), "")
            items = self._named(chunk, label if is_a_map else arguments_label)
            if items is not chunk:
                return job, place, function, ((mapped, items),), options
        elif libraries.DATASETS_SHARD.is_(function):
            self._name(name_of(arguments[2]["function"]), f"shard {arguments[2]['rank']} of the dataset")
        else:
            self._name(name_of(function), arguments_label(arguments) if arguments else "")
        return task

    def _executor_task(self, call: Any) -> Any:
        self._words[word.TASK] = call.work_id
        function = call.fn.func if libraries.JOBLIB_WRAPPER.is_(type(call.fn)) else call.fn
        if type(function) is functools.partial and libraries.EXECUTOR_MAP.is_(function.func):
            (chunk,) = call.args
            self._name(name_of(function.args[0]), "")
            if (items := self._named(chunk, arguments_label)) is not chunk:
                install_for_good(registry.TASK_ITEMS, call, "args", (items,))
        elif libraries.JOBLIB_BATCH.is_(type(function)):
            chunk = function.items
            self._name(name_of(chunk[0][0]), "")
            if (items := self._named(chunk, lambda each: arguments_label(each[1]))) is not chunk:
                install_for_good(registry.TASK_ITEMS, function, "items", items)
        else:
            self._name(name_of(function), arguments_label(call.args) if call.args else "")
        return call

    def _name(self, function: str, item: str) -> None:
        if function != self._function:
            self._function = function
            _write_function(self._words, word.FUNCTION[0], function.encode(errors="replace"))
        self._note(item)

    def _note(self, item: str) -> None:
        _write_item(self._words, word.ITEM[0], item.encode(errors="replace"))
        self._words[word.SENT] += 1

    def _named(self, items: Sequence[Any], describe: Callable[[Any], str]) -> Any:
        """The same items, each noted as it is taken if the kernel runs a guard."""
        now = time.perf_counter()
        function, count, began = self._chunk
        self._chunk = self._function, len(items), now
        if len(items) == 1:
            self._note(describe(items[0]))
            return items
        are_trivial = function == self._function and count > _BLOCK and now - began < count * _TRIVIAL_S
        if are_trivial or not self._words[word.GUARDED]:
            self._note(f"one of {len(items):,} items, beginning with {describe(items[0])}")
            return items
        return itertools.chain.from_iterable(self._blocks(items, describe))

    def _blocks(self, items: Sequence[Any], describe: Callable[[Any], str]) -> Iterator[Iterable[Any]]:
        rest = iter(items)
        before = 0.0
        for start in range(0, len(items), _BLOCK):
            now = time.perf_counter()
            if self._paid_until < now:
                self._paid_until = max(self._paid_until, now - _ALLOWANCE * _WORTH_S)
                for item in itertools.islice(rest, _BLOCK):
                    self._paid_until += _WORTH_S
                    self._note(describe(item))
                    yield (item,)
            else:
                left = len(items) - start
                count = left if now - before < _BLOCK * _TRIVIAL_S else min(left, _BLOCK)
                self._note(f"one of {count:,} items, beginning with {describe(items[start])}")
                yield rest if count == left else itertools.islice(rest, count)
                if count == left:
                    return
            before = now


def run(slot: Slot | str, process: Any, pooled: bool, hooks: Installer) -> None:
    """Stands in for the process's own `run`, by one of those `hooks`, and calls that."""
    hooks.remove()
    if (agent := worker.attach(slot, relay_stderr=False)) is None:
        process.run()
        return
    words = agent.slot.words
    words[word.PHASE] = word.INIT if pooled else word.LOADING
    if not has_foreign_runtime():
        agent.catch_faults()
    if pooled:
        with agent.probe("task"):
            TaskWatch(agent, *process._args[:2])
    try:
        process.run()
    except BaseException as error:
        if not isinstance(error, SystemExit) or words[word.TASK] >= 0:
            agent.note_fatal(error)
        drop_own_frame(error)
        raise
    if not pooled or words[word.PHASE] == word.IDLE:
        words[word.PHASE] = word.DONE


def await_process(slot_path: str, pooled: bool) -> None:
    """In a spawned child, which has yet to receive its Process."""
    hooks = Installer()

    def wrap(stock: Any) -> Any:
        def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(Exception):
                with_agent = functools.partial(run, slot_path, process, pooled, hooks)
                hooks.install(registry.PROCESS_AGENT, process, "run", with_agent)
            return stock(process, *args, **kwargs)

        return _bootstrap

    hooks.install(registry.CHILD_BOOTSTRAP, wrap)
