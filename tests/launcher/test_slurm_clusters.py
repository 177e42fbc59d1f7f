"""Clusters on a real Slurm, whose login node is host 1."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from machine_room import SYSTEM_PATH, MachineRoom, ip
from namespaces import run
from support import wait_until

pytestmark = pytest.mark.slow

SBATCH_EXAMPLE = Path(__file__).parents[2] / "deploy/slurm/run.sbatch"
PROGRAM = """
    import os, sys
    import ray

    @ray.remote(num_cpus=2)
    class Holder:
        def where(self):
            return ray.util.get_node_ip_address()

    holders = [Holder.remote(), Holder.remote()]
    print("ran on", *sorted(ray.get([holder.where.remote() for holder in holders])))
    sys.exit(int(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    with MachineRoom.built(tmp_path_factory.mktemp("room")) as room:
        room.start_slurm()
        room.write("program.py", PROGRAM, host=1)
        yield room


def slurm_file(room, node_config=None, min_workers=0, **changes):
    worker = {"resources": {"CPU": 2}, "node_config": node_config, "min_workers": min_workers}
    content = {
        "cluster_name": "batch",
        "provider": {"type": "slurm", "head_ip": ip(1)},
        "max_workers": 2,
        "available_node_types": {"cpu": worker},
        **changes,
    }
    return room.write("cluster.yaml", content, host=1)


def test_demand_submits_jobs_and_down_cancels_only_those(room):
    room.slurm("sbatch", "--hold", "--job-name=skate-batch-m0", "--wrap=true")
    file = slurm_file(room, {"partition": "main", "time": "10:00"})
    room.skate("up", file, host=1, RAY_AUTH_TOKEN=room.token)
    assert room.jobs() == ["skate-batch-m0"]
    assert f"ran on {ip(2)} {ip(3)}" in room.skate("submit", file, "program.py", "0", host=1)
    assert room.slurm("squeue", "-ht", "R", "-o", "%C %l").split("\n") == ["2 10:00"] * 2
    stored = [path for path in (room.folder / "slurm").rglob("*") if path.is_file()]
    assert any(path.name == "environment" for path in stored)
    assert not any(room.token.encode() in path.read_bytes() for path in stored)

    another_name = ["unshare", "--uts", "sh", "-c", 'hostname login2 && exec "$@"', "-"]
    there = [*another_name, *room.skate_line("down", "-y", file, host=1)]
    refusal = subprocess.run(there, capture_output=True, text=True).stderr
    assert f"is on {os.uname().nodename}, so run this there" in refusal

    room.skate("down", "-y", file, host=1, USER="sshd", LOGNAME="sshd")
    assert room.jobs() == ["skate-batch-m0"]
    room.wait_until_clean(1, 2, 3)
    room.slurm("scancel", "--name=skate-batch-m0")


def test_each_gpu_job_offers_the_device_that_slurm_gave_it(room):
    program = """
        import os
        import ray

        @ray.remote(num_gpus=1)
        class Learner:
            def device(self):
                return os.environ["CUDA_VISIBLE_DEVICES"]

        learners = [Learner.remote(), Learner.remote()]
        print("devices", *sorted(ray.get([learner.device.remote() for learner in learners])))
        print("of", ray.cluster_resources()["GPU"])
    """
    types = {"cpu": {"resources": {"CPU": 1}}, "gpu": {"resources": {"CPU": 1, "GPU": 1}}}
    file = slurm_file(room, available_node_types=types)
    script = room.write("gpus.py", program, host=1)
    assert "devices 0 1\nof 2.0" in room.skate("submit", file, script, "--start", "--stop", host=1)
    room.wait_until_clean(1, 2, 3)


def test_refusal_by_slurm_and_failure_in_a_job_are_shown_on_the_laptop(room):
    room.start_sshd(1)
    provider = {"type": "slurm", "head_ip": ip(1), "external_head_ip": ip(1)}
    from_afar = {"min_workers": 1, "provider": provider, "auth": {"ssh_private_key": str(room.key)}}
    file = slurm_file(room, {"partition": "nowhere"}, **from_afar)
    assert "invalid partition" in room.skate("up", file, status=1).lower()
    failing = ["echo no module $((6 * 7)); exit 3"]
    file = slurm_file(room, {"nodelist": "node3"}, worker_setup_commands=failing, **from_afar)
    output = room.skate("up", "-y", file, status=1)
    assert f"On node3, `{failing[0]}` failed with exit status 3" in output
    assert "no module 42" in output
    room.skate("down", "-y", file)
    room.wait_until_clean(1, 2, 3)


def test_sbatch_example_runs_a_program_on_the_whole_allocation(room):
    variables = {"PATH": f"{os.path.dirname(sys.executable)}:{SYSTEM_PATH}"}
    sbatch = ["sbatch", "--parsable", "--nodes=2", "--cpus-per-task=2", "--output=out"]
    line = room.on(
        1, *sbatch, SBATCH_EXAMPLE, "program.py", 5, PYTHONPATH=room.snapshot, **variables
    )
    job = run(*line).strip()
    wait_until(lambda: not room.jobs(), "the job ends")
    assert (room.home(1) / "out").read_text() == f"ran on {ip(2)} {ip(3)}\n"
    assert "ExitCode=5:0" in room.slurm("scontrol", "show", "job", job)
    room.wait_until_clean(1, 2, 3)


def test_job_at_its_time_limit_is_replaced_and_its_task_runs_again(room):
    program = """
        import os, time
        import ray

        @ray.remote
        def outlast():
            if not os.path.exists("first"):
                open("first", "w").close()
                time.sleep(600)
            return os.environ["SLURM_JOB_ID"]

        print("finished in job", ray.get(outlast.remote()))
    """
    file = slurm_file(room, {"time": "10:00"}, max_workers=1)
    with ThreadPoolExecutor() as pool:
        arguments = ("submit", file, room.write("long.py", program, host=1), "--start")
        output = pool.submit(room.skate, *arguments, host=1)
        wait_until((room.home(1) / "first").exists, "the task runs")
        first = room.slurm("squeue", "-ho", "%i")
        # A limit is whole minutes. The controller still looks only twice a minute.
        room.slurm("scontrol", "update", f"JobId={first}", "EndTime=now+1")
        assert f"finished in job {int(first) + 1}" in output.result()
    assert "JobState=TIMEOUT" in room.slurm("scontrol", "show", "job", first)
    room.skate("down", "-y", file, host=1)
    room.wait_until_clean(1, 2, 3)
