"""Ray's interface to a source of machines, for classes that were written against it.

A new class has less to write as a `skate.autoscaler.providers.Provider`.
"""

from typing import Any

Tags = dict[str, str]


class NodeProvider:
    """Its methods are called from several threads at once."""

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        self.provider_config = provider_config
        self.cluster_name = cluster_name

    def non_terminated_nodes(self, tag_filters: Tags) -> list[str]:
        raise NotImplementedError("non_terminated_nodes")

    def is_running(self, node_id: str) -> bool:
        raise NotImplementedError("is_running")

    def is_terminated(self, node_id: str) -> bool:
        raise NotImplementedError("is_terminated")

    def node_tags(self, node_id: str) -> Tags:
        raise NotImplementedError("node_tags")

    def set_node_tags(self, node_id: str, tags: Tags) -> None:
        raise NotImplementedError("set_node_tags")

    def internal_ip(self, node_id: str) -> str:
        raise NotImplementedError("internal_ip")

    def external_ip(self, node_id: str) -> str:
        raise NotImplementedError("external_ip")

    def create_node(self, node_config: dict[str, Any], tags: Tags, count: int) -> object:
        raise NotImplementedError("create_node")

    def create_node_with_resources_and_labels(
        self,
        node_config: dict[str, Any],
        tags: Tags,
        count: int,
        resources: dict[str, float],
        labels: dict[str, str],
    ) -> object:
        return self.create_node(node_config, tags, count)

    def terminate_node(self, node_id: str) -> object:
        raise NotImplementedError("terminate_node")

    def terminate_nodes(self, node_ids: list[str]) -> object:
        for node_id in node_ids:
            self.terminate_node(node_id)
        return None

    def safe_to_scale(self) -> bool:
        return True

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        return cluster_config

    @staticmethod
    def fillout_available_node_types_resources(cluster_config: dict[str, Any]) -> dict[str, Any]:
        return cluster_config
