import pytest
from autoscaler.provider_suite import WORKER, ProviderSuite


class TestProcessProvider(ProviderSuite):
    @pytest.fixture
    def cluster_file(self):
        return {
            "cluster_name": "trial",
            "provider": {"type": "fake_multinode"},
            "available_node_types": {"worker": WORKER},
        }
