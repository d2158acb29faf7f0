"""A process that sends a test message to each address on its standard input, and prints how each went."""

from __future__ import annotations

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from nbguard.alerts import message, services
from nbguard.alerts.addresses import Address

_NOT_UNDERSTOOD = (
    "apprise does not understand that address. One looks like ntfy://MY-TOPIC, or like "
    "ntfys://MY-SERVER/MY-TOPIC for your own server. See https://github.com/caronc/apprise for other services"
)


def _try(url: str) -> str:
    """Return why the test was not sent, or "" if it was."""
    plugin = services.load(Address(url))
    if plugin is None:
        return _NOT_UNDERSTOOD
    try:
        services.send(plugin, message.TEST)
    except services.Undelivered as error:
        return str(error)
    return ""


def main() -> None:
    with ThreadPoolExecutor(16) as pool:
        print(json.dumps(list(pool.map(_try, json.load(sys.stdin)))))
