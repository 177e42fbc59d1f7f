"""Whatever is sent to a cluster's ports without its token costs only that connection."""

import contextlib
import os
import socket

import pytest
from drills import ids, living, make, on, summary
from support import PATIENCE, get

import skate as ray
from skate.exceptions import AuthenticationError
from skate.wire import handshake
from skate.wire.tcp import parse_address
from skate.wire.tokens import find_token


@pytest.fixture(params=["control", "node"])
def address(request, cluster):
    """A port of this test's own cluster, which must still work when the test ends."""
    node = cluster.nodes[1]
    [info] = [info for info in ray.nodes() if info["NodeID"] == node.node_id]
    of_node = (info["NodeManagerAddress"], info["NodeManagerPort"])
    yield of_node if request.param == "node" else parse_address(cluster.address)
    assert living() == ids(cluster.nodes)
    assert get(on(cluster.nodes[2], summary).remote(on(node, make).remote(1))) == (1, 1)


def is_dropped_after(sock, data):
    with sock, contextlib.suppress(ConnectionError):
        sock.settimeout(PATIENCE)
        sock.sendall(data)
        while sock.recv(65536):
            pass
    return True


def test_ports_are_on_loopback(address):
    assert address[0] == "127.0.0.1"


def test_wrong_token_is_refused(address):
    with pytest.raises(AuthenticationError, match="different cluster token"):
        handshake.dial(address, b"another token", "node")


def test_driver_with_the_wrong_token_is_told_so_and_neither_token_is_shown(cluster, start_driver):
    source = """
        import os, sys, skate
        os.environ["RAY_AUTH_TOKEN"] = sys.argv[2]
        skate.init(sys.argv[1])
    """
    wrong = os.urandom(16).hex()
    complaint = start_driver(source, cluster.address, wrong).finish(1).stderr
    assert "AuthenticationError" in complaint
    assert "different cluster token" in complaint
    assert wrong not in complaint
    assert find_token().decode() not in complaint


def test_garbage_ends_its_connection(address):
    for data in (b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 2**20, b"SKATE\r\n\r\n\x04junk"):
        assert is_dropped_after(socket.create_connection(address), data)


def test_oversized_or_malformed_frame_ends_even_a_proven_connection(address):
    for data in (b"\xff\xff\xff\xff", b"\0\0\0\x04junk"):
        assert is_dropped_after(handshake.dial(address, find_token(), "peer"), data)


def test_stalled_handshakes_keep_nobody_out(address):
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(address)).sendall(b"SKA")
        handshake.dial(address, find_token(), "peer").close()
