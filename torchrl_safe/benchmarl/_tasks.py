"""BenchMARL's tasks on our environments. BenchMARL's own algorithms run on them too."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from benchmarl.environments import TaskClass
from torch import Tensor
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import (
    EnvBase,
    ExcludeTransform,
    MarlGroupMapType,
    ObservationTransform,
    RewardSum,
    Transform,
)

from ..envs import JaxMARLBatch, PettingZooBatch


class _BatchTask(TaskClass):
    """Tells BenchMARL where our environments keep their entries. A subclass writes `_batch`."""

    def _batch(self, num_envs: int, **options: Any) -> EnvBase:
        raise NotImplementedError

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any
    ) -> Callable[[], EnvBase]:
        return partial(self._batch, num_envs, seed=seed, device=device)

    def get_env_transforms(self, env: EnvBase) -> list[Transform]:
        """BenchMARL's models take vectors, and agents' rewards would hide their team's."""
        transforms: list[Transform] = []
        for key, spec in env.observation_spec_unbatched.items(True, True):
            path = (key,) if isinstance(key, str) else key
            if path[0] == "state" or path[1:2] == ("observation",):
                features = spec.ndim - (path[0] != "state")
                if features != 1 and spec.dtype != torch.uint8:  # an image stays one, for a CNN
                    transforms.append(_AsVector(key, spec, features))
        if "reward" in env.reward_keys:
            transforms.append(ExcludeTransform(*((group, "reward") for group in env.group_map)))
        return transforms

    def get_reward_sum_transform(self, env: EnvBase) -> Transform:
        keys = ["reward"] if "reward" in env.reward_keys else env.reward_keys
        return RewardSum(keys, reset_keys=["_reset"] * len(keys))

    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        return env.group_map

    def observation_spec(self, env: EnvBase) -> Composite:
        return _of_each_group(env, "observation")

    def action_mask_spec(self, env: EnvBase) -> Composite | None:
        masks = _of_each_group(env, "action_mask")
        if 0 < len(masks.keys()) < len(env.group_map):
            raise ValueError(
                f"Of the groups {list(env.group_map)}, only {list(masks.keys())} have action "
                "masks, but BenchMARL needs them for all or none. Give every agent one."
            )
        return masks if len(masks.keys()) else None

    def state_spec(self, env: EnvBase) -> Composite | None:
        state = env.observation_spec_unbatched.get("state", None)
        return None if state is None or isinstance(state, Composite) else Composite(state=state)

    def action_spec(self, env: EnvBase) -> Composite:
        return env.full_action_spec_unbatched

    def info_spec(self, env: EnvBase) -> None:
        return None

    def supports_continuous_actions(self) -> bool:
        return not self.supports_discrete_actions()

    def supports_discrete_actions(self) -> bool:
        return True

    def has_render(self, env: EnvBase) -> bool:
        return False


class SmaxTask(_BatchTask):
    """One of SMAX's battles, such as `"2s3z"`, against its scripted enemy. It needs JaxMARL."""

    def __init__(self, map: str) -> None:
        super().__init__(map, {"map": map})

    def _batch(self, num_envs: int, **options: Any) -> EnvBase:
        return JaxMARLBatch(self.config["map"], num_envs, **options)

    def max_steps(self, env: EnvBase) -> int:
        return env.game.max_steps + 1  # SMAX looks at the clock before it advances it

    @staticmethod
    def env_name() -> str:
        return "smax"


class HanabiTask(_BatchTask):
    """Hanabi, for two to five players. It needs JaxMARL."""

    def __init__(self, players: int) -> None:
        if players not in range(2, 6):
            raise ValueError(f"`players` must be 2, 3, 4 or 5, found {players!r}.")
        super().__init__(str(players), {"players": players})

    def _batch(self, num_envs: int, **options: Any) -> EnvBase:
        import jaxmarl

        game = jaxmarl.make("hanabi", num_agents=self.config["players"])
        return JaxMARLBatch(game, num_envs, **options)

    def max_steps(self, env: EnvBase) -> int:
        # At most 40 draws, a hint for each of those and for each of 8 tokens, and the last round.
        return 100

    @staticmethod
    def env_name() -> str:
        return "hanabi"


class PettingZooBatchTask(_BatchTask):
    """Any PettingZoo game, parallel or turn-based, on `PettingZooBatch`.

    Args:
        name: What the results call the game.
        make: Builds it. A function, or its name, as `"module:function"`.
        max_steps: Where an evaluation's episode is cut off.
        options: The keywords for `make`.
        team_reward: Gives the agents one reward and one return: the `"sum"` or `"mean"` of theirs.
        one_group: Puts all agents into the group `"agents"`, whatever their names.
        use_state: Whether centralised critics and mixers get the game's state, if it has one.
    """

    def __init__(
        self,
        name: str,
        make: Callable[..., Any] | str,
        max_steps: int,
        *,
        options: Mapping[str, Any] | None = None,
        team_reward: Literal["sum", "mean"] | None = None,
        one_group: bool = False,
        use_state: bool = True,
    ) -> None:
        if not isinstance(max_steps, int) or max_steps < 1:
            raise ValueError(f"`max_steps` must be a positive integer, found {max_steps!r}.")
        # BenchMARL pickles a task and its config, and PettingZoo's `parallel_env` is a closure.
        named = make if isinstance(make, str) else None
        self._make: Callable[..., Any] | None = None if named else CloudpickleWrapper(make)
        game = {"make": named, "max_steps": max_steps, "options": dict(options or {})}
        team = {"team_reward": team_reward, "one_group": one_group, "use_state": use_state}
        super().__init__(name, {**game, **team})

    def _batch(self, num_envs: int, **options: Any) -> EnvBase:
        make = self._make or pkgutil.resolve_name(self.config["make"])
        return PettingZooBatch(
            partial(make, **self.config["options"]),
            num_envs,
            group_map=MarlGroupMapType.ALL_IN_ONE_GROUP if self.config["one_group"] else None,
            team_reward=self.config["team_reward"],
            **options,
        )

    def state_spec(self, env: EnvBase) -> Composite | None:
        return super().state_spec(env) if self.config["use_state"] else None

    def max_steps(self, env: EnvBase) -> int:
        return self.config["max_steps"]

    def supports_discrete_actions(self) -> bool:
        env = self._batch(1)
        actions = list(env.full_action_spec.values(True, True))
        env.close()
        return not any(spec.dtype.is_floating_point for spec in actions)

    @staticmethod
    def env_name() -> str:
        return "pettingzoo"


class _AsVector(ObservationTransform):
    """Flattens the last `features` dimensions of an entry. An index becomes a one-hot vector."""

    def __init__(self, key: Any, spec: TensorSpec, features: int) -> None:
        super().__init__([key], [key])
        self.features, self.states = features, spec.n if isinstance(spec, Categorical) else 0

    def _apply_transform(self, x: Tensor) -> Tensor:
        if self.states:
            return torch.nn.functional.one_hot(x, self.states).to(torch.get_default_dtype())
        return x.reshape(*x.shape[: x.ndim - self.features], -1)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._call(tensordict_reset)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        (key,) = self.in_keys
        vector = self._apply_transform(spec[key].zero())
        spec[key] = Unbounded(vector.shape, dtype=vector.dtype, device=vector.device)
        return spec


def _of_each_group(env: EnvBase, name: str) -> Composite:
    groups = {group: env.observation_spec_unbatched[group] for group in env.group_map}
    having = {group: spec for group, spec in groups.items() if name in spec}
    return Composite({x: Composite({name: y[name]}, shape=y.shape) for x, y in having.items()})
