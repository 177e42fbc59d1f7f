"""Every example runs, and so passes the checks that it makes itself."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(*arguments):
    finished = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_example_passes_under_skate_run(name):
    assert output_of("-m", "skate", "run", EXAMPLES / name)


def test_example_that_imports_skate_by_name_needs_no_launcher():
    assert "seats" in output_of(EXAMPLES / "actors.py")
