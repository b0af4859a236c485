"""A2C against stock TorchRL: nothing masked, padded, and poisoned."""

import inspect

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule

import torchrl_safe as safe
from support import (
    MASK,
    NAN,
    assert_no_nan_in_backward,
    assert_same,
    batch,
    masked_actor,
    mlp,
    padded,
    reads,
    results,
    sampler,
    since,
    stock,
    twins,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3
OPTIONS = [
    {},
    {"reduction": "sum", "entropy_coeff": 0.3, "critic_coeff": 0.7, "samples_mc_entropy": 2},
    {"reduction": "none", "loss_critic_type": "l1"},
    {"entropy_bonus": False, "loss_critic_type": "l2", "clip_value": 0.3},
    {"functional": False, "separate_losses": True},
    {"critic_coeff": None},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=str)


def build(library, actor=None, **options):
    actor = actor or masked_actor(library)
    return library.A2CLoss(actor, reads(mlp(1), "observation", "state_value"), **options)


def pair(**options):
    return twins(lambda library: build(library, **options))


@every_option
@pytest.mark.parametrize("has_advantage", [True, False])
def test_the_three_comparisons(options, has_advantage):
    ours, theirs = pair(**options)
    whole, data = batch(ours.actor_network, (6, 3), legal=1), batch(ours.actor_network)
    if not has_advantage:
        whole, data = (x.exclude("advantage", "value_target", "state_value") for x in (whole, data))
    assert_same(results(ours, whole), results(theirs, whole))

    found = results(ours, padded(data, KEEP))
    for key in [key for key, x in found.items() if key.startswith("loss") and x.ndim]:
        assert not found[key][5:].any()
        found[key] = found[key][:5]
    assert_same(found, results(theirs, data[:5]))
    assert_no_leak(ours, padded(data.exclude("next") if has_advantage else data, KEEP), MASK)
    assert_no_nan_in_backward(ours, padded(data, KEEP), torch.tensor(KEEP))


def test_every_constructor_argument_is_covered():
    tested = {key for options in OPTIONS for key in options}
    tested |= {"actor_network", "critic_network", "actor", "critic", "advantage_norm"}
    others = {"self", "kwargs", "gamma", "advantage_key", "value_target_key"}
    assert inspect.signature(stock.A2CLoss.__init__).parameters.keys() - others <= tested


def test_rows_without_a_legal_action_train_the_critic_only():
    ours, theirs = pair()
    data = batch(ours.actor_network)
    whole, part = results(theirs, data), results(theirs, data[:5])
    data["action_mask"][5:], data["action"][5:], data["advantage"][5:] = False, -1, NAN
    assert_same(results(ours, data), {k: (whole if "critic" in k else part)[k] for k in whole})


@pytest.mark.parametrize("kind", [stock.IndependentNormal, stock.TanhNormal])
def test_continuous_policies(kind):
    def continuous(library):
        net = torch.nn.Sequential(mlp(4), NormalParamExtractor())
        module = TensorDictModule(net, ["observation"], ["loc", "scale"])
        return build(library, sampler(module, kind, ["loc", "scale"]))

    ours, theirs = twins(continuous)
    data = batch(ours.actor_network).exclude("next")
    assert_same(results(ours, data), results(theirs, data))
    assert_no_leak(ours, padded(data, KEEP), MASK)


@since(14)
def test_advantage_norm_learns_from_valid_rows_only():
    ours, theirs = twins(lambda lib: build(lib, advantage_norm=stock.RunningValueNorm()))
    data = batch(ours.actor_network).exclude("advantage", "value_target", "state_value")
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))


def test_keyword_tensors_and_state_dicts():
    ours, theirs = build(safe), build(stock)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    flat = batch(ours.actor_network).select(*theirs.in_keys).flatten_keys("_")
    torch.testing.assert_close(ours(**flat), theirs(**flat))
