"""Print one reading of every GPU as JSON, for `nbguard doctor`."""

from __future__ import annotations

import json
from dataclasses import replace

from nbguard.model import codec
from nbguard.model.gpu import GpuState
from nbguard.probes.nvml import NoNvml, Nvml, unknowns

if __name__ == "__main__":
    try:
        state = GpuState(tuple(replace(gpu, unknown=unknowns(gpu, in_use=False)) for gpu in Nvml().read()))
    except NoNvml as reason:
        state = GpuState(note=str(reason))
    print(json.dumps(codec.encode(state)))
