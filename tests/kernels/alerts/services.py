"""Services on this machine that take alerts, and ways to find a kernel's sender."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import threading
import urllib.request
import uuid

import psutil

from tests.kernel import eventually

LOCAL = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}


class Inbox:
    """A web server for apprise's json:// and ntfy://. It answers with `status`, or with None, never."""

    def __init__(self):
        self.secret = f"s3cret{uuid.uuid4().hex[:12]}"
        self.status = 200
        self.messages = []
        self.refused = []  # the requests for a path that an ntfy from before 2.16 does not know
        self._closed = threading.Event()
        self._read = 0
        inbox = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status = inbox.status
                if self.path.count("/") > 1:
                    inbox.refused.append(self.path)
                    status = 404
                else:
                    inbox.messages.append(json.loads(body))
                if status is None:
                    inbox._closed.wait()
                    return
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def do_DELETE(self):
                self.do_POST()

            def log_message(self, *words):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.place = f"127.0.0.1:{self._server.server_port}/{self.secret}"
        self.address = f"json://{self.place}"

    def next(self, limit=60):
        """The title and the text of the next message."""
        eventually(lambda: len(self.messages) > self._read, limit)
        message = self.messages[self._read]
        self._read += 1
        return message["title"], message["message"]

    @property
    def unread(self):
        return self.messages[self._read :]

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()


class Ntfy:
    """A real ntfy server."""

    def __init__(self, program, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.host = f"127.0.0.1:{probe.getsockname()[1]}"
        (folder / "server.yml").write_text("visitor-request-limit-burst: 100000\n")
        command = [program, "serve", "--config", folder / "server.yml", "--listen-http", self.host]
        env = {name: value for name, value in os.environ.items() if not name.startswith("NTFY_")}
        self._process = subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL)

    def await_start(self):
        def answers():
            with contextlib.suppress(OSError):
                return self._get("v1/health")

        eventually(answers)

    def _get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.host}/{path}", timeout=30) as answer:
            return [json.loads(line) for line in answer]

    def delivered(self, topic):
        return [each for each in self._get(f"{topic}/json?poll=1") if each["event"] == "message"]

    def delayed(self, topic):
        """The messages that it will send unless it hears more."""
        waiting = self._get(f"{topic}/json?poll=1&scheduled=1")
        return [each for each in waiting if each["event"] == "message" and "sequence_id" in each]

    def close(self):
        self._process.kill()
        self._process.wait()


def senders(folder):
    """The running senders of the kernels and scripts whose Jupyter folders are in `folder`."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_a_sender = "nbguard.outside.alert_sender" in process.cmdline()
            if is_a_sender and process.environ().get("JUPYTER_RUNTIME_DIR") == str(
                folder / "jupyter_runtime_dir"
            ):
                found.append(process)
    return found


def await_the_last_word(folder):
    """Wait until the senders have ended, after which nothing more can arrive."""
    eventually(lambda: not senders(folder), 60)


def files_with(secret, folder):
    return [path for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
