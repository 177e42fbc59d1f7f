"""The example and the drill, as they are run by hand."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import require

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(*arguments):
    command = [sys.executable, "-m", "skate", "run", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_no_request_fails_under_wrk():
    require(shutil.which("wrk"), "wrk")
    # A loaded machine may hold up any request, so here only one that hangs counts as stalled.
    output = run("benchmarks/cases/serve_drill.py", "--updates", "3", "--stall", "20")
    assert output.count(" 0 failed") == 6


def test_the_model_example_batches_and_finds_the_nearest_sentence():
    if not importlib.util.find_spec("sentence_transformers"):
        pytest.skip("needs sentence-transformers, which no extra installs")
    output = run("examples/serve/embeddings.py")
    assert "Nearest: Young cats" in output and "Batch sizes: [4]" in output
