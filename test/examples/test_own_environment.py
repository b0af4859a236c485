"""The scripts on a user's own Gymnasium environment."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from shared import envs
from shared.envs import gym_env

BRIEF = "--env Own-v0 --envs 4 --frames 256 --frames-per-batch 128 --batch-size 32 --hidden 8"
VECTOR, THREE = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)


class Own(gymnasium.Env):
    """Ten steps under random masks. It refuses illegal actions, and pays for each head at 0."""

    def __init__(self, where="info", observations=VECTOR, actions=THREE, show=np.hstack, length=10):
        self.where, self.observations, self.show, self.length = where, observations, show, length
        self.observation_space, self.action_space = observations, actions
        self.sizes = [actions.n] if isinstance(actions, spaces.Discrete) else actions.nvec.ravel()
        if where == "observation":
            mask = spaces.MultiBinary(int(sum(self.sizes)))
            self.observation_space = spaces.Dict(board=observations, action_mask=mask)
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        assert self.where != "method" or self.steps < self.length, "the episode is over"
        return self.show(self.legal)

    def look(self):
        banned = [self.np_random.integers(1, size) for size in self.sizes]
        self.legal = [np.arange(n) != ban for n, ban in zip(self.sizes, banned, strict=True)]
        seen = self.observations.sample()
        if self.where == "observation":
            seen = {"board": seen, "action_mask": self.mask()}
        return seen, {"action_mask": self.mask()} if self.where == "info" else {}

    def reset(self, seed=None, options=None):
        self.steps = 0
        self.observations.seed(0)
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action)
        choices = np.ravel(action - self.action_space.start)
        assert not self.where or all(map(np.take, self.legal, choices)), "an illegal action"
        self.steps += 1
        seen, info = self.look()
        return seen, float((choices == 0).mean()), self.steps == self.length, False, info


@pytest.fixture
def register(monkeypatch):
    def register(make=Own, **options):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", lambda: make(**options))
        monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)

    return register


@pytest.mark.parametrize("name", ["ppo.py", "discrete_sac.py --random-frames 128"])
@pytest.mark.parametrize(
    ("where", "said"),
    [
        ("info", 'info["action_mask"]'),
        ("observation", 'observation["action_mask"]'),
        ("method", "action_masks()"),
        (None, "none found, so every action counts as legal"),
    ],
)
def test_the_mask_is_found_named_and_obeyed(name, where, said, register, script):
    register(where=where)
    lines = script(f"{name} {BRIEF}")
    assert lines[0] == f"action mask: {said}"
    assert lines[-1].startswith("greedy return: ")


@pytest.mark.parametrize(
    "observations",
    [
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Box(0, 255, (2, 2, 3), np.uint8),
        spaces.Box(-1, 1, ()),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([2, 3]),
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Dict(c=VECTOR, d=spaces.MultiBinary(2))),
    ],
    ids=str,
)
def test_any_observation(observations, register, script):
    register(observations=observations, actions=spaces.Discrete(3, start=5))
    assert script(f"ppo.py {BRIEF}")[-1].startswith("greedy return: ")
    seen = gym_env("Own-v0", 1, seed=0).reset()["observation"][0]
    observations.seed(0)
    expected = torch.tensor(spaces.flatten(observations, observations.sample())).float()
    assert torch.equal(seen, expected if seen.ndim else expected.argmax())


@pytest.mark.parametrize(
    "options",
    [
        {"where": "method", "actions": spaces.MultiDiscrete([3, 5, 4])},
        {"show": tuple, "actions": spaces.MultiDiscrete([3, 5], start=[1, -2])},
        {"where": None, "actions": spaces.MultiDiscrete([[3, 3], [3, 3]])},
    ],
)
def test_ppo_learns_with_several_heads(options, register, script):
    register(**options)
    assert script(f"ppo.py {BRIEF} --frames 1024 --gamma 0")[-1] == "greedy return: 10.00"


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("ppo.py", {"show": lambda legal: legal[0][:2]}, "must have 3 entries"),
        ("ppo.py", {"show": lambda legal: np.where(legal[0], 0, -np.inf)}, r"0 \(illegal\) or 1"),
        ("ppo.py", {"observations": spaces.Sequence(VECTOR)}, "observations of a fixed size"),
        ("ppo.py --env Pendulum-v1", {}, "needs Discrete or MultiDiscrete actions"),
        ("ppo.py --env Missing-v0", {}, "^--env Missing-v0: "),
        ("ppo.py --impl torchrl", {"actions": spaces.MultiDiscrete([3, 3])}, "--impl torchrl has"),
        ("discrete_sac.py", {"actions": spaces.MultiDiscrete([3, 3])}, "use ppo.py"),
    ],
)
def test_what_cannot_work_is_refused(command, options, message, register, script):
    register(**options)
    name, *flags = command.split()
    with pytest.raises(SystemExit, match=message):
        script(f"{name} {BRIEF}", *flags)


def test_a_mask_that_a_reset_leaves_out_is_obeyed_where_it_is_given(register):
    class Late(Own):
        def reset(self, seed=None, options=None):
            return super().reset()[0], {}

    register(Late)
    env = gym_env("Own-v0", 1, seed=0)
    with pytest.warns(UserWarning, match="at some steps only"):
        step = env.step(env.reset().set("action", torch.tensor([0])))
    assert step["next", "action_mask"].sum() == 2


def test_an_evaluation_ends_though_its_episodes_do_not(register, monkeypatch):
    register(length=10**9)
    monkeypatch.setattr(envs, "LONGEST_EPISODE", 7)
    env = gym_env("Own-v0", 1, seed=0)
    with pytest.warns(UserWarning, match="cut after 7 steps"):
        assert envs.mean_return(env, lambda state: state.set("action", torch.tensor([0]))) == 7
