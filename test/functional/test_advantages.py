import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import NAN, close
from torchrl_safe import group_advantages
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")

every_method = pytest.mark.parametrize("method", ["grpo", "dr_grpo", "rloo"])


def by_formula(own, others, method):
    everyone = torch.cat([own[None], others])
    if len(everyone.unique()) == 1:
        return 0
    if method == "rloo":
        return own - others.mean()
    return (own - everyone.mean()) / (everyone.std() if method == "grpo" else 1)


@every_method
@given(st.lists(st.tuples(st.sampled_from([-7, 0, 3, 10**12]), st.integers(-3, 3), st.booleans())))
def test_against_float64(method, samples):
    groups, rewards, mask = torch.tensor(samples, dtype=torch.long).reshape(-1, 3).T
    rewards = rewards * 0.1
    found = group_advantages(rewards, groups, mask, method=method)
    for index, own in enumerate(rewards.double()):
        peers = (groups == groups[index]) & mask.bool() & (torch.arange(len(mask)) != index)
        expected = by_formula(own, rewards[peers].double(), method) if mask[index] else 0
        close(found[index], expected, 1e-5)


@every_method
def test_equal_rewards_give_exactly_zero(method):
    rewards = torch.rand(40, 1).expand(40, 7)
    assert not group_advantages(rewards, torch.arange(40)[:, None], method=method).any()


@every_method
def test_poison_changes_nothing(method):
    inputs = {"rewards": torch.randn(6), "groups": torch.arange(6) % 2, "mask": torch.arange(6) > 1}
    assert_no_leak(lambda d: group_advantages(*d.values(), method=method), inputs, "mask")


@every_method
def test_nan_shows_in_its_own_group_only(method):
    found = group_advantages(
        torch.tensor([NAN, 1, 2, 3]), torch.tensor([0, 0, 1, 1]), method=method
    )
    assert found.isnan().tolist() == [True, True, False, False]


def test_rloo_under_a_soft_mask():
    rewards, mask = torch.tensor([1.0, 2, 5]), torch.tensor([1, 0.5, 0.25])
    found = group_advantages(rewards, torch.zeros(3, dtype=torch.long), mask, method="rloo")
    close(found, [1 - 2.25 / 0.75, 2 - 2.25 / 1.25, 5 - 2 / 1.5])


def test_bad_arguments():
    rewards, groups = torch.zeros(4), torch.arange(4)
    with pytest.raises(ValueError, match="`method` must be one of"):
        group_advantages(rewards, groups, method="ppo")
    with pytest.raises(TypeError, match="`groups` must have an integer"):
        group_advantages(rewards, rewards)
    with pytest.raises(ValueError, match="`groups` has shape"):
        group_advantages(rewards, groups[:3])


def test_rounding_is_not_blown_up_but_a_small_gap_is():
    summed = torch.tensor([0.1, 0.3, 0.2, 0]) + torch.tensor([0.6, 0.4, 0.5, 0.7])
    assert len(summed.unique()) > 1
    assert not group_advantages(summed, torch.tensor(0)).any()
    close(group_advantages(torch.tensor([0.7, 0.700001]), torch.tensor(0)), [-(0.5**0.5), 0.5**0.5])


def test_one_group_of_ten_million():
    rewards = (torch.arange(10**7) % 10 > 0).float()
    exact = rewards.double()
    found = group_advantages(rewards, torch.zeros((), dtype=torch.long))
    close(found[:10], ((exact - exact.mean()) / exact.std())[:10], 1e-5)
