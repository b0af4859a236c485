"""What JaxMARL's interface leaves unsaid: who lives, whose turn it is, and why a game ended."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import jaxmarl
import numpy as np
from jax import Array
from jaxmarl import environments as games
from jaxmarl.environments.multi_agent_env import MultiAgentEnv
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

State = Any  # each game has a pytree of its own
COOPERATIVE = (
    EnemySMAX,
    games.Hanabi,
    games.Overcooked,
    games.OvercookedV2,
    games.SimpleReferenceMPE,
    games.SimpleSpeakerListenerMPE,
    games.SimpleSpreadMPE,
    games.SwitchRiddle,
)


class Rules:
    """Any game, by JaxMARL's conventions. The methods are for one copy, and run under `jax.jit`."""

    def __init__(self, game: MultiAgentEnv) -> None:
        self.game = game
        self.is_cooperative = isinstance(game, COOPERATIVE) or game.num_agents == 1

    def alive(self, state: State, has_left: Array) -> Array:
        """`[agents]`, given those whose own `done` came before the episode's."""
        return ~has_left

    def turn(self, state: State) -> Array | None:
        """`[agents]`, or None if all act at once."""
        return None

    def legal(self, state: State) -> Mapping[str, Array] | None:
        try:
            return self.game.get_avail_actions(state)
        except NotImplementedError:
            return None

    def is_out_of_time(self, state: State) -> Array:
        """Whether an episode that ended in this state was truncated."""
        if hasattr(state, "step") and hasattr(self.game, "max_steps"):
            return state.step >= self.game.max_steps
        return jnp.array(False)

    def extras(self, state: State, observations: Mapping[str, Array]) -> dict[str, Array]:
        """Entries beside the groups."""
        return {"state": observations["world_state"]} if "world_state" in observations else {}


class Hanabi(Rules):
    def turn(self, state: State) -> Array:
        mover = state.seat_order[state.cur_player_idx.argmax()]
        return jnp.arange(self.game.num_agents) == mover

    def legal(self, state: State) -> Mapping[str, Array]:
        return self.game.get_legal_moves(state)

    def is_out_of_time(self, state: State) -> Array:
        return jnp.array(False)


class Battle(Rules):
    """SMAX, with agents on both sides or against an enemy's policy."""

    def alive(self, state: State, has_left: Array) -> Array:
        return self._units(state).unit_alive[: len(self.game.agents)]

    def is_out_of_time(self, state: State) -> Array:
        allies, enemies = self._sides(state)
        return allies & enemies

    def extras(self, state: State, observations: Mapping[str, Array]) -> dict[str, Array]:
        entries = {
            "state": self._scaled(observations["world_state"], self._units(state).unit_alive)
        }
        if isinstance(self.game, EnemySMAX):
            allies, enemies = self._sides(state)
            entries["won"] = (allies & ~enemies).astype(jnp.float32)[None]
        return entries

    def _units(self, state: State) -> State:
        return state.state if isinstance(self.game, EnemySMAX) else state

    def _sides(self, state: State) -> list[Array]:
        """Whether the allies have a unit left, and whether the enemies do."""
        sides = jnp.split(self._units(state).unit_alive, [self.game.num_allies])
        return [side.any() for side in sides]

    def _scaled(self, world: Array, alive: Array) -> Array:
        """Positions run up to the map's size, and a ready weapon's cooldown falls without end."""
        units, teams, types = jnp.split(world, len(world) - len(alive) * np.array([2, 1]))
        health, position, cooldown, kind = jnp.split(units.reshape(len(alive), -1), [1, 3, 4], 1)
        position = position * 4 / jnp.array([self.game.map_width, self.game.map_height]) - 2
        units = jnp.hstack([health, position * alive[:, None], cooldown.clip(0), kind])
        return jnp.concatenate([units.ravel(), teams, types / self.game.unit_type_bits])


def rules_of(game: MultiAgentEnv | str) -> Rules:
    if isinstance(game, str):
        game = _named(game)
    if not isinstance(game, MultiAgentEnv):
        raise TypeError(
            f"`game` must be a name or a JaxMARL MultiAgentEnv, without wrappers, found {game!r}."
        )
    if isinstance(game, (games.SMAX, EnemySMAX)):
        return Battle(game)
    return Hanabi(game) if isinstance(game, games.Hanabi) else Rules(game)


def _named(name: str) -> MultiAgentEnv:
    if name in MAP_NAME_TO_SCENARIO:
        return games.HeuristicEnemySMAX(
            scenario=MAP_NAME_TO_SCENARIO[name],
            see_enemy_actions=True,
            walls_cause_death=True,
            attack_mode="closest",
        )
    if name not in jaxmarl.registered_envs:
        raise ValueError(
            f"`game` must be one of SMAX's maps ({', '.join(MAP_NAME_TO_SCENARIO)}) or of "
            f"JaxMARL's games ({', '.join(jaxmarl.registered_envs)}); found {name!r}."
        )
    return jaxmarl.make(name)
