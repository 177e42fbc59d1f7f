"""One logging set-up for a driver and all its workers."""

import dataclasses
import json
import logging
from typing import Any

from skate.api.runtime_context import RuntimeContext
from skate.runtime import current

_TEXT = "%(asctime)s\t%(levelname)s %(filename)s:%(lineno)s -- %(message)s"
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


@dataclasses.dataclass
class LoggingConfig:
    encoding: str = "TEXT"
    log_level: str | int = "INFO"
    additional_log_standard_attrs: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if self.encoding not in ("TEXT", "JSON"):
            raise ValueError(f"encoding is {self.encoding!r}; use 'TEXT' or 'JSON'")
        for name in set(self.additional_log_standard_attrs) - _STANDARD:
            raise ValueError(f"{name!r} is not an attribute of log records")

    def _apply(self) -> None:
        root = logging.getLogger()
        root.setLevel(self.log_level)
        root.handlers = [h for h in root.handlers if not isinstance(h.formatter, _Formatter)]
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter(self))
        root.addHandler(handler)


class _Formatter(logging.Formatter):
    def __init__(self, config: LoggingConfig) -> None:
        super().__init__(_TEXT)
        self._config = config

    def format(self, record: logging.LogRecord) -> str:
        first_line, newline, details = super().format(record).partition("\n")
        wanted = self._config.additional_log_standard_attrs
        fields = {k: v for k, v in vars(record).items() if k not in _STANDARD or k in wanted}
        fields |= _whereabouts()
        if self._config.encoding == "TEXT":
            pairs = "".join(f" {key}={value}" for key, value in fields.items())
            return first_line + pairs + newline + details
        for key in ("asctime", "levelname", "message", "filename", "lineno", "exc_text"):
            if getattr(record, key):
                fields[key] = getattr(record, key)
        return json.dumps(fields, default=str)


def _whereabouts() -> dict[str, Any]:
    if current.core is None:
        return {}
    context = RuntimeContext()
    ids = {
        name: getattr(context, f"get_{name}")()
        for name in ("job_id", "worker_id", "node_id", "actor_id", "task_id", "task_name")
    }
    return {name: value for name, value in ids.items() if value}
