"""`nbguard notify` and `%nbguard notify`: list, add, test and remove the addresses."""

from __future__ import annotations

import getpass
import json
import shlex
import subprocess
import sys
from collections.abc import Callable

from nbguard.alerts import addresses, launching
from nbguard.alerts.addresses import Address
from nbguard.model.check import Check
from nbguard.model.codec import FormatError
from nbguard.model.units import counted
from nbguard.record.place import ADDRESS_VARIABLE, address_file

_TRIAL = "nbguard.alerts.trial"
_TRIAL_S = 60.0
_PROMPT = "Paste the address, such as ntfy://MY-TOPIC. It will not be shown: "


class NotifyError(Exception):
    """The command cannot be carried out. The text says why, and holds no address."""


def run(words: list[str], program: str, ask: Callable[[str], str]) -> str:
    """Carry out a command, and return what to print.

    `program` is "nbguard" or "%nbguard". `ask` gets a secret from the user.
    """
    try:
        match words:
            case []:
                return _listing(program)
            case ["test"]:
                return _test(program)
            case ["add"]:
                return _add(program, ask)
            case ["remove"]:
                return _remove(None)
            case ["remove", number] if number.isdecimal() and len(number) < 4:
                return _remove(int(number))
    except FormatError as error:
        raise NotifyError(str(error)) from None
    except OSError as error:
        raise NotifyError(f"{address_file()} cannot be changed: {error.strerror}.") from None
    if words[0] == "add" or any("/" in word for word in words):
        raise NotifyError(_exposed(program))
    raise NotifyError(f"Usage: {program} notify [add | test | remove [NUMBER]]")


def ask_in_a_terminal(prompt: str) -> str:
    """Read a secret without showing it. It may also come through a pipe."""
    if sys.stdin is None:
        return ""
    if not sys.stdin.isatty():
        return sys.stdin.readline()
    try:
        return getpass.getpass(prompt)
    except EOFError:
        return ""


def _exposed(program: str) -> str:
    where = "your shell's history"
    if program.startswith("%"):
        where = "this notebook and in IPython's history"
    return (
        f"Nothing was done. An address is a secret, so it must not be on this line. It is now in {where}. "
        f"Delete it there, or better, make a new address. Then run {program} notify add, with nothing "
        "after it, and paste the address when it asks."
    )


def _none_yet(program: str) -> str:
    return f"No address is set, so no alerts are sent. To add one, run {program} notify add"


def _labels() -> dict[Address, str]:
    """Return the words by which each address is listed."""
    labels = {address: f"{number}. {address.masked}" for number, address in enumerate(addresses.stored(), 1)}
    for address in addresses.from_environment():
        labels.setdefault(address, f"{address.masked}, from {ADDRESS_VARIABLE}")
    return labels


def _listing(program: str) -> str:
    labels = _labels()
    lines = [_none_yet(program)]
    if labels:
        lines = ["Guarded cells that run for over a minute send alerts to:"]
        lines += [f"  {label}" for label in labels.values()]
    if missing := launching.missing_apprise():
        lines.append(missing)
    return "\n".join(lines)


def _require_apprise() -> None:
    if missing := launching.missing_apprise():
        raise NotifyError(missing)


def _failures(targets: list[Address]) -> list[str]:
    """Send a test to each address. Return for each why it failed, or ""."""
    try:
        answer = launching.call(_TRIAL, json.dumps([address.url for address in targets]), _TRIAL_S)
        return list(json.loads(answer))
    except (OSError, ValueError, subprocess.SubprocessError):
        raise NotifyError("apprise could not be run. Try to upgrade it: pip install -U apprise") from None


def _add(program: str, ask: Callable[[str], str]) -> str:
    _require_apprise()
    addresses.stored()  # a file that cannot be read is refused before the user is asked
    given = addresses.parse(ask(_PROMPT))
    if len(given) != 1:
        raise NotifyError(f"Nothing was saved. Give exactly one address, not {len(given)}.")
    (failure,) = _failures(given)
    if failure:
        raise NotifyError(f"Nothing was saved, because the test could not be sent: {failure}.")
    addresses.store(dict.fromkeys([*addresses.stored(), *given]))
    return (
        f"Sent a test to {given[0].masked}, and saved the address in {address_file()}.\n"
        f"Guarded cells that run for over a minute will now send alerts. To stop, run {program} notify remove"
    )


def _test(program: str) -> str:
    labels = _labels()
    if not labels:
        raise NotifyError(_none_yet(program))
    _require_apprise()
    failures = _failures(list(labels))
    lines = []
    for label, failure in zip(labels.values(), failures, strict=True):
        lines.append(f"{label}: not sent, because {failure}." if failure else f"{label}: sent a test.")
    if any(failures):
        raise NotifyError("\n".join(lines))
    return "\n".join(lines)


def _remove(number: int | None) -> str:
    """Remove the address that has this number in the list, or with None, all of them."""
    stored = addresses.stored()
    kept = []
    if number is not None:
        if not 1 <= number <= len(stored):
            saved = counted(len(stored), "saved address", "saved addresses")
            raise NotifyError(f"No address has the number {number}. You have {saved}.")
        kept = stored[: number - 1] + stored[number:]
    addresses.store(kept)
    lines = [f"Removed {counted(len(stored) - len(kept), 'address', 'addresses')}."]
    if addresses.from_environment():
        lines.append(f"{ADDRESS_VARIABLE} is still set, and alerts go there until you unset it.")
    return "\n".join(lines)


def check() -> Check:
    """Return the line of `nbguard doctor` about alerts. It sends nothing."""
    try:
        found = addresses.in_use()
    except FormatError as error:
        return Check("alerts", "problem", str(error))
    if not found:
        return Check("alerts", "note", "no address is set, so none are sent", "nbguard notify add")
    detail = f"sent to {', '.join(address.masked for address in found)}"
    if launching.missing_apprise():
        return Check("alerts", "problem", "an address is set, but apprise is missing", "pip install apprise")
    if addresses.is_exposed(path := address_file()):
        mend = f"chmod 600 {shlex.quote(str(path))}"
        return Check("alerts", "problem", f"{detail}, and other users can read the addresses", mend)
    return Check("alerts", "ok", detail)
