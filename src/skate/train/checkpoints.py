"""A run's checkpoints. Each rank uploads its files, and the run then commits them as one."""

import os
import tempfile

from skate.air.checkpoint import Checkpoint
from skate.air.checkpoint_store import CheckpointStore
from skate.air.config import CheckpointConfig
from skate.air.metrics import Metrics
from skate.air.retention import Retention, Saved
from skate.air.storage import Folder

# Holds the id of the run that writes to the folder.
_OWNER = ".train-run"


class RunCheckpoints:
    """The run's side. It takes up those of an earlier run in the same folder."""

    def __init__(self, folder: Folder, run_id: str, config: CheckpointConfig) -> None:
        self._store = CheckpointStore(folder)
        self._run_id = run_id
        self._config = config
        self.kept = dict(self._store.committed())
        self._retention = Retention(config)
        self._rank_again()
        numbers = [name.removeprefix("checkpoint_") for name in folder.names()]
        self._next_number = max((int(n) + 1 for n in numbers if n.isdecimal()), default=0)
        folder.write(_OWNER, run_id.encode())

    @property
    def latest(self) -> Saved | None:
        return self._retention.latest

    @property
    def best(self) -> list[Saved]:
        return self._retention.best

    def discard_partial(self) -> None:
        _check_owner(self._store.folder, self._run_id)
        self._store.discard_partial()

    def name_for_upload(self, wanted: str | None) -> str:
        if wanted and self._named(wanted) not in self.kept:
            if _is_taken(self._store.folder / wanted):
                raise FileExistsError(
                    f"{self._named(wanted).path} exists and is not a checkpoint of this run; "
                    "remove it, or use another checkpoint_dir_name"
                )
            return wanted
        while self._named(name := f"checkpoint_{self._next_number:06}") in self.kept:
            self._next_number += 1
        self._next_number += 1
        return name

    def commit(
        self, uploaded: str, wanted: str | None, metrics: Metrics
    ) -> tuple[Saved, list[Checkpoint]]:
        """Return the new checkpoint, and those that are gone because of it."""
        store, gone = self._store, []
        # A run that has taken the folder over may have discarded some of the files.
        _check_owner(store.folder, self._run_id)
        checkpoint = store.commit(uploaded, metrics)
        if wanted and wanted != uploaded:
            # A name is used again. By this detour, a whole checkpoint exists at every moment.
            store.delete(wanted)
            checkpoint = store.save(wanted, checkpoint, metrics)
            store.delete(uploaded)
            del self.kept[checkpoint]
            gone.append(checkpoint)
            self._rank_again()
        self.kept[checkpoint] = metrics
        self._surplus += self._retention.add(checkpoint, metrics)
        while self._surplus:
            gone.append(old := self._surplus.pop())
            store.delete(old.folder.name)
            del self.kept[old]
        return (checkpoint, metrics), gone

    def _named(self, name: str) -> Checkpoint:
        return Checkpoint.at(self._store.folder / name)

    def _rank_again(self) -> None:
        self._retention = Retention(self._config)
        # Nothing is deleted before a newer checkpoint has been committed.
        self._surplus = [old for saved in self.kept.items() for old in self._retention.add(*saved)]


def _is_taken(folder: Folder) -> bool:
    """Some object stores go on listing a folder whose files have all been removed."""
    if folder.is_local:
        return folder.exists()
    entries = folder.filesystem.find(folder.path, detail=True)
    return any(entry["type"] != "directory" for entry in entries.values())


def files_in(source: str) -> list[str]:
    walk = os.walk(source, followlinks=True)
    return [
        os.path.relpath(os.path.join(at, name), source) for at, _, names in walk for name in names
    ]


def upload(folder: Folder, run_id: str, name: str, source: str, only: list[str] | None) -> None:
    """A worker's side: add a local folder, or some files of it, to the checkpoint `name`."""
    _check_owner(folder, run_id)
    store = CheckpointStore(folder)
    if only is None:
        store.upload(name, Checkpoint(source))
        return
    with tempfile.TemporaryDirectory() as view:
        for file in only:
            os.makedirs(os.path.dirname(link := os.path.join(view, file)), exist_ok=True)
            os.symlink(os.path.join(source, file), link)
        store.upload(name, Checkpoint(view))


def _check_owner(folder: Folder, run_id: str) -> None:
    try:
        owner = folder.read(_OWNER)
    except FileNotFoundError:
        raise RuntimeError(
            f"This node does not see the run's folder {folder}. "
            "On several machines, storage_path must be shared by all, or be a URL"
        ) from None
    if owner != run_id.encode():
        raise RuntimeError(f"Another run writes to {folder}; give each run a name of its own")
