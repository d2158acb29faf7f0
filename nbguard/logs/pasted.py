"""Text as people bring it: in any common encoding, or as a saved notebook. It comes out in pieces."""

from __future__ import annotations

import codecs
import json
import locale
import re
from collections.abc import Iterator
from typing import IO, Any

from nbguard.model.codec import FormatError
from nbguard.model.report import MIME, Report

PIECE = 1024 * 1024
LARGEST_NOTEBOOK = 100 * 1024 * 1024  # bytes; JSON has to be read whole
_NOTEBOOK = re.compile(r'\s*\{\s*"(cells|metadata|nbformat\w*)"\s*:')
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_IMAGES = (b"\x89PNG", b"\xff\xd8\xff", b"%PDF", b"PK\x03\x04", b"\x1f\x8b", b"GIF8")


def _code_page(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are no UTF-8 are taken for this machine's code page, or else the Western one."""
    assert isinstance(error, UnicodeDecodeError)
    page = locale.getpreferredencoding(False)
    run = _NOT_ASCII.match(error.object, error.start)
    end = run.end() if run else error.end
    return error.object[error.start : end].decode(page if page.startswith("cp") else "cp1252", "replace"), end


_NOT_ASCII = re.compile(rb"[\x80-\xff]+")
codecs.register_error("nbguard-code-page", _code_page)


def _encoding(head: bytes) -> str:
    if head.startswith(_IMAGES):
        raise FormatError("This is a picture, a PDF or an archive. Give the text itself.")
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > max(min(len(head), 4096) // 5, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _decoded(file: IO[bytes]) -> Iterator[str]:
    data = file.read(PIECE)
    name = _encoding(data)
    decoder = codecs.getincrementaldecoder(name)("nbguard-code-page" if "8" in name else "replace")
    while data:
        yield decoder.decode(data)
        data = file.read(PIECE)


def pieces(file: IO[bytes], reports: list[Report]) -> Iterator[str]:
    """Of a notebook, only its outputs. The reports that it stores go into `reports`."""
    texts = _decoded(file)
    first = next(texts, "")
    if not _NOTEBOOK.match(first):
        yield first
        yield from texts
        return
    whole = [first]
    for text in texts:
        whole.append(text)
        if len(whole) * PIECE > LARGEST_NOTEBOOK:
            raise FormatError("This notebook is over 100 MB. Copy the failing cell's output to a text file.")
    try:
        outputs = [
            output for cell in json.loads("".join(whole))["cells"] for output in cell.get("outputs", ())
        ]
        texts = iter([_text_of(output, reports) for output in outputs])
    except FormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # cut short, or no notebook
        texts = (text.replace("\\n", "\n") for text in whole)
    yield from texts


def _text_of(output: dict[str, Any], reports: list[Report]) -> str:
    if MIME in output.get("data", {}):
        reports.append(Report.from_json(output["data"][MIME]))
    if output.get("output_type") == "error":
        return "\n".join([*output["traceback"], f"{output['ename']}: {output['evalue']}\n"])
    return "".join(output.get("text", ""))
