"""Read the input notebook, however it was saved, and write the output whole or not at all."""

from __future__ import annotations

import collections
import json
import os
import re
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from nbformat import v4

from nbguard.checkpoint.storage import disk
from nbguard.runner.outcome import BadUsage

_FORMAT = 4
_CELL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")


@dataclass(frozen=True)
class Source:
    """The input."""

    path: Path  # absolute, but with its links kept, as Jupyter names it
    notebook: Any  # in today's format, with no outputs
    ids: tuple[str, ...]  # of its cells. One that the file did not give is empty, since it would not last


def read(path: Path) -> Source:
    if path.is_dir():
        raise BadUsage(f"{path} is a folder. Give a notebook, such as {path / 'train.ipynb'}")
    try:
        stored = json.loads(path.read_bytes())  # which knows of byte order marks and UTF-16
    except OSError as error:
        raise BadUsage(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadUsage(f"{path} is not a notebook, since it is not JSON: {error}") from None
    version = stored.get("nbformat") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise BadUsage(f"{path} is JSON, but it is not a notebook: it has no nbformat number.")
    if version > _FORMAT:
        raise BadUsage(f"{path} has notebook format {version}, and nbguard reads up to {_FORMAT}.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the missing ids that are added here
            notebook, ids = _rebuilt(stored)
    except Exception as error:  # nbformat raises whatever a missing part leads to
        cause, _, _ = f"{type(error).__name__}: {error}".partition("\n")
        raise BadUsage(f"{path} is not a valid notebook. {cause[:300]}") from None
    return Source(Path(os.path.abspath(path)), notebook, ids)


def _rebuilt(stored: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
    """Return a valid notebook with the same cells and no outputs, and the ids that the cells came with."""
    if stored["nbformat"] < _FORMAT:
        old = nbformat.convert(nbformat.reader.reads(json.dumps(stored)), _FORMAT)
        stored = {"metadata": old.metadata, "cells": [{**cell, "id": ""} for cell in old.cells]}
    counts = collections.Counter(str(cell.get("id")) for cell in stored["cells"])
    notebook = v4.new_notebook()
    notebook.metadata = nbformat.from_dict(stored.get("metadata") or {})
    notebook.metadata.pop("widgets", None)
    if kernel := notebook.metadata.pop("kernelspec", None):
        name = kernel.get("name") or ""
        notebook.metadata.kernelspec = nbformat.from_dict({"display_name": name, **kernel, "name": name})
    ids = []
    for each in stored["cells"]:
        cell = _cell(each)
        own = each.get("id")
        if isinstance(own, str) and _CELL_ID.fullmatch(own) and counts[own] == 1:
            cell.id = own
        ids.append(own if cell.id == own else "")
        notebook.cells.append(cell)
    _, notebook = nbformat.validator.normalize(notebook, strip_invalid_metadata=True)
    nbformat.validate(notebook)
    return notebook, tuple(ids)


def _cell(stored: dict[str, Any]) -> Any:
    kind = stored["cell_type"]
    makers: dict[str, Any] = {"code": v4.new_code_cell, "markdown": v4.new_markdown_cell}
    cell = makers.get(kind, v4.new_raw_cell)("".join(stored.get("source") or ""))
    cell.metadata = nbformat.from_dict(stored.get("metadata") or {})
    cell.metadata.pop("execution", None)  # the times of an earlier run
    if kind != "code" and stored.get("attachments"):
        cell.attachments = nbformat.from_dict(stored["attachments"])
    return cell


def output_path(source: Path, given: str | None) -> Path:
    """Return where the output goes, with links followed. Refuse the input itself, and what is no file."""
    named = source.with_name(f"{source.stem}.output.ipynb") if given is None else Path(given)
    path = Path(os.path.realpath(os.path.expanduser(named)))
    if os.path.isdir(path) or (given or "").endswith(("/", os.sep)):
        raise BadUsage(f"The output {named} is a folder. Give a file, such as {named / 'output.ipynb'}")
    if os.path.exists(path):
        if path.samefile(source):
            raise BadUsage(f"The output {named} is the input notebook itself. Give another --output.")
        if not path.is_file():
            raise BadUsage(f"The output {named} is not an ordinary file. Give another --output.")
        if not os.access(path, os.W_OK):
            raise BadUsage(f"The output {named} cannot be written: it is read-only. Give another --output.")
    return path


def check_writable(path: Path) -> None:
    """Try the output's folder. An earlier output stays until there is something new to put in its place."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BadUsage(
            f"The output {path} cannot be written in {path.parent}: {error.strerror}. Give another --output."
        ) from None


def write(path: Path, notebook: Any) -> None:
    text = v4.writes(notebook) + "\n"
    with disk.replacing(path) as draft:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))  # JSON's own escape for a lone surrogate
        disk.sync(draft)
        if path.exists():
            shutil.copymode(path, draft)
