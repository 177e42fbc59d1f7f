import pytest
from job_head import JobHead


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A head with two CPUs, a declared GPU and one `disk`, shared by the tests of a file."""
    head = JobHead(tmp_path_factory.mktemp("head"), """--num-gpus=1 --resources='{"disk": 1}'""")
    yield head
    head.stop()


@pytest.fixture
def start_head(tmp_path):
    heads = []

    def start(flags="", **variables):
        heads.append(JobHead(tmp_path / "temp", flags, **variables))
        return heads[-1]

    yield start
    for head in heads:
        head.stop()
