"""From a fault to its report, as a front end receives it."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.figures import show
from tests.kernel import Kernel
from tests.lab import CHROMIUM_FLAGS, Server, Tab, find_chromium

STAMP = "open('onset', 'w').close()"
FAULTS = {
    "lost batch": "threading.Lock()",
    "crashed worker": "ctypes.string_at(0)",
    "blocked worker": "queue.Queue().get()",
}
TORCH_TIMEOUT_S, PATIENCE_S = 10, 25
IN_BROWSER = {
    "frozen kernel": (
        "mutex = bytes(64)\nwhile True: ctypes.PyDLL(None).pthread_mutex_lock(mutex)",
        "kernel-frozen",
    ),
    "segfault": ("ctypes.string_at(0)", "kernel-crashed"),
}


def loop(fault: str, attempt: int, options: str = "") -> str:
    pause = f"time.sleep({0.3 + attempt * 0.08})"  # so that it falls at each phase of a tick
    rows = f"Rows(lambda: {pause} or {STAMP} or {fault}, at=600, size=900)"
    return f"for _ in DataLoader({rows}, num_workers=2, collate_fn=list, {options}): time.sleep(0.004)"


def since_onset(kernel: Kernel) -> float:
    return time.time() - (kernel.folder / "onset").stat().st_mtime


def time_guarded(kernel: Kernel, name: str, fault: str) -> None:
    delays = []
    for attempt in range(5):
        cell = kernel.start(f"%%guarded_train\n{loop(fault, attempt)}").wait_for_alarm()
        delays.append(since_onset(kernel))
        if name == "blocked worker":
            kernel.manager.interrupt_kernel()
        cell.wait()
    show(f"{name}, to the card (at worst {max(delays):.2f} s)", delays, "s")


def time_torch(folder: Path, fault: str, options: str) -> None:
    with contextlib.closing(Kernel(folder, load=False)) as kernel:
        began = time.monotonic()
        cell = kernel.start(loop(fault, 0, options))
        cell.wait(lambda cell: cell.error or time.monotonic() - began > PATIENCE_S)
        name = f"  torch {options or 'alone'}: {cell.error[:44] or 'still waiting after'}"
        show(name, [since_onset(kernel)], "s")


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        for name, fault in FAULTS.items():
            time_guarded(kernel, name, fault)
            for options in ("", f"timeout={TORCH_TIMEOUT_S}"):
                time_torch(folder, fault, options)
    with contextlib.closing(Server(folder)) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        for name, (source, code) in IN_BROWSER.items():
            delays = []
            for _ in range(3):
                tab = Tab(server, browser.new_page(), f"%%guarded_train\n{STAMP}\n{source}")
                tab.run(1).get_by_text(code).first.wait_for()
                delays.append(time.time() - (folder / "notebooks/onset").stat().st_mtime)
                tab.page.close()
                server.end_kernels()
            show(f"{name}, to its cell in Chromium", delays, "s")
