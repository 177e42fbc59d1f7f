"""`skate up` and its kin, from a laptop to hosts that run a real sshd and have no skate."""

import json
import shlex
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from machine_room import LAPTOP, LIBRARIES, MachineRoom, Terminal, ip, make_python, require_programs
from namespaces import run
from support import PATIENCE, files_under, wait_until

pytestmark = pytest.mark.slow

PROGRAM = """
    import json, os, sys
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

    @ray.remote(num_cpus=0)
    def look():
        return ray.__file__, open(os.path.expanduser("~/project/data")).read()

    ray.init()
    print("found", json.dumps({
        "arguments": sys.argv[1:],
        **{
            node["NodeManagerAddress"]: ray.get(
                look.options(scheduling_strategy=On(node["NodeID"], False)).remote()
            )
            for node in ray.nodes()
        },
    }))
"""


def rays_file(room, workers=(2, 3), **changes):
    """A file in the shape of Ray's example for machines of one's own."""
    room.write("project/data", "first")
    room.write("project/secret", "not to be copied")
    room.write("project/.gitignore", "secret\n")
    content = {
        "cluster_name": "default",
        "provider": {"type": "local", "head_ip": ip(1), "worker_ips": list(map(ip, workers))},
        "auth": {"ssh_user": "root", "ssh_private_key": f"~/{room.key.name}"},
        "upscaling_speed": 1.0,
        "file_mounts": {"~/project": "project"},
        "rsync_filter": [".gitignore"],
        "cluster_synced_files": ["~/made on the head", "/no/such/file"],
        "initialization_commands": ["echo init >> ~/steps"],
        "setup_commands": ["echo all >> ~/steps; sleep 1000 &"],
        "head_setup_commands": ["echo head >> ~/steps", "touch ~/'made on the head'"],
        "worker_setup_commands": ["echo worker of $RAY_HEAD_IP >> ~/steps"],
        "head_start_ray_commands": [
            "ray stop",
            "ulimit -c unlimited && ray start --head --port=6379 "
            "--autoscaling-config=~/ray_bootstrap_config.yaml",
        ],
        "worker_start_ray_commands": [
            "ray stop",
            "PATH=~/env-with-ray:$PATH && ray start --address=$RAY_HEAD_IP:6379",
        ],
        **changes,
    }
    for host in workers:
        room.write("env-with-ray/ray", "#!/bin/sh\nexit 99\n", host).chmod(0o755)
    return room.write("cluster.yaml", content)


def found_in(output):
    [line] = [line for line in output.splitlines() if line.startswith("found ")]
    return json.loads(line.removeprefix("found "))


def node_ids(room, file):
    output = room.skate("exec", file, "ray status --format=json")
    return {node["id"] for node in json.loads(output)["nodes"] if node["alive"]}


@pytest.fixture
def room(tmp_path_factory):
    # A folder named after the test would make sockets' paths too long.
    with MachineRoom.built(tmp_path_factory.mktemp("room")) as room:
        room.start_sshd(1, 2, 3)
        yield room


class TestRunningCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def room(cls, tmp_path_factory):
        with MachineRoom.built(tmp_path_factory.mktemp("room")) as room:
            room.start_sshd(1, 2, 3)
            room.file = rays_file(room)
            room.skate("up", "-y", room.file)
            yield room

    def test_each_host_has_run_its_commands_in_order_and_has_the_files(self, room):
        assert (room.home(1) / "steps").read_text() == "init\nall\nhead\n"
        for host in 2, 3:
            assert (room.home(host) / "steps").read_text() == f"init\nall\nworker of {ip(1)}\n"
            assert (room.home(host) / "made on the head").exists()
            assert not (room.home(host) / "project/secret").exists()
        assert room.skate("get-head-ip", room.file) == f"{ip(1)}\n"
        assert set(room.skate("get-worker-ips", room.file).split()) == {ip(2), ip(3)}

    def test_rays_program_runs_on_the_shipped_build_with_its_arguments_intact(self, room):
        own = room.write("program.py", "the user's own", host=1)
        arguments = ["--stop", "two words", "$(touch pwned)", "--"]
        program = room.write("program.py", PROGRAM)
        found = found_in(room.skate("submit", room.file, program, "--start", "--", *arguments))
        assert found.pop("arguments") == arguments
        for host in 1, 2, 3:
            assert found[ip(host)][0].startswith(f"{room.home(host)}/.skate/")
        assert own.read_text() == "the user's own"

    def test_exec_and_attach_pass_on_input_output_and_status(self, room):
        assert room.skate("exec", room.file, "tr a b; exit 7", input="a\n", status=7) == "b\n"
        assert ip(3) in room.skate("attach", room.file, input="ray status\n")

    @pytest.mark.parametrize(("multiplexer", "detach"), [("tmux", "\x02d"), ("screen", "\x01d")])
    def test_attach_finds_a_detached_job_and_then_its_shell_again(self, room, multiplexer, detach):
        require_programs(multiplexer)
        room.skate("exec", room.file, f"--{multiplexer}", "echo job$((6 * 7))")
        line = room.skate_line("attach", room.file, f"--{multiplexer}", TERM="xterm")
        first = Terminal(line)
        first.wait_for("job42")
        first.type("ray status | head -3\n")
        first.wait_for("3 alive")
        first.type(detach)
        assert first.process.wait(PATIENCE) == 0
        second = Terminal(line)
        second.wait_for("3 alive")
        second.type("exit\n")
        assert second.process.wait(PATIENCE) == 0

    def test_token_is_only_in_files_that_others_cannot_read(self, room):
        for host in 1, 2, 3:
            pids = room.pids(host)
            everyone = psutil.process_iter(["cmdline", "environ"])
            seen = str([process.info for process in everyone if process.pid in pids])
            assert "skate.node.main" in seen and room.token not in seen
            files = files_under(room.home(host) / ".skate")
            [holder] = [path for path in files if room.token.encode() in path.read_bytes()]
            assert holder.stat().st_mode & 0o777 == 0o600

    def test_files_go_up_to_all_nodes_and_come_down(self, room):
        room.write("a: file", "text")
        room.skate("rsync-up", room.file, "a: file", "~/new folder/$name", "--all-nodes")
        for host in 1, 2, 3:
            assert (room.home(host) / "new folder/$name").read_text() == "text"
        room.skate("rsync-down", room.file, "~/new folder", "back/")
        assert (room.home(LAPTOP) / "back/new folder/$name").read_text() == "text"

    def test_forwarded_port_reaches_the_head(self, room):
        serve = "import socket; print(socket.create_server(('', 9000)).accept()[0].recv(9))"
        knock = "echo knock >/dev/tcp/127.0.0.1/9000; sleep 0.1"
        room.serve(LAPTOP, "bash", "-c", f"until [ -e {room.home(1)}/heard ]; do {knock}; done")
        command = f"python3 -c {shlex.quote(serve)}; touch heard"
        assert "knock" in room.skate("exec", room.file, "-p", 9000, command)

    def test_node_of_another_build_is_refused(self, room, tmp_path):
        run("cp", "-a", room.snapshot, tmp_path / "edited")
        with (tmp_path / "edited/skate/dag/template.py").open("a") as file:
            file.write("# A change that keeps the version.\n")
        join = ["start", f"--address={ip(1)}:6379"]
        assert "runs the build" in room.skate(*join, PYTHONPATH=tmp_path / "edited", status=1)
        assert "has joined" in room.skate(*join)
        room.skate("stop")

    def test_workers_can_be_given_back_and_the_head_replaces_them(self, room):
        before = node_ids(room, room.file)
        room.skate("down", "-y", "--keep-min-workers", room.file)
        assert node_ids(room, room.file) == before
        room.skate("down", "-y", "--workers-only", room.file)
        wait_until(lambda: len(node_ids(room, room.file) - before) == 2, "both are replaced")

    def test_second_up_restarts_nothing_and_applies_new_limits(self, room):
        before = node_ids(room, room.file)
        room.skate("up", room.file)
        assert node_ids(room, room.file) == before
        room.skate("up", room.file, "--max-workers=1")
        wait_until(lambda: not room.leftovers(2) or not room.leftovers(3), "a host is given back")
        room.skate("up", room.file)
        assert len(node_ids(room, room.file) & before) == 2


