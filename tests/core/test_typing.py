"""Type checkers see through `@remote`."""

import re
import subprocess
import sys

import pytest

PROGRAM = """
from typing import assert_type

import skate as ray


@ray.remote
def scale(value: float, factor: int = 2) -> float:
    return value * factor


@ray.remote(num_cpus=2)
def greet(name: str) -> str:
    return name


class Counter:
    def __init__(self, start: int) -> None:
        self.value = start

    def add(self, amount: int) -> int:
        return self.value + amount


assert_type(ray.get(scale.remote(1.0)), float)
assert_type(ray.get(scale.remote(1.0, factor=3)), float)
assert_type(ray.get([greet.remote("a"), greet.remote("b")]), list[str])
assert_type(ray.get(greet.options(num_cpus=1).remote("a")), str)
assert_type(ray.get(ray.put(1)), int)
assert_type(ray.wait([ray.put(1)])[0][0], ray.ObjectRef[int])

scale.remote(scale.remote(1.0))
# mypy ignores what a class decorator returns, so the class is wrapped by a call.
ray.get(ray.remote(Counter).remote(1).add.remote(2))


async def main() -> None:
    assert_type(await greet.remote("a"), str)


scale.remote("one")  # wrong
greet.remote()  # wrong
greet.remote("a", "b")  # wrong
greet.options(num_cpus=1).remote(7)  # wrong
ray.get(greet.remote("a")) + 1  # wrong
"""


def test_mypy_accepts_right_calls_and_flags_wrong_ones(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", report.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report.stdout + report.stderr
