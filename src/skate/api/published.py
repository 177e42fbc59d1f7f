"""The code behind a remote function or class, shared by all its `.options()` variants."""

import os
import threading
from typing import Any

from skate.runtime import functions
from skate.runtime.core import Core
from skate.runtime.references import Ref

_publishing = threading.RLock()
os.register_at_fork(after_in_child=_publishing._at_fork_reinit)  # type: ignore[attr-defined]


class Published:
    def __init__(self, code: Any) -> None:
        self.code = code
        self.name: str = getattr(code, "__name__", type(code).__name__)
        self._key = 0
        self._session = b""
        self._ref: Ref | None = None

    def ref(self, core: Core) -> Ref:
        """Publish the code on first use. Later changes to what it captured do not show."""
        ref = self._ref
        if ref is None or ref._core is not core:
            with _publishing:
                if self._ref is None or self._ref._core is not core:
                    if self._session != core.session:
                        self._key, self._session = functions.new_key(), core.session
                    self._ref = functions.publish(core, self._key, self.name, self.code)
                ref = self._ref
        return ref

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ref": None}
