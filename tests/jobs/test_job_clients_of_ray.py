"""Ray's own client and `ray job` command, against a head of skate's.

`SKATE_TEST_RAY_PYTHON` names an interpreter that has `ray[default]==2.61.0`. Given a URL, these
start no cluster and contact nothing else.
"""

import os
import re
import subprocess

import pytest

RAY_PYTHON = os.environ.get("SKATE_TEST_RAY_PYTHON")

pytestmark = [
    pytest.mark.slow,
    # Each of Ray's commands takes seconds of CPU.
    pytest.mark.timeout(600),
    pytest.mark.skipif(not RAY_PYTHON, reason="needs Ray's Python in SKATE_TEST_RAY_PYTHON"),
]

MAIN = """
import ray

read = ray.remote(lambda: open("data.txt").read())
print(ray.init.__module__.partition(".")[0], "read", ray.get(read.remote()))
"""

CLIENT = """
import asyncio, sys, time
import ray
from ray.job_submission import JobStatus, JobSubmissionClient, JobType

assert ray.__version__ == "2.61.0" and "skate" not in sys.modules
client = JobSubmissionClient(sys.argv[1])

async def tail(id):
    return "".join([text async for text in client.tail_job_logs(id)])

id = client.submit_job(
    entrypoint="python src/main.py && python -c 'import src.main, tool' > /dev/null",
    runtime_env={
        "working_dir": ".",
        "py_modules": ["tool"],
        "excludes": ["tool"],
        "config": {"setup_timeout_seconds": 60},
    },
    metadata={"owner": "me"},
    entrypoint_num_cpus=0.5,
    entrypoint_memory=2**20,
    entrypoint_resources={"disk": 1},
)
text = asyncio.run(tail(id))
assert text.endswith("skate read 42\\n") and text == client.get_job_logs(id), text
job = client.get_job_info(id)
assert (job.status, job.type) == (JobStatus.SUCCEEDED, JobType.SUBMISSION)
assert job.metadata == {"owner": "me"}
assert client.get_job_info(job.driver_info.id).submission_id == id

# Ray adds keys of its own to these. No node has the resource, so nothing is installed.
for installer in ("pip", "uv"):
    settings = {"runtime_env": {installer: ["tiny"]}, "entrypoint_resources": {"none": 1}}
    assert client.stop_job(client.submit_job(entrypoint="true", **settings))

endless = client.submit_job(entrypoint="sleep 600")
while client.get_job_status(endless) != JobStatus.RUNNING:
    time.sleep(0.01)
assert client.stop_job(endless)
asyncio.run(tail(endless))
assert {job.submission_id: job.status for job in client.list_jobs()}[endless] == JobStatus.STOPPED
assert client.delete_job(endless)
assert endless not in [job.submission_id for job in client.list_jobs()]
"""


@pytest.fixture
def run_ray(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/main.py").write_text(MAIN)
    (tmp_path / "data.txt").write_text("42")
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__init__.py").touch()

    def run(*arguments, status=0):
        variables = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": ""}
        done = subprocess.run(
            [RAY_PYTHON, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_rays_client_submits_tails_stops_lists_and_deletes(head, run_ray):
    run_ray("-c", CLIENT, head.url)


def test_rays_command_submits_tails_stops_lists_and_deletes(head, run_ray):
    def ray_job(action, *words, status=0):
        command = ("-m", "ray.scripts.scripts", "job", action, f"--address={head.url}", *words)
        return run_ray(*command, status=status)

    output = ray_job("submit", "--working-dir=.", "--", "python", "src/main.py")
    assert re.search("skate read 42.*succeeded", output, re.DOTALL)
    assert "exited with code 1" in ray_job("submit", "--", "false", status=1)
    ray_job("submit", "--no-wait", "--submission-id=endless", "--", "sleep", "600")
    assert "was stopped" in ray_job("stop", "endless")
    assert "submission_id='endless'" in ray_job("list")
    assert "deleted successfully" in ray_job("delete", "endless")
    assert "endless" not in [job.submission_id for job in head.client.list_jobs()]
