import pytest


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
