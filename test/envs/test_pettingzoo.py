"""`PettingZooBatch` against the plans of scripted games."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.collectors import Collector
from torchrl.envs import Compose, InitTracker, RewardSum, StepCounter, check_env_specs
from torchrl.envs.utils import MarlGroupMapType

from envs.scripted import PLANS, AllAtOnce, InTurns, legal, mover, pay, seen
from torchrl_safe.envs import PettingZooBatch

IDLE = [1, 0, 0, 0]


def expected_state(plan, time, in_turns):
    is_over = all(row[time] != "a" for row in plan)
    for seat, row in enumerate(plan):
        is_shown = row[time] in "at"
        acts = is_shown and (not in_turns or seat == mover(plan, time))
        yield {
            "observation": (seen(time, seat) * is_shown).tolist(),
            "action_mask": legal(time, seat).tolist() if acts else IDLE,
            "mask": row[time] == ("t" if is_over else "a"),
            "truncated": [row[time] == "t"],
        } | ({"turn": acts} if in_turns else {})


def as_lists(agents, *without):
    return [{key: x.tolist() for key, x in one.exclude(*without).items()} for one in agents]


@pytest.mark.parametrize("where", ["observation", "info"])
@pytest.mark.parametrize("game", [AllAtOnce, InTurns])
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_every_entry_is_that_of_the_plan(plan, game, where):
    env, length = PettingZooBatch(lambda: game(plan, where), 2), len(plan[0]) - 1
    for index, step in enumerate(env.rollout(2 * length, break_when_any_done=False)[1]):
        time, later = index % length, step["next"]
        for side, now in ((step, time), (later, time + 1)):
            found = as_lists(side["unit"], "action", "reward")
            assert found == list(expected_state(plan, now, game is InTurns))
            assert side["state"] == now
        rewards = [pay(time + 1, seat) * (row[time] == "a") for seat, row in enumerate(plan)]
        assert later["unit", "reward"][:, 0].tolist() == rewards
        is_last, is_cut = time + 1 == length, any(row[-1] == "t" for row in plan)
        ends = [later[flag].item() for flag in ("done", "truncated", "terminated")]
        assert ends == [is_last, is_last and is_cut, is_last and not is_cut]


@pytest.mark.parametrize("game", [AllAtOnce, InTurns])
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_a_collectors_trajectory_is_an_episode_and_its_warm_up_is_legal(plan, game):
    env, length = PettingZooBatch(lambda: game(plan), 2), len(plan[0]) - 1
    check_env_specs(env)
    env = env.append_transform(Compose(InitTracker(), StepCounter(), RewardSum()))
    frames = 2 * 3 * length
    (batch,) = Collector(
        env, None, frames_per_batch=frames, total_frames=frames, init_random_frames=frames
    )
    assert batch["collector", "traj_ids"].unique(return_counts=True)[1].tolist() == [length] * 6
    assert batch["is_init"][..., 0].equal(batch["step_count"][..., 0] == 0)
    returns = batch["next", "unit", "reward"][0, :length].sum(0)
    assert batch["next", "unit", "episode_reward"][1, -1].equal(returns)


def test_a_reset_of_one_copy_leaves_the_other_alone():
    env = PettingZooBatch(AllAtOnce, 2)
    state = env.step_mdp(env.rollout(2)[:, -1]).set("_reset", torch.tensor([[True], [False]]))
    state = env.reset(state)
    assert state["unit", "mask"].tolist() == [[1, 1, 1], [1, 0, 1]]
    assert env.rand_step(state)["next", "state"].tolist() == [[1], [3]]


@pytest.mark.parametrize("game", [AllAtOnce, InTurns])
def test_the_action_of_one_who_does_not_act_is_never_read(game):
    env = PettingZooBatch(game, seed=0)

    def poisoned(state):
        units = env.rand_action(state)["unit"]
        units["action"] = units["action"].where(units.get("turn", units["mask"]), 10**9)
        return state

    assert env.rollout(9, poisoned, trust_policy=True).shape == (1, 5)


@pytest.mark.parametrize(
    ("how", "expected"), [("sum", [36, 66, 64, 84, 51]), ("mean", [12, 22, 32, 42, 51])]
)
def test_the_teams_reward_does_not_shrink_at_a_death(how, expected):
    steps = PettingZooBatch(AllAtOnce, team_reward=how).rollout(9)
    assert steps["next", "reward"].flatten().tolist() == expected


def test_a_game_without_masks_has_none():
    steps = PettingZooBatch(lambda: AllAtOnce(where=None)).rollout(9)
    assert "action_mask" not in steps["unit"] and "reward" not in steps["next"]


def test_a_group_that_joins_late_has_its_mask_from_the_infos():
    plan, groups = PLANS["joins late and comes back"], MarlGroupMapType.ONE_GROUP_PER_AGENT
    steps = PettingZooBatch(lambda: AllAtOnce(plan, "info"), group_map=groups).rollout(9)[0]
    assert steps["unit_1", "action_mask"][:3, 0].tolist() == [IDLE, IDLE, legal(2, 1).tolist()]


def changed(game=AllAtOnce, where="observation", plan=PLANS["deaths"], **methods):
    return lambda: type("Changed", (game,), methods)(plan, where)


def test_groups_follow_the_names_or_the_map():
    def named(self, *args):
        AllAtOnce.__init__(self, *args)
        self.possible_agents = ["red_fox_0", "judge", "red_fox_1"]

    make = changed(__init__=named)
    groups = {"red_fox": ["red_fox_0", "red_fox_1"], "judge": ["judge"]}
    assert PettingZooBatch(make).group_map == groups
    state = PettingZooBatch(make, group_map={"all": ["judge", "red_fox_1", "red_fox_0"]}).reset()
    assert state["all", "observation"][0, :, 1].tolist() == [2, 3, 1]


def test_unequal_spaces_are_padded_and_the_padding_is_illegal():
    make = changed(
        where=None,
        action_space=lambda self, agent: spaces.Discrete(2 + self.seat(agent)),
        observation_space=lambda self, agent: spaces.Box(0, 1, (3 - self.seat(agent),)),
        observe=lambda self, agent: np.ones(3 - self.seat(agent)),
    )
    env = PettingZooBatch(make)
    check_env_specs(env)
    state = env.reset()
    assert state["unit", "action_mask"][0].tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
    assert state["unit", "observation"][0].tolist() == [[1, 1, 1], [1, 1, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match=r"chose 2 for unit_0, whose actions are Discrete\(2\)"):
        env.step(state.set(("unit", "action"), torch.full((1, 3), 2)))


def for_the_second(space, other):
    return lambda self, agent: space if agent == "unit_1" else other


BOX, FOUR = spaces.Box(0, 99, (2,)), spaces.Discrete(4)
LATE = PLANS["joins late and comes back"]
SHORT_MASK = spaces.Dict(observation=BOX, action_mask=spaces.MultiBinary(3))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (changed(action_space=for_the_second(spaces.Text(2), FOUR)), {}, "actions of unit_1 must"),
        (changed(action_space=for_the_second(BOX, FOUR)), {}, "unit_1.* with `group_map`"),
        (changed(action_space=for_the_second(spaces.Box(0, 1, (3,)), BOX)), {}, "be stacked"),
        (changed(action_space=for_the_second(spaces.Discrete(5), FOUR)), {}, "unit_1 must have 5"),
        (
            changed(plan=LATE, observation_space=for_the_second(SHORT_MASK, SHORT_MASK)),
            {},
            "unit_1 must have 4",
        ),
        (changed(where=None, observation_space=for_the_second(FOUR, BOX)), {}, "be stacked"),
        (changed(where=None, observe=lambda *_: np.ones(1)), {}, r"unit_0 has shape \(1,\)"),
        (AllAtOnce, {"group_map": {"a": ["unit_0"]}}, "`group_map` must list each of"),
        (AllAtOnce, {"group_map": {"state": AllAtOnce().possible_agents}}, "names an entry"),
        (AllAtOnce, {"team_reward": "max"}, "`team_reward` must be"),
    ],
)
def test_what_cannot_be_batched_is_refused_at_once(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PettingZooBatch(make, **options)


@pytest.mark.parametrize(("part", "message"), [(0, "no observation for unit_0"), (4, "not always")])
def test_a_time_limit_without_its_last_state_is_refused(part, message):
    def step(self, actions):
        found = list(AllAtOnce.step(self, actions))
        found[part] = found[part] if self.agents else {}
        return found

    env = PettingZooBatch(changed(where="info", plan=("aat", "aat"), step=step))
    with pytest.raises(ValueError, match=message):
        env.rollout(3)


def test_a_game_that_goes_on_listing_and_flagging_those_who_left():
    def step(self, actions):
        found = AllAtOnce.step(self, actions)
        found[3]["unit_1"] = True
        self.agents = self.agents or list(found[2])
        return found

    steps = PettingZooBatch(changed(plan=("aaax", "at.."), step=step)).rollout(9)[0]["next"]
    assert steps["unit", "truncated"][:, 1, 0].tolist() == [True, False, False]
    assert steps["terminated"][:, 0].tolist() == [False, False, True]


def test_a_step_after_the_end_is_refused():
    env = PettingZooBatch(AllAtOnce)
    with pytest.raises(RuntimeError, match="Reset them before a step"):
        env.rand_step(env.step_mdp(env.rollout(9)[:, -1]))
