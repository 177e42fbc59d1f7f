"""The handshake over loopback, between real ends and through go-betweens that meddle."""

import contextlib
import http.server
import select
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
from support import MOMENT, PATIENCE

from skate.exceptions import AuthenticationError
from skate.version import __version__
from skate.wire.build import digest_of, this_build
from skate.wire.handshake import accept, dial
from skate.wire.tls import Identity, encrypt

TOKEN = b"the token of this cluster"
GREETING = b"SKATE\r\n\r\n"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture(params=["plain", "tls"])
def identity(request):
    return Identity.generate() if request.param == "tls" else None


@pytest.fixture
def serve():
    """Run `handle(socket, *arguments)` on one connection; return the address and the future."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:

        def start(handle, *arguments):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.settimeout(PATIENCE)
            future = pool.submit(
                lambda: handle(stack.enter_context(listener.accept()[0]), *arguments)
            )
            return listener.getsockname(), future

        yield start


def hello(**fields):
    body = msgspec.msgpack.encode(
        {"skate": __version__, "python": PYTHON, "nonce": bytes(32), "build": this_build()} | fields
    )
    return GREETING + bytes([len(body)]) + body


def unchanged(data):
    return data


def relay(near, address, up=unchanged, down=unchanged, start_tls=None):
    """Pass one handshake on, with its hellos edited; return the four messages."""
    seen = []

    def pass_on(source, sink, edit=unchanged):
        seen.append(source.recv(4096))
        sink.sendall(edit(seen[-1]))

    with socket.create_connection(address) as far:
        pass_on(near, far, up)
        pass_on(far, near, down)
        near, far = start_tls(near, far) if start_tls else (near, far)
        with near, far:
            pass_on(near, far)
            pass_on(far, near)
    return seen


def test_both_ends_get_a_blocking_socket_with_nothing_read_ahead(serve, identity):
    def accept_and_speak(sock):
        sock, role = accept(sock, TOKEN, identity)
        sock.sendall(b"first")
        return sock, role

    address, accepted = serve(accept_and_speak)
    with dial(address, TOKEN, "node") as ours, accepted.result()[0] as theirs:
        assert accepted.result()[1] == "node"
        ours.sendall(b"reply")
        for sock, expected in (ours, b"first"), (theirs, b"reply"):
            assert isinstance(sock, ssl.SSLSocket) == bool(identity)
            assert sock.gettimeout() is None
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert select.select([sock], [], [], PATIENCE)[0], "the bytes left the kernel early"
            assert sock.recv(100) == expected


def test_wrong_token_is_named_at_both_ends(serve, identity):
    address, accepted = serve(accept, TOKEN, identity)
    with pytest.raises(AuthenticationError, match="different cluster token"):
        dial(address, b"another token", "node")
    with pytest.raises(AuthenticationError, match="different cluster token"):
        accepted.result()


@pytest.mark.parametrize(
    ("name", "ours"), [("skate", __version__), ("Python", PYTHON), ("build", this_build())]
)
def test_other_version_is_named_with_both_versions(serve, identity, name, ours):
    def age(data):
        return hello(**{name.lower(): "0.0"}, role="node" if b"\xa4node" in data else "")

    address, accepted = serve(accept, TOKEN, identity)
    with pytest.raises(AuthenticationError, match=f"{name} 0.0, .* {name} {ours}"):
        dial(serve(relay, address, age, age)[0], TOKEN, "node")
    with pytest.raises(AuthenticationError, match=f"{name} 0.0, .* {name} {ours}"):
        accepted.result()


def test_build_is_the_names_and_content_of_the_source_wherever_it_is(tmp_path):
    def digest(files):
        package = Path(tempfile.mkdtemp(dir=tmp_path))
        for name, text in files.items():
            (package / name).parent.mkdir(exist_ok=True)
            (package / name).write_text(text)
        return digest_of(str(package))

    source = {"a.py": "1", "sub/b.py": "2"}
    litter = {"__pycache__/a.pyc": "", "a.py~": "", ".#a.py": ""}
    assert digest(source) == digest(source | litter)
    others = [source | {"sub/b.py": "3"}, source | {"c.py": ""}, {"a.py": "1", "b.py": "2"}]
    assert len(set(map(digest, [source, *others]))) == 4


def test_only_a_node_pays_for_reading_the_package(serve):
    this_build.cache_clear()
    address, accepted = serve(accept, TOKEN, None)
    with dial(address, TOKEN, "reader"), accepted.result()[0]:
        assert this_build.cache_info().misses == 0


def test_recorded_handshake_holds_no_token_and_cannot_be_replayed(serve):
    address, recording = serve(relay, serve(accept, TOKEN, None)[0])
    dial(address, TOKEN, "node").close()
    dialler_hello, server_hello, dialler_proof, server_proof = recording.result()
    assert TOKEN not in b"".join(recording.result())

    address, accepted = serve(accept, TOKEN, None)
    with socket.create_connection(address) as sock, pytest.raises(AuthenticationError):
        sock.sendall(dialler_hello + dialler_proof)
        accepted.result()
    with pytest.raises(AuthenticationError):
        dial(serve(socket.socket.sendall, server_hello + server_proof)[0], TOKEN, "node")


def test_reflected_proof_is_refused(serve):
    def reflect(sock):
        sock.recv(4096)
        sock.sendall(hello())
        sock.sendall(sock.recv(4096))

    with pytest.raises(AuthenticationError):
        dial(serve(reflect)[0], TOKEN, "node")


@pytest.mark.parametrize("trick", ["change the role", "remove TLS", "swap the certificate"])
def test_go_between_that_meddles_is_refused(serve, trick):
    real = Identity.generate()

    def meddle(sock, address):
        if trick == "change the role":
            relay(sock, address, up=lambda data: data.replace(b"node", b"head"))
        elif trick == "remove TLS":
            relay(
                sock,
                address,
                down=lambda data: data.replace(b"tls\xc3", b"tls\xc2"),
                start_tls=lambda near, far: (near, encrypt(far, None)[0]),
            )
        else:
            fake = Identity.generate()
            relay(
                sock,
                address,
                start_tls=lambda near, far: (encrypt(near, fake)[0], encrypt(far, None)[0]),
            )

    address, accepted = serve(accept, TOKEN, None if trick == "change the role" else real)
    with pytest.raises(AuthenticationError):
        dial(serve(meddle, address)[0], TOKEN, "node")
    with pytest.raises(AuthenticationError):
        accepted.result()


STRANGERS = {
    "garbage": lambda sock: sock.sendall(b"\xff" * 1000),
    "gRPC": lambda sock: sock.sendall(b"\x00\x00\x00\x04\x00\x00\x00\x00\x00"),
    "malformed": lambda sock: sock.sendall(GREETING + b"\xff" + b"\x91" * 255),
    "mistyped": lambda sock: sock.sendall(hello(nonce=1)),
    "hangs up": lambda sock: sock.close(),
    "silent": lambda sock: None,
}
SERVERS = {
    **STRANGERS,
    "HTTP": lambda sock: http.server.BaseHTTPRequestHandler(sock, sock.getpeername(), None),
    "echo": lambda sock: sock.sendall(sock.recv(4096)),
}


@pytest.mark.parametrize("kind", SERVERS)
def test_dialling_another_program_says_that_it_is_not_skate(serve, kind):
    address, _ = serve(SERVERS[kind])
    with pytest.raises(ConnectionError, match=f":{address[1]} did not answer as skate does"):
        dial(address, TOKEN, "node", timeout=MOMENT)


@pytest.mark.parametrize("kind", STRANGERS)
def test_stranger_only_loses_its_connection(kind):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as stranger,
    ):
        sock, _ = listener.accept()
        STRANGERS[kind](stranger)
        with pytest.raises(ConnectionError, match="did not answer as skate does"):
            accept(sock, TOKEN, None, timeout=MOMENT)
        assert sock.fileno() == -1


def test_dribbling_does_not_extend_the_timeout(serve, identity):
    address, accepted = serve(accept, TOKEN, identity, MOMENT)
    with socket.create_connection(address) as sock, contextlib.suppress(ConnectionError):
        sock.sendall(hello(role="node"))
        for byte in b"\x16\x03\x01\x02\x00" + bytes(25):  # The start of a TLS record, or a proof.
            sock.send(bytes([byte]))
            time.sleep(MOMENT / 2)
        pytest.fail("the server is still listening")
    with pytest.raises(ConnectionError, match="timed out"):
        accepted.result()


def test_refused_connection_keeps_its_error():
    with socket.socket() as deaf, pytest.raises(ConnectionRefusedError):
        deaf.bind(("127.0.0.1", 0))
        dial(deaf.getsockname(), TOKEN, "node")


def test_plain_connection_does_not_import_ssl(serve):
    address, accepted = serve(accept, TOKEN, None)
    program = (
        "import sys; from skate.wire.handshake import dial; "
        f"dial({address}, {TOKEN}, 'driver'); assert 'ssl' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert accepted.result()[1] == "driver"


def test_generated_identity_is_fresh_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert Identity.generate().digest != Identity.generate().digest
    assert not list(tmp_path.iterdir())


def test_missing_openssl_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"openssl.*--no-tls"):
        Identity.generate()


def test_users_chain_works_with_its_own_key_only(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, signer in ("ca", ""), ("leaf", "-CA ca.crt -CAkey ca.key"):
        command = f"openssl req -x509 -nodes -subj /CN={name} -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{command} {signer}".split(), check=True)
    chain = tmp_path / "chain.crt"
    chain.write_text("".join((tmp_path / name).read_text() for name in ("leaf.crt", "ca.crt")))

    address, accepted = serve(accept, TOKEN, Identity.load(chain, "leaf.key"))
    with dial(address, TOKEN, "node") as sock, accepted.result()[0]:
        assert sock.version() == "TLSv1.3"
    for key in "ca.key", "missing.key":
        with pytest.raises(ValueError, match=key):
            Identity.load(chain, key)
