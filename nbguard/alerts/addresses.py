"""The addresses that alerts go to: those in the user's file, and those in NBGUARD_NOTIFY.

An address is a secret, so no error and no `repr` here shows one.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import charset_normalizer

from nbguard.model import codec
from nbguard.record.place import ADDRESS_VARIABLE, address_file

FORMAT = 1
_HEADER = (
    f"# nbguard addresses, format {FORMAT}\n# One on each line. They are secret: do not share this file.\n"
)
_VERSION = re.compile(r"#\s*nbguard addresses, format (\d{1,9})")
_SCHEME = r"[A-Za-z0-9]{1,20}://"
_QUOTES = "\"'\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}"
_PADDING = f"{_QUOTES} \t\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE},;"
# An address may itself hold a space or a comma, so a new one begins only where a scheme follows.
_BETWEEN = re.compile(rf"[\s,;][{_QUOTES}]?(?={_SCHEME}|ntfy\.sh/)")
_COMMENT = re.compile(r"(?:^|\s)#(?:\s|$).*|^#.*")


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)

    @property
    def masked(self) -> str:
        """The kind of service, and nothing else of the address."""
        if re.match(r"https?://ntfy\.sh/", self.url, re.IGNORECASE):
            return "https://ntfy.sh/***"
        scheme = re.match(_SCHEME, self.url)
        return f"{scheme[0]}***" if scheme else "***"


def parse(text: str) -> list[Address]:
    """Return the addresses in a text that a person has typed or pasted, each of them once."""
    found = []
    for line in text.splitlines():
        for word in _BETWEEN.split(_COMMENT.sub("", line.strip(_PADDING))):
            url = word.strip(_PADDING)
            if url.lower().startswith("ntfy.sh/"):  # as the phone's app shows it
                url = f"https://{url}"
            if url:
                found.append(Address(url))
    return list(dict.fromkeys(found))


def stored() -> list[Address]:
    """Return the addresses in the user's file. Raise FormatError if it is there and cannot be read."""
    path = address_file()
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise codec.FormatError(f"{path} cannot be read: {error.strerror}.") from None
    decoded = charset_normalizer.from_bytes(data).best()  # PowerShell writes UTF-16
    if decoded is None:
        raise codec.FormatError(f"{path} cannot be read: it is not text.")
    text = str(decoded)
    if version := _VERSION.search(text):
        codec.check_version({"format": int(version[1])}, "format", FORMAT, "file of addresses")
    return parse(text)


def from_environment() -> list[Address]:
    return parse(os.getenv(ADDRESS_VARIABLE, ""))


def in_use() -> list[Address]:
    """Return every address that is set, with those of the file first."""
    return list(dict.fromkeys([*stored(), *from_environment()]))


def store(addresses: Iterable[Address]) -> None:
    """Replace the user's file with these addresses, whole or not at all. With none, delete it."""
    path = address_file()
    lines = "".join(f"{address.url}\n" for address in addresses)
    if not lines:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # only its owner can read it
    try:
        with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(_HEADER + lines)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def is_exposed(path: Path) -> bool:
    """Return whether other users may read this file. On Windows its folder decides that."""
    return os.name == "posix" and path.exists() and bool(path.stat().st_mode & 0o077)
