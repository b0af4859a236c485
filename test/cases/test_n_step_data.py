"""N-step data brings its own discount, and loses no step to a replay buffer."""

import pytest
import torch
from tensordict import TensorDict
from torchrl import objectives
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import torchrl_safe as safe
from cases.builders import REFUSED, at_unit_reward, dqn, flags, returns, trained, transitions
from support import assert_same, close


def test_a_loss_discounts_by_the_gamma_that_came_with_the_data():
    data = safe.MultiStep(0.9, 3)(transitions(6))
    assert_same(trained(dqn(safe), data), trained(dqn(objectives, gamma=0.9), data), tol=1e-5)


def test_gae_refuses_to_add_overlapping_sums_up():
    data = safe.MultiStep(0.9, 3)(at_unit_reward(transitions(6)))
    with pytest.raises(REFUSED, match=r"steps_to_next_obs|MultiStep|n-step"):
        returns(data)


def stored_sums(data):
    transform = safe.MultiStepTransform(3, 1.0)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50), transform=transform)
    buffer.extend(at_unit_reward(data))
    return buffer[:]["next", "reward"].squeeze(-1)


def test_the_transform_holds_back_nothing_of_a_finished_episode():
    data = transitions(6)
    data["next", "done"] = data["next", "terminated"] = flags([0, 0, 0, 0, 0, 1])
    close(stored_sums(data), [3, 3, 3, 3, 2, 1])


def test_the_transform_sums_no_reward_across_is_init():
    data = transitions(12).set("is_init", (torch.arange(12) % 4 == 0).unsqueeze(-1))
    close(stored_sums(data)[:9], [3, 3, 2, 1, 3, 3, 2, 1, 3])


def team_steps(agents):
    """Three steps with rewards of 1 and values of 0, for the team and for each agent."""
    data, alive = at_unit_reward(transitions(3)), torch.ones(3, agents, dtype=torch.bool)
    each = at_unit_reward(transitions(3, agents))
    later = TensorDict({"agents": each["next"]}, [3])
    return data.update({"agents": each.exclude("next").set("mask", alive), "next": later})


@pytest.mark.parametrize("done_keys", [None, [("agents", "done")]])
def test_multi_step_sums_the_rewards_of_a_team_of_one(done_keys):
    summed = safe.MultiStep(0.5, 2, reward_keys=[("agents", "reward")], done_keys=done_keys)
    close(summed(team_steps(1))["next", "agents", "reward"].flatten(), [1.5, 1.5, 1])


def test_a_teams_value_refuses_a_discount_for_each_agent():
    data = safe.MultiStep(0.5, 2, reward_keys=[("agents", "reward"), "reward"])(team_steps(3))
    with pytest.raises(ValueError, match="the team's reward"):
        safe.TD0Estimator(gamma=0.5, value_network=None)(data)


def test_an_empty_sample_of_n_step_data_has_no_returns():
    data = safe.MultiStep(0.5, 2)(transitions(2, 3))[:0]
    assert returns(at_unit_reward(data)).shape == (0, 3)
