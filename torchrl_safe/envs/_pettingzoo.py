"""PettingZoo's games, parallel and turn-based."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torchrl.data import TensorSpec

from ._actions import Actions, Choices, actions_of
from ._batch import Key, flags, float_dtype
from ._games import Games
from ._groups import GroupMap, groups_of
from ._observations import MASK, Observations, Writer, mask_in, subspaces
from ._pettingzoo_steps import Parallel, Step, TurnBased

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv


class PettingZooBatch(Games):
    """Copies of a PettingZoo game, as a TorchRL environment of batch size `[num_envs]`.

    Each group is a tensordict of batch size `[num_envs, agents]`. It holds `"observation"`,
    `"action"` and `"reward"`, the game's `"action_mask"` if it has one, `"mask"` for who is alive,
    `"truncated"` for who was just stopped by a limit, and in a turn-based game `"turn"` for who
    is to move. The end flags at the top are the episode's, which lasts until no agent is left.

    Args:
        make: A function that builds the game, a `ParallelEnv` or an `AECEnv`.
        num_envs: How many copies run side by side.
        group_map: Each group's agents. By default "archer_0" and "archer_1" form "archer".
        team_reward: Adds `("next", "reward")`: the `"sum"` of the agents' rewards, or their
            `"mean"` over those who were alive when the step began.
        seed: Seeds the games and `rand_action`.
        device: Where the tensors go.

    Attributes:
        games: The copies.
        group_map: Each group's agents, in the order of its entries.
    """

    def __init__(
        self,
        make: Callable[[], ParallelEnv | AECEnv],
        num_envs: int = 1,
        *,
        group_map: GroupMap | None = None,
        team_reward: Literal["sum", "mean"] | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(num_envs, device, extra="pettingzoo")
        from pettingzoo import AECEnv, ParallelEnv

        if team_reward not in (None, "sum", "mean"):
            raise ValueError(f'`team_reward` must be "sum", "mean" or None, found {team_reward!r}.')
        self._build(make, (ParallelEnv, AECEnv))
        game, self.team_reward = self.games[0], team_reward
        if not getattr(game, "possible_agents", None):
            raise TypeError(f"{game} must list all the agents it can have in `possible_agents`.")
        self.group_map = groups_of(list(game.possible_agents), group_map)
        self._steps = TurnBased if isinstance(game, AECEnv) else Parallel
        first = self._steps.restart(game, 0)
        self._lay_out(game, first)
        self._alive: list[list] = [[] for _ in self.games]
        self._show(0, first)
        self._set_seed(seed)

    def _lay_out(self, game: ParallelEnv | AECEnv, first: Step) -> None:
        actions: dict[Key, Actions] = {}
        observations: dict[Key, Observations] = {}
        specs: dict[Key, TensorSpec] = {}
        for name, agents in self.group_map.items():
            group, shape = (name,), (len(agents),)
            spaces = {str(agent): game.action_space(agent) for agent in agents}
            actions[group] = choices = actions_of(spaces, shape, float_dtype())
            spaces = {str(agent): game.observation_space(agent) for agent in agents}
            observations[group] = Observations(spaces, (name, "observation"), shape)
            specs |= observations[group].specs
            specs |= {(name, "mask"): flags(*shape), (name, "truncated"): flags(*shape, 1)}
            if self._steps is TurnBased:
                specs[name, "turn"] = flags(*shape)
            if isinstance(choices, Choices) and _has_masks(game, first, agents, choices):
                specs[name, MASK] = choices.mask_spec
        state = _state_of(game)
        specs |= {} if state is None else state.specs
        self._declare(actions, specs, [*actions, *([()] if self.team_reward else [])])
        self._write_state = None if state is None else state.writer(self._arrays, 0)
        self._seats = {
            agent: _Seat(
                self._arrays, group, index, choices, observations[group].writer(self._arrays, index)
            )
            for (group, choices), agents in zip(
                actions.items(), self.group_map.values(), strict=True
            )
            for index, agent in enumerate(agents)
        }

    def _restart(self, wanted: np.ndarray) -> None:
        self._clear(wanted)
        for copy in wanted.nonzero()[0].tolist():
            # Every reset gets a seed, since Shimmy's games take a new one from the system without.
            self._show(copy, self._steps.restart(self.games[copy], self._next_seed(copy)))

    def _play(self, actions: Mapping[Key, np.ndarray], wanted: np.ndarray) -> None:
        copies = wanted.nonzero()[0].tolist()
        if over := [copy for copy in copies if not self._alive[copy]]:
            raise RuntimeError(f"No agent is left in the copies {over}. Reset them before a step.")
        self._clear(wanted)
        for copy in copies:
            acted = self._alive[copy]
            step = self._steps.play(self.games[copy], partial(self._choose, actions, copy))
            self._show(copy, step)
            for agent, reward in step.rewards.items():
                if reward:
                    self._seats[agent].reward[copy] = reward
            if self.team_reward == "sum":
                self._arrays["reward",][copy] = sum(step.rewards.values())
            elif self.team_reward == "mean":
                total = sum(step.rewards.get(agent, 0) for agent in acted)
                self._arrays["reward",][copy] = total / len(acted)

    def _clear(self, wanted: np.ndarray) -> None:
        """Make these copies' rows those of a game with nobody in it."""
        for array in self._arrays.values():
            array[wanted] = 0
        for group, actions in self._actions.items():
            legal = self._arrays.get((*group, "action_mask"))
            if legal is not None and isinstance(actions, Choices):
                legal[wanted] = actions.idle

    def _choose(self, actions: Mapping[Key, np.ndarray], copy: int, agent: Hashable) -> Any:
        seat = self._seats[agent]
        return seat.actions.decode(seat.index, actions[seat.group][copy, seat.index])

    def _show(self, copy: int, step: Step) -> None:
        # A game may go on flagging an agent that has left.
        truncated = [agent for agent in step.truncated if agent in self._alive[copy]]
        self._alive[copy] = step.alive
        for agent in step.alive + truncated:
            if agent not in self._seats:
                raise ValueError(f"{agent} is in the game, but not in its `possible_agents`.")
            self._seats[agent].show(copy, agent, step)
        for agent in truncated:
            self._seats[agent].truncated[copy] = True
        for agent in step.alive or truncated:  # the survivors of a time limit are alive
            self._seats[agent].alive[copy] = True
        if not step.alive:
            self._arrays["done",][copy] = True
            self._arrays["truncated" if truncated else "terminated",][copy] = True
        if self._write_state is not None:
            self._write_state(copy, self.games[copy].state())


