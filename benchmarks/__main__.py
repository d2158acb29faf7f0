import importlib
import sys
import tempfile
from pathlib import Path

NAMES = ("latency", "status", "explain", "repair")

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(NAMES)}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        importlib.import_module(f"benchmarks.{name}").run(Path(folder))
