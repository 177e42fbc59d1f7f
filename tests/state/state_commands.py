"""Runs the `skate` command against the test's runtime."""

import json
import subprocess
import sys

from support import PATIENCE

from skate.state.reader import address_here


def command(*arguments):
    return [sys.executable, "-m", "skate", *map(str, arguments), "--address", address_here()]


def skate(*arguments, status=0, typed=None):
    done = subprocess.run(
        command(*arguments), input=typed, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def as_json(*arguments):
    return json.loads(skate(*arguments, "--format", "json"))
