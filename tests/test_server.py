"""The routes, against a real server."""

import json

import psutil
import pytest

from nbguard.record.flight import FlightRecord
from nbguard.record.owner import Owner
from nbguard.record.reading import Record
from tests.kernel import MIME, eventually
from tests.lab import Server

ACTIONS = ("stop", "stacks", "recover", "inspect", "seen", "used", "dismiss")
READ_ONLY = """
from jupyter_server.auth import Authorizer

class ReadOnly(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return action != "execute"

c.ServerApp.authorizer_class = ReadOnly
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("server"))
    started.kernel = started.request("api/kernels", {})[1]["id"]
    yield started
    started.close()


@pytest.fixture
def start_server(tmp_path):
    started = []
    yield lambda *options: started.append(Server(tmp_path, *options)) or started[-1]
    for each in started:
        each.close()


def test_every_route_needs_a_token(server):
    assert server.request("nbguard/kernels")[0] == 200
    assert server.request("nbguard/kernels", token=False)[0] == 403
    assert server.request(f"nbguard/kernels/{server.kernel}", token=False)[0] == 403
    assert server.request("nbguard/card", {"run": ""}, token=False)[0] == 403
    for action in ACTIONS:
        assert server.request(f"nbguard/kernels/{server.kernel}/{action}", {"run": ""}, token=False)[0] == 403


@pytest.mark.parametrize("kernel", ["..", "..%2F..%2Fowner.json", "a%5Cb", "%2Fetc", "1", "0" * 36])
def test_only_this_servers_kernels_are_known(server, kernel):
    assert server.request(f"nbguard/kernels/{kernel}")[0] == 404
    assert server.request(f"nbguard/kernels/{kernel}/stop", {"run": ""})[0] in (403, 404)


def test_a_command_must_name_a_live_run(server):
    route = f"nbguard/kernels/{server.kernel}/stop"

    assert server.request(route, [])[0] == 400
    assert server.request(route, {"run": "../x.1"})[1]["text"] == "That cell has already ended."


@pytest.mark.parametrize("run", ["", "1-gone.3", "../../x.1", "a\0b.x"])
def test_a_card_whose_run_is_unknown_has_ended(server, run):
    status, answer = server.request("nbguard/card", {"run": run, "report": {"schema": 1, "state": "running"}})

    assert (status, answer["known"], answer["card"][MIME]["state"]) == (200, False, "ended")


@pytest.mark.parametrize(
    "body", [[], {"run": 1}, {"run": "", "report": 3}, {"run": "", "report": {"schema": 9}}]
)
def test_a_wrong_question_about_a_card_is_refused(server, body):
    assert server.request("nbguard/card", body)[0] == 400


def test_a_newer_record_is_said_to_be_so(server):
    folder = server.folder / "jupyter_runtime_dir/nbguard/1-future"
    folder.mkdir()
    (folder / "owner.json").write_text(json.dumps({"format": 99, "kernel_id": server.kernel}))

    status = server.request(f"nbguard/kernels/{server.kernel}")[1]
    (folder / "owner.json").unlink()

    assert status["state"] == "unreadable"
    assert "Upgrade nbguard" in status["problem"]


@pytest.mark.linux
def test_the_server_leaves_the_exit_status_in_the_record(server):
    """This record has no companion to witness the death."""
    kernel = server.request("api/kernels", {})[1]["id"]
    pid = eventually(lambda: server.request(f"nbguard/kernels/{kernel}")[1]["pid"])
    record = FlightRecord(
        server.folder / "jupyter_runtime_dir/nbguard", Owner(pid, 0, kernel_id=kernel), True
    )
    record.close()

    psutil.Process(pid).kill()

    assert eventually(lambda: Record(record.folder).end).exit_code == -9
    server.request(f"api/kernels/{kernel}", method="DELETE")


@pytest.mark.linux
def test_a_restart_is_no_death_but_a_kill_is(server):
    def status():
        return server.request(f"nbguard/kernels/{server.kernel}")[1]

    status()
    server.request(f"api/kernels/{server.kernel}/restart", {})
    assert status()["state"] == "not-guarded"

    psutil.Process(status()["pid"]).kill()

    (finding,) = eventually(lambda: status()["findings"])
    assert (finding["code"], "SIGKILL" in finding["title"]) == ("kernel-killed", True)
    server.request(f"nbguard/kernels/{server.kernel}/dismiss", {})
    assert status()["state"] == "not-guarded"


@pytest.mark.linux
def test_the_server_has_not_loaded_torch(server):
    server.request("nbguard/kernels")

    assert not [
        region for region in psutil.Process(server.process.pid).memory_maps() if "torch" in region.path
    ]


def test_the_authorizer_is_asked(start_server, tmp_path):
    (tmp_path / "config.py").write_text(READ_ONLY)
    server = start_server(f"--config={tmp_path / 'config.py'}")
    kernel = server.request("api/kernels", {})[1]["id"]

    assert server.request(f"nbguard/kernels/{kernel}")[0] == 200
    assert {server.request(f"nbguard/kernels/{kernel}/{action}", {"run": ""})[0] for action in ACTIONS} == {
        403
    }


def test_a_kernel_behind_a_gateway(start_server, server):
    front = start_server(
        f"--gateway-url={server.url.rstrip('/')}", f"--GatewayClient.auth_token={server.token}"
    )
    kernel = front.request("api/kernels", {"name": "python3"})[1]["id"]

    assert front.request(f"nbguard/kernels/{kernel}")[1]["state"] == "remote"
    status, answer = front.request(f"nbguard/kernels/{kernel}/inspect", {})
    assert status == 409
    assert "another machine" in answer["message"]
