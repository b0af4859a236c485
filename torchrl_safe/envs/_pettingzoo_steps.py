"""PettingZoo's two interfaces, each brought to one kind of step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

Choose = Callable[[Hashable], Any]


class Step(NamedTuple):
    """One copy of a game, after a reset or a step."""

    alive: list  # who plays on
    truncated: list  # who was stopped by a limit, and did not die
    observations: Mapping  # of both of those
    infos: Mapping
    rewards: Mapping
    mover: Hashable = None  # who is to move, in a turn-based game


class Parallel:
    """All agents act at once."""

    @staticmethod
    def restart(game: ParallelEnv, seed: int) -> Step:
        observations, infos = game.reset(seed=seed)
        return Step(list(game.agents), [], observations, infos, {})

    @staticmethod
    def play(game: ParallelEnv, choose: Choose) -> Step:
        step = game.step({agent: choose(agent) for agent in game.agents})
        observations, rewards, terminations, truncations, infos = step
        return Step(*_sort(game.agents, terminations, truncations), observations, infos, rewards)


class TurnBased:
    """A step is one agent's move. The empty steps that remove the dead are no steps of ours."""

    @staticmethod
    def restart(game: AECEnv, seed: int) -> Step:
        game.reset(seed=seed)
        return TurnBased._settle(game, {})

    @staticmethod
    def play(game: AECEnv, choose: Choose) -> Step:
        game.step(choose(game.agent_selection))
        return TurnBased._settle(game, dict(game.rewards))

    @staticmethod
    def _settle(game: AECEnv, rewards: Mapping) -> Step:
        alive, truncated = _sort(game.agents, game.terminations, game.truncations)
        observations, infos = {}, dict(game.infos)
        # A game may show legal moves only to the selected agent, and forgets one that it removed.
        # Once the last has left, the selection is back with whoever would have moved next.
        for _ in range(len(game.agents) - len(alive)):
            if (agent := game.agent_selection) in alive:
                break
            if agent in truncated:
                observations[agent] = game.observe(agent)
            game.step(None)
        for agent in alive + truncated:
            if agent not in observations:
                observations[agent] = game.observe(agent)
        return Step(alive, truncated, observations, infos, rewards, game.agent_selection)


def _sort(agents: list, terminations: Mapping, truncations: Mapping) -> tuple[list, list]:
    alive = [agent for agent in agents if not (terminations.get(agent) or truncations.get(agent))]
    truncated = [
        agent for agent, flag in truncations.items() if flag and not terminations.get(agent)
    ]
    return alive, truncated
