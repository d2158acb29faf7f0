"""The statements that have made each variable.

It is asked only where a value differs. If those statements are the same as in the saved run, the value
differs by chance, as a random split does. If not, it was edited.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import shlex
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nbguard.checkpoint.position.sites import hash_of, last_name
from nbguard.checkpoint.state.kinds import is_users_module
from nbguard.checkpoint.state.scopes import is_function

_CHANGING_METHODS = frozenset(
    [
        "add",
        "append",
        "apply",
        "clear",
        "extend",
        "insert",
        "load_state_dict",
        "pop",
        "remove",
        "reverse",
        "shuffle",
        "sort",
        "update",
    ]
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_DEEPEST_RUN = 4  # of files that %run one another


@dataclass(frozen=True)
class Statement:
    line: int
    text: str  # a hash
    binds: frozenset[str] = frozenset()
    changes: frozenset[str] = frozenset()  # in place
    uses: frozenset[str] = frozenset()
    is_nested: bool = False  # so it may not have run
    is_code: bool = False  # an import or a definition, whose uses count when it is called
    sets_globals: frozenset[str] = frozenset()  # when it is called
    seeds: str = ""  # the function that it sets a seed with
    outside: tuple[
        str, ...
    ] = ()  # what it may read from outside: arguments, variables of the environment, files


@dataclass(frozen=True)
class Origin:
    own: frozenset[str] = frozenset()  # the statements that bind or change the variable itself
    own_uses: frozenset[str] = frozenset()
    steps: frozenset[str] = frozenset()  # those, and the ones that have made their inputs
    code: frozenset[str] = frozenset()  # the imports and definitions that all those use
    uses: frozenset[str] = frozenset()
    definition: Statement | None = None
    is_seeded: bool = False  # a seed had been set when it was made

    def joined(self, other: Origin) -> Origin:
        return Origin(
            self.own | other.own,
            self.own_uses | other.own_uses,
            self.steps | other.steps,
            self.code | other.code,
            self.uses | other.uses,
            other.definition,
            self.is_seeded,
        )


def _root(node: ast.AST) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _changed_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        yield _root(node)
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        name = last_name(call.func)
        if name in ("shuffle", "setattr") or (name.endswith("_") and "init" in ast.unparse(call.func)):
            yield from map(_root, call.args[:1])
        elif (
            name in _CHANGING_METHODS
            or name.endswith("_")
            or any(each.arg == "inplace" for each in call.keywords)
        ):
            yield _root(call.func)


def _outside_of(nodes: list[ast.AST]) -> tuple[str, ...]:
    names = {last_name(each) for each in nodes}
    found = ["argv"] if names & {"argv", "parse_args", "parse_known_args"} else []
    if names & {"environ", "getenv"}:
        constants = (each.value for each in nodes if isinstance(each, ast.Constant))
        found += [f"environ {each}" for each in constants if isinstance(each, str)]
    for each in nodes:
        if isinstance(each, _IMPORTS):
            modules = (
                [each.module or ""] if isinstance(each, ast.ImportFrom) else [one.name for one in each.names]
            )
            found += [f"module {module}" for module in modules]
    return tuple(found)


def _describe(parts: list[ast.AST], line: int, around: Statement | None) -> Statement:
    """`parts` is one simple statement, or the head of a compound one."""
    first = parts[0]
    nodes = [each for part in parts for each in ast.walk(part)]
    names = [each for each in nodes if isinstance(each, ast.Name)]
    binds = {each.id for each in names if not isinstance(each.ctx, ast.Load)}
    uses = {each.id for each in names if isinstance(each.ctx, ast.Load)}
    private = {
        each.id
        for node in nodes
        if isinstance(node, ast.comprehension)
        for each in ast.walk(node.target)
        if isinstance(each, ast.Name)
    }
    changes = {name for node in nodes for name in _changed_by(node)}
    sets_globals: set[str] = set()
    calls = (each.func for each in nodes if isinstance(each, ast.Call))
    seeds = next((ast.unparse(each) for each in calls if "seed" in last_name(each).lower()), "")
    if isinstance(first, _DEFINITIONS):
        sets_globals = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        private = (binds | {each.arg for each in nodes if isinstance(each, ast.arg)}) - sets_globals
        binds, changes = {first.name}, set()
    elif isinstance(first, _IMPORTS):
        binds = {(each.asname or each.name).partition(".")[0] for each in first.names}
    else:
        binds -= private
        if isinstance(first, ast.AugAssign):
            uses |= binds
    return Statement(
        line=line,
        text=hash_of((around.text if around else "") + "".join(map(ast.dump, parts))),
        binds=frozenset(binds),
        changes=frozenset(changes - {""}),
        uses=frozenset(uses - private) | (around.uses if around else frozenset()),
        is_nested=around is not None,
        is_code=isinstance(first, (*_DEFINITIONS, *_IMPORTS)),
        sets_globals=frozenset(sets_globals),
        seeds=seeds,
        outside=_outside_of(nodes),
    )


def _source_inside(statement: ast.stmt) -> str | None:
    """The code that a magic runs: a `%%time` cell, or the file of a `%run`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [_, _, ast.Constant(str(body))])):
            return "\n".join(line for line in body.splitlines() if not line.startswith(("%", "!")))
        case ast.Expr(
            ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant("run"), ast.Constant(str(line))])
        ):
            with contextlib.suppress(OSError, ValueError, StopIteration):
                name = next(word for word in shlex.split(line, posix=False) if not word.startswith("-"))
                return Path(name.strip("\"'")).read_text(encoding="utf-8-sig")
    return None


