"""The blocking work of setting up an environment, which runs on threads."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import IO, Final

from skate.extras import import_from_extra
from skate.node.environments import Prepared, archives
from skate.node.environments.installer import Installer
from skate.wire.records import PACKAGE_LIMIT, Env, NodeInfo

_CHUNK: Final = 1 << 20


class Workshop:
    def __init__(self, node: NodeInfo) -> None:
        # Tasks may write in their working folder, so these last no longer than the node.
        self._folder = node.spill_dir
        self._installer = Installer(node.temp_dir)
        self._unpacking: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def has(self, uri: str) -> bool:
        return os.path.isdir(self._place(uri))

    def prepare(self, env: Env, contents: Mapping[str, bytes | None]) -> Prepared:
        deadline = None if env.setup_timeout < 0 else time.monotonic() + env.setup_timeout
        for uri in env.packages:
            with self._unpacking[uri]:
                if not self.has(uri):
                    self._unpack(uri, contents.get(uri), deadline)
        working_dir = self._place(env.working_dir) if env.working_dir else ""
        # What a client has packed from a folder is that folder, even if it holds just one other.
        if working_dir and not env.working_dir.startswith(("gcs://_ray_dir_", "gcs://_ray_pkg_")):
            working_dir = archives.sole_folder(working_dir)
        search_path = tuple(filter(None, (working_dir, *map(self._place, env.py_modules))))
        # An archive from elsewhere, as from GitHub, may have its modules inside one top folder.
        foreign = [u for u in env.py_modules if "_ray_" not in u and ".whl" not in u]
        search_path += tuple(archives.sole_folder(self._place(uri)) for uri in foreign)
        if not env.requirements:
            return Prepared(working_dir, search_path)
        target, lock = self._installer.install(env, working_dir, deadline)
        return Prepared(working_dir, (*search_path, target), os.path.join(target, "bin"), lock)

    def discard(self, uris: Iterable[str]) -> None:
        for uri in uris:
            shutil.rmtree(self._place(uri), ignore_errors=True)

    def stop(self) -> None:
        self._installer.stop()

    def _place(self, uri: str) -> str:
        return os.path.join(
            self._folder, "package-" + hashlib.sha256(uri.encode()).hexdigest()[:24]
        )

    def _unpack(self, uri: str, content: bytes | None, deadline: float | None) -> None:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        # A signed URL's query and a URL's password are secrets.
        shown = uri.partition("?")[0].rpartition("@")[2]
        with contextlib.ExitStack() as cleanup:
            archive = cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))
            draft = cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._folder))
            try:
                if not uri.startswith("gcs://"):
                    _download(uri, archive, deadline)
                elif content is None:
                    raise ValueError("the cluster does not have it")
                else:
                    archive.write(content)
                archives.unpack(archive, os.path.join(draft, "content"))
            except Exception as error:
                raise ValueError(f"{shown}: {error}") from None
            os.rename(os.path.join(draft, "content"), self._place(uri))


def _download(uri: str, into: IO[bytes], deadline: float | None) -> None:
    if uri.startswith(("http://", "https://", "file://")):
        import urllib.request

        timeout = None if deadline is None else max(deadline - time.monotonic(), 0.001)
        opened = urllib.request.urlopen(uri, timeout=timeout)
    else:
        opened = import_from_extra("fsspec", "default").open(uri)
    with opened as source:
        while chunk := source.read(_CHUNK):
            into.write(chunk)
            if into.tell() > PACKAGE_LIMIT:
                raise ValueError(f"it is larger than {PACKAGE_LIMIT >> 20} MiB")
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError("the download outlasted setup_timeout_seconds")
