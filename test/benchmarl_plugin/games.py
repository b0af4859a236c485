"""A PettingZoo game whose returns are known."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Lifetimes(ParallelEnv):
    """Each agent gets 1 in each step that it starts alive, and dies after its number of steps."""

    metadata: ClassVar = {"name": "lifetimes"}
    render_mode = None

    def __init__(self, lives=(2, 4), limit=99, sees_index=False, prefixes="aa", steers=False):
        self.lives = {f"{prefixes[index]}_{index}": life for index, life in enumerate(lives)}
        self.possible_agents, self.limit, self.sees_index = list(self.lives), limit, sees_index
        self.actions = Box(-1, 1, (1,)) if steers else Discrete(2)
        self.seen = Discrete(9) if sees_index else Box(0, 9, (2, 2))

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.lives), 0
        return self.each(self.view()), self.each({})

    def step(self, actions):
        self.time += 1
        dead = {agent: self.time == self.lives[agent] for agent in self.agents}
        cut = {agent: self.time == self.limit and not dead[agent] for agent in self.agents}
        outcome = self.each(self.view()), self.each(1.0), dead, cut, self.each({})
        self.agents = [agent for agent in self.agents if not (dead[agent] or cut[agent])]
        return outcome

    def view(self):
        return self.time if self.sees_index else np.full((2, 2), self.time, np.float32)

    def each(self, value):
        return dict.fromkeys(self.agents, value)
