"""Packs a job's local files for its workers, under a name that is the hash of their content."""

import contextlib
import hashlib
import io
import os
import re
import stat
import zipfile
from collections.abc import Iterator
from typing import Any, Final

from pathspec import GitIgnoreSpec

from skate.wire.records import PACKAGE_LIMIT

_ALWAYS_LEFT_OUT: Final = (".git/", ".venv/", "venv/", "__pycache__/")
_ARCHIVES: Final = (".zip", ".whl", ".tar.gz", ".tgz", ".tar.xz")

# Ignore rules, and the folder that they are relative to.
Rules = list[tuple[str, GitIgnoreSpec]]


def pack(path: str, keep_top: bool, excludes: list[str]) -> tuple[str, bytes]:
    """Return the name and content of the package for a folder, an archive or a single module."""
    path = os.path.abspath(os.path.expanduser(path))
    suffix = next((suffix for suffix in _ARCHIVES if path.endswith(suffix)), None)
    if os.path.isdir(path):
        files = list(_walk(path, GitIgnoreSpec.from_lines(excludes)))
    elif os.path.isfile(path) and (suffix or (keep_top and path.endswith(".py"))):
        files = [path]
    else:
        raise ValueError(f"runtime_env names {path}, which is not a folder, archive or module")
    _check_size(path, files)
    if files == [path] and suffix:
        with open(path, "rb") as file:
            data = file.read()
    else:
        suffix, data = ".zip", _zip(files, os.path.dirname(path) if keep_top else path)
    # A folder's own content is never mistaken for an archive's single top folder.
    kind = "archive" if files == [path] else "dir"
    return f"_ray_{kind}_{hashlib.sha256(data).hexdigest()[:32]}{suffix}", data


def _check_size(path: str, files: list[str]) -> None:
    sizes = {file: os.path.getsize(file) for file in files}
    if (total := sum(sizes.values())) > PACKAGE_LIMIT:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise ValueError(
            f"{path} holds {total >> 20} MiB, and a package may hold {PACKAGE_LIMIT >> 20}. "
            f"Leave files out with `excludes`; the largest are {largest}"
        )


def _zip(files: list[str], root: str) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in files:
            if re.search("[\ud800-\udfff]", path):
                raise ValueError(f"{path!r} has no UTF-8 name; rename it, or list it in `excludes`")
            # No time goes in, so that the same content has the same hash.
            entry = zipfile.ZipInfo(os.path.relpath(path, root) + "/" * os.path.isdir(path))
            entry.external_attr = (0o755 if os.stat(path).st_mode & stat.S_IXUSR else 0o644) << 16
            if entry.is_dir():
                archive.writestr(entry, b"")
            else:
                with open(path, "rb") as file:
                    archive.writestr(entry, file.read())
    return buffer.getvalue()


def _walk(root: str, excludes: GitIgnoreSpec) -> Iterator[str]:
    ignore_files = [".rayignore"]
    if os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1":
        ignore_files.insert(0, ".gitignore")

    def visit(folder: str, rules: Rules, ancestors: set[str]) -> Iterator[str]:
        for name in ignore_files:
            if os.path.isfile(path := os.path.join(folder, name)):
                with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                    rules = [*rules, (folder, _as_git_reads(file.read()))]
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if _is_ignored(entry.path, entry.is_dir(), [*rules, (root, excludes)]):
                continue
            if entry.is_file():
                yield entry.path
            elif entry.is_dir() and (real := os.path.realpath(entry.path)) not in ancestors:
                yield entry.path
                yield from visit(entry.path, rules, ancestors | {real})

    return visit(
        root, [(root, GitIgnoreSpec.from_lines(_ALWAYS_LEFT_OUT))], {os.path.realpath(root)}
    )


def _as_git_reads(text: str) -> GitIgnoreSpec:
    """Git passes over a line that is no pattern."""
    patterns: list[Any] = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, re.error):
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)


def _is_ignored(path: str, is_dir: bool, rules: Rules) -> bool:
    """The last rule that speaks of a path decides, as in git."""
    for base, spec in reversed(rules):
        verdict = spec.check_file(os.path.relpath(path, base) + "/" * is_dir).include
        if verdict is not None:
            return verdict
    return False
