"""Turns and teams, in the rollouts of TorchRL's PettingZoo wrapper and of our own environments."""

import functools
import re

import pytest
import torch
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
from pettingzoo.classic.tictactoe import tictactoe
from tensordict import TensorDict

import torchrl_safe as safe
from builders.collected import ALIVE, collect, dqn, padded, sample, slices, wrapped
from pipelines.games import Log, Team
from pipelines.sources import COMINGS_AND_GOINGS
from shared.teams import Sacrifice
from support import NAN
from torchrl_safe.envs import PettingZooBatch
from torchrl_safe.testing import check_masks

AGENTS = ("agents",)


def said(batch, loss=None):
    return [f"{x.key[-1]}: {x}" for x in check_masks(batch, loss).findings]


class Reporting(tictactoe.raw_env):
    """The mover is told what `report` picks from its masks so far."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def reset(self, seed=None, options=None):
        super().reset(seed, options)
        self.masks = {agent: {} for agent in self.agents}

    def observe(self, agent):
        seen = super().observe(agent)
        if agent == self.agent_selection:
            self.masks[agent][seen["observation"].sum()] = seen["action_mask"]
            seen["action_mask"] = self.report([*self.masks[agent].values()])
        return seen


def empty_squares(groups, state):
    """It reads the board, so the game goes on under a wrong mask."""
    for group in groups:
        board = state[group, "observation"]
        board = board if isinstance(board, torch.Tensor) else board["observation"]
        is_empty = ~board.bool().any(-1).flatten(-2)
        state[group, "action"] = (torch.rand(is_empty.shape) + is_empty).argmax(-1)
    return state


REPORTS = {"sound": lambda x: x[-1], "late": lambda x: x[-2:][0], "at reset": lambda x: x[0]}


@functools.cache
def board_game(wrapper, report="sound"):
    make = functools.partial(Reporting, REPORTS[report])
    env = PettingZooBatch(make, 8) if wrapper == "ours" else wrapped(make())
    groups = list(env.group_map)
    return collect(env, functools.partial(empty_squares, groups), 300, 0), groups


@pytest.mark.parametrize("wrapper", ["TorchRL's", "ours"])
class TestRawTurns:
    def test_sound(self, wrapper):
        batch, _ = board_game(wrapper)
        assert not said(batch) + said(padded(batch)) + said(sample(batch, 256))

    @pytest.mark.parametrize(("report", "cause"), [("late", "late"), ("at reset", "reset|once")])
    def test_a_stale_mask(self, wrapper, report, cause):
        found = said(board_game(wrapper, report)[0])
        assert found and all(x.startswith("action_mask") and re.search(cause, x) for x in found)

    def test_a_copied_mask(self, wrapper):
        batch, groups = board_game(wrapper)
        batch = batch.clone()
        for group in groups:
            batch["next", group, "action_mask"] = batch[group, "action_mask"]
        assert ["copied" in x for x in said(batch)] == [True] * len(groups)

    def test_the_mask_from_after_the_move_is_not_called_inverted(self, wrapper):
        batch, groups = board_game(wrapper)
        batch = batch.clone()
        for group in groups:
            batch[group, "action_mask"].scatter_(-1, batch[group, "action"][..., None], False)
        found = said(batch)
        assert found and all("Certain" in x and "Probably it is a step off" in x for x in found)


def knights():
    options = {"max_cycles": 14, "max_zombies": 1, "max_arrows": 1, "line_death": True}
    return knights_archers_zombies.parallel_env(**options)


def reckless(groups, state):
    """The first of each group backs off the field."""
    for group in groups:
        state[group, "action"] = torch.randint(2, 6, state[group].shape).index_fill(
            -1, torch.tensor(0), 1
        )
    return state


@functools.cache
def battle(wrapper="ours"):
    everyone = {"agents": knights().possible_agents}
    env = (
        PettingZooBatch(knights, group_map=everyone)
        if wrapper == "ours"
        else wrapped(knights(), done_on_any=False)
    )
    return collect(env, functools.partial(reckless, list(env.group_map)), 98, 0)


def team_loss():
    loss = dqn(safe, AGENTS, None)
    loss.set_keys(done="done", terminated="terminated")
    return loss


def test_one_groups_flags_do_not_hold_for_another():
    batch = battle("TorchRL's").clone()
    batch["next", "archer", "observation"][batch["next", "archer", "terminated"][..., 0]] = NAN
    for group in ("archer", "knight"):
        assert not said(batch, dqn(safe, (group,), None))


def test_a_death_just_before_the_end_or_at_a_truncation():
    batch = battle().clone()
    last = batch["next", "done"][..., 0]
    for agent, steps in ((1, last), (2, last | last.roll(-1, -1))):
        batch["next", ALIVE][..., agent] &= ~steps
        batch["next", "agents", "truncated"][:, :, agent][steps] = False
        batch["next", "agents", "observation"][:, :, agent][steps] = NAN
    batch[ALIVE][..., 2] &= ~last
    assert batch["next", "truncated"].any() and not said(batch, team_loss()) + said(batch)
    batch["next", "agents", "observation"][:, :, 3][last] = NAN  # a survivor's is bootstrapped from
    assert ["NaN" in x for x in said(batch, team_loss())] == [True]


def test_agents_that_are_never_revived():
    batch = battle().clone()
    batch[ALIVE] = batch[ALIVE].cumprod(1).bool()
    batch["next", ALIVE] &= batch[ALIVE]
    for layout in (batch, padded(batch)):
        assert ["never come back" in x for x in said(layout, team_loss())] == [True]


def test_a_team_that_is_masked_at_its_first_death():
    batch = battle().clone()
    for state in (batch, batch["next"]):
        state[ALIVE] = state[ALIVE].all(-1, True).repeat(1, 1, 4)
    for layout in (batch, batch.flatten()[torch.randperm(98)]):
        assert ["first death" in x for x in said(layout, team_loss())] == [True]


def test_the_blank_dead_need_a_mask():
    batch = battle().clone().exclude(ALIVE, ("next", *ALIVE))
    batch["agents", "action"].zero_()
    for state in (batch, batch["next"]):
        is_there = state["agents", "observation"].flatten(-2).any(-1, True)
        state["agents", "action_mask"] = is_there | (torch.arange(6) == 0)
    assert ["SMACv2" in x for x in said(batch)] == [True]


def test_a_sacrifice_in_which_a_living_agent_sees_zeros():
    batch = PettingZooBatch(Sacrifice, 8, team_reward="mean", seed=0).rollout(
        16, break_when_any_done=False
    )
    assert not batch[ALIVE].all()
    assert not said(batch) + said(batch.exclude("next")) + said(sample(batch, 64))
    assert not said(safe.MultiStep(0.9, 3)(batch))


@pytest.mark.parametrize("team_reward", [None, "sum"])
def test_agents_that_join_come_back_and_are_truncated_alone(team_reward):
    make = functools.partial(Team, COMINGS_AND_GOINGS, Log())
    env = PettingZooBatch(make, team_reward=team_reward, seed=0)
    batch, loss = collect(env, env.rand_action, 200, 0), dqn(safe, AGENTS)
    loss.set_keys(done="done", terminated="terminated")
    loss.set_keys(reward="reward" if team_reward else ("agents", "reward"))
    for layout in (batch, padded(batch), slices(batch, 128), sample(batch, 128)):
        assert not said(layout) + said(layout, loss)


@pytest.mark.parametrize(
    ("width", "cause"), [(4, "fits the previous observation"), (1, "but not at the first")]
)
@pytest.mark.parametrize("precision", ["float32", "float64", "autocast"])
def test_a_late_mask_where_no_observation_recurs(width, cause, precision, request):
    if precision == "float64":
        request.getfixturevalue("float64")
    torch.manual_seed(0)
    signs = torch.randn(20, 11, 4)
    seen = signs if width > 1 else torch.arange(220).view(20, 11, 1)
    legal = signs > 0
    late = legal[:, [0, *range(10)]] if width == 1 else legal.roll(1, 1)
    for masks, expected in ((legal, []), (late, [True])):
        states = TensorDict(observation=seen, action_mask=masks, batch_size=[20, 11])
        batch = states[:, :-1].set("next", states[:, 1:])
        with torch.autocast("cpu", enabled=precision == "autocast"):
            assert [cause in x for x in said(batch)] == expected
