"""TensorBoard's event files: scalars, and the parameters for its HParams view.

They are made of TensorBoard's own messages. A `SummaryWriter`, whether tensorboardX's or PyTorch's,
imports PyTorch, and with its thread costs several times as much as all the rest of a short trial.
"""

import io
import logging
import time
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from skate.air.constants import AUTOMATIC_METRICS
from skate.air.metrics import Metrics, as_number
from skate.extras import import_from_extra

_NOT_CHARTED = AUTOMATIC_METRICS - {"time_this_iter_s", "time_total_s"}


class EventFormat:
    def __init__(self, created_at: float) -> None:
        import_from_extra("tensorboard", "tune")
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._plugin_data, self._writer = Event, HParamsPluginData, RecordWriter
        self.file_name = f"events.out.tfevents.{int(created_at)}.skate"

    def header(self, parameters: Mapping[str, Any]) -> bytes:
        content = self._plugin_data()
        content.session_start_info.SetInParent()
        for name, value in parameters.items():
            entry = content.session_start_info.hparams[_text(name)]
            if isinstance(value, bool):
                entry.bool_value = value
            elif isinstance(value, Real) and (number := as_number(value)) is not None:
                entry.number_value = number
            else:
                entry.string_value = _text(value)
        start = self._event(wall_time=time.time())
        plugin = start.summary.value.add(tag="_hparams_/session_start_info").metadata.plugin_data
        plugin.plugin_name, plugin.content = "hparams", content.SerializeToString()
        return self._framed([self._event(file_version="brain.Event:2"), start])

    def scalars(self, rows: Iterable[Metrics]) -> bytes:
        return self._framed(map(self._scalars, rows))

    def _scalars(self, row: Metrics) -> Any:
        step = as_number(row.get("timesteps_total") or row["training_iteration"]) or 0
        now = as_number(row["timestamp"]) or time.time()
        event = self._event(wall_time=now, step=int(step) if abs(step) < 2**63 else 0)
        for name, value in row.items():
            if name not in _NOT_CHARTED and isinstance(value, float | int | Real):
                event.summary.value.add(
                    tag=f"ray/tune/{_text(name)}", simple_value=as_number(value)
                )
        return event

    def _framed(self, events: Iterable[Any]) -> bytes:
        writer = self._writer(file := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        return file.getvalue()


def event_format(created_at: float) -> EventFormat | None:
    try:
        return EventFormat(created_at)
    except ModuleNotFoundError as error:
        logging.getLogger("skate.tune").warning("No TensorBoard logs are written: %s", error)
        return None


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()