def test_change_restarts_only_if_allowed_and_down_leaves_what_is_not_ours(room):
    file = rays_file(room, workers=[2])
    room.skate("start", "--head", "--port=7000", "--include-dashboard=false", host=2)
    bystanders = room.leftovers(2)
    room.skate("up", file)
    before = node_ids(room, file)

    room.write("project/data", "second!")
    assert "Nothing was changed" in room.skate("up", file, status=1)
    room.skate("up", file, "--no-restart")
    assert (room.home(2) / "project/data").read_text() == "second!"
    assert node_ids(room, file) == before
    room.skate("up", file, input="y\n")
    after = node_ids(room, file)
    assert len(after) == 2 and not after & before

    assert "Nothing was changed" in room.skate("down", file, input="n\n", status=1)
    room.skate("down", "-y", file)
    room.wait_until_clean(1, LAPTOP)
    assert room.leftovers(2) == bystanders
    assert "There is nothing" in room.skate("down", "-y", file)
    assert "skate up" in room.skate("exec", file, "true", status=1)


def test_failed_set_up_shows_host_command_and_output(room):
    failing = ["echo the $((6 * 7))nd disk is full >&2; exit 3"]
    file = rays_file(room, workers=[2], head_setup_commands=failing)
    output = room.skate("up", file, status=1)
    assert f"On {ip(1)}, `{failing[0]}` failed with exit status 3" in output
    assert "the 42nd disk is full" in output

    file = rays_file(room, workers=[2], worker_setup_commands=failing)
    output = room.skate("up", file, status=1)
    assert f"On {ip(2)}, `{failing[0]}` failed with exit status 3" in output
    assert "the 42nd disk is full" in output
    room.skate("up", rays_file(room, workers=[2]), "--no-restart")
    room.skate("down", "-y", file)
    room.wait_until_clean(1, 2)


def test_hosts_that_share_a_home_get_missing_libraries_and_one_out_of_reach_is_named(room):
    room.share_home(1, 2, 3)
    bare = make_python(room.folder / "bare", {*LIBRARIES, "pip"} - {"cloudpickle"})
    library = metadata.distribution("cloudpickle")
    (wheels := room.folder / "wheels").mkdir()
    with zipfile.ZipFile(wheels / f"cloudpickle-{library.version}-py3-none-any.whl", "w") as wheel:
        for name in library.files:
            if name.suffix != ".pyc":
                wheel.write(name.locate(), name)
    profile = f"export PATH={bare}:$PATH PIP_FIND_LINKS={wheels}"
    room.write(".bashrc", profile, host=1)
    file = rays_file(room, setup_commands=[])
    assert "Installing cloudpickle" in room.skate("up", file)
    assert room.skate("exec", file, "python3 -c 'import cloudpickle'") == ""

    room.kill(3)
    assert f"On {ip(3)}, stopping the node failed" in room.skate("down", "-y", file, status=1)
    assert not any(room.temp(1).iterdir()) and not any(room.temp(2).iterdir())
    room.start_sshd(3)
    room.skate("down", "-y", file)
    room.wait_until_clean(1, 2, 3)


