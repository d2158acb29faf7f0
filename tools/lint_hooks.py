"""Find changes to other people's objects that do not go through `nbguard.hooks`.

ruff forbids the calls that change the whole process. This finds the assignments, which it cannot see.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "nbguard"
# To restore a checkpoint and to repair an iterator both mean changing the user's objects for good.
EXEMPT = (
    "hooks",
    "checkpoint/state",
    "checkpoint/position/iterators.py",
    "checkpoint/format1.py",
    "loader/repair",
)
OWN = "# our own object"  # at the end of a line, for one that only looks like a patch
_MUTATORS = ("update", "setdefault", "pop", "clear", "append", "insert", "extend", "remove")


def _root(node: ast.expr) -> ast.expr:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node


class _Module:
    def __init__(self, source: str) -> None:
        self.nodes = list(ast.walk(ast.parse(source)))
        self._functions = {node.name for node in self.nodes if isinstance(node, ast.FunctionDef)}
        self._parameters = {node.arg for node in self.nodes if isinstance(node, ast.arg)}
        self._foreign: set[str] = set()
        for node in self.nodes:
            if isinstance(node, ast.Import):
                self._foreign |= {(each.asname or each.name).partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not (node.module or "").startswith("nbguard"):
                self._foreign |= {each.asname or each.name for each in node.names}

    def _is_foreign(self, node: ast.expr) -> bool:
        """It is reached from an import of somebody else's, or through an object's `vars`."""
        root = _root(node)
        if isinstance(root, ast.Call):
            return ast.unparse(root.func) in ("vars", "getattr", "importlib.import_module")
        return "__dict__" in ast.unparse(node) or (isinstance(root, ast.Name) and root.id in self._foreign)

    def _is_a_function(self, value: ast.expr | None) -> bool:
        if isinstance(value, ast.Name):
            return value.id in self._functions - self._parameters
        return isinstance(value, ast.Lambda)

    def _patches(self, target: ast.expr, value: ast.expr | None) -> bool:
        if isinstance(target, ast.Tuple):
            return any(self._patches(each, None) for each in target.elts)
        if not isinstance(target, (ast.Attribute, ast.Subscript)):
            return False
        if self._is_foreign(target):
            return True
        if isinstance(target, ast.Subscript) or ast.unparse(target.value) in ("self", "cls"):
            return False
        return target.attr.startswith("_") or self._is_a_function(value)

    def is_a_patch(self, node: ast.AST) -> bool:
        match node:
            case ast.Assign(targets=targets, value=value):
                return any(self._patches(target, value) for target in targets)
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                return self._patches(target, node.value)
            case ast.Delete(targets=targets):
                return any(self._patches(target, None) for target in targets)
            case ast.Name(id="setattr" | "delattr"):
                return True
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _MUTATORS:
                return not isinstance(owner, ast.Name) and self._is_foreign(owner)
        return False


def patches_in(source: str) -> list[int]:
    """Their line numbers."""
    module, lines = _Module(source), source.splitlines()
    found = {getattr(node, "lineno", 0) for node in module.nodes if module.is_a_patch(node)}
    return sorted(number for number in found if not lines[number - 1].endswith(OWN))


def complaints() -> Iterator[str]:
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith(EXEMPT):
            for number in patches_in(path.read_text("utf-8")):
                yield f"nbguard/{name}:{number}: declare this change in nbguard/hooks/registry.py"


if __name__ == "__main__":
    sys.exit("\n".join(complaints()) or None)
