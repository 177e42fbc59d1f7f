"""Looking at a cluster through the URL of its head's server."""

import json
import os
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from support import PATIENCE, get, wait_until
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import skate as ray
from skate.exceptions import AuthenticationError
from skate.state import tasks, tunnel
from skate.state.reader import Reader
from skate.util import state


@pytest.fixture(scope="module")
def url():
    context = ray.init("local", num_cpus=2, include_dashboard=True, dashboard_port=0)
    yield f"http://{context.dashboard_url}"
    ray.shutdown()


@ray.remote
def say(text):
    print(text)


def skate(*arguments, **variables):
    command = [sys.executable, "-m", "skate", *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=PATIENCE)


def test_url_may_be_an_argument_or_in_either_variable(url):
    ref = say.remote("hello")
    get(ref)
    id = state.get_task(ref).task_id
    assert state.get_task(id, address=f"{url}/").state == "FINISHED"
    assert "has finished" in skate("explain", id, "--address", url, RAY_ADDRESS="127.0.0.1:1")
    assert skate("logs", "task", id, RAY_API_SERVER_ADDRESS=url) == "hello\n"
    status = json.loads(skate("status", "--format=json", RAY_ADDRESS=url.replace("//", "//me:pw@")))
    assert (status["address"], status["resources"]["CPU"]["total"]) == (url, 2)


def test_follower_gets_changes_and_leaves_nothing_behind(url):
    port = int(url.rpartition(":")[2])
    (server,) = {c.pid for c in psutil.net_connections() if c.laddr[1] == port and not c.raddr}
    before = psutil.Process(server).num_fds()
    for _ in range(10):
        with Reader(url) as reader:
            changes = tasks.follow(reader, {"name": "followed", "state": "FINISHED"})
            next(changes)
            ref = say.options(name="followed").remote("")
            get(ref)
            state.get_task(ref)
            assert [row.task_id for row in next(changes)[0]] == [ref.task_id().hex()]
    wait_until(lambda: psutil.Process(server).num_fds() < before + 10, "its sockets are closed")


def test_wrong_token_and_absent_server_are_named(url, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(state.ServerUnavailable, match="No dashboard answers"):
            state.list_nodes(address=f"http://127.0.0.1:{unused.getsockname()[1]}")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 32)
    with pytest.raises(AuthenticationError, match="token"):
        state.list_nodes(address=url)


def test_signed_in_browser_gets_no_way_to_control(url):
    with httpx.Client(base_url=url, trust_env=False) as browser:
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        browser.get("/sign-in", params=browser.post("/api/sign-in-codes", headers=token).json())
        assert browser.get("/api/version").status_code == 200
        cookie = {"Cookie": "; ".join(map("=".join, browser.cookies.items()))}
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{url.removeprefix('http')}{tunnel.PATH}", additional_headers=cookie, proxy=None)
