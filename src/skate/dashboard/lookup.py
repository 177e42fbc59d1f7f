"""From a cluster's address to that of its HTTP server, which control's key-value store has."""

import contextlib
import socket
from typing import Final

from skate.state.reader import Reader
from skate.wire.tcp import is_loopback, parse_address

NAMESPACE: Final = "dashboard"


def publish_url(address: str, url: str, certificate: str = "") -> None:
    with Reader(address) as reader:
        reader.kv_put("certificate", certificate, NAMESPACE)
        reader.kv_put("url", url, NAMESPACE)


def find_certificate(address: str) -> str:
    """Return that with which the server speaks TLS on its usual port, if it does."""
    with Reader(address) as reader:
        return (reader.kv_get("certificate", NAMESPACE) or b"").decode()


def find_url(address: str) -> str:
    with Reader(address) as reader:
        url = (reader.kv_get("url", NAMESPACE) or b"").decode()
    if not url:
        raise ConnectionError(
            f"The head at {address} has no HTTP server. It starts one if skate's 'default' extra "
            "is installed, unless it is given --include-dashboard=false"
        )
    ip = parse_address(url.removeprefix("http://"))[0]
    # Here, that URL would lead nowhere, or to another cluster.
    if is_loopback(ip) and not _is_this_machine(parse_address(address)[0]):
        raise ConnectionError(
            f"The head at {address} serves HTTP only to its own machine, at {url}. Forward that "
            "port and give its URL as the address, or start the head with --dashboard-host"
        )
    return url


def _is_this_machine(host: str) -> bool:
    for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
        with contextlib.suppress(OSError), socket.socket(family) as trial:
            trial.bind(address)
            return True
    return False
