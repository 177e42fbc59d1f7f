import pytest

from skate.rllib.utils.framework import torch_threads


@pytest.fixture(autouse=True)
def _one_thread():
    """PyTorch's threads spin while they wait, which is very slow when tests share the cores."""
    with torch_threads(1):
        yield


@pytest.fixture
def build():
    """A function that builds a config's algorithm, which is stopped when the test ends."""
    algorithms = []

    def build(config):
        algorithms.append(config.build_algo())
        return algorithms[-1]

    yield build
    for algorithm in algorithms:
        algorithm.stop()
