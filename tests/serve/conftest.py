import httpx
import pytest
from serve_support import free_port
from support import PATIENCE

import skate as ray
from skate import serve


@pytest.fixture(scope="module")
def port():
    """Serve on a runtime that the tests of one file share."""
    ray.init(address="local", num_cpus=8, resources={"slot": 1})
    port = free_port()
    serve.start(http_options={"port": port, "max_body_bytes": 64 * 2**20, "num_processes": 1})
    yield port
    ray.shutdown()


@pytest.fixture
def http(port):
    """A client of the proxy. What the test deploys is removed after it."""
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, verify=False
    ) as client:
        yield client
    for name in serve.status().applications:
        serve.delete(name)
