"""The statements that have made each variable.

It is asked only where a value differs. If those statements are the same as in the saved run, the value
differs by chance, as a random split does. If not, it was edited.
"""

from __future__ import annotations

import functools
import linecache
import os
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field

import xxhash

from nbguard.checkpoint.identity import statements
from nbguard.checkpoint.identity.statements import CHANCE, CHANCE_WORDS, Statement
from nbguard.checkpoint.position.sites import hash_of
from nbguard.checkpoint.state.kinds import is_users_module
from nbguard.checkpoint.state.scopes import is_function

_FILE_SAMPLE = 2**24  # bytes at each end of a file that stand for it
_NOTHING: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Origin:
    # The statements that bind or change the variable itself, with the user's functions that they call.
    own: frozenset[str] = _NOTHING
    own_uses: frozenset[str] = _NOTHING
    steps: frozenset[str] = (
        _NOTHING  # the statements that have made it, and those that have made their inputs
    )
    code: frozenset[str] = _NOTHING  # the imports and definitions that all those use
    uses: frozenset[str] = _NOTHING
    parts_of: frozenset[str] = _NOTHING  # variables that change when it does
    definition: Statement | None = None
    is_seeded: bool = False  # a seed had been set when it was made

    def joined(self, other: Origin) -> Origin:
        return Origin(
            own=self.own | other.own,
            own_uses=self.own_uses | other.own_uses,
            steps=self.steps | other.steps,
            code=self.code | other.code,
            uses=self.uses | other.uses,
            parts_of=self.parts_of,
            is_seeded=self.is_seeded,
        )


@functools.lru_cache(maxsize=256)
def _content_of(path: str, size: int, changed_at: int) -> str:
    total = xxhash.xxh3_64(str(size).encode())
    with open(path, "rb") as file:
        total.update(file.read(_FILE_SAMPLE))
        file.seek(max(file.tell(), size - _FILE_SAMPLE))
        total.update(file.read(_FILE_SAMPLE))
    return total.hexdigest()


def fingerprint_of_file(path: str) -> str:
    """Empty if there is no such file."""
    try:
        facts = os.stat(path)
        return (
            _content_of(os.path.abspath(path), facts.st_size, facts.st_mtime_ns)
            if os.path.isfile(path)
            else ""
        )
    except (OSError, ValueError):
        return ""


def _users_source(outside: str) -> str:
    """Of the module that it names, if that is the user's."""
    module = sys.modules.get(outside.removeprefix("module "))
    if module is None or not outside.startswith("module ") or not is_users_module(vars(module)):
        return ""
    return "".join(linecache.getlines(str(vars(module).get("__file__"))))


def _outside_now(outside: str) -> str:
    kind, _, detail = outside.partition(" ")
    if kind == "environ":
        return hash_of(f"{detail}={os.environ.get(detail)}")
    if kind == "argv":  # a kernel's own arguments name its connection file
        return "" if "ipykernel" in sys.modules else hash_of(repr(sys.argv))
    source = _users_source(outside)
    return hash_of(source) if source else ""


@dataclass
class Origins:
    """Of the variables of one scope."""

    by_name: dict[str, Origin] = field(default_factory=dict)
    seeds: dict[str, Origin] = field(default_factory=dict)  # the last call of each function that sets one
    outer: Origins | None = None

    def copy(self) -> Origins:
        return Origins(dict(self.by_name), dict(self.seeds), self.outer)

    def find(self, name: str) -> Origin | None:
        return self.by_name.get(name) or (self.outer.find(name) if self.outer else None)

    def made_by(self, statement: Statement) -> tuple[Origin, list[Statement]]:
        """The origin of what it makes, and the definitions that it may call."""
        own = frozenset({statement.text, *map(_outside_now, statement.outside)} - {""})
        if statement.is_code:
            has_chance = any(CHANCE_WORDS.search(_users_source(each)) for each in statement.outside)
            return Origin(
                code=own, uses=frozenset({CHANCE}) if has_chance else _NOTHING, definition=statement
            ), []
        inputs = Origin(steps=own)
        called = []
        pending = list(statement.uses)
        seen = set()
        while pending:
            name = pending.pop()
            if name not in seen and (origin := self.find(name)):
                inputs = inputs.joined(origin)
                if origin.definition:
                    pending += origin.definition.uses
                    called.append(origin.definition)
            seen.add(name)
        made = Origin(
            own=own | {each.text for each in called if each.uses and not each.outside},
            own_uses=frozenset(seen),
            steps=inputs.steps,
            code=inputs.code,
            uses=inputs.uses | seen,
            parts_of=statement.parts_of,
            is_seeded=bool(self.seeds) or any(each.seeds for each in (statement, *called)),
        )
        return made, called

    def _changed_by(self, statement: Statement, called: list[Statement]) -> set[str]:
        pending = [*statement.changes, *(name for each in called for name in each.changes)]
        for function, place, variable in statement.hands:
            origin = self.find(function)
            if origin and origin.definition and place in origin.definition.changed_arguments:
                pending.append(variable)
        changed = set()
        while pending:
            name = pending.pop()
            if name not in changed and name in self.by_name and not self.by_name[name].definition:
                changed.add(name)
                pending += self.by_name[name].parts_of
        return changed

    def run(self, block: Iterable[Statement]) -> None:
        """Take in one cell, or one function's statements so far."""
        bound: set[str] = set()
        for statement in block:
            if not (statement.binds or statement.changes or statement.uses):
                continue
            origin, called = self.made_by(statement)
            if not statement.is_code:
                if statement.seeds:
                    self.seeds[statement.seeds] = origin
                for name in self._changed_by(statement, called):
                    self.by_name[name] = self.by_name[name].joined(origin)
            for name in statement.binds.union(*(each.sets_globals for each in called)):
                former = self.by_name.get(name)
                builds_on_it = name in statement.uses or (statement.is_nested and name in bound)
                if former and builds_on_it and not statement.is_code:
                    self.by_name[name] = former.joined(origin)
                else:
                    self.by_name[name] = origin
                bound.add(name)


def of_history(cells: Iterable[str]) -> Origins:
    origins = Origins()
    for source in cells:
        origins.run(statements.of_cell(source))
    return origins


def _statements_so_far(frame: types.FrameType) -> list[Statement]:
    """The last is the one that the frame is in."""
    code = frame.f_code
    source = "".join(linecache.getlines(code.co_filename))
    if is_function(frame):
        found = statements.of_function(source, code.co_name, code.co_firstlineno)
    else:
        found = statements.of_cell(source)
    return [each for each in found if each.line <= frame.f_lineno]


def of_frames(history: Origins, frames: list[types.FrameType]) -> tuple[Origins, list[Origins]]:
    """Of the globals, and of each function among the frames."""
    top = history.copy()
    of_functions = []
    call = Origin()  # of the statement that the frame before is in
    for frame in frames:
        origins = top
        if is_function(frame):
            code = frame.f_code
            given = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
            origins = Origins(dict.fromkeys(given, call), top.seeds, top)
            of_functions.append(origins)
        if so_far := _statements_so_far(frame):
            origins.run(so_far[:-1])
            call = origins.made_by(so_far[-1])[0]
    return top, of_functions
