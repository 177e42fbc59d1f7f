"""What a training loop calls."""

import contextlib
import enum
import os
import queue
import shutil
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from skate.air.checkpoint import Checkpoint
from skate.air.metrics import Metrics
from skate.air.storage import Folder
from skate.train import checkpoints
from skate.train.messages import Report, Request, Upload, Uploaded
from skate.train.ranks import Rank


class CheckpointUploadMode(enum.Enum):
    SYNC = "SYNC"
    ASYNC = "ASYNC"
    NO_UPLOAD = "NO_UPLOAD"


class CheckpointConsistencyMode(enum.Enum):
    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(enum.Enum):
    COMMITTED = "COMMITTED"


@dataclass
class ReportedCheckpoint:
    checkpoint: Checkpoint
    metrics: Metrics
    status: ReportedCheckpointStatus = ReportedCheckpointStatus.COMMITTED


@dataclass(frozen=True)
class TrainContext:
    rank: Rank
    run_name: str
    run_id: str
    folder: Folder

    def get_experiment_name(self) -> str:
        return self.run_name

    def get_world_size(self) -> int:
        return self.rank.world_size

    def get_world_rank(self) -> int:
        return self.rank.world_rank

    def get_local_rank(self) -> int:
        return self.rank.local_rank

    def get_local_world_size(self) -> int:
        return self.rank.local_world_size

    def get_node_rank(self) -> int:
        return self.rank.node_rank


class Session:
    def __init__(self, context: TrainContext, kept: dict[Checkpoint, Metrics]) -> None:
        self.context = context
        # The run's checkpoints, oldest first.
        self.kept = kept
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Any thread of the loop may report.
        self._lock = threading.RLock()

    def ask(self, request: Request) -> Any:
        """Return the run's answer, which comes when every rank has asked."""
        with self._lock:
            self.requests.put(request)
            return self.answers.get()

    def report(self, metrics: Metrics, source: str | None, name: str | None) -> None:
        files = None if source is None else checkpoints.files_in(source)
        with self._lock:
            order: Upload | None = self.ask(Report(metrics, files, name))
            if order is None:
                return
            if source is not None and order.files is not None:
                only = None if order.files == files else order.files
                checkpoints.upload(
                    self.context.folder, self.context.run_id, order.name, source, only
                )
            (checkpoint, its_metrics), gone = self.ask(Uploaded())
            for old in gone:
                del self.kept[old]
            self.kept[checkpoint] = its_metrics


# A worker runs one loop in its life.
current: Session | None = None


def require(caller: str) -> Session:
    if current is None:
        raise RuntimeError(
            f"train.{caller}() works only in the loop that a trainer runs. "
            "In a Tune trial, use tune's function of that name"
        )
    return current


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
) -> None:
    """Wait for every rank to report, and store their checkpoints' files as one checkpoint.

    That is in storage, for good, when this returns. Rank 0's metrics are kept with it.
    """
    session = require("report")
    if not isinstance(metrics, Mapping):
        raise TypeError(f"report() takes a dict of metrics, not {metrics!r}")
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"checkpoint is {checkpoint!r}; use Checkpoint.from_directory(folder)")
    if checkpoint_upload_mode is CheckpointUploadMode.NO_UPLOAD:
        raise NotImplementedError("skate does not support CheckpointUploadMode.NO_UPLOAD")
    with checkpoint.as_directory() if checkpoint else contextlib.nullcontext() as source:
        session.report(_without_tensors(dict(metrics)), source, checkpoint_dir_name)
    delete = delete_local_checkpoint_after_upload
    if delete is None:
        delete = checkpoint_upload_mode is CheckpointUploadMode.ASYNC
    if delete and checkpoint and _is_disposable(checkpoint, session):
        shutil.rmtree(checkpoint.path, ignore_errors=True)


def get_context() -> TrainContext:
    return require("get_context").context


def get_checkpoint() -> Checkpoint | None:
    """Return the run's latest checkpoint: after a restart, the one to go on from."""
    return next(reversed(require("get_checkpoint").kept), None)


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """Return those that are kept, oldest first. None is ever pending, so nothing is waited for."""
    kept = require("get_all_reported_checkpoints").kept
    return [ReportedCheckpoint(*saved) for saved in kept.items()]


def get_dataset_shard(dataset_name: str | None = None) -> NoReturn:
    raise NotImplementedError(
        "skate has no Ray Data, so there are no dataset shards; "
        "use train.torch.prepare_data_loader, or split the data by get_world_rank()"
    )


def _is_disposable(source: Checkpoint, session: Session) -> bool:
    """A loop may report its working folder, or a checkpoint that is stored already."""
    needed = [os.curdir, session.context.folder.path, *(kept.path for kept in session.kept)]
    is_needed = os.path.realpath(source.path) in map(os.path.realpath, needed)
    return source.folder.is_local and not is_needed


def _without_tensors(value: Any) -> Any:
    """The process that called `fit` may have no GPU, and must not keep a graph alive."""
    if type(value) is dict:
        return {key: _without_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_tensors, value))
    torch = sys.modules.get("torch")
    return value.tolist() if torch and isinstance(value, torch.Tensor) else value
