"""The differential command, run on skate."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def skate_run(*arguments):
    command = [sys.executable, "-m", "skate", "run", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("options", ["", "--crashes", "--nodes=3 --crashes"])
def test_random_programs_agree_with_their_model_and_leave_nothing_in_use(options):
    result = skate_run("-m", "tests.differential", "--seeds=6", *options.split())
    assert result.returncode == 0, result.stdout + result.stderr
    assert "6 of 6 programs agree" in result.stdout


def test_planted_fault_is_found(tmp_path):
    (tmp_path / "faulty.py").write_text(f"""if True:
        import ray, runpy, sys
        sys.path.insert(0, {str(ROOT)!r})
        put = ray.put
        ray.put = lambda value: put((value[0] + 256, value[1]))
        runpy.run_module("tests.differential", run_name="__main__")
    """)
    result = skate_run(tmp_path / "faulty.py", "--seeds=2")
    assert result.returncode == 1
    assert ", not in {" in result.stdout, result.stdout + result.stderr
