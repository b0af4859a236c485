"""Packed rows and `token_gae`, against a loop over each sequence's own tokens in float64."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from builders.strategies import masked_data
from support import NAN, close
from torchrl_safe import aggregate, sequence_mean, token_gae
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")

T, F = True, False
MODES = ["token_mean", "sequence_mean", "sequence_sum"]
rates = st.sampled_from([0, 0.5, 0.9, 1])


def some_ids(weight):
    """Few values, so that equal ids lie apart, and others under the mask."""
    return torch.randint(2, weight.shape).where(weight > 0, torch.randint(-3, 3, weight.shape))


def sequences_of(weight, ids):
    """The flat positions of each sequence's tokens."""
    length, ids = weight.shape[-1], ids.flatten().tolist()
    counted = weight.flatten().nonzero().flatten().tolist()
    return [list(run) for _, run in itertools.groupby(counted, lambda i: (i // length, ids[i]))]


def test_a_packed_row():
    loss, mask = torch.tensor([[1, 1, 1, 4, NAN]]), torch.tensor([[T, T, T, T, F]])
    ids = torch.tensor([[0, 0, 0, 1, -7]])
    assert aggregate(loss, mask, "sequence_mean", segment_ids=ids) == 2.5
    assert aggregate(loss, mask, "sequence_mean") == 1.75


def test_only_neighbours_among_the_tokens_that_count_belong_together():
    mask, ids = torch.tensor([T, F, T, T, T]), torch.tensor([3, 9, 3, 4, 3])
    close(aggregate(torch.ones(5), mask, "sequence_sum", segment_ids=ids), 4 / 3)
    close(aggregate(torch.ones(5), None, "sequence_sum", segment_ids=ids), 1)


@pytest.mark.parametrize("mode", MODES)
@given(masked_data())
def test_aggregate_takes_each_segment_as_a_sequence(mode, drawn):
    loss, mask, weight = drawn
    ids, shares = some_ids(weight), weight.flatten().clone()
    sequences = sequences_of(weight, ids)
    for places in sequences:
        shares[places] /= shares[places].sum() if mode == "sequence_mean" else 1
        shares[places] /= weight.sum() if mode == "token_mean" else len(sequences)
    shares = shares.view(weight.shape)

    loss = loss.to(torch.promote_types(loss.dtype, torch.float32)).requires_grad_()
    found = aggregate(loss, mask, mode, segment_ids=ids)
    mask.zero_(), ids.zero_()  # the caller's to overwrite
    close(found, (shares * loss.nan_to_num()).sum(), 1e-5)
    close(torch.autograd.grad(found, loss)[0], shares)


def test_a_small_segment_keeps_its_digits_beside_a_huge_one():
    rewards, ids = torch.tensor([1e30, 1e-3, 1e-3, NAN]), torch.tensor([0, 1, 1, 2])
    advantage, _ = token_gae(rewards, torch.zeros(4), segment_ids=ids)
    close(advantage[1:3], [2e-3, 1e-3], 1e-9)
    assert advantage[3].isnan()
    assert aggregate(rewards, None, "sequence_mean", segment_ids=ids).isnan()


def test_credit_crosses_a_tools_output_undiscounted():
    rewards = torch.tensor([0, 0, NAN, 9, 1, NAN])
    values = torch.tensor([0.1, 0.2, NAN, 9, 0.4, NAN], requires_grad=True)
    advantage, target = token_gae(rewards, values, torch.tensor([T, T, F, F, T, F]), gamma=0.5)
    close(advantage, [0.15, 0.3, 0, 0, 0.6, 0])
    close(target, [0.25, 0.5, 0, 0, 1, 0])
    assert not advantage.requires_grad
    assert not target.requires_grad


@given(masked_data(last=(0, 1, 2, 7, 33)), rates, rates, st.booleans())
def test_token_gae_against_a_loop(drawn, gamma, lmbda, is_packed):
    rewards, mask, weight = drawn
    values, ids = rewards * torch.rand_like(rewards), some_ids(weight) * is_packed
    r, v = rewards.double().flatten(), values.double().flatten()
    expected = torch.zeros(2, len(r), dtype=torch.float64)
    for places in sequences_of(weight, ids):
        advantage = next_value = 0
        for i in reversed(places):
            advantage = r[i] + gamma * next_value - v[i] + gamma * lmbda * advantage
            expected[0, i], expected[1, i], next_value = advantage, advantage + v[i], v[i]

    options = {"gamma": gamma, "lmbda": lmbda, "segment_ids": ids if is_packed else None}
    found = torch.stack(token_gae(rewards, values, mask, **options))
    assert found.dtype == torch.promote_types(rewards.dtype, torch.float32)
    close(found, expected.view(found.shape), 1e-12 if found.dtype == torch.float64 else 1e-5)


def test_integer_rewards_beside_values_in_float64():
    advantage, _ = token_gae(torch.tensor([0, 1]), torch.zeros(2, dtype=torch.float64), gamma=0.1)
    assert advantage.tolist() == [0.1, 1]


def test_poison_changes_nothing():
    def everything(data):
        x, mask, options = data["x"], data["mask"], {"segment_ids": data["ids"]}
        found = [aggregate(x, mask, mode, **options) for mode in MODES]
        return [*found, *token_gae(x, data["values"], mask, gamma=0.9, lmbda=0.8, **options)]

    data = {"x": torch.randn(4, 9), "values": torch.randn(4, 9), "ids": torch.randint(2, (4, 9))}
    assert_no_leak(everything, data | {"mask": torch.rand(4, 9) < 0.6}, "mask")


@pytest.mark.parametrize(
    ("ids", "error"),
    [(torch.zeros(2, 3), TypeError), ([0], TypeError), (torch.zeros(2, 1).long(), ValueError)],
)
def test_bad_segment_ids(ids, error):
    x = torch.zeros(2, 3)
    with pytest.raises(error, match="`segment_ids`"):
        aggregate(x, None, segment_ids=ids)
    with pytest.raises(error, match="`segment_ids`"):
        token_gae(x, x, segment_ids=ids)


@pytest.mark.parametrize(
    "change",
    [{"gamma": 1.1}, {"lmbda": -0.1}, {"gamma": NAN}, {"values": (2, 3, 1)}, {"rewards": (2,)}],
    ids=str,
)
def test_bad_arguments_of_token_gae(change):
    arguments = {"rewards": (2, 3), "values": (2, 3)} | change
    arguments = {k: torch.zeros(v) if isinstance(v, tuple) else v for k, v in arguments.items()}
    with pytest.raises(ValueError, match=f"`{next(iter(change))}`"):
        token_gae(**arguments)


@pytest.mark.parametrize("is_packed", [False, True])
def test_each_token_gets_its_sequences_mean(is_packed):
    x = torch.tensor([[1, NAN, 3, 8, 2], [NAN] * 5], requires_grad=True)
    mask = torch.tensor([[1, 0, 3, 1, 1], [0] * 5]) / 2
    ids = torch.tensor([[4, 9, 4, 5, 5], [0] * 5]) if is_packed else None
    found = sequence_mean(x, mask, segment_ids=ids)
    first, second = (2.5, 5) if is_packed else (20 / 6, 20 / 6)
    close(found, [[first, 0, first, second, second], [0] * 5])
    found.sum().backward()
    close(x.grad, [[0.5, 0, 1.5, 1, 1] if is_packed else [4 / 6, 0, 2, 4 / 6, 4 / 6], [0] * 5])


def test_a_sequence_mean_under_no_mask_or_one_for_each_row():
    x = torch.tensor([[1, 3], [5, 9]], dtype=torch.bfloat16)
    torch.testing.assert_close(sequence_mean(x, None), torch.tensor([[2.0, 2], [7, 7]]))
    close(sequence_mean(x, torch.tensor([[False], [True]])), [[0, 0], [7, 7]])
    with pytest.raises(ValueError, match="`segment_ids` has shape"):
        sequence_mean(x, None, segment_ids=torch.arange(2))


def test_a_weight_for_a_whole_row_cancels_in_a_sequence_mean():
    loss, weight = torch.tensor([[1.0, 1], [3, 3]]), torch.tensor([[9.0], [1]])
    assert aggregate(loss, weight, "sequence_mean") == 2
