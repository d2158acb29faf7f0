"""Find the loops that train, and put calls round them by which their position is known.

    for x in xs:           for x in loops.loop(loops.enter(), xs):
        ...        ->          ...
                           loops.left(0)

A loop trains if it calls backward(), itself or through the user's functions. Line numbers stay.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import types
from collections.abc import Iterator
from typing import Any, cast

from nbguard.agent.objects import functions_of, names_in
from nbguard.probes.sources import origin_of

HANDLE = "nbguard_loops"
_MUTATES = {
    "append",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "pop",
    "popleft",
    "clear",
    "remove",
    "reset",
}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _within(node: ast.AST, but: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, but):
            yield from _within(child, but)


def _called(node: ast.AST) -> set[str]:
    """With the names that it hands on, as in `optimizer.step(closure)`."""
    calls = [each for each in _within(node) if isinstance(each, ast.Call)]
    handed = {each.id for call in calls for each in call.args if isinstance(each, ast.Name)}
    return handed | {getattr(call.func, "id", "") or getattr(call.func, "attr", "") for call in calls}


def _base(node: ast.AST) -> str:
    """The variable at the root of `history["loss"]`, or for `self.history` the two together."""
    while isinstance(node, (ast.Subscript, ast.Attribute)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            return f"self.{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


class Plan:
    """What is known of one cell's training code."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.trainers = {"backward"}  # names whose call trains
        self.kept: dict[str, set[str]] = {}  # by function: the variables that its training changes
        self.handed: dict[str, set[str]] = {}  # and those that it hands to a function, which may change them
        self.mentioned: set[str] = set()  # by the cell, and by the functions that it leads to
        self.targets: set[str] = set()  # of its loops
        self.is_open = True
        self.draws = False  # a loop takes its batches with next()
        self._functions = list(_users_functions(namespace))
        self._swapped: list[tuple[types.FunctionType, types.CodeType]] = []
        self._learn({function.__name__: names_in(function.__code__) for function in self._functions})

    def _learn(self, calls: dict[str, set[str]]) -> None:
        while fresh := {name for name, names in calls.items() if names & self.trainers} - self.trainers:
            self.trainers |= fresh

    def mention(self, names: set[str]) -> None:
        while fresh := names - self.mentioned:
            self.mentioned |= fresh
            names = {
                name for each in self._functions if each.__name__ in fresh for name in names_in(each.__code__)
            }

    def rewrite(self, tree: ast.Module, is_the_cell: bool) -> ast.Module:
        functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
        self._learn({each.name: _called(each) for each in functions})
        for function in functions:
            if not any(isinstance(each, (ast.Yield, ast.YieldFrom)) for each in _within(function)):
                self._rewrite_scope(function, function.name)
        if is_the_cell:
            self.mention({each.id for each in ast.walk(tree) if isinstance(each, ast.Name)} | _called(tree))
            self._rewrite_scope(tree, "<module>")
        return ast.fix_missing_locations(tree)

    def _rewrite_scope(self, scope: ast.Module | ast.FunctionDef, name: str) -> None:
        """Settings, such as the number of epochs, are not kept: the cell's own values are the ones wanted."""
        kept, handed, begun = self.kept.setdefault(name, set()), self.handed.setdefault(name, set()), False
        for statement in scope.body:
            begun |= not isinstance(statement, _SCOPES) and bool(_called(statement) & self.trainers)
            setting = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
            for node in (
                _within(statement, _SCOPES + _COMPREHENSIONS)
                if begun and not (setting or isinstance(statement, _SCOPES))
                else ()
            ):
                if isinstance(getattr(node, "ctx", None), ast.Store):
                    kept.add(_base(node))
                elif (
                    isinstance(node, ast.Call)
                    and isinstance(node.func, ast.Attribute)
                    and node.func.attr in _MUTATES
                ):
                    kept.add(_base(node.func.value))
                elif isinstance(node, ast.Call):
                    handed.update(
                        each.id
                        for each in (*node.args, *(k.value for k in node.keywords))
                        if isinstance(each, ast.Name)
                    )
        _Loops(self).generic_visit(scope)

    def reach_functions(self) -> None:
        """Give those that earlier cells and the user's files have defined a rewritten code, until `undo`."""
        compiled = functools.cache(self._compile)
        for function in self._functions:
            code = function.__code__
            if (
                function.__name__ in self.trainers & self.mentioned
                and names_in(code) & self.trainers
                and HANDLE not in names_in(code)
            ):
                new = compiled(code.co_filename).get((code.co_name, code.co_firstlineno))
                # A file may have been edited since it was imported.
                if (
                    new
                    and new.co_freevars == code.co_freevars
                    and set(code.co_names) <= set(new.co_names)
                    and set(code.co_varnames) <= set(new.co_varnames)
                ):
                    self._swapped.append((function, code))
                    function.__code__ = new

    def _compile(self, file: str) -> dict[tuple[str, int], types.CodeType]:
        with contextlib.suppress(SyntaxError, ValueError):
            tree = self.rewrite(ast.parse("".join(linecache.getlines(file))), is_the_cell=False)
            codes = [compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
            for code in codes:
                codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            return {(code.co_name, code.co_firstlineno): code for code in codes}
        return {}

    def undo(self) -> None:
        while self._swapped:
            function, code = self._swapped.pop()
            function.__code__ = code
        self._functions, self.is_open = [], False


def _users_functions(namespace: dict[str, Any]) -> Iterator[types.FunctionType]:
    seen: set[object] = set()
    values = list(namespace.values())
    for value in values:
        if type(value) is types.ModuleType:
            file = vars(value).get("__file__")
            if value not in seen and file and origin_of(file) == "user":
                seen.add(value)
                values.extend(vars(value).values())
            continue
        members = vars(value).values() if type(value) is type else functions_of(value)
        for function in (inspect.unwrap(each) for each in members if type(each) is types.FunctionType):
            if (
                type(function) is types.FunctionType
                and function not in seen
                and origin_of(function.__code__.co_filename) == "user"
            ):
                seen.add(function)
                if function.__globals__ is not namespace and id(function.__globals__) not in seen:
                    seen.add(id(function.__globals__))
                    values.extend(
                        each for each in function.__globals__.values() if type(each) is types.FunctionType
                    )
                yield function


def _call(method: str, *arguments: ast.expr) -> ast.Call:
    words = ("nbguard.checkpoint.hook", None, None, (HANDLE,))
    hook = ast.Call(ast.Name("__import__", ast.Load()), [ast.Constant(cast(Any, word)) for word in words], [])
    loops = ast.Attribute(hook, HANDLE, ast.Load())
    return ast.Call(ast.Attribute(loops, method, ast.Load()), list(arguments), [])


class _Loops(ast.NodeTransformer):
    def __init__(self, plan: Plan) -> None:
        self._plan, self._depth = plan, 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.Return) and self._depth:
            return [self._left(node, self._depth), node]
        if not isinstance(node, (ast.For, ast.While)) or (isinstance(node, ast.While) and node.orelse):
            return self.generic_visit(node)
        called = {name for statement in node.body for name in _called(statement)}
        if not called & self._plan.trainers:
            return self.generic_visit(node)
        self._plan.draws |= "next" in called
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        loop = node if isinstance(node, ast.For) else self._as_for(node)
        self._plan.targets.update(_base(each) for each in ast.walk(loop.target))
        loop.iter = ast.copy_location(_call("loop", _call("enter"), loop.iter), loop.iter)
        return [loop, self._left(node, 0)]

    def _left(self, at: ast.AST, still_open: int) -> ast.stmt:
        return ast.copy_location(ast.Expr(_call("left", ast.Constant(still_open))), at)

    def _as_for(self, loop: ast.While) -> ast.For:
        end = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), loop.test), [ast.Break()], []), loop.test)
        turns = ast.copy_location(_call("turns"), loop.test)
        return ast.copy_location(
            ast.For(ast.Name("_nbguard_turn", ast.Store()), turns, [end, *loop.body], []), loop
        )
