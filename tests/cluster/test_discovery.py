"""Records lead to a cluster only while the very processes that they name live."""

import os
import subprocess
from pathlib import Path

import pytest
from support import is_running, kill

from skate import system
from skate.api.discovery import Record, find_cluster, private_folder, resolve
from skate.cli import registry


@pytest.fixture
def record(tmp_path, monkeypatch):
    """A function that starts a stand-in for one of a cluster's processes, and records it."""
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    private_folder(None, create=True)
    processes = []

    def record(role, address, **facts):
        processes.append(subprocess.Popen(["sleep", "100"]))
        pid = processes[-1].pid
        facts = {"birth": system.birth_of(pid), "temp_dir": str(tmp_path), "log": "", **facts}
        made = Record(role=role, pid=pid, address=address, **facts)
        registry.add(made)
        return made

    yield record
    for process in processes:
        process.kill()
        process.wait()


def test_looking_for_a_cluster_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert find_cluster(None) is find_cluster(str(tmp_path / "absent")) is None
    assert resolve("localhost:6379") == "localhost:6379"
    assert not os.listdir(tmp_path)


def test_latest_living_cluster_is_found(record):
    first, second = record("control", "first:1"), record("node", "second:1")
    assert find_cluster(None) == "second:1"
    kill(second.pid)  # It stays a zombie.
    assert find_cluster(None) == "first:1"
    kill(first.pid)
    assert find_cluster(None) is None


def test_nodes_whose_control_is_dead_are_no_cluster(record):
    kill(record("control", "head:1").pid)
    record("head node", "head:1")
    assert find_cluster(None) is None
    record("control", "head:1")
    assert find_cluster(None) == "head:1"


def test_reused_pid_is_neither_found_nor_signalled(record):
    stale = record("control", "head:1", birth=system.birth_of(1))
    assert find_cluster(None) is None
    assert registry.end([stale], 0) == (0, 0)
    assert is_running(stale.pid)


def test_temp_dir_picks_among_clusters(record, tmp_path):
    record("control", "first:1", temp_dir=str(tmp_path / "own"))
    record("control", "second:1")
    assert find_cluster(str(tmp_path / "own")) == "first:1"
    assert find_cluster(str(tmp_path / "unused")) is None


@pytest.mark.parametrize("content", ["", '{"role": "con', "[]"])
def test_damaged_record_is_passed_over(record, content):
    record("control", "head:1")
    Path(private_folder(None), "damaged.json").write_text(content)
    assert find_cluster(None) == "head:1"


@pytest.mark.parametrize("fault", ["open to others", "link"])
def test_folder_that_is_not_private_is_not_believed(record, tmp_path, fault):
    record("control", "head:1")
    folder = Path(private_folder(None))
    if fault == "link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    else:
        folder.chmod(0o777)
    assert find_cluster(None) is None
    with pytest.raises(PermissionError, match="only you can use"), registry.locked():
        pass


def test_localhost_stands_for_a_head_on_this_machine(record):
    head = record("control", "head:6379")
    record("node", "remote:7000")
    for address in ["localhost:6379", "127.0.0.1:6379", "localhost"]:
        assert resolve(address) == "head:6379"
    for address in ["localhost:379", "localhost:7000", "other:6379", "auto"]:
        assert resolve(address) == address
    kill(head.pid)
    assert resolve("localhost:6379") == "localhost:6379"
