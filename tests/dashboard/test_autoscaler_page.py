import pytest
from playwright.sync_api import expect

import skate as ray
from skate.cluster_utils import AutoscalingCluster
from skate.dashboard import launch


@pytest.mark.slow
def test_the_page_gives_the_reasons(open_page):
    types = {
        "small": {"resources": {"CPU": 1}, "min_workers": 1},
        "broken": {"resources": {"object_store_memory": 1}, "min_workers": 1},
    }
    cluster = AutoscalingCluster({"CPU": 0}, types)
    try:
        cluster.start()
        head = cluster.head_node
        server = launch.start(cluster.address, head.pid, head.node_id, port=0)
        cluster.connect()
        waiting = ray.remote(resources={"<b>TPU</b>": 1})(lambda: None).remote()
        page = open_page(f"{server.url}/#/autoscaler")
        for text in (
            "min_workers is 1",
            "Backing off from broken",
            "object_store_memory is 1",
            "1 of 8",
            "'<b>TPU</b>': 1.0, 'CPU': 1.0}: no node type can hold it",
        ):
            expect(page.locator("body")).to_contain_text(text)
        ray.cancel(waiting)
    finally:
        cluster.shutdown()
