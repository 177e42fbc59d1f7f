"""Programs that have no script file, or whose script something else runs."""

import os
import subprocess
import sys

import pytest
from support import PATIENCE

# The blank lines end the blocks at a prompt.
PROGRAM = """\
import dataclasses, skate as ray
context = ray.init("local", num_cpus=2)
@dataclasses.dataclass
class Point:
    x: int

@ray.remote
def shift(point):
    return Point(point.x + 10 // point.x)

@ray.remote
class Keeper:
    def shifted(self, point):
        print("said by", "the actor")
        return ray.get(shift.remote(point))

print("equal:", ray.get(Keeper.remote().shifted.remote(Point(1))) == Point(11))
print(shift.remote(Point(0)).future().exception())
"""
IPYTHON = ["-m", "IPython", "--simple-prompt", "--no-banner", "--HistoryManager.enabled=False"]

TEST_MODULE = """
import pytest, skate as ray
from support import wait_until

@pytest.fixture(scope="module", autouse=True)
def runtime():
    with ray.init("local", num_cpus=1):
        yield

class Unlucky(Exception):
    pass

@ray.remote
def check(n):
    print("checking", n)
    if n == 13:
        raise Unlucky
    assert n < 5
    return n

def test_values_and_errors():
    assert ray.get(check.remote(1)) == 1
    with pytest.raises(Unlucky):
        ray.get(check.remote(13))
    with pytest.raises(AssertionError, match="n < 5"):
        ray.get(check.remote(7))

@pytest.mark.parametrize("fixture", ["capsys", "capfd"])
def test_output(request, fixture):
    capture, seen = request.getfixturevalue(fixture), []
    ray.get(check.remote(2))
    wait_until(lambda: seen.append(capture.readouterr().out) or "checking 2" in "".join(seen), "")
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, typed=""):
        tests = os.path.dirname(os.path.dirname(__file__))
        search_path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, "IPYTHONDIR": str(tmp_path), "PYTHONPATH": search_path},
            input=typed,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    "arguments",
    [["-c", PROGRAM], ["-"], ["-i"], IPYTHON, ["program.py"], ["-m", "program"]],
    ids=["command", "piped", "prompt", "ipython", "unguarded script", "unguarded module"],
)
def test_definitions_reach_the_workers_and_the_program_runs_once(python, tmp_path, arguments):
    (tmp_path / "program.py").write_text(PROGRAM)
    output = python(*arguments, typed=PROGRAM)
    assert output.count("equal: True") == output.count("said by the actor") == 1
    assert "ZeroDivisionError" in output
    if arguments is IPYTHON or "program" in arguments[-1]:
        assert "return Point(point.x + 10 // point.x)" in output


def test_workers_take_none_of_the_programs_input(python):
    program = """if True:
        import sys, skate as ray
        print(repr(ray.get(ray.remote(lambda: sys.stdin.read()).remote())), input())
    """
    assert python("-c", program, typed="mine\n") == "'' mine\n"


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_module_of_pytest_can_define_remote_functions(python, tmp_path, mode):
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite" / "test_inner.py").write_text(TEST_MODULE)
    assert "3 passed" in python("-m", "pytest", "suite", f"--import-mode={mode}")


LIKE_CONDA = """
import os, select, signal

for name in "memfd_create pidfd_open P_PIDFD EPOLLEXCLUSIVE pidfd_send_signal".split():
    for module in (os, select, signal):
        vars(module).pop(name, None)

def without_setsid(spawn):
    def limited(*arguments, setsid=False, **options):
        if setsid:
            raise NotImplementedError("setsid unavailable on this platform")
        return spawn(*arguments, **options)
    return limited

os.posix_spawn, os.posix_spawnp = map(without_setsid, (os.posix_spawn, os.posix_spawnp))
"""


def test_python_that_lacks_newer_system_calls_as_condas_does(start_driver, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LIKE_CONDA)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    start_driver(
        """
        import os
        import skate as ray
        from skate.cluster_utils import Cluster

        assert not hasattr(os, "pidfd_open")
        cluster = Cluster(initialize_head=True, connect=True)
        assert ray.get(ray.remote(lambda data: len(data)).remote(bytes(10**6))) == 10**6
        cluster.shutdown()
        """
    ).finish()
