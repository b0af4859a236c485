"""Copies of a JaxMARL game, with one compiled call for a step and one for a reset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._actions import Actions, Choices, actions_of
from ._batch import Key, float_dtype
from ._groups import by_prefix
from ._jax_rules import Rules, State

Entries = dict[Key, Array]


class Copies:
    """Holds the copies' states, and gives the entries of a tensordict after each call.

    Attributes:
        layout: The shape and dtype of each entry, for one copy.
    """

    def __init__(self, rules: Rules, count: int) -> None:
        self.rules, self.game, self.count = rules, rules.game, count
        groups = by_prefix(self.game.agents)
        self.group_map = groups if len(groups) > 1 else {"agents": list(self.game.agents)}
        self.actions: dict[Key, Actions] = {
            (name,): actions_of(
                {agent: _as_gymnasium(self.game.action_space(agent)) for agent in agents},
                (len(agents),),
                float_dtype(),
            )
            for name, agents in self.group_map.items()
        }
        shapes = jax.eval_shape(self._start, jax.random.key(0))
        self.layout = {key: (x.shape, x.dtype) for key, x in shapes[1].items()}
        self._held = jax.tree.map(lambda x: np.zeros((count, *x.shape), x.dtype), shapes)
        self._has_started = np.zeros(count, bool)
        self._restart, self._play = jax.jit(self._restart_some), jax.jit(jax.vmap(self._play_one))

    def seed(self, seed: int) -> None:
        self._keys = jax.random.split(jax.random.key(seed), self.count)

    def restart(self, wanted: np.ndarray) -> Entries:
        self._has_started |= wanted
        self._keys, self._held = self._restart(self._keys, self._held, wanted)
        return self._held[1]

    def play(self, actions: Mapping[Key, np.ndarray], wanted: np.ndarray) -> Entries:
        if not self._has_started.all():
            raise RuntimeError("Reset the environment before its first step.")
        self._keys, self._held = self._play(self._keys, self._held, actions, wanted)
        return self._held[1]

    def _restart_some(self, keys: Array, held: Any, wanted: Array) -> tuple[Array, Any]:
        """A loop, since few episodes end at a step, and `vmap` would start one in every copy."""
        keys, now = jax.vmap(jax.random.split, out_axes=1)(keys)
        copies = jnp.flatnonzero(wanted, size=self.count)

        def restart(index: Array, held: Any) -> Any:
            copy = copies[index]
            return jax.tree.map(lambda all_, x: all_.at[copy].set(x), held, self._start(now[copy]))

        return keys, jax.lax.fori_loop(0, wanted.sum(), restart, held)

    def _start(self, key: Array) -> tuple[State, Entries]:
        observations, state = self.game.reset(key)
        nobody, no = jnp.zeros(len(self.game.agents), bool), jnp.array(False)
        entries = self._view(state, observations, self.rules.alive(state, nobody))
        return state, entries | self._outcome(jnp.zeros(nobody.shape), no, no)

    def _play_one(
        self, key: Array, held: tuple[State, Entries], actions: Entries, is_wanted: Array
    ) -> tuple[Array, Any]:
        key, now = jax.random.split(key)
        state, before = held
        # `step` would start the next episode by itself, and lose the last state of this one.
        step = self.game.step_env(now, state, self._moves(before, actions))
        observations, state, rewards, dones, _ = step
        done = dones["__all__"]
        was_alive = {
            agent: before[name, "mask"][index]
            for name, agents in self.group_map.items()
            for index, agent in enumerate(agents)
        }
        has_left = jnp.where(done, ~self._stack(was_alive), self._stack(dones))
        entries = self._view(state, observations, self.rules.alive(state, has_left))
        entries |= self._outcome(self._stack(rewards), done, self.rules.is_out_of_time(state))
        return key, jax.tree.map(
            lambda new, old: jnp.where(is_wanted, jnp.asarray(new, old.dtype), old),
            (state, entries),
            held,
        )

    def _moves(self, entries: Entries, actions: Entries) -> dict[str, Array]:
        """Each agent's action. One who does not act does nothing, whatever the policy wrote."""
        moves: dict[str, Array] = {}
        for name, agents in self.group_map.items():
            action, legal = actions[name,], entries.get((name, "action_mask"))
            idle = legal.argmax(-1) if legal is not None and action.ndim == 1 else 0
            acts = entries.get((name, "turn"), entries[name, "mask"])
            moves |= dict(zip(agents, _where(acts, action, idle), strict=True))
        return moves

    def _view(self, state: State, observations: Mapping[str, Array], alive: Array) -> Entries:
        entries: Entries = {(k,): x for k, x in self.rules.extras(state, observations).items()}
        turn, legal = self.rules.turn(state), self.rules.legal(state)
        for name, agents in self.group_map.items():
            entries[name, "mask"] = acts = alive[self._seats(agents)]
            seen = _padded([jnp.asarray(observations[agent], float) for agent in agents])
            entries[name, "observation"] = _where(acts, seen, 0)
            if turn is not None:
                entries[name, "turn"] = acts = acts & turn[self._seats(agents)]
            choices = self.actions[name,]
            if isinstance(choices, Choices) and (legal is not None or choices.is_padded):
                entries[name, "action_mask"] = _action_mask(choices, legal, acts)
        return entries

    def _outcome(self, rewards: Array, done: Array, is_out_of_time: Array) -> Entries:
        rewards = rewards.astype(float)
        entries: Entries = {
            (name, "reward"): rewards[self._seats(agents), None]
            for name, agents in self.group_map.items()
        }
        if self.rules.is_cooperative:
            # Copies of one reward give that reward, to the last bit.
            entries["reward",] = rewards[:1] + (rewards - rewards[0]).mean()
        ends = {"done": True, "terminated": ~is_out_of_time, "truncated": is_out_of_time}
        return entries | {(name,): jnp.reshape(done & flag, 1) for name, flag in ends.items()}

    def _seats(self, agents: list[str]) -> np.ndarray:
        return np.array([list(self.game.agents).index(agent) for agent in agents])

    def _stack(self, values: Mapping[str, Array]) -> Array:
        return jnp.stack([jnp.reshape(values[agent], ()) for agent in self.game.agents])


def _action_mask(choices: Choices, legal: Mapping[str, Array] | None, acts: Array) -> Array:
    """An agent that does not act keeps the game's own action for that, if it has just one."""
    mask = jnp.asarray(choices.exists)
    for index, agent in enumerate(choices.names if legal is not None else ()):
        own = jnp.ravel(legal[agent]) != 0  # type: ignore[index]
        choices.legal(index, np.ones(own.shape))  # checks the size
        mask = mask.at[index, choices.exists[index].nonzero()[0]].set(own)
    return _where(acts | (mask.sum(-1) == len(choices.heads)), mask, choices.idle)


def _where(agents: Array, x: Array, other: Any) -> Array:
    return jnp.where(agents.reshape(-1, *[1] * (x.ndim - 1)), x, other)


def _padded(arrays: list[Array]) -> Array:
    widest = np.max([x.shape for x in arrays], 0)
    return jnp.stack([jnp.pad(x, [(0, gap) for gap in widest - x.shape]) for x in arrays])


def _as_gymnasium(space: Any) -> Any:
    """JaxMARL's games take their spaces from JaxMARL or from gymnax, which share no base class."""
    if hasattr(space, "n"):
        return gymnasium.spaces.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return gymnasium.spaces.MultiDiscrete(np.asarray(space.num_categories))
    if hasattr(space, "low"):
        low, high = (np.full(space.shape, end, np.float32) for end in (space.low, space.high))
        return gymnasium.spaces.Box(low, high)
    return space
