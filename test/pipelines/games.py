"""A scripted game with deaths, time limits and action masks, which logs what really happened.

An episode's script has a word for each agent, and a letter for each step: at "." the agent acts and
goes on, at "x" it acts and dies, at "t" it acts and runs out of time, and at " " it is absent.
"""

import itertools
from dataclasses import dataclass

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

FEATURES, ACTIONS = 3, 3
STATES = 1000  # an observation's first feature is its state's number over this


@dataclass
class View:
    """What an agent sees."""

    observation: np.ndarray
    legal: np.ndarray


@dataclass(eq=False)
class Step:
    """One step of an episode. The dictionaries are by the agents' indices."""

    before: "Step | None"
    state: np.ndarray
    views: dict  # of those who acted
    actions: dict
    rewards: dict
    dying: set
    out_of_time: set
    next_state: np.ndarray
    next_views: dict  # of those who acted, and of those who will


class Log(dict):
    """The steps of all copies of a game, by the number of the state in which each was taken."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.count(1)


def features(number, agent):
    rest = np.sin(number * np.arange(1, FEATURES) * 1.7 + agent)
    return np.array([number / STATES, *rest], np.float32)


def state_numbers(observation):
    """The inverse of `features`, for tensors; 0 for a blank observation."""
    return (observation[..., 0] * STATES).round().long()


class Play:
    """The rules. It plays the scripts in turn, and a reset that no step follows uses none up."""

    def __init__(self, scripts, log, has_action_masks=True):
        self.scripts, self.log, self.has_action_masks = scripts, log, has_action_masks
        self.played, self.last = 0, None

    def reset(self):
        self.played += self.last is not None
        self.script = self.scripts[self.played % len(self.scripts)]
        self.time, self.last, self.number = 0, None, next(self.log.numbers)
        return self.views(self.present())

    def present(self, letters=".xt"):
        return [i for i, word in enumerate(self.script) if word.ljust(99)[self.time] in letters]

    def state(self):
        return features(self.number, -1)

    def views(self, agents):
        forbidden = {
            i: (self.number + i) % ACTIONS if self.has_action_masks else -1 for i in agents
        }
        return {
            i: View(features(self.number, i), np.arange(ACTIONS) != forbidden[i]) for i in agents
        }

    def step(self, actions):
        number, state, views = self.number, self.state(), self.views(self.present())
        actions = {i: int(actions[i]) for i in views}
        rewards = {i: 1 + (number + 2 * i + actions[i]) % 4 / 2 for i in views}
        ends = set(self.present("x")), set(self.present("t"))
        self.time, self.number = self.time + 1, next(self.log.numbers)
        later = self.state(), self.views(sorted({*views, *self.present()}))
        self.last = self.log[number] = Step(
            self.last, state, views, actions, rewards, *ends, *later
        )
        return self.last


def _observation_space():
    return spaces.Box(-np.inf, np.inf, (FEATURES,), np.float32)


class Solo(gymnasium.Env):
    """The game for one. Its observation holds its action mask."""

    def __init__(self, scripts, log):
        self.play = Play(scripts, log)
        self.action_space = spaces.Discrete(ACTIONS)
        self.observation_space = spaces.Dict(
            observation=_observation_space(), action_mask=spaces.MultiBinary(ACTIONS)
        )

    def reset(self, *, seed=None, options=None):
        return self._shown(self.play.reset()[0]), {}

    def step(self, action):
        step = self.play.step({0: action})
        shown = self._shown(step.next_views[0])
        return shown, step.rewards[0], bool(step.dying), bool(step.out_of_time), {}

    def _shown(self, view):
        return {"observation": view.observation, "action_mask": view.legal.astype(np.int8)}


class Team(pettingzoo.ParallelEnv):
    """The game for several, whose group is "agents". Their infos hold their action masks."""

    def __init__(self, scripts, log, has_action_masks=True):
        self.play, self.metadata = Play(scripts, log, has_action_masks), {"name": "scripted"}
        self.possible_agents = [f"agents_{i}" for i in range(len(scripts[0]))]
        self.state_space = _observation_space()

    def observation_space(self, agent):
        return self.state_space

    def action_space(self, agent):
        return spaces.Discrete(ACTIONS)

    def state(self):
        return self.play.state()

    def reset(self, seed=None, options=None):
        return self._shown(self.play.reset())

    def step(self, actions):
        step = self.play.step({self.possible_agents.index(k): x for k, x in actions.items()})
        observations, infos = self._shown(step.next_views)
        names = {self.possible_agents[i]: i for i in step.next_views}
        rewards = {name: step.rewards.get(i, 0.0) for name, i in names.items()}
        terminated = {name: i in step.dying for name, i in names.items()}
        truncated = {name: i in step.out_of_time for name, i in names.items()}
        return observations, rewards, terminated, truncated, infos

    def _shown(self, views):
        self.agents = [self.possible_agents[i] for i in self.play.present()]
        views = {self.possible_agents[i]: view for i, view in views.items()}
        infos = {
            name: {"action_mask": view.legal.astype(np.int8)} if self.play.has_action_masks else {}
            for name, view in views.items()
        }
        return {name: view.observation for name, view in views.items()}, infos
