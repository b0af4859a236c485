"""`SFTLoss` on an actor that needs no transformers."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.objectives import llm as stock

import torchrl_safe as safe
from support import MASK, NAN, assert_same, results
from torchrl_safe.testing import assert_no_leak
from watching import no_synchronisation

pytestmark = pytest.mark.usefixtures("device", "float64")

HISTORY, REF = ("history", "full"), ("next", "ref_log_probs", "full")
ASSISTANT, ATTENTION = ("masks", "all_assistant_mask"), ("masks", "all_attention_mask")
OPTIONS = [
    {},
    {"kl_to_ref_coeff": 0.3, "reduction": "sum"},
    {"kl_to_ref_coeff": 0.0, "normalize_by_seq_length": False},
    {"loss_function": "minor_sft", "beta": 0.7},
    {"loss_function": "minor_sft", "kl_to_ref_coeff": 0.0, "normalize_by_seq_length": False},
    {"reduction": "none"},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


class Shift(torch.nn.Module):
    """A conversation here is its own log-probs."""

    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def forward(self, history):
        return history + self.bias


def build(library, **options):
    actor = TensorDictModule(Shift(), [HISTORY], [("log_probs", "full")])
    return library.SFTLoss(actor, tokenizer=object(), **options)


def outputs(library, data, **options):
    if library is stock:  # its KL penalty needs lists
        data = data.to_lazystack(0)
    found = results(build(library, **options), data)
    return {key: x for key, x in found.items() if isinstance(x, torch.Tensor) and x.numel()}


def conversations():
    entries = {key: -2 * torch.rand(4, 6) for key in (HISTORY, REF)}
    masks = {key: torch.ones(4, 6, dtype=torch.bool) for key in (ASSISTANT, ATTENTION)}
    return TensorDict(entries | masks, [4])


@every_option
def test_equals_stock_with_nothing_masked(options):
    data = conversations()
    assert_same(outputs(safe, data, **options), outputs(stock, data, **options))
    assert build(safe, **options).in_keys == build(stock, **options).in_keys


@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
def test_equals_stock_on_the_assistants_tokens_alone(options):
    data = conversations()
    expected = outputs(stock, data[1:].apply(lambda x: x[:, 3:]), **options)
    data[ATTENTION][:, 0], data[ASSISTANT][:, 1:3], data[ASSISTANT][0] = False, False, False
    assert_same(outputs(safe, data, **options), expected)


def test_a_reference_equal_to_the_policy_costs_nothing():
    data = conversations()
    data[REF], data[ASSISTANT] = data[HISTORY], torch.rand(4, 6) < 0.5
    assert outputs(safe, data, kl_to_ref_coeff=1.0)["kl_to_ref"] == 0


@pytest.mark.parametrize("options", [OPTIONS[1], OPTIONS[4], OPTIONS[5]], ids=str)
def test_poison_changes_nothing(options):
    data, loss = conversations().set(ASSISTANT, torch.rand(4, 6) < 0.5), build(safe, **options)
    assert_no_leak(loss, data, ASSISTANT)
    assert_no_leak(loss, data.set(MASK, torch.arange(4) > 0), MASK)


@every_option
def test_an_empty_batch_gives_zeros(options):
    data = conversations().apply(lambda x: torch.full_like(x, NAN if x.is_floating_point() else 0))
    assert not any(x.any() for x in outputs(safe, data, **options).values())


def test_bad_inputs():
    for name in ("reduction", "loss_function"):
        with pytest.raises(ValueError, match=f"`{name}` must be one of"):
            build(safe, **{name: "other"})
    data, loss = conversations(), build(safe, kl_to_ref_coeff=0.1)
    with pytest.raises(KeyError, match="`ref_log_prob` entry"):
        loss(data.exclude("next"))
    with pytest.raises(ValueError, match="`masks` has shape"):
        loss(data.set(HISTORY, data[HISTORY][:, 1:]))


def test_no_synchronisation(device):
    loss, data = build(safe, **OPTIONS[4]), conversations().set(MASK, torch.arange(4) > 0)
    with no_synchronisation(device):
        loss(data).loss_sft.backward()
    assert loss.actor_network.module.bias.grad < 0
