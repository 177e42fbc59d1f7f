"""Where control keeps what must outlive its process: an SQLite file, or Redis or Valkey."""

from skate.control.storage.base import FORMAT_VERSION, Storage, StorageError, StorageUnavailable

__all__ = ["FORMAT_VERSION", "Storage", "StorageError", "StorageUnavailable", "open_storage"]


def open_storage(location: str) -> Storage:
    """Open, or create, the store at a Redis URL or at the path of an SQLite file.

    A URL may end in `#name`, which lets several clusters share a server.
    """
    if "://" in location:
        from skate.control.storage.redis import RedisStorage

        return RedisStorage(location)
    from skate.control.storage.sqlite import SqliteStorage

    return SqliteStorage(location)
