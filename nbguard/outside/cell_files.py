"""Find the source of an unguarded kernel's cells, in its notebook as last saved."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path, PurePath

import psutil

from nbguard.probes import cell_text
from nbguard.probes.sources import Sources
from nbguard.record.flight import Cell

_SEED = 0xC70F6907  # ipykernel names a cell's file by a hash of its text
_LARGEST = 100 * 1024 * 1024  # bytes of a notebook that is still read


def sources_for(pid: int, files: Iterable[str], notebook: Path | None) -> Sources:
    """Return the source and a label for each of these files that is a cell of the kernel `pid`."""
    wanted = {
        PurePath(file).stem: file for file in files if PurePath(file).parent.name.startswith("ipykernel_")
    }
    found = [Cell(file, "a cell", "") for file in wanted.values()]
    with contextlib.suppress(psutil.Error, OSError, ValueError, LookupError, TypeError, ImportError):
        from ipykernel.compiler import murmur2_x86

        process = psutil.Process(pid)
        path = notebook or Path(process.cwd(), process.environ()["JPY_SESSION_NAME"])
        cells = json.loads(path.read_bytes())["cells"] if path.stat().st_size < _LARGEST else []
        for number, cell in enumerate(cells, 1):
            text = "".join(cell["source"])
            for skipped, code in {0: text, **cell_text.captured_bodies(text)}.items():
                if file := wanted.get(str(murmur2_x86(code, _SEED))):
                    found.append(Cell(file, f"Cell {number} of {path.name}", text, skipped))
    return Sources(cell_text.StoredCells(found))
