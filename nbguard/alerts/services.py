"""Send a message to one address, through apprise. No kernel imports this module."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable
from typing import Any

import apprise

from nbguard.alerts.addresses import Address
from nbguard.alerts.message import Message

ANSWER_S = 8.0  # the least that a service is given for its answer
_LONGEST_TRY_S = 30.0  # for a service that answers a byte at a time, which no socket's timeout catches
_STATUS = re.compile(r"\berror=([1-5]\d\d)")
_TYPES = {
    "finished": apprise.NotifyType.SUCCESS,
    "cleared": apprise.NotifyType.SUCCESS,
    "warning": apprise.NotifyType.WARNING,
    "test": apprise.NotifyType.INFO,
}
_NO_ANSWER = "the service could not be reached, or did not answer"
_loading = threading.Lock()  # apprise finds its plugins on first use


class Undelivered(Exception):
    """A message was not sent. The text says why, and holds no part of the address."""


class _Statuses(logging.Handler):
    """Keeps the HTTP status that apprise logs for a refusal, and none of the words, which may be secret."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.of_thread = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        if status := _STATUS.search(record.getMessage()):
            self.of_thread.status = status[1]


_statuses = _Statuses()
logging.getLogger("apprise").addHandler(_statuses)


def load(address: Address) -> Any:
    """Return apprise's plugin for an address, or None if apprise does not understand it."""
    settings: dict[str, Any] = {"app_id": "nbguard", "app_desc": "nbguard", "async_mode": False}
    if not apprise.__version__.startswith("1."):  # another package may have installed that one
        settings["service_timeout"] = 0  # or it would send from a pool, whose threads hold up the exit
    asset = apprise.AppriseAsset(**settings)
    with _loading:
        try:
            plugin: Any = apprise.Apprise.instantiate(address.url, asset=asset)
        except Exception:  # some of its parsers raise, with the address in their words
            return None
    if plugin is None or (is_ntfy(plugin) and not plugin.topics):
        return None
    plugin.socket_read_timeout = max(plugin.socket_read_timeout, ANSWER_S)
    return plugin


def is_ntfy(plugin: Any) -> bool:
    return bool(plugin.secure_protocol == "ntfys")


def send(plugin: Any, message: Message) -> None:
    """Try once to send a message. Raise Undelivered if that fails."""
    kind = _TYPES.get(message.event, apprise.NotifyType.FAILURE)

    def notify() -> None:
        # As plain text, which apprise escapes for a service that takes HTML or Markdown.
        sent = apprise.Apprise(plugin).notify(
            message.body, message.title, notify_type=kind, body_format=apprise.NotifyFormat.TEXT
        )
        if not sent:
            raise Undelivered(refusal(getattr(_statuses.of_thread, "status", None)))

    in_time(notify)


def refusal(status: object) -> str:
    return f"the service answered with the HTTP status {status}" if status else _NO_ANSWER


def in_time(request: Callable[[], None]) -> None:
    """Make a request in a thread that is left behind if it hangs. Raise Undelivered for any failure."""
    outcome: list[Undelivered | None] = [Undelivered(_NO_ANSWER)]

    def run() -> None:
        try:
            request()
            outcome[0] = None
        except Undelivered as error:
            outcome[0] = error
        except Exception:  # its words may hold the address
            return

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(_LONGEST_TRY_S)
    if outcome[0]:
        raise outcome[0]
