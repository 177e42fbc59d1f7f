"""A user's own class, and the autoscaler as `skate start` runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from autoscaler.provider_suite import WORKER, ProviderSuite, node_of
from launcher.machine_room import MachineRoom, ip
from support import wait_until

from skate import alias
from skate.autoscaler.config import parse_config
from skate.autoscaler.providers import LaunchError
from skate.autoscaler.providers.external import ExternalProvider
from skate.autoscaler.records import read_report
from skate.state.reader import Reader


@pytest.fixture(scope="module", autouse=True)
def _remove_the_alias():
    """Loading a user's class makes `ray` skate, which other tests must not inherit."""
    finders, was_installed = list(sys.meta_path), alias.is_installed()
    yield
    sys.meta_path[:] = finders
    for name in [] if was_installed else list(sys.modules):
        if name.partition(".")[0] == "ray":
            del sys.modules[name]


def file_for(name, **section):
    return {
        "cluster_name": "trial",
        "provider": {"type": "external", "module": f"autoscaler.own_providers.{name}", **section},
        "available_node_types": {"worker": dict(WORKER)},
    }


class TestNativeClass(ProviderSuite):
    @pytest.fixture
    def cluster_file(self, tmp_path):
        return file_for("Native", folder=str(tmp_path))


class TestClassWrittenForRay(ProviderSuite):
    # Its keys are its own business.
    test_an_unknown_key_of_the_provider_is_named = None

    @pytest.fixture
    def cluster_file(self, tmp_path, address):
        section = {"folder": str(tmp_path), "head": address, "disable_node_updaters": True}
        return file_for("WrittenForRay", **section)

    def test_its_launch_error_keeps_its_words(self, connect):
        provider = connect(available_node_types={"w": WORKER | {"node_config": {"sold_out": 1}}})
        with pytest.raises(LaunchError, match="Capacity: none left"):
            provider.launch("m1", "w")


@pytest.mark.slow
def test_a_bare_machine_is_set_up_over_ssh(tmp_path):
    with MachineRoom.built(tmp_path) as room:
        room.start_sshd(2)
        head = ["--head", f"--node-ip-address={ip(1)}", "--include-dashboard=false"]
        room.skate("start", *head, host=1, RAY_AUTH_TOKEN=os.environ["RAY_AUTH_TOKEN"])
        (folder := tmp_path / "machines").mkdir()
        file = file_for("BareMachines", folder=str(folder), host=ip(2))
        file |= {"auth": {"ssh_private_key": str(room.key)}, "setup_commands": ["touch ~/set-up"]}
        with room.visit(1):
            ExternalProvider(parse_config(file), f"{ip(1)}:6379").launch("m1", "worker")
            assert node_of(f"{ip(1)}:6379", "m1").ip == ip(2)
        assert (room.home(2) / "set-up").exists()
        assert "up-to-date" in (folder / "host.json").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Missing", "cannot import autoscaler.own_providers.Missing"),
        ("Path", "is not a subclass of Provider or NodeProvider"),
        ("Provider", "lacks launch, machines, terminate"),
        ("WithItsOwnRunner", "has get_command_runner"),
    ],
)
def test_a_class_that_cannot_work_is_named(name, message):
    with pytest.raises(ValueError, match=message):
        parse_config(file_for(name))


def test_a_started_head_follows_its_file_and_reports_a_bad_one_or_a_failing_provider(tmp_path):
    path, folder = tmp_path / "cluster.yaml", tmp_path / "machines"
    file = file_for("Native", folder=str(folder)) | {"idle_timeout_minutes": 0}
    search_path = str(Path(__file__).parents[1])
    environment = os.environ | {"RAY_TMPDIR": str(tmp_path), "PYTHONPATH": search_path}

    def write(**worker):
        file["available_node_types"]["worker"] = WORKER | worker
        (tmp_path / "draft").write_text(json.dumps(file))
        (tmp_path / "draft").rename(path)

    def skate(*words):
        command = [sys.executable, "-m", "skate", *words]
        return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout

    def wait_for(running, problem=None):
        def is_so():
            report = read_report(reader)
            problems = report and [problem in text for text in report.problems if problem]
            return (
                report
                and [row.state for row in report.machines] == ["running"] * running
                and (problems == [True] if problem else not report.problems)
            )

        wait_until(is_so, f"{running} are running, with the problem {problem}")

    write(min_workers=1)
    skate(
        "start", "--head", "--port=0", "--include-dashboard=false", f"--autoscaling-config={path}"
    )
    try:
        with Reader(json.loads(skate("status", "--format=json"))["address"]) as reader:
            wait_for(0, "Cannot list the machines: FileNotFoundError")
            folder.mkdir()
            wait_for(1)
            write(min_worker=0)
            wait_for(1, "unknown field `min_worker`")
            write(min_workers=0)
            wait_for(0)
    finally:
        skate("stop")
