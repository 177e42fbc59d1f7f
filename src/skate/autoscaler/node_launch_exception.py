"""What a `NodeProvider` raises when it cannot create a machine."""

from skate.autoscaler.providers import LaunchError


class NodeLaunchException(LaunchError):
    def __init__(self, category: str, description: str, src_exc_info: object = None) -> None:
        super().__init__(category, description)
        self.category = category
        self.description = description
        self.src_exc_info = src_exc_info

    def __str__(self) -> str:
        return f"{self.category}: {self.description}"
