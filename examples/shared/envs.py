"""The examples' Gymnasium environments, and how a policy is scored."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import EnvBase, ExplorationType, RewardSum, TransformedEnv, set_exploration_type

from torchrl_safe.envs import GymBatch

LONGEST_EPISODE = 10_000
NOWHERE = "none found, so every action counts as legal"


class Flat(gymnasium.Wrapper):
    """A game as the examples' networks take it: a vector or an index, and always a mask."""

    def __init__(self, game: gymnasium.Env) -> None:
        super().__init__(game)
        seen, actions = game.observation_space, game.action_space
        if not isinstance(actions, (spaces.Discrete, spaces.MultiDiscrete)):
            sys.exit(f"--env needs Discrete or MultiDiscrete actions, found {actions}.")
        if not seen.is_np_flattenable:
            sys.exit(f"--env needs observations of a fixed size, found {seen}.")
        self.is_index = isinstance(seen, spaces.Discrete)
        flat = seen if self.is_index else spaces.Box(-np.inf, np.inf, (spaces.flatdim(seen),))
        mask = spaces.MultiBinary(int(spaces.flatdim(actions)))
        self.observation_space = spaces.Dict(observation=flat, action_mask=mask)
        self.has_method = game.has_wrapper_attr("action_masks")

    def action_masks(self) -> Any:
        if self.has_method:
            return self.env.get_wrapper_attr("action_masks")()
        return np.ones(self.observation_space["action_mask"].shape, bool)

    def reset(self, **_: Any) -> tuple[dict, dict]:
        observation, info = self.env.reset()
        self.has_info_mask = "action_mask" in info
        return self._flat(observation), info

    def step(self, action: Any) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if ("action_mask" in info) != self.has_info_mask and not terminated:
            warnings.warn('info["action_mask"] is given at some steps only.', stacklevel=1)
        return self._flat(observation), np.sum(reward), terminated, truncated, info

    def _flat(self, observation: Any) -> dict:
        mask = observation.get("action_mask") if isinstance(observation, dict) else None
        if not self.is_index:
            observation = spaces.flatten(self.env.observation_space, observation)
        return {"observation": observation, "action_mask": mask}


class Streams:
    """Gives each game the stream on which the stored curves were drawn. Its resets take no seed."""

    def _set_seed(self, seed: int | None) -> None:
        super()._set_seed(seed)
        streams = np.random.default_rng(seed).spawn(len(self.games))
        for game, stream in zip(self.games, streams, strict=True):
            game.env.np_random = stream


class _Games(Streams, GymBatch):
    def rand_action(self, tensordict: Any = None) -> Any:
        """Without a mask, the stored curves drew their warm-up from torch's stream."""
        draw = EnvBase.rand_action if lacks_mask(self) else GymBatch.rand_action
        return draw(self, tensordict)


def with_returns(env: EnvBase) -> TransformedEnv:
    return TransformedEnv(env, RewardSum(["reward"], ["episode_return"], ["_reset"]))


def make_game(name: str) -> gymnasium.Env:
    try:
        return gymnasium.make(name, disable_env_checker=True)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        sys.exit(f"--env {name}: {error}")


def gym_env(
    name: str, count: int, seed: int, device: str = "cpu", make: Callable = make_game
) -> TransformedEnv:
    try:
        return with_returns(_Games(lambda: Flat(make(name)), count, seed=seed, device=device))
    except ValueError as error:
        sys.exit(f"--env {name}: {error}")


def mask_source(env: EnvBase) -> str:
    is_made_up = env.mask_source == "action_masks()" and not env.games[0].has_method
    return NOWHERE if is_made_up else env.mask_source


def lacks_mask(env: EnvBase) -> bool:
    return isinstance(getattr(env, "base_env", env), _Games) and mask_source(env) == NOWHERE


def logit_count(env: EnvBase) -> int:
    return env.observation_spec["action_mask"].shape[-1]


class TaxiStart(gymnasium.Wrapper):
    def __init__(self, taxi: gymnasium.Env, start: int) -> None:
        # The table of transitions is slow to build and never changes, so the copies share it.
        super().__init__(copy.deepcopy(taxi, {id(taxi.unwrapped.P): taxi.unwrapped.P}))
        self.start = start

    def reset(self, **options: Any) -> tuple[int, dict]:
        self.env.reset(**options)
        self.unwrapped.s = self.start
        return self.start, {"action_mask": self.unwrapped.action_mask(self.start)}


_untouched = functools.cache(make_game)


def taxi_starts(name: str, device: str) -> TransformedEnv:
    """One copy of Taxi for each of its start states."""
    taxi = _untouched(name)
    starts = taxi.unwrapped.initial_state_distrib.nonzero()[0].tolist()
    return gym_env(name, len(starts), 0, device, lambda _: TaxiStart(taxi, starts.pop(0)))


@torch.no_grad()
def episode_returns(env: EnvBase, policy: Any, *, greedy: bool = True) -> torch.Tensor:
    """Play one episode in each copy of the environment."""
    returns = torch.zeros(env.batch_size, device=env.device)
    is_over = torch.zeros_like(returns, dtype=torch.bool)
    state = env.reset()
    with set_exploration_type(ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM):
        for _ in range(LONGEST_EPISODE):
            step, state = env.step_and_maybe_reset(policy(state))
            returns = returns.where(is_over, step["next", "episode_return"][:, 0])
            is_over |= step["next", "done"][:, 0]
            if is_over.all():
                return returns
    warnings.warn(f"An episode was cut after {LONGEST_EPISODE} steps.", stacklevel=1)
    return returns


def mean_return(env: EnvBase, policy: Any, *, greedy: bool = True) -> float:
    return episode_returns(env, policy, greedy=greedy).mean().item()


def greedy_returns(name: str, policy: Any, device: str) -> torch.Tensor:
    """From all start states on Taxi, and of 20 episodes elsewhere."""
    is_taxi = name.startswith("Taxi-v")
    env = taxi_starts(name, device) if is_taxi else gym_env(name, 20, 10_000, device)
    return episode_returns(env, policy)
