import contextlib
import os
import shutil

import psutil
import pytest

from tests.kernels.alerts.services import LOCAL, Inbox, Ntfy, senders

PRELUDE = "import ctypes, os, signal, subprocess, sys, threading, time, nbguard"


@pytest.fixture(autouse=True)
def _no_sender_is_left(tmp_path):
    pytest.importorskip("apprise")
    yield
    for sender in senders(tmp_path):
        with contextlib.suppress(psutil.Error):
            sender.kill()


@pytest.fixture
def inbox():
    with contextlib.closing(Inbox()) as started:
        yield started


@pytest.fixture(scope="module")
def ntfy(tmp_path_factory):
    program = os.getenv("NBGUARD_NTFY") or shutil.which("ntfy")
    if not program:
        (pytest.fail if os.getenv("CI") else pytest.skip)("no ntfy on PATH or in NBGUARD_NTFY")
    with contextlib.closing(Ntfy(program, tmp_path_factory.mktemp("ntfy"))) as server:
        server.await_start()
        yield server


@pytest.fixture
def alerting(start_kernel):
    """Starts a kernel of the notebook train.ipynb, with these addresses in NBGUARD_NOTIFY."""

    def start(*addresses, prelude=PRELUDE):
        env = LOCAL | {"NBGUARD_NOTIFY": " ".join(addresses), "JPY_SESSION_NAME": "/home/ada/train.ipynb"}
        return start_kernel(prelude=prelude, env=env)

    return start
