"""Find what ruff has no rule for: `[x] * condition`, a conditional in another, and backticks in messages."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "nbguard"
_TESTS = ("bool", "any", "all", "isinstance", "callable", "hasattr")
_PREFIXES = ("is_", "has_", "can_")
_MARKED_CODE = re.compile(r"`[^`]+`")
# These write or read Markdown, or a comment in a file.
_WITH_MARKDOWN = (
    "nbguard/hooks/",
    "nbguard/logs/",
    "nbguard/outside/startup.py",
    "nbguard/views/markdown.py",
)


def _is_a_truth_value(node: ast.expr) -> bool:
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()) | ast.BoolOp(op=ast.And()):
            return True
        case ast.BoolOp(values=values):
            return any(map(_is_a_truth_value, values))
        case ast.Call(func=ast.Name(id=name)) | ast.Name(id=name) | ast.Attribute(attr=name):
            return name in _TESTS or name.startswith(_PREFIXES)
    return False


def _is_a_flag(repeated: ast.expr, times: ast.expr) -> bool:
    """A written-out list or text, times a variable that is not a constant, is nearly always times a flag."""
    is_text = (
        isinstance(repeated, ast.Constant) and isinstance(repeated.value, str) and len(repeated.value) > 1
    )
    is_written_out = is_text or isinstance(repeated, (ast.List, ast.Tuple, ast.JoinedStr))
    return (
        is_written_out and isinstance(times, (ast.Name, ast.Attribute)) and not ast.unparse(times).isupper()
    )


def _complaint(node: ast.AST) -> str:
    match node:
        case (
            ast.BinOp(left=left, op=ast.Mult(), right=right)
            | ast.AugAssign(target=left, op=ast.Mult(), value=right)
        ):
            if _is_a_truth_value(left) or _is_a_truth_value(right) or _is_a_flag(left, right):
                return "use an `if`, not a multiplication by a truth value"
        case ast.IfExp(body=ast.IfExp()) | ast.IfExp(orelse=ast.IfExp()):
            return "use `if` statements, not one conditional expression inside another"
    return ""


def _markdown(tree: ast.AST) -> set[ast.AST]:
    """Return the nodes of docstrings and of the diagnoses' manuals, which may have backticks."""
    nodes: set[ast.AST] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Expr(value=ast.Constant() as text) | ast.keyword(arg="manual", value=text):
                nodes.update(ast.walk(text))
    return nodes


def backticks_in(source: str) -> Iterator[tuple[int, str]]:
    """Yield a complaint for each message that marks code as Markdown does. A card shows the marks raw."""
    tree = ast.parse(source)
    markdown = _markdown(tree)
    for node in ast.walk(tree):
        if node in markdown or not isinstance(node, (ast.Constant, ast.JoinedStr)):
            continue
        if _MARKED_CODE.search(ast.unparse(node)):
            yield node.lineno, "leave the backticks out of a message"


def complaints_in(source: str) -> Iterator[tuple[int, str]]:
    """Yield each complaint with its line number."""
    for node in ast.walk(ast.parse(source)):
        if complaint := _complaint(node):
            yield getattr(node, "lineno", 0), complaint


def complaints() -> Iterator[str]:
    for path in sorted(PACKAGE.rglob("*.py")):
        source = path.read_text("utf-8")
        name = path.relative_to(PACKAGE.parent).as_posix()
        found = list(complaints_in(source))
        if not name.startswith(_WITH_MARKDOWN):
            found += backticks_in(source)
        for number, complaint in found:
            yield f"{name}:{number}: {complaint}"


if __name__ == "__main__":
    sys.exit("\n".join(complaints()) or None)
