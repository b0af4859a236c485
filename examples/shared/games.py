"""PettingZoo's board games as a batched TorchRL environment, seen by whoever is to move."""

import importlib
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Binary, Unbounded

from .envs import GymBatch

SEATS = 2


class _Board(gymnasium.Env):
    """Each step is one move, by either player. The reward is the first player's."""

    def __init__(self, name: str) -> None:
        self.game = importlib.import_module(f"pettingzoo.classic.{name}.{name}").raw_env()
        self.seats = self.game.possible_agents
        self.observation_space = self.game.observation_space(self.seats[0])
        self.action_space = self.game.action_space(self.seats[0])

    def reset(self) -> tuple[Any, dict]:
        self.game.reset()
        return self.game.observe(self.game.agent_selection), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.game.step(action)
        observation, _, terminated, truncated, info = self.game.last()
        return observation, self.game.rewards[self.seats[0]], terminated, truncated, info


class BoardGames(GymBatch):
    """Adds two entries with a column for each seat: whose "turn" it is, and a move's "payoff"."""

    _make = staticmethod(_Board)

    def _declare_specs(self, count: int) -> None:
        super()._declare_specs(count)
        self.observation_spec = self.observation_spec.clone().update(
            {
                "turn": Binary(SEATS, (count, SEATS), dtype=torch.bool),
                "payoff": Unbounded((count, SEATS)),
            }
        )

    def _observations(self) -> TensorDictBase:
        turn = [[seat == env.game.agent_selection for seat in env.seats] for env in self.envs]
        payoff = [[env.game.rewards[seat] for seat in env.seats] for env in self.envs]
        entries = {"turn": np.array(turn), "payoff": torch.tensor(payoff, dtype=self.returns.dtype)}
        return super()._observations().update(entries)
