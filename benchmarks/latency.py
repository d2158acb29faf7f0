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
IN_BROWSER = {
    "frozen kernel": (
        "mutex = bytes(64)\nwhile True: ctypes.PyDLL(None).pthread_mutex_lock(mutex)",
        "kernel-frozen",
    ),
    "segfault": ("ctypes.string_at(0)", "kernel-crashed"),
}


def run(folder: Path) -> None:
    with contextlib.closing(Kernel(folder)) as kernel:
        for name, fault in FAULTS.items():
            delays = []
            for attempt in range(5):
                pause = f"time.sleep({0.3 + attempt * 0.04})"  # so that it falls at each phase of a tick
                loader = (
                    f"DataLoader(Rows(lambda: {pause} or {STAMP} or {fault}), num_workers=2, collate_fn=list)"
                )
                cell = kernel.start(f"%%guarded_train\nlist({loader})").wait_for_alarm()
                delays.append(time.time() - (folder / "onset").stat().st_mtime)
                if name == "blocked worker":
                    kernel.manager.interrupt_kernel()
                cell.wait()
            show(f"{name}, to the card", delays, "s")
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
