"""Games in which a team shares its reward and its members die."""

import sys
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, Transform, TransformedEnv, set_exploration_type

from torchrl_safe.envs import JaxMARLBatch, PettingZooBatch


class Sacrifice(ParallelEnv):
    """A game of two steps that two agents win only if one gives itself up.

    One of them, drawn at random, may do so in the first step. The other may then strike, which
    wins 1 for the team. Any other ending pays 0.2.
    """

    WAIT, GIVE_UP, STRIKE = range(3)

    def __init__(self) -> None:
        self.metadata, self.possible_agents = {"name": "sacrifice"}, ["agents_0", "agents_1"]
        self.state_space = spaces.MultiBinary(6)

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.MultiBinary(3)

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(3)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.agents, self.is_late = self.possible_agents, False
        self.chosen = self.agents[np.random.default_rng(seed).integers(2)]
        return self._view()

    def step(self, actions: dict) -> tuple[dict, ...]:
        is_over, self.is_late = self.is_late, True
        reward = 1.0 if self.STRIKE in actions.values() else 0.2 * is_over
        ends = {agent: is_over or action == self.GIVE_UP for agent, action in actions.items()}
        self.agents = [agent for agent in actions if not ends[agent]]
        observations, infos = self._view()
        return observations, dict.fromkeys(actions, reward), ends, {}, infos

    def state(self) -> np.ndarray:
        return np.ravel([self._sees(agent) for agent in self.possible_agents])

    def _sees(self, agent: str) -> list[bool]:
        return [self.is_late, agent == self.chosen, self.agents == [agent]]

    def _view(self) -> tuple[dict, dict]:
        seen = {agent: self._sees(agent) for agent in self.agents}
        return seen, {
            agent: {"action_mask": [True, is_chosen and not is_late, is_alone]}
            for agent, (is_late, is_chosen, is_alone) in seen.items()
        }


class Won(Transform):
    """Marks the step that pays 1, as SMAX marks a win."""

    def _call(self, state: TensorDictBase) -> TensorDictBase:
        return state.set("won", state["reward"].floor())

    def _reset(self, before: TensorDictBase, state: TensorDictBase) -> TensorDictBase:
        return state.set("won", torch.zeros(*state.shape, 1))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.set("won", Unbounded((*spec.shape, 1), device=spec.device))


class UnitsOnly(Transform):
    """Drops the end of SMAX's state: each unit's side, which is fixed, and its type once more."""

    def __init__(self, units: int) -> None:
        super().__init__(["state"], ["state"])
        self.dropped = 2 * units

    def _apply_transform(self, state: Tensor) -> Tensor:
        return state[..., : -self.dropped]

    def _reset(self, before: TensorDictBase, state: TensorDictBase) -> TensorDictBase:
        return self._call(state)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.set("state", self._apply_transform(spec["state"]))


def team_env(scenario: str, count: int, seed: int, device: str = "cpu") -> TransformedEnv:
    if scenario == "sacrifice":
        team = PettingZooBatch(Sacrifice, count, team_reward="mean", seed=seed, device=device)
        return TransformedEnv(team, Won())
    try:
        from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO as MAPS
    except ModuleNotFoundError as error:
        sys.exit(
            f"--scenario {scenario} needs JaxMARL ({error}). Run `make smax`, or install it with "
            '`pip install ".[smax]"`. --scenario sacrifice needs neither.'
        )
    if scenario not in MAPS:
        sys.exit(f"--scenario must be one of {', '.join(MAPS)}, sacrifice; found {scenario}.")
    battles = JaxMARLBatch(scenario, count, seed=seed, device=device)
    return TransformedEnv(battles, UnitsOnly(len(battles.game.all_agents)))


@torch.no_grad()
def win_rate(env: EnvBase, policy: Any, episodes: int, *, greedy: bool) -> float:
    """Over at least `episodes`. Each copy plays as many, or short episodes would weigh more."""
    rounds = -(-episodes // env.batch_size.numel())
    played = wins = torch.zeros(*env.batch_size, 1, device=env.device)
    state = env.reset()
    with set_exploration_type(ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM):
        while (played < rounds).any():
            step, state = env.step_and_maybe_reset(policy(state))
            wins = wins + step["next", "won"] * (played < rounds)
            played = played + step["next", "done"]
    return wins.mean().item() / rounds
