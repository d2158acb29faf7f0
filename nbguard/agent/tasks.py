"""The agent in a pool's worker or a Process: which task it has, and how it ends."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib
import itertools
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nbguard.agent import worker
from nbguard.agent.labels import arguments_label, label, name_of
from nbguard.agent.stacks import has_foreign_runtime
from nbguard.record import slot as word
from nbguard.record.slot import Slot

# Naming an item takes a microsecond. Past an allowance, items that are quicker than _WORTH_S are named
# only by the block that they are in, and those quicker than _TRIVIAL_S by their chunk.
_ALLOWANCE, _WORTH_S, _TRIVIAL_S, _BLOCK = 512, 200e-6, 4e-6, 256
_write_function, _write_item = (struct.Struct(f"{at[1]}s").pack_into for at in (word.FUNCTION, word.ITEM))
_catches_faults = False


class TaskWatch:
    def __init__(self, agent: worker.Agent, tasks: Any, results: Any) -> None:
        self._words, self._function = agent.slot.words, ""
        self._paid_until = time.perf_counter() - _ALLOWANCE * _WORTH_S
        self._chunk = "", 0, 0.0  # the one before: its function, its length, and when it began
        words, get, put, receive = self._words, tasks.get, results.put, tasks._reader.recv_bytes

        def received(*args: Any) -> Any:
            data = receive(*args)
            words[word.TASK], words[word.PHASE] = -1, word.LOADING
            return data

        def get_task(*args: Any, **kwargs: Any) -> Any:
            words[word.PHASE] = word.IDLE
            try:
                task = get(*args, **kwargs)
            except Exception as error:
                if words[word.PHASE] == word.LOADING:  # some pools catch it, and exit
                    agent.note_fatal(error)
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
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

        tasks._reader.recv_bytes = tasks._recv_bytes = received
        tasks.get, results.put = get_task, put_result

    def _pool_task(self, task: tuple[Any, ...]) -> Any:
        job, place, function, arguments, options = task
        self._words[word.TASK], self._words[word.POSITION] = job, place
        name = name_of(function)
        if name in ("mapstar", "starmapstar"):
            ((mapped, chunk),) = arguments
            self._name(name_of(mapped), "")
            items = self._named(chunk, label if name == "mapstar" else arguments_label)
            return job, place, function, ((mapped, items),), options
        if name == "_write_generator_to_queue":  # Hugging Face's datasets.map
            self._name(name_of(arguments[2]["function"]), f"shard {arguments[2]['rank']} of the dataset")
        else:
            self._name(name, arguments_label(arguments) if arguments else "")
        return task

    def _executor_task(self, call: Any) -> Any:
        self._words[word.TASK] = call.work_id
        name = name_of(call.fn)
        if name == "_process_chunk":
            self._name(name_of(call.fn.args[0]), "")
            call.args = (self._named(call.args[0], arguments_label),)
        elif name in ("BatchedCalls", "_TracebackCapturingWrapper"):  # joblib's
            batch = getattr(call.fn, "func", call.fn)
            self._name(name_of(batch.items[0][0]), "")
            batch.items = self._named(batch.items, lambda each: arguments_label(each[1]))
        else:
            self._name(name, arguments_label(call.args) if call.args else "")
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
        """The same items, each noted as it is taken."""
        now = time.perf_counter()
        (function, count, began), self._chunk = self._chunk, (self._function, len(items), now)
        if len(items) == 1:
            self._note(describe(items[0]))
            return items
        if function == self._function and count > _BLOCK and now - began < count * _TRIVIAL_S:
            self._note(f"one of {len(items):,} items, beginning with {describe(items[0])}")
            return items
        return itertools.chain.from_iterable(self._blocks(items, describe))

    def _blocks(self, items: Sequence[Any], describe: Callable[[Any], str]) -> Iterator[Iterable[Any]]:
        rest, before = iter(items), 0.0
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


def run(slot: Slot | str, process: Any, pooled: bool) -> None:
    """Stands in for the process's own `run`, and calls that."""
    global _catches_faults
    vars(process).pop("run", None)
    if (agent := worker.attach(slot, relay_stderr=False)) is None:
        process.run()
        return
    words = agent.slot.words
    words[word.PHASE] = word.INIT if pooled else word.LOADING
    if not has_foreign_runtime():
        agent.catch_faults()
        _catches_faults = True
    if pooled:
        with agent.probe("task"):
            TaskWatch(agent, *process._args[:2])
    try:
        process.run()
    except BaseException as error:
        if not isinstance(error, SystemExit) or words[word.TASK] >= 0:
            agent.note_fatal(error)
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise
    if not pooled or words[word.PHASE] == word.IDLE:
        words[word.PHASE] = word.DONE


def await_process(slot_path: str, package: str, pooled: bool) -> None:
    """In a spawned child, which has yet to receive its Process."""
    base = importlib.import_module(f"{package}.process").BaseProcess
    stock = base._bootstrap

    def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        base._bootstrap = stock
        with contextlib.suppress(Exception):
            vars(process)["run"] = functools.partial(run, slot_path, process, pooled)
        return stock(process, *args, **kwargs)

    base._bootstrap = _bootstrap


def leave_faults_to_a_guard() -> None:
    """This process has turned out to train, and its own record is the better place for them."""
    if _catches_faults:
        faulthandler.disable()
