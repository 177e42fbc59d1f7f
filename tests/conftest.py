"""Fixtures that start a runtime, shared by every test folder.

A process has one runtime at a time, so a test file uses either `runtime` or `start_runtime`.
"""

import os

import pytest
from support import Driver, Gate

import skate as ray


@pytest.fixture(scope="session", autouse=True)
def _ignore_ambient_settings():
    """Keep a developer's own cluster address or devices out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("RAY_") and name != "RAY_TMPDIR":
                patch.delenv(name)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.delenv("OMP_NUM_THREADS", raising=False)
        yield


@pytest.fixture(scope="module")
def runtime():
    """A local runtime with 4 CPUs, shared by the tests of one file."""
    context = ray.init(address="local", num_cpus=4)
    yield context
    ray.shutdown()


@pytest.fixture
def start_runtime():
    """A function that takes `init`'s arguments and starts a runtime that ends with the test."""
    assert not ray.is_initialized(), "a file that uses `runtime` cannot also use `start_runtime`"

    def start(**arguments):
        return ray.init(**{"address": "local", "num_cpus": 4, **arguments})

    yield start
    ray.shutdown()


@pytest.fixture
def gate(tmp_path):
    """A closed gate. It opens when the test ends, so that no task is left holding a CPU."""
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


@pytest.fixture
def start_driver(tmp_path):
    """A function that runs source code as a program of its own, and returns its `Driver`."""
    drivers = []

    def start(source, *arguments):
        drivers.append(Driver(tmp_path / f"driver{len(drivers)}", source, *arguments))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()
