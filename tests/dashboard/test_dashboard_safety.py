"""Who may ask the head's HTTP server what."""

import json
import os
import socket

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from skate.cli import commands
from skate.dashboard.sessions import CODE_SECONDS, SESSION_SECONDS, Sessions
from skate.experimental.internal_kv import _internal_kv_put

PATHS = [
    *("/", "/static/app.js", "/metrics", "/api/version", "/api/v0/nodes", "/api/jobs/"),
    *("/api/view/status", "/api/published/tune", "/no/such/path", "/api/healthz/../version"),
]


@pytest.fixture
def stranger(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
def link(url, capsys):
    assert commands.execute("dashboard", ["--address", url]) == 0
    return capsys.readouterr().out.strip()


def raw_reply(url, request):
    address = httpx.URL(url)
    with socket.create_connection((address.host, address.port), 30) as sock:
        sock.sendall(request)
        return sock.recv(4096).decode()


def test_all_but_the_health_check_needs_the_token(stranger):
    for path in PATHS:
        assert stranger.get(path).status_code == 401, path
        assert stranger.get(path, headers={"Authorization": b"Bearer \xe9"}).status_code == 403, (
            path
        )
    assert stranger.get("/api/healthz").text == "success"


@pytest.mark.parametrize(
    "headers",
    [
        {"Authorization": "bearer TOKEN"},
        {"X-Ray-Authorization": "Bearer TOKEN", "Authorization": "Bearer of-a-proxy"},
        {"Cookie": "a=b; ray-authentication-token=TOKEN"},
    ],
)
def test_token_is_taken_where_ray_takes_it(stranger, headers):
    token = os.environ["RAY_AUTH_TOKEN"]
    headers = {name: value.replace("TOKEN", token) for name, value in headers.items()}
    assert stranger.get("/api/version", headers=headers).json()["ray_version"] == "2.61.0"


def test_link_signs_one_browser_in_and_only_to_read(stranger, link):
    reply = stranger.get(link)
    cookie = reply.headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert os.environ["RAY_AUTH_TOKEN"] not in link + cookie
    stranger.cookies.set("ray-authentication-token", "of-another-cluster")
    assert stranger.get("/api/v0/nodes").status_code == 200
    assert stranger.get(link).status_code == 303
    for path in ("/api/jobs/", "/api/sign-in-codes"):
        assert stranger.post(path, json={"entrypoint": "true"}).status_code == 403
    stranger.cookies.clear()
    second = stranger.get(link, headers={"Accept": "text/html"})
    assert (second.status_code, "skate dashboard" in second.text) == (403, True)
    assert stranger.get("/").status_code == 401


def test_link_is_not_made_for_a_url_that_is_no_dashboards(url, client, capsys):
    control = client.get("/api/view/status").json()["address"]
    assert commands.execute("dashboard", ["--address", f"http://{control}"]) == 1
    assert f"Failed to connect to http://{control}" in capsys.readouterr().err


def test_session_sees_no_runtime_environment(client, stranger, link):
    environment = {"runtime_env": {"env_vars": {"KEY": "s3cret"}}}
    client.post("/api/jobs/", json={"entrypoint": "true", **environment}).raise_for_status()
    details = json.dumps({"applications": {"shop": {"deployments": [environment]}}})
    _internal_kv_put("serve/details", details, namespace="dashboard")
    stranger.get(link)
    for path in ("v0/jobs", "view/rows/jobs", "jobs/", "published/serve", "serve/applications/"):
        assert "s3cret" in client.get(f"/api/{path}").text
        seen = stranger.get(f"/api/{path}").text
        assert ('"runtime_env":null' in seen, "s3cret" in seen) == (True, False), path
    guess = {"filter_keys": "runtime_env", "filter_predicates": "=", "filter_values": "{}"}
    assert stranger.get("/api/v0/jobs", params=guess).status_code == 403


def test_codes_and_sessions_expire_and_cannot_be_made_up():
    sessions = Sessions(b"token", "first", 0)
    assert sessions.redeem("first", CODE_SECONDS) is None
    session = sessions.redeem(sessions.new_code(0), 1)
    assert Sessions(b"token", "", 0).is_valid(session, SESSION_SECONDS)
    assert not sessions.is_valid(session, SESSION_SECONDS + 1)
    assert not Sessions(b"another", "", 0).is_valid(session, 2)
    for forged in ("", ".", "é.é", f"9{session}", session[:-1]):
        assert not sessions.is_valid(forged, 2)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "other.example"},
        {"Host": "localhost.other.example", "Origin": "http://localhost.other.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
    ],
)
def test_another_site_is_refused_even_with_the_token(client, headers):
    assert (
        client.post("/api/jobs/", json={"entrypoint": "true"}, headers=headers).status_code == 403
    )
    assert client.get("/api/version", headers=headers).status_code == 403


@pytest.mark.parametrize("host", ["localhost:9000", "[::1]:9000", "127.0.0.1"])
def test_tunnel_may_have_another_port(client, host):
    assert client.get("/api/version", headers={"Host": host, "Origin": f"http://{host}"}).is_success


def test_websocket_is_guarded_alike(url, client):
    tail = url.replace("http", "ws") + "/api/jobs/none/logs/tail"
    token = {"Authorization": client.headers["Authorization"]}
    for headers, status in (({}, 401), (token | {"Origin": "http://a.example"}, 403), (token, 404)):
        with pytest.raises(InvalidStatus) as refusal:
            connect(tail, additional_headers=headers, proxy=None)
        assert refusal.value.response.status_code == status


def test_oversized_and_malformed_requests_get_their_reason(url, client):
    for body in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
        assert client.post("/api/jobs/", content=body).status_code == 413
    assert "not valid JSON" in client.post("/api/jobs/", content=b"{").text
    endless = raw_reply(url, b"GET / HTTP/1.1\r\nName: " + b"x" * 2**16)
    assert endless.startswith("HTTP/1.1 400")
    assert "headers are longer" in endless
    assert "headers are longer" in client.get("/", headers={"Name": "x" * 2**16}).text
    assert raw_reply(url, b"\x00\xff nonsense\r\n\r\n").startswith("HTTP/1.1 400")
    assert client.get("/api/version").is_success


def test_paths_cannot_leave_their_folders(client):
    node_id = client.get("/api/v0/nodes").json()["data"]["result"]["result"][0]["node_id"]
    for path in ("/static/%2e%2e/app.py", "/static/..%2fapp.py", "/static/%00"):
        assert client.get(path).is_client_error
    for name in ("../control.db", __file__, "a\0"):
        reply = client.get("/api/v0/logs/file", params={"node_id": node_id, "filename": name})
        assert reply.is_client_error
