"""A team's flag holds for each of its agents, and a team's reward makes a team's return."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import objectives

import torchrl_safe as safe
from cases.builders import (
    OWN_FLAGS,
    REFUSED,
    column,
    dqn,
    flags,
    returns,
    trained,
    transitions,
)
from support import assert_same, close

AGENTS = ("agents",)


def team(alive, dying, reward, value=None, next_value=None):
    """From tables of time by agent. The episode ends with the last step; `reward` may be 1-D."""
    alive, dying, reward = torch.tensor(alive).bool(), flags(dying), column(reward)
    zeros, gone = torch.zeros(*alive.shape, 1), dying | ~alive.unsqueeze(-1)
    now = {"mask": alive, "done": ~alive.unsqueeze(-1)}
    now["state_value"] = zeros if value is None else column(value)
    later = {"done": gone, "terminated": gone}
    later["state_value"] = zeros if next_value is None else column(next_value)
    end = flags([0] * (len(alive) - 1) + [1])
    data = TensorDict({"next": {"done": end, "terminated": end}}, [len(alive)])
    data["agents"] = TensorDict(now, alive.shape)
    data["next", "agents"] = TensorDict(later, alive.shape)
    return data.set(("next", "reward") if reward.ndim == 2 else ("next", *AGENTS, "reward"), reward)


def as_vmas_writes():
    """One `done` for the team and a reward for each agent; and the same with flags for each."""
    each, end = transitions(4, 2), flags([0, 1, 0, 0])
    later = {"agents": each["next"].exclude("done", "terminated"), "done": end, "terminated": end}
    data = TensorDict({"agents": each.exclude("next"), "next": later}, [4])
    each["next", "done"] = each["next", "terminated"] = end.unsqueeze(1).expand(4, 2, 1)
    return data, each


def test_gae_takes_the_teams_done_beside_a_reward_for_each_agent():
    data, _ = as_vmas_writes()
    data["next", "agents", "reward"] = column([[1, 10]] * 4)
    data["agents", "state_value"] = data["next", "agents", "state_value"] = torch.zeros(4, 2, 1)
    close(returns(data, {"reward": ("agents", "reward")}).T, [[2, 1, 2, 1], [20, 10, 20, 10]])


def test_dqn_takes_the_teams_done_beside_a_reward_for_each_agent():
    data, each = as_vmas_writes()
    loss = dqn(safe, group=AGENTS)
    loss.set_keys(reward=("agents", "reward"))
    assert_same(trained(loss, data), trained(dqn(objectives), each.reshape(-1)), tol=1e-5)


@pytest.mark.parametrize("keys", [{}, OWN_FLAGS | {"reward": "reward"}], ids=["team", "own"])
def test_the_teams_reward_goes_on_after_a_death(keys):
    data = team([[1, 1], [1, 0], [1, 0]], [[0, 1], [0, 0], [1, 0]], [1, 1, 10])
    close(returns(data, keys).T, [[12, 11, 10], [12, 0, 0]])


def test_cooperative_refuses_rewards_that_differ_between_the_living():
    data = team([[1, 1], [1, 1]], [[0, 0], [1, 1]], [[0, 0], [1, 10]])
    with pytest.raises(REFUSED, match=r"(?s)(?=.*team_reward)(?=.*sum)"):
        returns(data, OWN_FLAGS, cooperative=True)


def test_cooperative_takes_copies_of_one_reward_whatever_the_dead_get():
    data = team([[1, 1], [0, 1]], [[1, 0], [0, 1]], [[1, 1], [0, 10]])
    close(returns(data, OWN_FLAGS, cooperative=True).T, [[11, 0], [11, 10]])


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_a_team_of_one_has_the_returns_of_a_team_of_two(size, shifted):
    """Only the mask under "next" shows the last step's deaths."""
    data = team([[1] * size] * 3, [[0] * size] * 3, [[1] * size] * 3)
    data["agents", "observation"] = column([[5] * size, [6] * size, [7] * size])
    data["next", "agents", "observation"] = column([[6] * size, [7] * size, [torch.nan] * size])
    data["next", "agents", "mask"] = (torch.arange(3) < 2).unsqueeze(-1).expand(3, size)
    data["next"].update(dict.fromkeys(["done", "terminated"], flags([0, 0, 0])))
    critic = TensorDictModule(torch.clone, [("agents", "observation")], [("agents", "state_value")])
    gae = safe.GAE(gamma=1, lmbda=0.5, value_network=critic, cooperative=True, shifted=shifted)
    gae.set_keys(value=("agents", "state_value"), **OWN_FLAGS)
    data = data.exclude(("agents", "state_value"), ("next", "agents", "state_value"))
    close(gae(data)["value_target"].squeeze(-1).T, [[6.5, 5, 1]] * size)


def test_the_teams_return_goes_on_when_the_last_agent_dies_as_another_comes_back():
    data = team([[1, 0], [0, 1]], [[1, 0], [0, 1]], [[0, 0], [0, 10]])
    close(returns(data, OWN_FLAGS, cooperative=True), [[10, 0], [0, 10]])


def test_nobodys_value_is_read_at_a_step_that_counts_with_nobody_alive():
    """The only agents die, by the mask alone, and the team's episode runs one step longer."""
    data = team([[1, 1], [0, 0]], [[1, 1], [0, 0]], [1, 0], next_value=[[100, 100], [0, 0]])
    data["next", "agents"] = data["next", "agents"].select("state_value")
    data["collector", "mask"] = torch.tensor([True, True])
    close(returns(data, cooperative=True), [[1, 1], [0, 0]])


def test_a_shuffled_rollout_has_the_unshuffled_one_step_targets():
    alive, dying = [[1, 1], [1, 1], [1, 0], [1, 0]], [[0, 0], [0, 1], [0, 0], [1, 0]]
    data = team(alive, dying, [[1, 1]] * 4, next_value=[[2, 4], [6, 50], [8, 50], [50, 50]])
    order = torch.tensor([0, 2, 1, 3])
    shuffled = data.refine_names("time")[order]
    assert shuffled.names == ["time"]

    td = safe.TD0Estimator(gamma=1, value_network=None, cooperative=True)
    td.set_keys(value=("agents", "state_value"), **OWN_FLAGS)
    right = column([[3, 5], [7, 7], [9, 0], [1, 0]])
    close(td(shuffled)["value_target"], right[order])


@pytest.mark.parametrize("dropped", [(), ("terminated",)])
def test_a_teams_reward_outlives_a_death_that_only_the_agents_flags_show(dropped):
    data = team([[1, 1], [1, 0], [1, 0]], [[0, 1], [0, 0], [1, 0]], [1, 1, 1])
    data = data.exclude(("agents", "mask"), *[("next", "agents", name) for name in dropped])
    keys = {name: OWN_FLAGS[name] for name in ("done", "terminated")}
    close(returns(data, keys)[0], [3, 3])
