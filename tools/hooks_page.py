"""Write docs/hooks.md from the registry of hooks."""

from __future__ import annotations

import re
from pathlib import Path

from nbguard.hooks import registry
from nbguard.hooks.hook import When

PAGE = Path(__file__).parents[1] / "docs" / "hooks.md"
_HEAD = """\
<!-- Made from nbguard/hooks/registry.py by `python dev.py docs`. -->
# What nbguard touches

This is every change that nbguard makes to Python, Jupyter, torch and your objects, other than the
[repairs](repairs.md) and the restoring of a [checkpoint](checkpoints.md).

- Each change is undone when its time is over, also after an error or an interrupt. In a child process it
  lasts as long as the process.
- If you put your own wrapper on top of one of nbguard's, yours stays, and nbguard's only passes calls on.
- With nbguard only loaded, no argument, task or result is changed.
- A library is never imported for this. While one is awaited, `sys.meta_path` has one more finder.
- Python cannot remove a fork hook, so after `%unload_ext nbguard` an empty one stays.
"""
_LONG_MODULE = re.compile(r"`(torch|torchdata|lightning|pytorch_lightning)\.[a-z_.0-9]+\.(?=_?[A-Z])")


def _short(target: str) -> str:
    """A class is named with its package alone."""
    return _LONG_MODULE.sub(r"\1's `", target)


def render() -> str:
    blocks = [_HEAD.strip()]
    for when in When:
        hooks = [hook for hook in registry.all_hooks() if hook.when is when]
        rows = [f"| {_short(hook.target)} | {hook.purpose} |" for hook in hooks]
        blocks += [f"## {when.value}", "\n".join(["| Target | Purpose |", "|---|---|", *rows])]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
