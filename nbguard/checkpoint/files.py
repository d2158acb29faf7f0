"""One checkpoint: a safetensors file, with the rest of the state as JSON in its metadata."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

FORMAT, SUFFIX = 1, ".safetensors"
_KEY, _SUM = "nbguard", "nbguard_crc32"
_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
}


class CheckpointError(Exception):
    """nbguard will not resume. The checkpoint is as it was."""

    __module__ = "nbguard"

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mCheckpointError\x1b[39m: {self}"]


class Copy(NamedTuple):
    facts: dict[str, Any]
    tensors: dict[str, Any]


def _bytes_of(tensor: Any) -> Any:
    """Of a contiguous tensor on the CPU, with no copy."""
    return (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())


def _checksum(text: str, tensors: dict[str, Any]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        held = tensors[name].cpu().contiguous()
        total = zlib.crc32(_bytes_of(held), total)
    return str(total)


def write(path: Path, copy: Copy) -> None:
    """Whole or not at all. safetensors' own writer would copy every tensor again, and hold the GIL."""
    text, offset = json.dumps({"format": FORMAT, **copy.facts}), 0
    header: dict[str, Any] = {
        "__metadata__": {"format": "pt", _KEY: text, _SUM: _checksum(text, copy.tensors)}
    }
    ordered = sorted(
        copy.tensors.items(), key=lambda item: -item[1].element_size()
    )  # so that each is aligned
    for name, tensor in ordered:
        start, offset = offset, offset + tensor.numel() * tensor.element_size()
        dtype = _DTYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, offset]}
    encoded, partial = json.dumps(header).encode(), path.with_name(path.name + ".partial")
    encoded += b" " * (-len(encoded) % 8)
    try:
        with open(partial, "wb") as file:
            file.write(struct.pack("<Q", len(encoded)) + encoded)
            for _, tensor in ordered:
                held = tensor.cpu().contiguous()
                file.write(_bytes_of(held))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, whole: bool = True) -> Copy:
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
            metadata, names = file.metadata(), file.keys() if whole else []
            facts, tensors = json.loads(metadata[_KEY]), {name: file.get_tensor(name) for name in names}
            if facts["format"] > FORMAT:
                raise CheckpointError(f"{path} is from a newer nbguard (format {facts['format']}).")
            if whole and _checksum(metadata[_KEY], tensors) != metadata[_SUM]:
                raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged ({error}).") from None
    return Copy(facts, tensors)
