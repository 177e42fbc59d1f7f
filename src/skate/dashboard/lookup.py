"""From a cluster's address to that of its HTTP server, which control's key-value store has."""

from typing import Final

from skate.state.reader import Reader

NAMESPACE: Final = "dashboard"


def publish_url(address: str, url: str) -> None:
    with Reader(address) as reader:
        reader.kv_put("url", url, NAMESPACE)


def find_url(address: str) -> str:
    with Reader(address) as reader:
        if url := reader.kv_get("url", NAMESPACE):
            return url.decode()
    raise ConnectionError(
        f"The head at {address} has no HTTP server. It starts one if skate's 'default' extra is "
        "installed, unless it is given --include-dashboard=false"
    )
