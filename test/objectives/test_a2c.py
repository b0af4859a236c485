"""A2C against stock TorchRL: nothing masked, padded, and poisoned."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule

from builders.batches import batch
from builders.networks import mlp, sampler
from builders.on_policy import build_a2c as build
from support import MASK, NAN, assert_same, padded, results, since, stock, twins
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3


def pair(**options):
    return twins(lambda library: build(library, **options))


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
        return build(library, actor=sampler(module, kind, ["loc", "scale"]))

    ours, theirs = twins(continuous)
    data = batch(ours.actor_network).exclude("next")
    assert_same(results(ours, data), results(theirs, data))
    assert_no_leak(ours, padded(data, KEEP), MASK)


@since(14)
def test_advantage_norm_learns_from_valid_rows_only():
    ours, theirs = twins(lambda lib: build(lib, advantage_norm=stock.RunningValueNorm()))
    data = batch(ours.actor_network).exclude("advantage", "value_target", "state_value")
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