def _flatten(
    body: list[ast.stmt], around: Statement | None, depth: int, line: int = 0
) -> Iterator[Statement]:
    for statement in body:
        at = line or statement.lineno
        if (source := _source_inside(statement)) is not None and depth < _DEEPEST_RUN:
            yield from _flatten(_parse(source), around, depth + 1, at)
        elif isinstance(statement, _DEFINITIONS) or not hasattr(statement, "body"):
            yield _describe([statement], at, around)
        else:
            inner = [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.stmt)]
            for handler in getattr(statement, "handlers", ()):
                inner += handler.body
            heads = [
                each for each in ast.iter_child_nodes(statement) if isinstance(each, (ast.expr, ast.withitem))
            ]
            head = _describe([ast.Pass(), *heads], at, around)
            yield head
            # The options of a guard, or a file that is open, are no input of what the block makes.
            yield from _flatten(inner, around if isinstance(statement, ast.With) else head, depth, line)


def _parse(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return []


_cached_parse = functools.lru_cache(maxsize=16)(_parse)


@functools.lru_cache(maxsize=4096)
def _cell_statements(source: str) -> tuple[Statement, ...]:
    return tuple(_flatten(_parse(source), None, 0))


def _statements_of(source: str) -> tuple[Statement, ...]:
    if "run_line_magic('run'" in source:  # the file may have changed
        return _cell_statements.__wrapped__(source)
    return _cell_statements(source)


@functools.lru_cache(maxsize=64)
def _function_statements(source: str, name: str, first_line: int) -> tuple[Statement, ...]:
    for node in ast.walk(ast.Module(_cached_parse(source), [])):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == first_line:
                return tuple(_flatten(node.body, None, 0))
    return ()


def _outside_now(name: str) -> str:
    kind, _, detail = name.partition(" ")
    if kind == "environ":
        return hash_of(f"{detail}={os.environ.get(detail)}")
    if kind == "argv":  # a kernel's own arguments name its connection file
        return "" if "ipykernel" in sys.modules else hash_of(repr(sys.argv))
    module = sys.modules.get(detail)
    if module is not None and is_users_module(vars(module)):
        return hash_of("".join(linecache.getlines(str(vars(module).get("__file__")))))
    return ""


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
            return Origin(code=own, definition=statement), []
        steps = set(own)
        code: set[str] = set()
        uses: set[str] = set()
        called = []
        pending = list(statement.uses)
        seen = set()
        while pending:
            name = pending.pop()
            if name not in seen and (origin := self.find(name)):
                steps |= origin.steps
                code |= origin.code
                uses |= origin.uses
                if origin.definition:
                    pending += origin.definition.uses
                    called.append(origin.definition)
            seen.add(name)
        is_seeded = bool(self.seeds) or any(each.seeds for each in (statement, *called))
        inputs = frozenset(uses | seen)
        return Origin(own, statement.uses, frozenset(steps), frozenset(code), inputs, None, is_seeded), called

    def run(self, statements: Iterable[Statement]) -> None:
        """Take in one cell, or one function's statements so far."""
        bound: set[str] = set()
        for statement in statements:
            if not (statement.binds or statement.changes or statement.uses):
                continue
            origin, called = self.made_by(statement)
            if statement.seeds and not statement.is_code:
                self.seeds[statement.seeds] = origin
            for name in statement.binds.union(*(each.sets_globals for each in called)):
                former = self.by_name.get(name)
                builds_on_it = name in statement.uses or (statement.is_nested and name in bound)
                self.by_name[name] = (
                    former.joined(origin) if former and builds_on_it and not statement.is_code else origin
                )
                bound.add(name)
            for name in statement.changes:
                former = self.by_name.get(name)
                if former and not former.definition:
                    self.by_name[name] = former.joined(origin)


def of_history(cells: Iterable[str]) -> Origins:
    origins = Origins()
    for source in cells:
        origins.run(_statements_of(source))
    return origins


def _statements_so_far(frame: types.FrameType) -> list[Statement]:
    """The last is the one that the frame is in."""
    code = frame.f_code
    source = "".join(linecache.getlines(code.co_filename))
    if is_function(frame):
        statements = _function_statements(source, code.co_name, code.co_firstlineno)
    else:
        statements = _statements_of(source)
    return [each for each in statements if each.line <= frame.f_lineno]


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
        if statements := _statements_so_far(frame):
            origins.run(statements[:-1])
            call = origins.made_by(statements[-1])[0]
    return top, of_functions
