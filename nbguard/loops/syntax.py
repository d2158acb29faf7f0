"""Find the loops around the line that a frame is at, in the frame's source."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

from nbguard.agent.frames import locals_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = {
    "<listcomp>": ast.ListComp,
    "<setcomp>": ast.SetComp,
    "<dictcomp>": ast.DictComp,
    "<genexpr>": ast.GeneratorExp,
}
# From Python 3.12 on, these have no frame of their own.
_INLINED = (ast.ListComp, ast.SetComp, ast.DictComp) if sys.version_info >= (3, 12) else ()
_CONSUMERS = ("list", "tuple", "set", "sorted", "sum", "min", "max")  # each loops over its argument
_ESCAPE = re.compile(r"""\\([\\\n'"])?""")
_MOST_TREES = 32
_TIMED = "<timed exec>"  # the file name of a cell under %%time


@dataclass(frozen=True)
class LoopSource:
    """One loop as it is written, seen from one line inside it."""

    line: int
    target: ast.expr | None = None  # of a `for`
    iterable: ast.expr | None = None
    test: ast.expr | None = None  # of a `while`
    body: tuple[ast.stmt, ...] = ()
    scope: ast.AST | None = None  # the function or the cell that holds it
    at_line: int = 0  # where the frame is
    in_header: bool = False  # the frame is getting the next item, so the loop's variable is out of date

    @property
    def last_line(self) -> int:
        return (self.body[-1].end_lineno or 0) if self.body else max(self.line, self.at_line)

    @functools.cached_property
    def nodes(self) -> tuple[ast.AST, ...]:
        """Everything in its body."""
        return tuple(node for statement in self.body for node in walk(statement))

    @functools.cached_property
    def assigned(self) -> frozenset[str]:
        """The names and attributes that its body gives a new value."""
        stores = [node for node in self.nodes if isinstance(node, (ast.Name, ast.Attribute))]
        return frozenset(ast.unparse(node) for node in stores if not isinstance(node.ctx, ast.Load))

    @functools.cached_property
    def may_end_early(self) -> bool:
        if any(isinstance(node, (ast.Return, ast.Raise)) for node in self.nodes):
            return True
        return any(_breaks(statement) for statement in self.body)


@dataclass(frozen=True)
class Surroundings:
    """What surrounds one line of a function or a cell."""

    loops: tuple[LoopSource, ...] = ()  # the outermost is first
    more_follows: bool = False  # later statements hold another loop, or make this line's call again


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and all below it, except what is inside a function or a class that it defines."""
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from walk(child)


def _breaks(node: ast.AST) -> bool:
    """Return whether the node has a `break` that is not an inner loop's."""
    if isinstance(node, (*_LOOPS, *_SCOPES)):
        return False
    return isinstance(node, ast.Break) or any(map(_breaks, ast.iter_child_nodes(node)))


def _spans(node: ast.AST, line: int) -> bool:
    first = getattr(node, "lineno", 0)
    last = getattr(node, "end_lineno", 0) or 0
    return first <= line <= last


class Outlines:
    """The parsed sources of one guard's frames. It holds no variable of the user's."""

    def __init__(self) -> None:
        self._trees: dict[str, ast.Module | None] = {}  # by source text
        self._found: dict[tuple[int, int], tuple[CodeType, Surroundings]] = {}  # the code keeps its id
        self._definitions: dict[int, tuple[CodeType, ast.AST | None]] = {}

    def around(self, frame: FrameType) -> Surroundings:
        """Return the loops around the frame's line. Call this in the frame's own thread."""
        key = id(frame.f_code), frame.f_lasti
        if key not in self._found:
            self._found[key] = frame.f_code, self._read(frame)
        return self._found[key][1]

    def definition(self, code: CodeType) -> ast.AST | None:
        """Return a function's syntax, or None if its source is missing or has changed."""
        if id(code) not in self._definitions:
            tree = self._tree("".join(linecache.getlines(code.co_filename)))
            self._definitions[id(code)] = code, _scope_of(code, tree)
        return self._definitions[id(code)][1]

    def _read(self, frame: FrameType) -> Surroundings:
        code = frame.f_code
        line = frame.f_lineno or 0
        in_a_loop = _is_in_a_loop(code, frame.f_lasti)
        if not in_a_loop and "-packages" in code.co_filename:
            return Surroundings()  # a library's file can be long, and takes time to parse
        tree = self._tree(_source_of(frame))
        if code.co_name in _COMPREHENSIONS:
            nodes = list(ast.walk(tree)) if tree else []
            loops = _comprehension_loops(nodes, (_COMPREHENSIONS[code.co_name],), line)
            return Surroundings(tuple(loops) or (LoopSource(line),))
        scope = _scope_of(code, tree)
        if scope is None:
            return Surroundings((LoopSource(line),) if in_a_loop else ())
        return _surroundings(scope, line)

    def _tree(self, source: str) -> ast.Module | None:
        if source not in self._trees:
            if len(self._trees) >= _MOST_TREES:
                self._trees.clear()
            try:
                self._trees[source] = ast.parse(_without_bad_escapes(source)) if source else None
            except (SyntaxError, ValueError):
                self._trees[source] = None
        return self._trees[source]


def _without_bad_escapes(source: str) -> str:
    """Blank the backslashes that shape no code, since Python would warn the user again of a bad escape."""
    return _ESCAPE.sub(lambda match: match[0] if match[1] else " ", source)


def _source_of(frame: FrameType) -> str:
    if frame.f_code.co_filename != _TIMED:
        return "".join(linecache.getlines(frame.f_code.co_filename))
    # IPython keeps no source for such a cell, but the magic that runs it has one.
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") != "IPython.core.magics.execution":
        caller = caller.f_back
    source = locals_of(caller).get("expr") if caller else ""
    return source if isinstance(source, str) else ""


def _is_in_a_loop(code: CodeType, offset: int) -> bool:
    """Return whether a later instruction jumps back to this one, or to before it."""
    for each in dis.get_instructions(code):
        is_a_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs
        # An exception handler jumps back too, but is compiled to a jump that allows no interrupt.
        if is_a_jump and "NO_INTERRUPT" not in each.opname and each.argval - 2 <= offset <= each.offset:
            return True
    return False


def _scope_of(code: CodeType, tree: ast.Module | None) -> ast.AST | None:
    if tree is None or code.co_name == "<module>" or code.co_name.startswith("<cell line"):
        return tree
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and node.name == code.co_name:
            first_line = min(each.lineno for each in (node, *node.decorator_list))
            if first_line == code.co_firstlineno:
                return node
    return None


def _surroundings(scope: ast.AST, line: int) -> Surroundings:
    nodes = [node for child in ast.iter_child_nodes(scope) for node in walk(child)]
    loops = []
    for node in nodes:
        if isinstance(node, _LOOPS) and node.lineno <= line <= (node.body[-1].end_lineno or 0):
            loops.append(_statement_loop(node, scope, line))
    calls = [node for node in nodes if isinstance(node, ast.Call) and _spans(node, line)]
    for call in calls:
        match call:
            case ast.Call(ast.Name(name), [ast.Name() | ast.Attribute() as argument]) if name in _CONSUMERS:
                loops.append(LoopSource(call.lineno, iterable=argument, at_line=line, in_header=True))
    loops += _comprehension_loops(nodes, _INLINED, line)
    return Surroundings(tuple(loops), _more_follows(nodes, calls, line))


def _statement_loop(node: ast.For | ast.AsyncFor | ast.While, scope: ast.AST, line: int) -> LoopSource:
    body = tuple(node.body)
    in_header = line < body[0].lineno
    if isinstance(node, ast.While):
        return LoopSource(node.lineno, None, None, node.test, body, scope, line, in_header)
    return LoopSource(node.lineno, node.target, node.iter, None, body, scope, line, in_header)


def _comprehension_loops(nodes: list[ast.AST], kinds: tuple[type, ...], line: int) -> list[LoopSource]:
    """Return the `for` clauses of the comprehension on this line. If there are several, return none."""
    found = [node for node in nodes if isinstance(node, kinds) and _spans(node, line)]
    if len(found) != 1:
        return []
    clauses: list[ast.comprehension] = vars(found[0])["generators"]
    return [LoopSource(each.iter.lineno, each.target, each.iter, at_line=line) for each in clauses]


def _more_follows(nodes: list[ast.AST], calls: list[ast.Call], line: int) -> bool:
    enclosing = [node for node in nodes if isinstance(node, _LOOPS) and _spans(node, line)]
    last_line = max([line, *(node.end_lineno or 0 for node in (*enclosing, *calls))])
    called = {ast.unparse(call.func) for call in calls}
    for node in nodes:
        if getattr(node, "lineno", 0) <= last_line:
            continue
        if isinstance(node, _LOOPS) or (isinstance(node, ast.Call) and ast.unparse(node.func) in called):
            return True
    return False
