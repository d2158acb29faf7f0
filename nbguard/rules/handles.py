"""shared-handle: forked workers use one open file or connection between them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbguard.model.agent import Handle
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.rules import wording

_KINDS = {
    "file": ("file", 'open({}, "rb")'),
    "zip": ("zip archive", "zipfile.ZipFile({})"),
    "tar": ("tar archive", "tarfile.open({})"),
    "sqlite": ("sqlite connection", "sqlite3.connect({})"),
    "hdf5": ("HDF5 file", 'h5py.File({}, "r")'),
    "lmdb": ("lmdb database", "lmdb.open({}, readonly=True, lock=False)"),
}


def open_per_worker(handle: Handle) -> Fix:
    opener = _KINDS[handle.kind][1].format(repr(handle.target))
    if handle.target.endswith(".npz"):
        opener = f"np.load({handle.target!r})"
    elif handle.kind == "file" and handle.target.endswith(".gz"):
        opener = "gzip." + opener
    attribute = re.findall(r"(?:^|\.)(\w+)", re.sub(r"\[.*?\]", "", handle.path))[-1]
    owner = f"class {handle.owner}(Dataset):" if handle.owner else "class YourDataset(Dataset):"
    return Fix(
        f"Open {attribute} separately in each worker",
        f"{owner}\n"
        "    opened_by = None\n\n"
        "    def __getitem__(self, index):\n"
        "        if self.opened_by != os.getpid():\n"
        f"            self.{attribute} = {opener}\n"
        "            self.opened_by = os.getpid()\n"
        "        ...",
    )


def watch(evidence: Evidence) -> Iterator[Finding]:
    for loader in evidence.loaders:
        if not loader.handles:
            continue
        handle = loader.handles[0]
        lines = [f"{h.path} is an open {_KINDS[h.kind][0]}: {h.target}" for h in loader.handles[:4]]
        lines.append(f"It was opened before the {loader.num_workers} workers were forked, and they use it")
        # Reading another worker's bytes fails in these ways; a KeyError, say, is the dataset's own.
        error = loader.error if loader.error and loader.error.worker is not None else None
        garbled = error is not None and bool(
            re.search(
                r"Zip|zlib|^error|ReadError|Unpickling|EOF|Database|Decode|Unidentified|^OSError", error.kind
            )
        )
        if error:
            lines.append(f"{'That explains' if garbled else 'That may be behind'} {wording.headline(error)}")
        yield Finding(
            "shared-handle",
            "error" if error else "warning",
            f"The workers share one open {_KINDS[handle.kind][0]}, {handle.path}, so samples can be wrong",
            tuple(lines),
            (open_per_worker(handle), wording.workers_zero(evidence, loader)),
            "Forked workers are copies of the kernel, but an open file is not copied: they all move the same "
            "position in it, or the same locks. One can read another's bytes, often with no error at all.",
            loader=loader.key,
        )