def test_two_ups_at_once_through_a_jump_host_and_awkward_logins_make_one_cluster(room):
    require_programs("tcsh")
    users = room.folder / "passwd1"
    users.write_text(users.read_text().replace("/bin/bash", "/bin/tcsh"))
    room.write(".cshrc", "echo Good morning\n", host=1)
    # The second forward finds its port taken.
    forwards = "LocalForward 127.0.0.1:9000 localhost:1\nLocalForward 127.0.0.1:9000 localhost:2"
    room.write(".ssh/config", f"Host inner\nRequestTTY force\nRemoteCommand tmux\n{forwards}\n")
    jump = ["ssh", "-oStrictHostKeyChecking=accept-new", "-i", str(room.key), ip(3)]
    auth = {"ssh_private_key": str(room.key), "ssh_proxy_command": shlex.join(jump)}
    auth["ssh_proxy_command"] += f" -W {ip(1)}:%p"
    provider = {"type": "local", "head_ip": ip(1), "worker_ips": [ip(2)]}
    provider["external_head_ip"] = "inner"
    file = rays_file(room, provider=provider, auth=auth, file_mounts={})

    with ThreadPoolExecutor() as pool:
        outputs = "".join(pool.map(lambda _: room.skate("up", file), range(2)))
    assert outputs.count(f"is up at {ip(1)}:6379.") == 2 and "Waiting for another" in outputs
    assert (room.home(1) / "steps").read_text() == "init\nall\nhead\n"
    (room.home(1) / ".cshrc").unlink()  # No rsync puts up with that.
    room.skate("rsync-up", file, "project/data", "~/sent", "--all-nodes")
    assert (room.home(2) / "sent").read_text() == "first"
    room.skate("down", "-y", file)
    room.wait_until_clean(1, 2, LAPTOP)


def test_users_own_class_makes_the_workers_and_down_gives_them_back(room):
    tests = Path(__file__).parents[1]
    (machines := room.folder / "machines").mkdir()
    provider = {"type": "external", "module": "own_providers.BareMachines"}
    provider |= {"folder": str(machines), "host": ip(2)}
    types = {"worker": {"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 1}}
    path = {"PYTHONPATH": f"{room.snapshot}:{tests}/autoscaler"}
    file = rays_file(room, provider=provider, available_node_types=types)
    assert "provider.head_ip is missing" in room.skate("up", file, status=1, **path)

    file = rays_file(room, provider=provider | {"head_ip": ip(1)}, available_node_types=types)
    assert "cannot import own_providers" in room.skate("up", file, status=1, **path)
    room.write(".profile", f"export PYTHONPATH={tests}/autoscaler", host=1)
    room.skate("up", file, **path)
    room.skate("rsync-up", file, "project/data", "~/sent", "--all-nodes", **path)
    assert (room.home(2) / "sent").read_text() == "first"
    assert any(machines.iterdir())
    room.skate("down", "-y", file, **path)
    assert not any(machines.iterdir())
    room.wait_until_clean(1)


def test_hosts_use_their_own_skate_if_told_to(room):
    provider = {"type": "local", "head_ip": ip(1), "worker_ips": [], "ship_skate": False}
    file = rays_file(room, provider=provider)
    assert "lacks skate; install it" in room.skate("up", file, status=1)
    room.write(".profile", f"export PYTHONPATH={room.snapshot}", host=1)
    where = "python3 -c 'import ray; print(ray.__file__)'"
    assert f"{room.snapshot}/skate/" in room.skate("exec", "--start", "--stop", file, where)
    room.wait_until_clean(1)


@pytest.mark.parametrize("multiplexer", ["tmux", "screen"])
def test_detached_job_outlives_the_command_and_can_take_the_cluster_down(room, multiplexer):
    require_programs(multiplexer)
    file = rays_file(room, workers=[2])
    job = "until [ -e go ]; do sleep 0.1; done; ray status > result"
    room.skate("exec", file, job, "--start", f"--{multiplexer}", "--stop")
    room.write("go", "", host=1)
    wait_until(lambda: not (room.home(1) / ".skate").exists(), "the cluster is taken down")
    assert "2 alive" in (room.home(1) / "result").read_text()
    room.wait_until_clean(1, 2)
