"""What rewritten code imports. That code may outlive its cell, or be sent to another process."""

from __future__ import annotations

from typing import Any


class Passive:
    enter = left = staticmethod(lambda *arguments: None)
    loop = staticmethod(lambda entry, items: items)
    turns = staticmethod(lambda: iter(int, 1))


nbguard_loops: Any = Passive
