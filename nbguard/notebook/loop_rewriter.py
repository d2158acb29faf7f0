"""Rewrite the loops of a cell that keeps checkpoints, on its way through IPython."""

from __future__ import annotations

import ast
import contextlib
import weakref
from typing import Any

from IPython.core.error import UsageError

from nbguard.notebook import flags, transform


def _keeps_checkpoints(first: ast.stmt) -> bool:
    """Whether it is the call that `%%guarded_train` has become, with such a flag."""
    match first:
        case ast.Expr(ast.Call(args=[ast.Constant(transform.START), ast.Constant(str(line))])):
            with contextlib.suppress(UsageError):  # the call itself will say so
                given = flags.parse(line, "%%guarded_train")
                return any(given[name] for name in given if name.startswith(("checkpoint", "resume")))
    return False


class LoopRewriter:
    def __init__(self, shell: Any) -> None:
        self._shell, self._plan = shell, None
        self._running: Any = None

    def visit(self, tree: Any) -> Any:
        if isinstance(tree, ast.Module) and tree.body and _keeps_checkpoints(tree.body[0]):
            from nbguard.checkpoint import rewrite

            plan: Any = rewrite.Plan(self._shell.user_ns)
            self._plan = plan
            return plan.rewrite(tree, is_the_cell=True)
        running = self._running and self._running()
        if isinstance(tree, ast.Module) and running and running.is_open:  # the body of a `%%time`, say
            return running.rewrite(tree, is_the_cell=True)
        return tree

    def take_plan(self) -> Any:
        plan, self._plan = self._plan, None
        self._running = plan and weakref.ref(plan)
        return plan
