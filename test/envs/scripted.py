"""Games that follow a plan, so that a test knows every entry beforehand.

A plan has a string for each agent, with a letter for each state of an episode: "a" is alive, "."
is absent, "x" has just died, and "t" has just been truncated.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

ACTIONS = 4
PLANS = {
    "deaths": ("aaaaax", "aax...", "aaaax."),
    "a death at the time limit": ("aaat", "aaax", "ax.."),
    "joins late and comes back": ("aaaaaat", "..aaaax", "ax.aaat"),
    "truncated alone": ("aaaax", "aat..", "at.ax"),
}


def legal(time, seat):
    """Action 0 is never legal, so that a mask which was made up shows."""
    return np.array([0 < action != 1 + (time + seat) % 3 for action in range(ACTIONS)], np.int8)


def seen(time, seat):
    return np.array([time + 1, seat + 1], np.float32)


def pay(time, seat):
    return float(10 * time + seat + 1)


class Planned:
    def __init__(self, plan=PLANS["deaths"], where="observation"):
        self.plan, self.where, self.metadata = plan, where, {}
        self.possible_agents = [f"unit_{seat}" for seat in range(len(plan))]
        self.state_space = spaces.Box(0, 99, (1,))

    def observation_space(self, agent):
        box = spaces.Box(0, 99, (2,))
        if self.where != "observation":
            return box
        return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(ACTIONS))

    def action_space(self, agent):
        return spaces.Discrete(ACTIONS)

    def state(self):
        return np.array([self.time], np.float32)

    def seat(self, agent):
        return self.possible_agents.index(agent)

    def those(self, letters):
        return [x for x in self.possible_agents if self.plan[self.seat(x)][self.time] in letters]

    def observe(self, agent):
        own = seen(self.time, self.seat(agent))
        return {"observation": own, **self.mask(agent)} if self.where == "observation" else own

    def mask(self, agent):
        return {"action_mask": legal(self.time, self.seat(agent))}

    def check(self, agent, action):
        assert not self.where or legal(self.time, self.seat(agent))[action], "an illegal action"

    def outcome(self, acted):
        listed = self.those("axt")
        rewards = {x: pay(self.time, self.seat(x)) * (x in acted) for x in listed}
        ends = ({x: x in self.those(letter) for x in listed} for letter in "xt")
        return rewards, *ends, {x: self.mask(x) if self.where == "info" else {} for x in listed}


class AllAtOnce(Planned, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.time = 0
        self.agents = self.those("a")
        return {x: self.observe(x) for x in self.agents}, self.outcome([])[-1]

    def step(self, actions):
        assert list(actions) == self.agents
        for agent, action in actions.items():
            self.check(agent, action)
        self.time += 1
        self.agents = self.those("a")
        return {x: self.observe(x) for x in self.those("axt")}, *self.outcome(actions)


def mover(plan, time):
    """The seats take turns, and one that is not there is passed over."""
    there = "a" if any(row[time] == "a" for row in plan) else "t"
    order = [(time + shift) % len(plan) for shift in range(len(plan))]
    return next((seat for seat in order if plan[seat][time] == there), None)


class InTurns(Planned, AECEnv):
    """As in PettingZoo's board games, only the selected agent is shown its legal moves."""

    def mask(self, agent):
        is_shown = self.where == "info" or agent == self.agent_selection
        return {"action_mask": legal(self.time, self.seat(agent)) * is_shown}

    def reset(self, seed=None, options=None):
        self.time = 0
        self.advance([])

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.check(agent, action)
        acted = self.those("a")
        self.time += 1
        self.advance(acted)

    def advance(self, acted):
        self.agents = self.those("axt")
        self.rewards, self.terminations, self.truncations, self.infos = self.outcome(acted)
        self._cumulative_rewards = dict(self.rewards)
        self.agent_selection = self.possible_agents[mover(self.plan, self.time) or 0]
        self._deads_step_first()


class Corridor(gymnasium.Env):
    """Three steps for one agent."""

    def __init__(self, where="info", end="truncated"):
        self.where, self.end, self.action_space = where, end, spaces.Discrete(ACTIONS)
        self.observation_space = Planned(where=where).observation_space(None)
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        assert self.where != "method" or self.time < 3 or self.end == "truncated"
        return legal(self.time, 0)

    def view(self):
        own = seen(self.time, 0)
        if self.where == "observation":
            return {"observation": own, "action_mask": self.mask()}, {}
        return own, {"action_mask": self.mask()} if self.where == "info" else {}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.view()

    def step(self, action):
        assert not self.where or legal(self.time, 0)[action], "an illegal action"
        self.time += 1
        observation, info = self.view()
        ends = (self.time == 3 and self.end == end for end in ("terminated", "truncated"))
        return observation, pay(self.time, 0), *ends, info
