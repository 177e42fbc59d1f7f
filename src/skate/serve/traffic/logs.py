"""The `ray.serve` logger of a replica or proxy. What it prints reaches the driver."""

import json
import logging
import os
from typing import TYPE_CHECKING

from skate.serve import context
from skate.serve.config import LoggingConfig

if TYPE_CHECKING:
    from skate.serve.traffic.channel import Job

logger = logging.getLogger("ray.serve")
_handlers: list[logging.Handler] = []


class _Formatter(logging.Formatter):
    def __init__(self, config: LoggingConfig, source: dict[str, str]) -> None:
        super().__init__()
        self._config = config
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        request = context.request.get()
        fields = {"levelname": record.levelname, "asctime": self.formatTime(record), **self._source}
        if request:
            fields["request_id"] = request.request_id
        for name in self._config.additional_log_standard_attrs:
            fields[name] = str(getattr(record, name, ""))
        message = super().format(record)
        if self._config.encoding == "JSON":
            return json.dumps({**fields, "message": message})
        return f"{' '.join(fields.values())} -- {message}"


def configure(config: LoggingConfig | None, replica: context.ReplicaContext) -> bool:
    """Replace the handlers that the last call added, and say whether to log each request."""
    config = config or LoggingConfig()
    source = replica.labels()
    while _handlers:
        logger.removeHandler(handler := _handlers.pop())
        handler.close()
    _handlers.append(logging.StreamHandler())
    if config.logs_dir:
        os.makedirs(config.logs_dir, exist_ok=True)
        name = "_".join(source.values()).replace(os.sep, "_")
        _handlers.append(logging.FileHandler(os.path.join(config.logs_dir, f"replica_{name}.log")))
    for handler in _handlers:
        handler.setFormatter(_Formatter(config, source))
        logger.addHandler(handler)
    logger.setLevel(config.log_level)
    logger.propagate = False
    return config.enable_access_log


def access(job: "Job", failed: bool, seconds: float) -> None:
    what = f"CALL {job.method}"
    if job.method is None:
        scope = job.arguments[0]
        # The raw path, in which a client's line breaks are still escaped.
        what = f"{scope.get('method', 'WS')} {scope['raw_path'].decode('latin-1')}"
    outcome = "CANCELLED" if job.cancelled else "ERROR" if failed else "OK"
    logger.info("%s %s %.1fms", what, outcome, seconds * 1e3)
