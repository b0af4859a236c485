"""N-step data brings its own discount, and loses no step to a replay buffer."""

import pytest
import torch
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
