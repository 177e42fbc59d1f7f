"""Saying a thing once in each process."""

import time

_PERIOD_SECONDS = 60.0

_logged: dict[str, float] = {}
_disabled = False
_periodic = False


def log_once(key: str) -> bool:
    """Return True the first time for each key, as in `if log_once("slow"): logger.warning(...)`."""
    now = time.monotonic()
    due = key not in _logged or (_periodic and now - _logged[key] > _PERIOD_SECONDS)
    if _disabled or not due:
        return False
    _logged[key] = now
    return True


def reset_log_once(key: str | None = None) -> None:
    """Forget one key, or all."""
    if key is None:
        _logged.clear()
    else:
        _logged.pop(key, None)


def disable_log_once_globally() -> None:
    """Make `log_once` always return False in this process."""
    global _disabled
    _disabled = True


def enable_periodic_logging() -> None:
    """Make `log_once` return True once a minute for each key."""
    global _periodic
    _periodic = True
