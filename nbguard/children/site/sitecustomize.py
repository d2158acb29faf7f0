"""Python imports this at start-up, because a guarded cell has put its folder on PYTHONPATH.

It may be any Python, with or without nbguard, so nothing here may fail or need a recent version.
"""

import contextlib
import importlib
import os
import sys

_here = os.path.normcase(os.path.dirname(os.path.abspath(__file__)))
sys.path[:] = [folder for folder in sys.path if os.path.normcase(os.path.abspath(folder)) != _here]

with contextlib.suppress(Exception):
    importlib.import_module("nbguard.children.traps").await_training(
        lambda: importlib.import_module("nbguard.guarding.child_guard").guard_this_process()
    )

# Hand over to the module that this one hides, if there is one.
_ours = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError as error:
    sys.modules["sitecustomize"] = _ours
    if error.name != "sitecustomize":
        raise
