"""Unpacks an archive that a user sent, inside one folder and within a size."""

import os
import tarfile
import zipfile
from typing import IO, Final

UNPACKED_LIMIT: Final = 4 << 30
MOST_ENTRIES: Final = 1_000_000


def unpack(file: IO[bytes], folder: str) -> None:
    os.mkdir(folder)
    if zipfile.is_zipfile(file):
        _unzip(file, folder)
        return
    if not hasattr(tarfile, "data_filter"):
        raise ValueError("it is no zip, and unpacking tar safely needs Python 3.11.4 or later")
    file.seek(0)
    try:
        with tarfile.open(fileobj=file) as archive:
            total = 0
            for count, member in enumerate(archive, 1):
                _check(member.name, total := total + member.size, count)
                # This filter refuses links that lead outside, and devices.
                archive.extract(member, folder, filter="data")
    except tarfile.ReadError:
        raise ValueError("it is not a whole zip or tar archive") from None


def sole_folder(folder: str) -> str:
    """Step into the one folder that an archive of a project, such as GitHub's, has at its top."""
    entries = [entry for entry in os.scandir(folder) if entry.name != "__MACOSX"]
    return entries[0].path if len(entries) == 1 and entries[0].is_dir() else folder


def _unzip(file: IO[bytes], folder: str) -> None:
    with zipfile.ZipFile(file) as archive:
        total = 0
        # Reading stops at an entry's stated size, so these sums cannot be outrun.
        for count, entry in enumerate(archive.infolist(), 1):
            _check(entry.filename, total := total + entry.file_size, count)
        for entry in archive.infolist():
            path = archive.extract(entry, folder)
            if entry.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)


def _check(name: str, total: int, count: int) -> None:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise ValueError(f"its entry {name!r} would be written outside its folder")
    if total > UNPACKED_LIMIT or count > MOST_ENTRIES:
        raise ValueError(f"it unpacks to over {UNPACKED_LIMIT >> 30} GiB or {MOST_ENTRIES} entries")
