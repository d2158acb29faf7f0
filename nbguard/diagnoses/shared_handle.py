"""shared-handle: forked workers use one open file or connection between them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbguard.diagnoses.core import wording
from nbguard.diagnoses.core.diagnosis import Diagnosis, in_a_log
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.agent import Handle
from nbguard.model.evidence import Evidence, Loader
from nbguard.model.report import Finding, Fix

_NOUNS = {
    "file": "file",
    "zip": "zip archive",
    "tar": "tar archive",
    "sqlite": "sqlite connection",
    "hdf5": "HDF5 file",
    "lmdb": "lmdb database",
}
# By class: a module to import, and what opens the same as `old` again.
_REOPEN = {
    "BufferedReader": ("", "open(old.name, old.mode)"),
    "BufferedRandom": ("", "open(old.name, old.mode)"),
    "FileIO": ("", 'open(old.name, "rb", buffering=0)'),
    "TextIOWrapper": ("", "open(old.name, encoding=old.encoding, errors=old.errors)"),
    "GzipFile": ("gzip", "gzip.open(old.name)"),
    "ZipFile": ("zipfile", "zipfile.ZipFile(old.filename)"),
    "NpzFile": ("numpy", "numpy.load(old.zip.filename, allow_pickle=old.allow_pickle)"),
    "TarFile": ("tarfile", "tarfile.open(old.name)"),
    "Connection": ("sqlite3", 'sqlite3.connect(old.execute("PRAGMA database_list").fetchone()[2])'),
}
# These allow a process only one opening, and are safe to share when it is for reading.
_READ_ONLY = {
    "File": ("h5py", 'h5py.File({!r}, "r")'),
    "Environment": ("lmdb", "lmdb.open({!r}, readonly=True, lock=False)"),
}
_EACH = {
    "": "{new}",
    "list": "[{new} for old in {held}]",
    "tuple": "tuple({new} for old in {held})",
    "dict": "{{key: {new} for key, old in {held}.items()}}",
}
OPEN_PER_WORKER = Fix(
    "Open the file separately in each worker: in a worker_init_fn, or on first use in __getitem__"
)


def _fix(loader: Loader) -> Fix:
    handles = loader.handles
    if any(handle.fixed for handle in handles):
        return OPEN_PER_WORKER
    if all(handle.cls in _REOPEN for handle in handles):
        return _reopen_in_workers(loader)
    if not (loader.data and all(handle.cls in _READ_ONLY and not handle.among for handle in handles)):
        return OPEN_PER_WORKER
    lines = [f"import {module}" for module in sorted({_READ_ONLY[handle.cls][0] for handle in handles})]
    for handle in handles:
        path = (
            loader.data + handle.path.removeprefix("dataset") if _root(handle) == "dataset" else handle.path
        )
        lines += ["", f"{path}.close()", f"{path} = {_READ_ONLY[handle.cls][1].format(handle.target)}"]
    return Fix("Open it for reading only. If you must write to it, open it in each worker", "\n".join(lines))


def _root(handle: Handle) -> str:
    return re.split(r"[.\[]", handle.path)[0]


def _reopen_in_workers(loader: Loader) -> Fix:
    changes = {}
    for handle in loader.handles:
        held = re.sub(r"\[[^\[]*$", "", handle.path) if handle.among else handle.path
        new = _REOPEN[handle.cls][1]
        changes[held] = _EACH[handle.among].format(
            held=held, new=new if handle.among else new.replace("old.", f"{held}.")
        )
    modules = sorted({"torch", *filter(None, (_REOPEN[handle.cls][0] for handle in loader.handles))})
    first = f", first={loader.name}.worker_init_fn" if loader.has_init_fn and loader.name else ""
    body = [f"global {name}" for name in changes if name.isidentifier()]
    body += [
        "dataset = torch.utils.data.get_worker_info().dataset",
        *(f"{k} = {v}" for k, v in changes.items()),
    ]
    lines = [f"import {', '.join(modules)}", "", f"def open_again(worker_id{first}):"]
    if first:
        body.append("first(worker_id)")
    lines += [f"    {line}" for line in body]
    lines += wording.remade(loader, worker_init_fn="open_again").splitlines()[1:]
    return Fix(
        "Have each worker open its own: give the DataLoader worker_init_fn=open_again", "\n".join(lines)
    )


def watch(evidence: Evidence) -> Iterator[Finding]:
    for loader in evidence.loaders:
        if not loader.handles:
            continue
        handle = loader.handles[0]
        lines = [f"{h.path} is an open {_NOUNS[h.kind]}: {h.target}" for h in loader.handles[:4]]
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
            f"The workers share one open {_NOUNS[handle.kind]}, {handle.path}, so samples can be wrong",
            tuple(lines),
            (_fix(loader), wording.workers_zero(evidence, loader)),
            "Forked workers are copies of the kernel, but an open file is not copied: they all move the same "
            "position in it, or the same locks. One can read another's bytes, often with no error at all.",
            loader=loader.key,
        )


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    title = "A worker read garbage from a file, which workers that share one open file do"
    why = "If the file reads well with num_workers=0, that is the cause. If not, the file is damaged."
    garbage = in_a_log("shared-handle", title, why, OPEN_PER_WORKER, severity="warning")
    return None if failure.worker is None else garbage(failure, evidence)


SHARED_HANDLE = Diagnosis(
    "shared-handle",
    priority=310,
    section="Loader",
    manual="""Forked workers use one open file, zip or tar archive, sqlite connection, or writable HDF5 or
    lmdb file between them. Samples can then be wrong with no error. Open it in each worker. Memory maps,
    `pread`, read-only lmdb, and read-only h5py that does not move the file's position are fine. A worker
    looks for this in its first 64 batches.""",
    phrases=(
        *("Bad CRC-32", "while decompressing data", "Bad magic number for file header"),
        *("wrong B-tree signature", "inflate() failed", "database disk image is malformed"),
    ),
    explain=explain,
    watch=watch,
)
