"""ntfy's delayed message. apprise can delay a message, but can neither replace nor withdraw one."""

from __future__ import annotations

from typing import Any

import requests

from nbguard.alerts import services
from nbguard.alerts.message import Message

_FOR_NOW = (408, 429)  # the refusals that may pass


class Unsupported(services.Undelivered):
    """This server will never take the message. Before version 2.16, ntfy has no such route."""


class DelayedMessage:
    """One message on the server, which each `post` replaces. Its methods raise Undelivered."""

    def __init__(self, plugin: Any, name: str) -> None:
        """`plugin` is apprise's, which has parsed the address. `name` is ntfy's sequence id."""
        self._plugin = plugin
        server = plugin.cloud_notify_url
        if plugin.mode == "private":
            port = f":{plugin.port}" if plugin.port else ""
            server = f"{'https' if plugin.secure else 'http'}://{plugin.host}{port}"
        # In the path, since an old server would ignore a header, and then send every one of the messages.
        self._urls = [f"{server}/{topic}/{name}" for topic in plugin.topics]

    def post(self, message: Message, delay: int) -> None:
        fields = {"title": message.title, "delay": f"{delay}s"}
        services.in_time(lambda: self._request("POST", fields, message.body.encode()))

    def withdraw(self) -> None:
        services.in_time(lambda: self._request("DELETE", {}, b""))

    def _request(self, method: str, fields: dict[str, str], body: bytes) -> None:
        plugin = self._plugin
        headers = {}
        login = None
        if plugin.auth == "token":
            headers["Authorization"] = f"Bearer {plugin.token}"
        elif plugin.user or plugin.password:
            login = (plugin.user or "", plugin.password or "")
        for url in self._urls:
            status = requests.request(
                method,
                url,
                params=fields,
                data=body,
                headers=headers,
                auth=login,
                verify=plugin.verify_certificate,
                timeout=plugin.request_timeout,
            ).status_code
            if 400 <= status < 500 and status not in _FOR_NOW:
                raise Unsupported(services.refusal(status))
            if status != 200:
                raise services.Undelivered(services.refusal(status))
