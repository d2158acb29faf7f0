"""Call back once a module has been imported, without importing it ourselves."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class WhenImported:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._cancelled = self._finding = False
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        loader = spec.loader if spec else None
        if loader is not None and hasattr(loader, "__dict__"):
            execute = loader.exec_module  # which may be another hook's, for the same module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if module.__name__ == name and not self._cancelled:
                    self._callback(module)

            vars(loader)["exec_module"] = exec_module
        return spec

    def cancel(self) -> None:
        self._cancelled = True
        if self in sys.meta_path:
            sys.meta_path.remove(self)
