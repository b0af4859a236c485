"""Level-Based Foraging, and PettingZoo's board games as seen by whoever is to move."""

import importlib
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform, TransformedEnv

from torchrl_safe.envs import PettingZooBatch

from .envs import Streams, make_game, with_returns


class Foraging(ParallelEnv):
    """Level-Based Foraging under PettingZoo's interface, with the action masks of its rules."""

    def __init__(self, name: str) -> None:
        self.env, self.metadata = make_game(f"lbforaging:{name}"), {"name": name}
        self.possible_agents = [f"agents_{i}" for i in range(len(self.env.action_space))]

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(-np.inf, np.inf, self.env.observation_space[0].shape)

    def action_space(self, agent: str) -> spaces.Space:
        return self.env.action_space[0]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.agents = self.possible_agents
        return self._view(self.env.reset()[0])

    def step(self, actions: dict) -> tuple[dict, ...]:
        observations, rewards, *ends, _ = self.env.step(list(actions.values()))
        observations, infos = self._view(observations)
        ends = (dict.fromkeys(self.agents, end) for end in ends)
        return observations, dict(zip(self.agents, rewards, strict=True)), *ends, infos

    def _view(self, observations: Any) -> tuple[dict, dict]:
        joint = [[action.value for action in x] for x in self.env.unwrapped.get_valid_actions()]
        masks = np.zeros((len(self.agents), self.env.action_space[0].n), bool)
        masks[np.arange(len(self.agents)), joint] = True
        centred = np.array(observations) / 2 - 1  # coordinates and levels
        infos = ({"action_mask": mask} for mask in masks)
        return tuple(dict(zip(self.agents, x, strict=True)) for x in (centred, infos))


class _Teams(Streams, PettingZooBatch):
    def _set_seed(self, seed: int | None) -> None:
        """Foraging starts nobody where a player last stood, which a seed must not depend on."""
        super()._set_seed(seed)
        for game in self.games:
            for player in game.env.unwrapped.players:
                player.position = None


def foraging_env(name: str, count: int, seed: int, device: str = "cpu") -> TransformedEnv:
    """The agents' entries lie under "agents", and "reward" is the sum of theirs."""
    team = _Teams(lambda: Foraging(name), count, team_reward="sum", seed=seed, device=device)
    return with_returns(team)


class Mover(Transform):
    """Puts the view and the "action" of whoever is to move at the top, so a policy runs once.

    The "observation" is the legal moves and then the board. "episode_return" is the first player's.
    """

    def _call(self, state: TensorDictBase) -> TensorDictBase:
        players = state["player"]
        mover = torch.arange(len(state), device=state.device), players["turn"].byte().argmax(-1)
        legal, board = players["action_mask"][mover], players["observation"][mover].flatten(1)
        reward = players["reward"][:, 0] if "reward" in players else board.new_zeros(len(state), 1)
        seen = torch.cat([legal, board], -1)
        return state.update({"observation": seen, "action_mask": legal, "episode_return": reward})

    def _reset(self, before: TensorDictBase, state: TensorDictBase) -> TensorDictBase:
        return self._call(state)

    def _inv_call(self, state: TensorDictBase) -> TensorDictBase:
        return state.set(("player", "action"), state["action"][:, None].expand(-1, 2))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        seat = spec["player"][:, 0]
        size = seat["action_mask"].shape[-1] + seat["observation"].shape[1:].numel()
        spec["observation"] = Unbounded((*spec.shape, size), device=spec.device)
        spec["episode_return"] = Unbounded((*spec.shape, 1), device=spec.device)
        spec["action_mask"] = seat["action_mask"]
        return spec

    def transform_action_spec(self, spec: Composite) -> Composite:
        return Composite(
            action=spec["player", "action"][:, 0], shape=spec.shape, device=spec.device
        )


def board_games(name: str, count: int, seed: int, device: str = "cpu") -> TransformedEnv:
    make = importlib.import_module(f"pettingzoo.classic.{name}.{name}").raw_env
    return TransformedEnv(PettingZooBatch(make, count, seed=seed, device=device), Mover())
