"""TLS for connections that leave the machine. Import it only when needed: `ssl` takes 27 ms.

No authority vouches for a certificate. The handshake does, by binding the proof of the token to
the certificate's digest.
"""

import functools
import hashlib
import os
import re
import socket
import ssl
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Self

_GENERATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
    "-subj /CN=skate -days 3650 -keyout -"
)
# OpenSSL's flag, which `ssl` does not name. A new certificate is not valid yet by a slow clock.
_NO_CHECK_TIME = 0x200000


@dataclass(frozen=True)
class Identity:
    """What a server shows to those who dial it."""

    context: ssl.SSLContext
    # Its own, without the rest of its chain, in PEM form.
    certificate: str

    @property
    def digest(self) -> bytes:
        return _digest(ssl.PEM_cert_to_DER_cert(self.certificate))

    @classmethod
    def generate(cls) -> Self:
        """Make a self-signed certificate, whose key lasts only as long as this process."""
        return cls.from_pem(generate_pem())

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        # `ssl` loads keys only from files. This one has no name, so even a kill leaves nothing.
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(pem)
            path = f"/dev/fd/{file.fileno()}"
            return cls.load(path, path)

    @classmethod
    def load(cls, cert_path: str | os.PathLike[str], key_path: str | os.PathLike[str]) -> Self:
        """Use a certificate, or a chain that starts with it, and its key."""
        context = _context(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # Nobody resumes, and a ticket would wake the dialler for nothing.
        try:
            # Without a password, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(cert_path, key_path, password="")
            with open(cert_path, encoding="latin-1") as file:
                leaf = re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", file.read(), re.DOTALL)
            if not leaf:
                raise ValueError("it has no plain certificate")
            return cls(context, leaf[0])
        except (OSError, ValueError) as error:
            raise ValueError(
                f"Could not load the TLS certificate {cert_path} with the key {key_path} "
                f"({error}). Both must be in PEM form, and the key must have no passphrase"
            ) from None


def generate_pem() -> bytes:
    """Return a new key, and its self-signed certificate."""
    try:
        return subprocess.run(_GENERATE.split(), capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = os.fsdecode(getattr(error, "stderr", b"")).strip() or error
        raise RuntimeError(
            f"Could not make a TLS certificate with the `openssl` program ({reason}). "
            "Install it, give a certificate of your own, or pass --no-tls on a network "
            "that you trust"
        ) from None


@functools.cache
def trusting_only(certificate: str) -> ssl.SSLContext:
    """Return a dialler's context for a certificate that came from an authenticated peer."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | _NO_CHECK_TIME
    context.load_verify_locations(cadata=certificate)
    return context


def encrypt(sock: socket.socket, identity: Identity | None) -> tuple[ssl.SSLSocket, bytes]:
    """Start TLS, as the server if given an identity; also return the server's digest.

    The socket's timeout bounds the whole exchange, and a failure closes it.
    """
    if identity:
        return identity.context.wrap_socket(sock, server_side=True), identity.digest
    secured = _dialler_context().wrap_socket(sock)
    return secured, _digest(secured.getpeercert(binary_form=True) or b"")


@functools.cache
def _dialler_context() -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_CLIENT)


def _context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def _digest(certificate: bytes) -> bytes:
    return hashlib.sha256(certificate).digest()
