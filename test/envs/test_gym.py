"""`GymBatch` against scripted games and Gymnasium's own."""

import importlib
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import check_env_specs

from envs.scripted import Corridor, legal, pay, seen
from torchrl_safe.envs import GymBatch, JaxMARLBatch, PettingZooBatch


class Anything(gymnasium.Env):
    def __init__(self, observations=None, actions=None, mask=None):
        self.observation_space = spaces.Discrete(2) if observations is None else observations
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.info, self.actions = {} if mask is None else {"action_mask": mask}, []

    def reset(self, seed=None, options=None):
        self.last = self.observation_space.sample()
        return self.last, self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        return self.reset()[0], 0.0, False, False, self.info


@pytest.mark.parametrize("end", ["terminated", "truncated"])
@pytest.mark.parametrize("where", ["info", "observation", "method"])
def test_each_state_has_its_own_mask_and_the_last_is_kept(where, end):
    steps = GymBatch(lambda: Corridor(where, end), 2).rollout(6, break_when_any_done=False)[1]
    for side, times in ((steps, [0, 1, 2] * 2), (steps["next"], [1, 2, 3] * 2)):
        assert side["observation"].tolist() == [seen(time, 0).tolist() for time in times]
        for time, mask in zip(times, side["action_mask"], strict=True):
            is_never_asked = (time, where, end) == (3, "method", "terminated")
            assert mask.tolist() == ([1] * 4 if is_never_asked else legal(time, 0).tolist())
    assert steps["next", "reward"][:, 0].tolist() == [pay(time, 0) for time in [1, 2, 3] * 2]
    for flag in ("done", "terminated", "truncated"):
        assert steps["next", flag][:, 0].tolist() == [0, 0, flag in ("done", end)] * 2
        assert not steps[flag].any()


@pytest.mark.parametrize("name", ["Taxi-v4", "CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_the_specs_hold_and_a_seed_decides_everything(name):
    env = GymBatch(name, 2, seed=0)
    first = env.rollout(30, break_when_any_done=False)
    assert ("action_mask" in first) == (name == "Taxi-v4")
    assert not first[0]["observation"].equal(first[1]["observation"])
    check_env_specs(env)
    for seed in (0, 1):
        env.set_seed(seed)
        assert (env.rollout(30, break_when_any_done=False) == first).all() == (seed == 0)


def test_a_seed_decides_a_game_that_remembers_its_last_episode():
    class Remembers(Anything):
        last = 0

        def reset(self, *, seed=None, options=None):
            gymnasium.Env.reset(self, seed=seed)
            seen, self.last = self.last, self.np_random.integers(2**30)
            return seen, {}

    first, second = (GymBatch(lambda: Remembers(spaces.Discrete(2**30)), 2, seed=3) for _ in "ab")
    assert first.reset()["observation"].equal(second.reset()["observation"])


def test_copies_that_are_done_wait_for_the_others():
    env = GymBatch("CartPole-v1", 4, seed=0)
    steps = env.rollout(200, break_when_any_done=False, break_when_all_done=True)["next"]
    lengths = steps["done"][..., 0].int().argmax(-1) + 1
    assert len(lengths.unique()) > 1 and steps.shape[1] == lengths.max()
    assert [game.get_wrapper_attr("_elapsed_steps") for game in env.games] == lengths.tolist()
    step = env.rand_step(env.rand_step(env.reset()).set("_step", torch.arange(4) < 2))
    assert step["next", "reward"][:, 0].tolist() == [1, 1, 0, 0]


def test_observations_keep_their_structure():
    inner = spaces.Dict(cell=spaces.Discrete(4, start=-2), flags=spaces.MultiBinary([2, 3]))
    image, pair = spaces.Box(0, 255, (2, 2, 3), np.uint8), spaces.MultiDiscrete([2, 3])
    space = spaces.Dict(inner=inner, image=image, pair=pair, x=spaces.Box(-1, 1, (), np.float64))
    env = GymBatch(lambda: Anything(space), 2)
    check_env_specs(env)
    found, last = env.reset()["observation"][1], env.games[1].last
    assert found["inner", "cell"] == last["inner"]["cell"] + 2
    assert found["inner", "flags"].tolist() == last["inner"]["flags"].tolist()
    assert found["image"].dtype == torch.uint8 and np.array_equal(found["image"], last["image"])
    assert found["pair"].nonzero()[:, 0].tolist() == (last["pair"] + np.array([0, 2])).tolist()
    assert found["x"] == np.float32(last["x"])


@pytest.mark.parametrize("show", [np.hstack, tuple])
def test_random_actions_of_several_heads_are_the_legal_ones(show):
    space, mask = spaces.MultiDiscrete([3, 2], start=[1, -2]), [np.int8([1, 0, 1]), np.int8([0, 1])]
    env = GymBatch(lambda: Anything(actions=space, mask=show(mask)), seed=0)
    check_env_specs(env)
    env.rollout(20)
    assert {tuple(action) for action in env.games[0].actions} == {(1, -1), (3, -1)}


def test_random_actions_without_bounds_are_finite():
    space = spaces.Box(np.float32([-np.inf, 2, 0]), np.float32([np.inf, np.inf, 1]))
    assert GymBatch(lambda: Anything(actions=space)).rollout(9)["action"].isfinite().all()


def test_the_dtype_and_the_device_are_followed(float64, device):
    step = GymBatch(Corridor, 2, device=device).rollout(2)
    assert step["observation"].dtype == step["next", "reward"].dtype == torch.float64
    assert {x.device.type for x in step.values(True, True)} == {device.type}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Anything(mask=[1, 1, 1]), ValueError, "mask of Anything must have 2 entries"),
        (lambda: Anything(mask=np.array([0, -np.inf])), ValueError, r"0 \(illegal\) or 1"),
        (lambda: Anything(mask=np.array([1, np.nan])), ValueError, r"0 \(illegal\) or 1"),
        (lambda: Anything(spaces.Text(3)), TypeError, "observations of Anything must be numbers"),
        (lambda: Anything(spaces.Sequence(spaces.Discrete(2))), TypeError, "of a fixed size"),
        (lambda: Anything(actions=spaces.MultiBinary(2)), TypeError, "actions of Anything must"),
        (Anything(), TypeError, "`make` must be a function"),
        (lambda game=Anything(): game, ValueError, "the same game twice"),  # noqa: B008
        (dict, TypeError, "`make` must return a gymnasium"),
    ],
)
def test_what_cannot_be_batched_is_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        GymBatch(make, 2)


