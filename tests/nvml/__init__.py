"""A scripted libnvidia-ml.so.1, for the real pynvml binding to load."""

import os
import subprocess
from pathlib import Path

GIB = 2**30


class StandIn:
    def __init__(self, folder):
        self.library, self._script = folder / "libnvidia-ml.so.1", folder / "nvml.txt"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", self.library, Path(__file__).with_name("nvml.c")], check=True
        )
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_SCRIPT": str(self._script)}
        self.script()

    def script(self, **values):
        """The keys and their defaults are in nvml.c."""
        draft = self._script.with_suffix(".new")
        draft.write_text("".join(f"{key} {int(value)}\n" for key, value in values.items()))
        os.replace(draft, self._script)
