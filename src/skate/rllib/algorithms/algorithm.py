"""What every algorithm does around its `training_step`: iterate, evaluate, report and save."""

import copy
import functools
import logging
import tempfile
import time
from typing import Any

from skate.rllib import checkpoints
from skate.rllib.algorithms.algorithm_config import AlgorithmConfig
from skate.rllib.core import DEFAULT_MODULE_ID
from skate.rllib.core.learner import Learner
from skate.rllib.core.learner_group import LearnerGroup
from skate.rllib.core.rl_module.rl_module import RLModule, State
from skate.rllib.env.env_runner import EnvRunner
from skate.rllib.env.env_runner_group import EnvRunnerGroup
from skate.rllib.utils import metrics as keys
from skate.rllib.utils.metrics.metrics_logger import MetricsLogger, Summary
from skate.rllib.utils.numpy import convert_to_numpy
from skate.tune.resources import PlacementGroupFactory
from skate.tune.trainable import Trainable

logger = logging.getLogger("skate.rllib")

Result = dict[str, Any]


class Algorithm(Trainable):
    config_class: type[AlgorithmConfig]
    learner_class: type[Learner]
    config: AlgorithmConfig

    def __init__(self, config: Any = None, env: Any = None) -> None:
        super().__init__(self._checked(config, env))

    def training_step(self) -> int:
        """Sample and learn once, and return the number of steps."""
        raise NotImplementedError

    @classmethod
    def get_default_config(cls) -> AlgorithmConfig:
        return cls.config_class()

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        try:
            config = cls._checked(config)
        except ValueError:
            # The trial will raise it, so one bad value from a search does not end the others.
            return PlacementGroupFactory([{"CPU": 1}])
        main = {"CPU": config.num_cpus_for_main_process}
        if not config.num_learners:
            main["GPU"] = config.num_gpus_per_learner
        others = config.runner_resources() + config.learner_resources()
        others += config.get_evaluation_config_object().runner_resources()
        return PlacementGroupFactory([main, *others], config.placement_strategy)

    def setup(self, config: Any) -> None:
        config = self.config
        logger.setLevel(config.log_level)
        self.metrics = MetricsLogger()
        self.eval_env_runner_group: EnvRunnerGroup | None = None
        self._summary = Summary()
        self._hooks = config.make_hooks()
        self.env_runner_group = self._start_runners(config)
        self._groups: list[EnvRunnerGroup | LearnerGroup] = [self.env_runner_group]
        try:
            self.learner_group = LearnerGroup(self.learner_class, config, self.env_runner.spaces)
            self._groups.append(self.learner_group)
            self.set_weights(self.get_weights())
            if config.evaluation_interval or config.evaluation_num_env_runners:
                self._evaluators()
            self._notify("on_algorithm_init")
        except BaseException:
            self.cleanup()
            raise

    def step(self) -> Result:
        config = self.config
        self._check_running()
        started, steps = time.monotonic(), 0
        least_steps = max(
            1, config.min_sample_timesteps_per_iteration, config.min_train_timesteps_per_iteration
        )
        least_seconds = config.min_time_s_per_iteration or 0
        while steps < least_steps or time.monotonic() - started < least_seconds:
            steps += self.training_step()
        self._settle()

        result = self._report(steps / (time.monotonic() - started))
        if config.evaluation_interval and (self.iteration + 1) % config.evaluation_interval == 0:
            result[keys.EVALUATION_RESULTS] = self.evaluate()
        return result

    def evaluate(self) -> Result:
        self._settle()
        group = self._evaluators()
        self._notify("on_evaluate_start")
        group.broadcast(self.learner_group.ask("get_weights"))
        group.evaluate(group.config.evaluation_duration)
        metrics = group.close_iteration()
        if metrics["num_timeouts"]:
            seconds = group.config.evaluation_sample_timeout_s
            logger.warning(
                "Evaluation stopped: no episode ended in evaluation_sample_timeout_s=%g", seconds
            )
        result = {keys.ENV_RUNNER_RESULTS: metrics}
        self._notify("on_evaluate_end", evaluation_metrics=result)
        return result

    def log_result(self, result: Result) -> None:
        result["config"] = self.config.to_dict()
        self._notify("on_train_result", result=result)

    def cleanup(self) -> None:
        while self._groups:
            self._groups.pop().stop()

    @property
    def env_runner(self) -> EnvRunner:
        return self.env_runner_group.local_env_runner

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> RLModule | None:
        """The module on this process's CPU. Each iteration gives it the new weights."""
        return self.env_runner.module if module_id == DEFAULT_MODULE_ID else None

    def compute_single_action(self, observation: Any, *, explore: bool | None = None) -> Any:
        """The action for one observation, as the environment takes it."""
        explore = self.config.explore if explore is None else explore
        return self.env_runner.compute_action(observation, explore)

    def get_weights(self, policies: list[str] | None = None) -> dict[str, State]:
        return {DEFAULT_MODULE_ID: self.env_runner.module.get_state()}

    def set_weights(self, weights: dict[str, Any]) -> None:
        if list(weights) != [DEFAULT_MODULE_ID]:
            raise ValueError(f"weights has the keys {list(weights)}, not [{DEFAULT_MODULE_ID!r}]")
        state = convert_to_numpy(weights[DEFAULT_MODULE_ID])
        self._change_learners("set_weights", state, state)

    def get_state(self) -> dict[str, Any]:
        self._settle()
        return {
            "class": type(self),
            "config": self.config.to_dict(),
            "learner": self.learner_group.ask("get_state"),
            "runner_metrics": copy.deepcopy(self.env_runner_group.summary.state),
            "metrics": copy.deepcopy(self._summary.state),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over what was learned and counted. The settings stay this algorithm's own."""
        if state["class"].learner_class is not self.learner_class:
            raise ValueError(f"{type(self).__name__} cannot restore a {state['class'].__name__}")
        self._change_learners("set_state", state["learner"], state["learner"]["weights"])
        self.env_runner_group.discard_samples()
        self.env_runner_group.summary.state = copy.deepcopy(state["runner_metrics"])
        self._summary.state = copy.deepcopy(state["metrics"])

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        folder = checkpoints.folder_of(checkpoint_dir)
        checkpoints.write(folder, checkpoints.ALGORITHM_FILE, self.get_state())
        module_folder = folder / checkpoints.MODULES_FOLDER / DEFAULT_MODULE_ID
        self.env_runner.module.save_to_path(module_folder.path)

    def load_checkpoint(self, checkpoint: Any) -> None:
        folder = checkpoints.folder_of(checkpoint)
        self.set_state(checkpoints.read(folder, checkpoints.ALGORITHM_FILE))
        self._notify("on_checkpoint_loaded")

    def save_to_path(self, path: Any = None) -> str:
        if path is None or (folder := checkpoints.folder_of(path)).is_local:
            return self.save(path).checkpoint.path
        with tempfile.TemporaryDirectory() as staging:
            saved = self.save(staging).checkpoint.folder
            folder.upload(saved.path, saved.names())
        return folder.path

    def restore_from_path(self, path: Any) -> None:
        self.restore(path)

    @classmethod
    def from_checkpoint(cls, path: Any) -> "Algorithm":
        stored = checkpoints.read(checkpoints.folder_of(path), checkpoints.ALGORITHM_FILE)
        algorithm: Algorithm = stored["class"](stored["config"])
        try:
            algorithm.restore(path)
        except BaseException:
            algorithm.stop()
            raise
        return algorithm

    @classmethod
    def _checked(cls, config: Any, env: Any = None) -> AlgorithmConfig:
        settings = config.to_dict() if isinstance(config, AlgorithmConfig) else config or {}
        checked = cls.get_default_config().update_from_dict(settings).environment(env).copy()
        checked.validate()
        checked.get_evaluation_config_object()
        return checked

    def _report(self, steps_per_second: float) -> Result:
        runners = self.env_runner_group
        sampled, learned = runners.close_iteration(), self.learner_group.ask("get_results")
        trained = learned[keys.NUM_ENV_STEPS_TRAINED_LIFETIME]
        self._summary.add(self.metrics.take())
        return self._summary.close_iteration() | {
            keys.ENV_RUNNER_RESULTS: sampled,
            keys.LEARNER_RESULTS: {
                DEFAULT_MODULE_ID: learned,
                keys.ALL_MODULES: {keys.NUM_ENV_STEPS_TRAINED_LIFETIME: trained},
            },
            keys.NUM_ENV_STEPS_SAMPLED_LIFETIME: sampled[keys.NUM_ENV_STEPS_SAMPLED_LIFETIME],
            "num_env_steps_per_second": steps_per_second,
            keys.FAULT_TOLERANCE_STATS: {
                "num_healthy_workers": runners.num_healthy_remote_workers(),
                "num_remote_worker_restarts": runners.num_remote_worker_restarts(),
            },
        }

    def _change_learners(self, method: str, state: dict[str, Any], weights: State) -> None:
        self.env_runner.module.set_state(weights)  # Which refuses those of another network.
        self.learner_group.call("finish")
        self.learner_group.call(method, state)
        self._settle()

    def _settle(self) -> None:
        """Bring learning to rest, and give its weights to the runners and to `get_module`."""
        self._check_running()
        self.learner_group.call("finish")
        self.env_runner_group.broadcast(self.learner_group.ask("get_weights"))
        self.env_runner_group.update_local_runner()

    def _evaluators(self) -> EnvRunnerGroup:
        if self.eval_env_runner_group is None:
            config = self.config.get_evaluation_config_object()
            self.eval_env_runner_group = self._start_runners(config)
            self._groups.append(self.eval_env_runner_group)
        return self.eval_env_runner_group

    def _start_runners(self, config: AlgorithmConfig) -> EnvRunnerGroup:
        return EnvRunnerGroup(config, functools.partial(self._notify, "on_env_runners_recreated"))

    def _check_running(self) -> None:
        if not self._groups:
            raise RuntimeError(f"this {type(self).__name__} has been stopped")

    def _notify(self, event: str, **arguments: Any) -> None:
        self._hooks.call(event, algorithm=self, metrics_logger=self.metrics, **arguments)