@pytest.mark.parametrize("count", [0, 1.5])
def test_a_bad_count(count):
    with pytest.raises(ValueError, match="`num_envs` must be a positive integer"):
        GymBatch(Anything, count)


@pytest.mark.parametrize(("first", "later"), [(None, [1, 0]), ([1, 0], None)])
def test_a_mask_that_is_given_only_at_times_is_refused(first, later):
    env = GymBatch(lambda: Anything(mask=first))
    state = env.reset()
    env.games[0].info = {"action_mask": later}
    with pytest.raises(ValueError, match=r'in info\["action_mask"\], but not always'):
        env.rand_step(state)


def test_a_one_hot_action_is_refused():
    env = GymBatch(Anything)
    with pytest.raises(ValueError, match=r"with shape \(1,\), found shape \(1, 2\)"):
        env.step(env.reset().set("action", torch.tensor([[0, 1]])))


@pytest.mark.parametrize(
    ("cls", "library", "extra"),
    [
        (GymBatch, "gymnasium", "gym"),
        (PettingZooBatch, "pettingzoo", "pettingzoo"),
        (JaxMARLBatch, "jaxmarl", "jaxmarl"),
    ],
)
def test_a_missing_library_names_its_extra(cls, library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=rf"torchrl_safe\[{extra}\]"):
        cls("anything")


def test_the_import_needs_none_of_the_libraries(monkeypatch):
    monkeypatch.delattr("torchrl_safe.envs")
    for name in list(sys.modules):
        if name.startswith("torchrl_safe.envs"):
            monkeypatch.delitem(sys.modules, name)
        elif name.partition(".")[0] in ("gymnasium", "pettingzoo", "jax", "jaxmarl"):
            monkeypatch.setitem(sys.modules, name, None)
    assert importlib.import_module("torchrl_safe.envs").GymBatch is not GymBatch
