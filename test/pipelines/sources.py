"""Where a batch comes from. To add a source, add its environment and a row of `SOURCES`."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from tensordict import unravel_key
from tensordict.nn import TensorDictSequential
from torchrl import collectors
from torchrl.envs import (
    Compose,
    ExplorationType,
    GymWrapper,
    InitTracker,
    PettingZooWrapper,
    SerialEnv,
    TransformedEnv,
    set_exploration_type,
)

from pipelines.games import Log, Solo, Team
from pipelines.networks import Networks
from support import VERSION
from torchrl_safe.envs import GymBatch, PettingZooBatch

STEPS = 23  # of each copy of a game, which leaves its last episode unfinished
SOLO = [["...x"], ["....t"], ["x"], [".t"], [".....x"]]
TEAM = [
    [".x", "....t", "...x"],  # two deaths, and then the time limit
    ["...t", "...t", "...t"],
    ["...x", "x", "..x"],  # the team dies out
    ["..t", "..x", "..t"],  # a death at the time limit
    ["....x", "....x", "....x"],
]
COMINGS_AND_GOINGS = [
    ["....t", "  ..x", ".x .t"],  # one joins late, and one comes back
    [".t", "...x", "x t"],  # two are truncated alone
    [".x", "  .t", ".x"],  # the last two hand over to one who joins
    ["..t", "..x", "..t"],
    ["t  .x", "....x", " .x"],
]
# TorchRL 0.11's wrapper raises a KeyError after a death in a game with action masks.
MASKS_OUTLIVE_A_DEATH = VERSION >= 15


@dataclass(frozen=True)
class Game:
    """An environment, and what its wrapper makes of the game."""

    make: Callable  # from the log and a number of copies, or None for no batch dimension
    group: tuple = ()
    has_action_masks: bool = True
    # What a wrapper does to the data, so that no loss can know better. The expected values follow.
    allows_all_at_time_limit: bool = False
    terminates_team_at_first_death: bool = False

    def key(self, name):
        return unravel_key((*self.group, name))


@dataclass(frozen=True)
class Source:
    """A game, and the entries that a reader is told to use."""

    game: Game
    has_team_flags: bool = True
    has_team_reward: bool = False

    @property
    def keys(self):
        flag = str if self.has_team_flags else self.game.key
        reward = "reward" if self.has_team_reward else self.game.key("reward")
        return {"reward": reward, "done": flag("done"), "terminated": flag("terminated")}


def _copies(make, scripts, copies):
    """Each copy starts at another script."""
    if copies is None:
        return make(scripts)
    return SerialEnv(copies, [lambda i=i: make(scripts[i:] + scripts[:i]) for i in range(copies)])


def _gymnasium(log, copies):
    def make(scripts):
        return GymWrapper(Solo(scripts, log), categorical_action_encoding=True)

    return _copies(make, SOLO, copies)


def _pettingzoo(done_on_any):
    has_action_masks = done_on_any or MASKS_OUTLIVE_A_DEATH

    def wrapped(log, copies):
        def make(scripts):
            game = Team(scripts, log, has_action_masks)
            return PettingZooWrapper(game, True, use_mask=True, done_on_any=done_on_any)

        return _copies(make, TEAM, copies)

    return Game(
        wrapped,
        ("agents",),
        has_action_masks,
        allows_all_at_time_limit=True,
        terminates_team_at_first_death=done_on_any,
    )


def _in_turn(game, scripts, log):
    """A function that builds each copy with another first script."""
    starts = itertools.count()
    return lambda: game(scripts[(i := next(starts)) :] + scripts[:i], log)


def _gym_batch(log, copies):
    return GymBatch(_in_turn(Solo, SOLO, log), copies or 1)


def _pettingzoo_batch(log, copies):
    return PettingZooBatch(_in_turn(Team, COMINGS_AND_GOINGS, log), copies or 1, team_reward="sum")


OUR_TEAM = Game(_pettingzoo_batch, ("agents",))
TEAM_GAMES = {"done_on_any": _pettingzoo(True), "done_on_all": _pettingzoo(False)}
SOURCES = {"gymnasium": Source(Game(_gymnasium))} | {
    f"{name}-{flags}_flags-{reward}_reward": Source(game, flags == "team", reward == "team")
    for name, game in TEAM_GAMES.items()
    for flags in ("own", "team")
    for reward in ("own", "team")
}
SOURCES |= {
    "gym_batch": Source(Game(_gym_batch)),
    "pettingzoo_batch-own_reward": Source(OUR_TEAM),
    "pettingzoo_batch-team_reward": Source(OUR_TEAM, has_team_reward=True),
}


@functools.cache
def played(game, is_recurrent, copies=None, collector=None):
    """A batch and its log: from `rollout`, or from a collector with a tuple of options."""
    torch.manual_seed(0)
    log, networks = Log(), Networks(game, is_recurrent)
    env, policy = game.make(log, copies), networks.actor()
    if is_recurrent:
        primers = [networks.memory(role).make_tensordict_primer() for role in ("actor", "critic")]
        env = TransformedEnv(env, Compose(InitTracker(), *primers))
        policy = TensorDictSequential(networks.memory("critic"), policy)
    if collector is None:
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            data = env.rollout(STEPS, policy, break_when_any_done=False)
    else:
        frames = dict.fromkeys(["frames_per_batch", "total_frames"], STEPS * (copies or 1))
        (data,) = collectors.Collector(env, policy, **frames, **dict(collector))
    return data[0] if copies is None and env.batch_size else data, log


def with_team_reward(data, game):
    """TorchRL's wrapper writes none, so users add the agents' up."""
    if ("next", "reward") in data:
        return data
    return data.set(("next", "reward"), data["next", game.key("reward")].sum(-2))