class _Seat:
    """One agent's column of its group's arrays."""

    def __init__(
        self,
        arrays: Mapping[Key, np.ndarray],
        group: Key,
        index: int,
        actions: Actions,
        write: Writer,
    ) -> None:
        self.group, self.index, self.actions, self.write = group, index, actions, write
        own = {key[1]: array[:, index] for key, array in arrays.items() if key[:-1] == group}
        self.alive, self.truncated, self.reward = own["mask"], own["truncated"], own["reward"]
        self.turn, self.legal = own.get("turn"), own.get(MASK)
        self.has_given_mask = False

    def show(self, copy: int, agent: Hashable, step: Step) -> None:
        if (observation := step.observations.get(agent)) is None:
            raise ValueError(
                f"The game gave no observation for {agent}, which is alive or was just truncated. "
                "Make it return one: a time limit's last state is needed to bootstrap from."
            )
        self.write(copy, observation)
        if self.turn is not None and agent != step.mover:
            return
        mask = _mask_of(agent, step)
        if self.turn is not None:
            # Shimmy does not say who would have moved after a time limit, but its masks do.
            if not (step.alive or mask is None or np.any(mask)):
                return
            self.turn[copy] = True
        if not isinstance(self.actions, Choices):
            return
        if self.legal is not None and mask is not None:
            self.legal[copy], self.has_given_mask = self.actions.legal(self.index, mask), True
        elif mask is not None or self.has_given_mask:
            raise ValueError(
                f"The game gives an action mask for {agent}, but not always. Make it give one "
                "after a reset, at each of the agent's steps and at a time limit."
            )
        elif self.legal is not None:
            self.legal[copy] = self.actions.exists[self.index]


def _mask_of(agent: Hashable, step: Step) -> Any:
    mask = mask_in(step.observations.get(agent))
    return mask_in(step.infos.get(agent)) if mask is None else mask


def _has_masks(game: ParallelEnv | AECEnv, first: Step, agents: list, choices: Choices) -> bool:
    """Whether an action of these agents can be illegal. It checks the masks that it can see."""
    found = choices.is_padded
    for index, agent in enumerate(agents):
        mask, declared = _mask_of(agent, first), subspaces(game.observation_space(agent)).get(MASK)
        if mask is None and declared is not None:
            mask = np.ones(declared.shape or choices.counts[index])
        if mask is not None:
            found = choices.legal(index, mask) is not None
    # Of those who wait, or have yet to join, only the others can tell.
    acting = first.alive if first.mover is None else [first.mover]
    is_unseen = any(agent not in acting for agent in agents)
    return found or (is_unseen and any(_mask_of(agent, first) is not None for agent in acting))


def _state_of(game: ParallelEnv | AECEnv) -> Observations | None:
    space = getattr(game, "state_space", None)
    # Multiwalker's `state()` raises as soon as a walker has fallen.
    if space is None or str(game.unwrapped).startswith("multiwalker"):
        return None
    try:
        game.state()
    except NotImplementedError:
        return None
    return Observations({"the game's state()": space}, ("state",), ())
