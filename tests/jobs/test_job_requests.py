"""The Jobs API as bytes on the wire: exact replies, and what it refuses."""

import http.client
import io
import json
import os
import zipfile

import pytest
from job_head import python

from skate.wire.records import PACKAGE_LIMIT


def ask(head, method, path, body=None, **headers):
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}", **headers}
    connection = http.client.HTTPConnection(head.url.removeprefix("http://"))
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, body, {name: v for name, v in headers.items() if v})
    response = connection.getresponse()
    reply = response.status, response.read().decode()
    connection.close()
    return reply


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def test_replies_have_exactly_rays_keys(head):
    def reply(*arguments):
        status, text = ask(head, *arguments)
        assert status == 200, text
        return json.loads(text)

    request = {"entrypoint": "echo 0123456789", "job_id": "a", "metadata": None}
    assert reply("POST", "/api/jobs/", request) == {"job_id": "a", "submission_id": "a"}
    head.ended("a")
    assert set(reply("GET", "/api/jobs/a")) == {
        *("type", "job_id", "submission_id", "driver_info", "status", "entrypoint", "message"),
        *("error_type", "start_time", "end_time", "metadata", "runtime_env"),
        *("driver_agent_http_address", "driver_node_id", "driver_exit_code"),
    }
    assert reply("GET", "/api/jobs/a/logs?last=4") == {"logs": "789\n"}
    assert ask(head, "GET", "/api/jobs/a/logs?last=x")[0] == 400
    assert reply("POST", "/api/jobs/a/stop") == {"stopped": False}
    assert reply("DELETE", "/api/jobs/a") == {"deleted": True}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"entrypoint": ""}, "entrypoint"),
        ({"entrypoint": ["ls"]}, "entrypoint"),
        ({"entrypoint": "a\0b"}, "NUL"),
        ({"entrypoint": "x" * 40_000}, "entrypoint"),
        ({"entry_point": "ls"}, "entry_point"),
        ({"submission_id": "../up"}, "submission_id"),
        ({"submission_id": "a\nb"}, "submission_id"),
        ({"metadata": {"n": 1}}, "metadata"),
        ({"entrypoint_num_cpus": -1}, "entrypoint_num_cpus"),
        ({"entrypoint_num_gpus": 1.5}, "whole number"),
        ({"entrypoint_resources": {"CPU": 1}}, "num_cpus"),
        ({"entrypoint_label_selector": {"zone": "a b"}}, "zone"),
        ({"runtime_env": {"conda": "base"}}, "does not support 'conda'"),
        ({"runtime_env": {"env_vars": {"A": 1}}}, "'A'"),
        ({"runtime_env": {"working_dir": "."}}, "local path"),
        ({"runtime_env": {"pip": "requirements.txt"}}, "names a file"),
        ({"runtime_env": {"uv": {"packages": "requirements.txt"}}}, "names a file"),
        ({"runtime_env": {"working_dir": "gcs://none.zip"}}, "not been uploaded"),
    ],
)
def test_a_bad_submission_is_refused_with_its_reason_and_leaves_no_job(head, fields, words):
    before = len(head.client.list_jobs())
    status, text = ask(head, "POST", "/api/jobs/", {"entrypoint": "true", **fields})
    assert (status, words in text) == (400, True), text
    assert len(head.client.list_jobs()) == before


def test_malformed_and_oversized_bodies_are_refused(head):
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        assert ask(head, "POST", "/api/jobs/", body)[0] == 400
    for method, path, size in [
        ("POST", "/api/jobs/", 2 << 20),
        ("PUT", "/api/packages/gcs/a.zip", PACKAGE_LIMIT + 1),
    ]:
        assert ask(head, method, path, **{"Content-Length": str(size)})[0] == 413


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": None}, 401),
        ({"Authorization": "Bearer wrong"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Host": "elsewhere.example"}, 403),
    ],
)
def test_strangers_and_other_sites_cannot_submit_or_tail(head, headers, status):
    request = {"entrypoint": "true", "submission_id": "stranger"}
    assert ask(head, "POST", "/api/jobs/", request, **headers)[0] == status
    assert ask(head, "GET", "/api/jobs/stranger")[0] == 404
    upgrade = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    path = f"/api/jobs/{head.submit('true')}/logs/tail"
    assert ask(head, "GET", path, **upgrade, **headers)[0] in (401, 403)


def test_an_upload_waits_for_its_job_and_keeps_a_lone_folder(head):
    path, content = "/api/packages/gcs/_ray_pkg_1.zip", zipped({"src/a.txt": "a" * (2 << 20)})
    assert ask(head, "GET", path)[0] == 404
    assert ask(head, "PUT", path, content)[0] == 200
    head.run(python("import ray; ray.init()"))  # The end of any driver drops unused packages.
    assert ask(head, "GET", path)[0] == 200
    runtime_env = {"working_dir": "gcs://_ray_pkg_1.zip"}
    assert head.run("wc -c < src/a.txt", runtime_env=runtime_env) == f"{2 << 20}\n"


def test_a_package_stays_in_its_folder(head):
    for name in ("..%2Fa.zip", ".zip", "a.sh", "a%00.zip", "a" * 300 + ".zip"):
        assert ask(head, "PUT", f"/api/packages/gcs/{name}", b"x")[0] in (400, 404)
    ask(head, "PUT", "/api/packages/gcs/up.zip", zipped({"../../escaped.txt": ""}))
    job = head.ended(head.submit("true", runtime_env={"working_dir": "gcs://up.zip"}))
    assert "outside its folder" in job.message
    assert not list(head.folder.rglob("escaped.txt"))
