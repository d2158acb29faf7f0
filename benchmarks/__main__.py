import importlib
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import compile_as_an_install_does

NAMES = (
    "overhead",
    "blocks",
    "time_left",
    "children",
    "pools",
    "everyday",
    "checkpoints",
    "footprint",
    "peers",
    "latency",
    "status",
    "night",
    "explain",
    "repair",
    "nodes",
)

compile_as_an_install_does()
for name in sys.argv[1:] or NAMES:
    if name not in (*NAMES, "soak"):
        sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(NAMES)}, soak")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        importlib.import_module(f"benchmarks.{name}").run(Path(folder))
