"""JaxMARL's SMAX (Rutherford et al. 2024) against its scripted enemy, as a game for `TeamEnv`."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxmarl.environments.smax import HeuristicEnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO
from torch import Tensor

from .teams import Outcome, View


class Battles:
    """Copies of one scenario. The methods for a single battle are vectorised and compiled."""

    def __init__(self, scenario: str, count: int) -> None:
        if scenario not in MAP_NAME_TO_SCENARIO:
            known = ", ".join([*MAP_NAME_TO_SCENARIO, "sacrifice"])
            sys.exit(f"--scenario must be one of {known}; found {scenario}.")
        self.count = count
        self.smax = HeuristicEnemySMAX(
            scenario=MAP_NAME_TO_SCENARIO[scenario],
            see_enemy_actions=True,
            walls_cause_death=True,
            attack_mode="closest",
        )
        self._restart, self._play, self._view = (
            jax.jit(jax.vmap(one)) for one in (self._restart_one, self._play_one, self._view_one)
        )
        self.seed(0)
        shapes = jax.eval_shape(jax.vmap(self.smax.reset), self.keys)[1]
        self.battles = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def seed(self, seed: int) -> None:
        self.keys = jax.random.split(jax.random.key(seed), self.count)

    def restart(self, wanted: Tensor) -> None:
        self.keys, self.battles = self._restart(self.keys, self.battles, wanted.numpy())

    def play(self, action: Tensor) -> Outcome:
        self.keys, self.battles, outcome = self._play(self.keys, self.battles, action.numpy())
        return jax.tree.map(_to_torch, outcome)

    def view(self) -> View:
        return jax.tree.map(_to_torch, self._view(self.battles))

    def _restart_one(self, key: Any, battle: Any, is_wanted: Any) -> tuple[Any, Any]:
        key, now = jax.random.split(key)
        fresh = self.smax.reset(now)[1]
        return key, jax.tree.map(lambda new, old: jnp.where(is_wanted, new, old), fresh, battle)

    def _play_one(self, key: Any, battle: Any, action: Any) -> tuple[Any, Any, Outcome]:
        """`step` would start the next battle by itself, and lose the last state of this one."""
        key, now = jax.random.split(key)
        actions = dict(zip(self.smax.agents, action, strict=True))
        _, battle, rewards, dones, _ = self.smax.step_env(now, battle, actions)
        allies, enemies = jnp.split(battle.state.unit_alive, [self.smax.num_allies])
        won, is_decided = allies.any() & ~enemies.any(), ~(allies.any() & enemies.any())
        reward = rewards[self.smax.agents[0]]
        return key, battle, Outcome(reward, won, is_decided, dones["__all__"] & ~is_decided)

    def _view_one(self, battle: Any) -> View:
        observation, legal = (
            jnp.stack([entries[agent] for agent in self.smax.agents])
            for entries in (self.smax.get_obs(battle), self.smax.get_avail_actions(battle))
        )
        alive = battle.state.unit_alive[: self.smax.num_allies]
        return View(observation, legal.astype(bool), alive, self._world_state(battle.state))

    def _world_state(self, units: Any) -> Any:
        """The features of SMAX's own world state, scaled: its positions run up to 32."""
        health = units.unit_health / self.smax.unit_type_health[units.unit_types]
        features = [
            health,
            units.unit_positions / 8 - 2,
            units.unit_weapon_cooldowns.clip(0),
            jax.nn.one_hot(units.unit_types, self.smax.unit_type_bits),
        ]
        return (jnp.column_stack(features) * units.unit_alive[:, None]).ravel()


def _to_torch(x: Any) -> Tensor:
    return torch.from_numpy(np.array(x))
