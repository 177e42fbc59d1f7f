"""The interface of a search algorithm, which suggests configs and learns how they did."""

import inspect
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle

from skate.air.metrics import Metrics
from skate.tune.objective import Objective
from skate.tune.trees import Config

_FILE = "searcher-state.pkl"


class Searcher(Objective):
    """Its attributes are stored with the experiment, unless it overrides `save` and `restore`."""

    FINISHED = "FINISHED"
    # Whether it learns nothing from results, and so may be asked ahead of time.
    is_blind = False

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        """Return True if this searcher will choose the variables of `config`, the space."""
        return False

    def suggest(self, trial_id: str) -> Config | str | None:
        """Return a config, None to be asked again later, or FINISHED."""
        raise NotImplementedError

    def on_trial_result(self, trial_id: str, result: Metrics) -> None:
        pass

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.get_state()))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(pickle.loads(Path(checkpoint_path).read_bytes()))

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        self.save(os.path.join(checkpoint_dir, _FILE))

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        """Start from what `save_to_dir` wrote, or from an earlier experiment's folder."""
        if os.path.exists(path := os.path.join(checkpoint_dir, _FILE)):
            return self.restore(path)
        from skate.tune.experiment.store import RunStore

        if not (snapshot := RunStore.find(checkpoint_dir).read_snapshot()):
            raise FileNotFoundError(f"No searcher has been saved in {checkpoint_dir}")
        load_searcher(self, snapshot["searcher"])


class SearcherWrapper(Searcher):
    def __init__(self, searcher: Searcher) -> None:
        if not isinstance(searcher, Searcher) or searcher.is_blind:
            raise TypeError(
                f"{type(self).__name__} wraps a searcher that learns, not {type(searcher).__name__}"
            )
        super().__init__(searcher.metric, searcher.mode)
        self.searcher = searcher

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        return configure(self.searcher, metric, mode, config, **spec)

    def get_state(self) -> dict[str, Any]:
        return {**vars(self), "searcher": dump_searcher(self.searcher)}

    def set_state(self, state: dict[str, Any]) -> None:
        load_searcher(self.searcher, state["searcher"])
        vars(self).update(state, searcher=self.searcher)


def configure(
    searcher: Searcher, metric: str | None, mode: str | None, space: Config, **spec: Any
) -> bool:
    searcher._adopt(metric, mode)
    takes_spec = inspect.getfullargspec(searcher.set_search_properties).varkw
    return searcher.set_search_properties(metric, mode, space, **spec if takes_spec else {})


def dump_searcher(searcher: Searcher) -> bytes:
    if type(searcher).save is Searcher.save:
        return bytes(cloudpickle.dumps(searcher.get_state()))
    with tempfile.TemporaryDirectory() as folder:
        searcher.save(path := os.path.join(folder, _FILE))
        return Path(path).read_bytes()


def load_searcher(searcher: Searcher, state: bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, _FILE)).write_bytes(state)
        searcher.restore(str(path))
