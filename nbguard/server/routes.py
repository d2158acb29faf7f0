"""The server extension's HTTP routes, which the sidebar calls. `docs/formats.md` lists them."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import ioloop, web

from nbguard.model import codec
from nbguard.model.report import SCHEMA, Report
from nbguard.outside import servers
from nbguard.probes import pyspy
from nbguard.server import offline_buffers
from nbguard.server.kernel_processes import KernelProcesses, Managed
from nbguard.server.kernel_service import KernelService

T = TypeVar("T")
_SCAN_EVERY_MS = 1000


class Handler(APIHandler):
    """The base of all routes.

    Statuses are read in the `quick` thread, so that they never wait behind the commands and inspections in
    the `slow` ones.
    """

    auth_resource = "kernels"

    def initialize(
        self,
        processes: KernelProcesses,
        service: KernelService,
        quick: ThreadPoolExecutor,
        slow: ThreadPoolExecutor,
    ) -> None:
        self.processes = processes
        self.service = service
        self.quick = quick
        self.slow = slow

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        # Polling is no sign of life, and must not keep an idle server from being shut down.
        self._track_activity = isinstance(self, Action)
        return super().prepare(*args, **kwargs)

    def managed(self, kernel_id: str) -> Managed:
        if (kernel := self.processes.scan().get(kernel_id)) is None:
            raise web.HTTPError(404, "This server has no such kernel.")
        return kernel

    def named_run(self) -> str:
        body = self.get_json_body()
        run = body.get("run") if isinstance(body, dict) else None
        if not isinstance(run, str):
            raise web.HTTPError(400, 'The body must name the run, as in {"run": "..."}.')
        return run

    @staticmethod
    async def aside(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def answer(self, value: dict[str, Any]) -> None:
        self.set_header("Cache-Control", "no-store")
        self.finish(json.dumps({"schema": SCHEMA, **value}))


class Kernels(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        kernels = list(self.processes.scan().values())
        # The timelines are most of the bytes, and only the one kernel's own route has them.
        listed = await self.aside(
            self.quick,
            lambda: [replace(each, timeline=()).to_json() for each in self.service.statuses(kernels)],
        )
        self.answer({"kernels": listed})


class Kernel(Handler):
    @web.authenticated
    @authorized
    async def get(self, kernel_id: str) -> None:
        kernel = self.managed(kernel_id)
        self.answer(await self.aside(self.quick, lambda: self.service.detail(kernel)))


class Card(Handler):
    @web.authenticated
    @authorized(action="read")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        run = self.named_run()
        kernels = list(self.processes.scan().values())
        body = self.get_json_body() or {}
        try:
            given = body.get("report")
            shown = None if given is None else Report.from_json(given)
        except codec.FormatError as error:
            raise web.HTTPError(400, "%s", error) from None
        account = await self.aside(self.quick, lambda: self.service.account(kernels, run, shown))
        if isinstance(source := body.get("source"), str):
            account = account.for_cell(source)
        last_shown = body.get("last_shown")
        account = account.after_line(last_shown if isinstance(last_shown, str) else None)
        self.answer(await self.aside(self.quick, account.to_json))


class Action(Handler):
    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self, kernel_id: str, action: str) -> None:
        kernel = self.managed(kernel_id)
        if action == "inspect":
            await self._inspect(kernel)
        elif action in ("seen", "dismiss"):
            await self.aside(self.quick, lambda: self.service.mark_seen(kernel))
            if action == "dismiss":
                self.processes.forget_exit(kernel_id)
            elif isinstance(body := self.get_json_body(), dict):
                cell = {name: body[name] for name in ("cell_id", "source") if isinstance(body.get(name), str)}
                self.processes.amend_exit(kernel_id, **cell)
            self.answer({})
        elif action == "used":
            self.processes.amend_exit(kernel_id, left_behind=True)
            self.answer({})
        else:
            run = self.named_run()
            reply = await self.aside(self.slow, lambda: self.service.command(kernel, action, run))
            self.answer(codec.encode(reply))

    async def _inspect(self, kernel: Managed) -> None:
        sessions = await self.session_manager.list_sessions()
        paths = [each["path"] for each in sessions if (each["kernel"] or {}).get("id") == kernel.id]
        notebook = Path(self.contents_manager.root_dir, paths[0]) if paths else None
        try:
            self.answer(await self.aside(self.slow, lambda: self.service.inspect(kernel, notebook)))
        except pyspy.Unavailable as error:
            self.set_status(409)
            self.answer({"message": str(error)})


def load(server: Any) -> None:
    processes = KernelProcesses(server.kernel_manager)
    shared = {
        "processes": processes,
        "service": KernelService(),
        "quick": ThreadPoolExecutor(1, "nbguard-status"),
        "slow": ThreadPoolExecutor(4, "nbguard-action"),
    }
    base = url_path_join(server.web_app.settings["base_url"], "nbguard", "kernels")
    kernel = base + r"/([\w-]{1,100})"
    routes = [
        (base, Kernels),
        (kernel, Kernel),
        (url_path_join(server.web_app.settings["base_url"], "nbguard", "card"), Card),
        (kernel + "/(stop|stacks|recover|inspect|seen|used|dismiss)", Action),
    ]
    server.web_app.add_handlers(".*$", [(pattern, handler, shared) for pattern, handler in routes])

    def scan() -> None:
        processes.scan()

    ioloop.PeriodicCallback(scan, _SCAN_EVERY_MS).start()
    offline_buffers.keep_thin(server.kernel_manager)
    servers.announce()
