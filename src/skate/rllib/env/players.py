"""One environment played episode after episode, with its statistics and callbacks."""

from collections.abc import Callable
from typing import Any

from skate.rllib.env.environments import Env
from skate.rllib.env.single_agent_episode import SingleAgentEpisode
from skate.rllib.utils import metrics as keys
from skate.rllib.utils.metrics.metrics_logger import MetricsLogger

EPISODE_STATISTICS = [
    (f"episode_{what}_{reduce}", what, reduce)
    for what in ("return", "len")
    for reduce in ("mean", "min", "max")
]


class Player:
    def __init__(self, env: Env, seed: int, metrics: MetricsLogger, window: int | None) -> None:
        self._env = env
        self._first_seed: int | None = seed
        self._metrics = metrics
        self._window = window
        self._return = 0.0
        self._length = 0

    def reset(self) -> tuple[Any, dict[str, Any]]:
        seed, self._first_seed = self._first_seed, None
        self._return, self._length = 0.0, 0
        return self._env.reset(seed=seed)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, _ = result = self._env.step(action)
        self._return += float(reward)
        self._length += 1
        if terminated or truncated:
            self._log_episode()
        return result

    def _log_episode(self) -> None:
        log = self._metrics.log_value
        for key, what, reduce in EPISODE_STATISTICS:
            value = self._return if what == "return" else self._length
            log(key, value, reduce=reduce, window=self._window)
        log(keys.NUM_EPISODES, 1, reduce="sum")
        log(keys.NUM_EPISODES_LIFETIME, 1, reduce="lifetime_sum")


class WatchedPlayer(Player):
    """Also records each episode, which only callbacks need."""

    def __init__(self, *arguments: Any, notify: Callable[..., None]) -> None:
        super().__init__(*arguments)
        self._notify = notify

    def reset(self) -> tuple[Any, dict[str, Any]]:
        start = super().reset()
        self._episode = SingleAgentEpisode(*start)
        self._notify("on_episode_created", episode=self._episode)
        self._notify("on_episode_start", episode=self._episode)
        return start

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = super().step(action)
        self._episode.add_env_step(action, *result)
        self._notify("on_episode_step", episode=self._episode)
        if self._episode.is_done:
            self._notify("on_episode_end", episode=self._episode, prev_episode_chunks=[])
        return result
