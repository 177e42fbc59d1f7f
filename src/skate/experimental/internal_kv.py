"""The cluster's key-value store, which lasts as long as the cluster does."""

from skate.api import session
from skate.runtime import current
from skate.wire.control_messages import Keys, KeyValue, KvDelete, KvGet, KvList, KvPut
from skate.wire.records import user_space

Text = str | bytes


def _internal_kv_initialized() -> bool:
    return current.core is not None


def _internal_kv_get(key: Text, *, namespace: Text | None = None) -> bytes | None:
    return session.core().link.ask(KeyValue, KvGet, _space(namespace), _bytes(key)).value


def _internal_kv_put(
    key: Text, value: Text, overwrite: bool = True, *, namespace: Text | None = None
) -> bool:
    """Store a value, and say whether the key had one already."""
    fields = (_space(namespace), _bytes(key), _bytes(value), bool(overwrite))
    return bool(session.core().link.ask(Keys, KvPut, *fields).keys)


def _internal_kv_exists(key: Text, *, namespace: Text | None = None) -> bool:
    return bool(session.core().link.ask(Keys, KvList, _space(namespace), _bytes(key), False).keys)


def _internal_kv_list(prefix: Text, *, namespace: Text | None = None) -> list[bytes]:
    return session.core().link.ask(Keys, KvList, _space(namespace), _bytes(prefix), True).keys


def _internal_kv_del(
    key: Text, *, del_by_prefix: bool = False, namespace: Text | None = None
) -> int:
    """Return how many keys were deleted."""
    fields = (_space(namespace), _bytes(key), bool(del_by_prefix))
    return len(session.core().link.ask(Keys, KvDelete, *fields).keys)


def _space(namespace: Text | None) -> bytes:
    return user_space(_bytes(namespace or b""))


def _bytes(text: Text) -> bytes:
    if not isinstance(text, Text):
        raise TypeError(f"Keys and values are str or bytes, not {type(text).__name__}")
    return text.encode() if isinstance(text, str) else text
