"""An episode as callbacks see it."""

import copy
import uuid
from typing import Any

Indices = int | slice | list[int] | None


class SingleAgentEpisode:
    """Everything since the last reset. It has one more observation and info than it has steps."""

    def __init__(self, obs: Any, info: dict[str, Any]) -> None:
        self.id_ = uuid.uuid4().hex
        self.custom_data: dict[str, Any] = {}
        # Copies, since an environment may reuse its buffers.
        self.observations = [copy.copy(obs)]
        self.infos = [copy.copy(info)]
        self.actions: list[Any] = []
        self.rewards: list[float] = []
        self.is_terminated = self.is_truncated = False

    def add_env_step(
        self, action: Any, obs: Any, reward: float, terminated: bool, truncated: bool, info: Any
    ) -> None:
        self.actions.append(action)
        self.observations.append(copy.copy(obs))
        self.rewards.append(reward)
        self.infos.append(copy.copy(info))
        self.is_terminated, self.is_truncated = bool(terminated), bool(truncated)

    def __len__(self) -> int:
        return len(self.rewards)

    env_steps = __len__

    @property
    def is_done(self) -> bool:
        return self.is_terminated or self.is_truncated

    def get_return(self) -> float:
        return float(sum(self.rewards))

    def get_observations(self, indices: Indices = None) -> Any:
        return _pick(self.observations, indices)

    def get_actions(self, indices: Indices = None) -> Any:
        return _pick(self.actions, indices)

    def get_rewards(self, indices: Indices = None) -> Any:
        return _pick(self.rewards, indices)

    def get_infos(self, indices: Indices = None) -> Any:
        return _pick(self.infos, indices)


def _pick(values: list[Any], indices: Indices) -> Any:
    if isinstance(indices, list):
        return [values[index] for index in indices]
    return values[slice(None) if indices is None else indices]
