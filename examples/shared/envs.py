"""Gymnasium and Level-Based Foraging as batched TorchRL environments with action masks."""

import copy
import functools
import sys
import warnings
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from .spaces import Spaces

LONGEST_EPISODE = 10_000


class GymBatch(EnvBase):
    """Copies of one Gymnasium environment, stepped in a loop.

    Nothing resets by itself. So at an episode's end "next" holds the last state with its own mask,
    not the mask of the new episode, as it would under a vector environment's auto-reset.
    """

    def __init__(self, name: str, count: int, seed: int, device: str = "cpu") -> None:
        super().__init__(batch_size=(count,), device=device)
        self.envs = [self._make(name) for _ in range(count)]
        self.returns = torch.zeros(count, 1)
        self.views: list[tuple[Any, Any]] = [(None, None)] * count
        self.done_spec = Composite(
            {key: Binary(1, (count, 1), dtype=torch.bool) for key in ("terminated", "truncated")},
            shape=(count,),
        )
        self._declare_specs(count)
        self._set_seed(seed)

    @staticmethod
    def _make(name: str) -> gymnasium.Env:
        try:
            return gymnasium.make(name, disable_env_checker=True)
        except (gymnasium.error.Error, ModuleNotFoundError) as error:
            sys.exit(f"--env {name}: {error}")

    def _declare_specs(self, count: int) -> None:
        self.spaces = Spaces(self.envs[0])
        states, choices, logits = self.spaces.observations, self.spaces.actions, self.spaces.logits
        self.observation_spec = Composite(
            observation=Categorical(int(states.n), (count,))
            if isinstance(states, gymnasium.spaces.Discrete)
            else Unbounded((count, int(gymnasium.spaces.flatdim(states)))),
            action_mask=Binary(logits, (count, logits), dtype=torch.bool),
            episode_return=Unbounded((count, 1)),
            shape=(count,),
        )
        self.action_spec = (
            Categorical(logits, (count,))
            if isinstance(choices, gymnasium.spaces.Discrete)
            else MultiCategorical(choices.nvec.ravel().tolist()).expand(count, choices.nvec.size)
        )
        self.reward_spec = Unbounded((count, 1))

    def _view(
        self, env: gymnasium.Env, observation: Any, info: dict, is_terminal: bool = False
    ) -> tuple[Any, Any]:
        mask = self.spaces.mask(env, observation, info, is_terminal)
        return self.spaces.observation(observation), mask

    def _act(self, env: gymnasium.Env, action: Any) -> tuple:
        return env.step(self.spaces.action(action))

    def _observations(self) -> TensorDictBase:
        observations, masks = zip(*self.views, strict=True)
        observation = torch.as_tensor(np.array(observations))
        if observation.is_floating_point():
            observation = observation.to(torch.get_default_dtype())
        entries = {"observation": observation, "action_mask": np.array(masks, bool)}
        return TensorDict(entries, self.batch_size, device=self.device)

    def _restart(self, index: int) -> tuple[Any, dict]:
        return self.envs[index].reset()

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        wanted = None if tensordict is None else tensordict.get("_reset", None)
        for index, env in enumerate(self.envs):
            if wanted is None or wanted[index]:
                self.views[index] = self._view(env, *self._restart(index))
                self.returns[index] = 0
        return self._observations().set("episode_return", self.returns.clone())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = tensordict.get(self.action_key).tolist()
        steps = list(map(self._act, self.envs, actions))
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        self.views = list(map(self._view, self.envs, observations, infos, terminated))
        reward = (
            torch.tensor(rewards, dtype=self.returns.dtype).reshape(len(steps), -1).sum(-1, True)
        )
        self.returns += reward
        ends = torch.tensor(np.array([terminated, truncated], bool)).unsqueeze(-1)
        out = self._observations().set("episode_return", self.returns.clone())
        return out.update(
            {"reward": reward, "terminated": ends[0], "truncated": ends[1], "done": ends.any(0)}
        )

    def _set_seed(self, seed: int | None) -> None:
        streams = np.random.default_rng(seed).spawn(len(self.envs))
        for env, stream in zip(self.envs, streams, strict=True):
            env.unwrapped.np_random = stream


_untouched = functools.cache(GymBatch._make)


class TaxiStarts(GymBatch):
    """One copy of Taxi for each of its start states."""

    def __init__(self, name: str, device: str) -> None:
        self.starts = _untouched(name).unwrapped.initial_state_distrib.nonzero()[0]
        super().__init__(name, len(self.starts), 0, device)

    @staticmethod
    def _make(name: str) -> gymnasium.Env:
        """The table of transitions is slow to build and never changes, so the copies share it."""
        table = _untouched(name).unwrapped.P
        return copy.deepcopy(_untouched(name), {id(table): table})

    def _restart(self, index: int) -> tuple[Any, dict]:
        self.envs[index].reset()
        taxi = self.envs[index].unwrapped
        taxi.s = int(self.starts[index])
        return taxi.s, {"action_mask": taxi.action_mask(taxi.s)}


class ForagingBatch(GymBatch):
    """Level-Based Foraging, with per-agent entries under "agents" and one reward for the team."""

    def __init__(self, name: str, count: int, seed: int, device: str = "cpu") -> None:
        super().__init__(f"lbforaging:{name}", count, seed, device)

    def _declare_specs(self, count: int) -> None:
        spaces, actions = self.envs[0].observation_space, int(self.envs[0].action_space[0].n)
        shape = (count, len(spaces))
        agents = Composite(
            observation=Unbounded((*shape, *spaces[0].shape)),
            action_mask=Binary(actions, (*shape, actions), dtype=torch.bool),
            shape=shape,
        )
        self.observation_spec = Composite(
            agents=agents, episode_return=Unbounded((count, 1)), shape=(count,)
        )
        self.action_spec = Composite(
            agents=Composite(action=Categorical(actions, shape), shape=shape), shape=(count,)
        )
        self.reward_spec = Unbounded((count, 1))

    def _act(self, env: gymnasium.Env, action: Any) -> tuple:
        return env.step(action)

    def _view(self, env: gymnasium.Env, observation: Any, *_: Any) -> tuple[Any, Any]:
        joint = np.array([[a.value for a in each] for each in env.unwrapped.get_valid_actions()])
        mask = np.zeros((len(observation), env.action_space[0].n), bool)
        mask[np.arange(len(observation)), joint] = True
        return np.array(observation) / 2 - 1, mask  # coordinates and levels, roughly centred

    def _observations(self) -> TensorDictBase:
        agents = super()._observations()
        agents.batch_size = agents["action_mask"].shape[:2]
        return TensorDict({"agents": agents}, self.batch_size, device=self.device)


@torch.no_grad()
def episode_returns(env: GymBatch, policy: Any, *, greedy: bool = True) -> torch.Tensor:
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


def mean_return(env: GymBatch, policy: Any, *, greedy: bool = True) -> float:
    return episode_returns(env, policy, greedy=greedy).mean().item()


def greedy_return(name: str, policy: Any, device: str) -> float:
    """Over all start states on Taxi, and over 20 episodes elsewhere."""
    is_taxi = name.startswith("Taxi-v")
    env = TaxiStarts(name, device) if is_taxi else GymBatch(name, 20, 10_000, device)
    return mean_return(env, policy)
