"""`fill="skip"` in the losses and estimators that we compute. test_differential.py has more."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import torchrl_safe as safe
from builders.networks import mlp, reads
from builders.own_estimators import OwnGAE, OwnTD1
from builders.pipelines import NAMES, OnTheSphere, Pooled, build, transitions
from support import FEATURES, NAN, assert_same, close, padded, results, since, stock, twins

pytestmark = pytest.mark.usefixtures("device", "float64")

LOSSES = [name for name in NAMES if name != "GAE"]
KEEP = [True, False, True, True, True, False, False, True]


def normalised(size, key):
    return reads(mlp(size).insert(1, nn.BatchNorm1d(8)), "observation", key)


@pytest.mark.parametrize("name", LOSSES)
def test_batch_norm_equals_stock_on_the_valid_rows(name):
    ours, theirs = twins(lambda library: build(library, name, normalised))
    ours.fill, data, keep = "skip", transitions(), torch.tensor(KEEP)
    data["observation"][~keep] = NAN
    assert_same(results(ours, padded(data, keep)), results(theirs, data[keep]))


@pytest.mark.parametrize("name", ["DiscreteSACLoss", "DQNLoss"])
def test_priorities_go_back_to_their_rows_even_over_old_ones_in_a_locked_batch(name):
    ours, theirs = twins(
        lambda lib: build(lib, name, lambda n, key: reads(mlp(n), "observation", key))
    )
    ours.fill, data, keep = "skip", transitions(), torch.tensor(KEEP)
    theirs(rows := data[keep])
    data["td_error"] = torch.ones(8, *rows["td_error"].shape[1:])
    ours(data := padded(data, keep).lock_())
    close(data["td_error"][keep], rows["td_error"], 1e-9)
    assert not data["td_error"][~keep].any()


@pytest.mark.parametrize("name", ["ClipPPOLoss", "DQNLoss"])
def test_a_recurrent_state_stops_at_each_seam(name):
    def network(size, key):
        gru = stock.GRUModule(FEATURES, 8, in_key="observation", out_key="features")
        return TensorDictSequential(gru, reads(nn.Linear(8, size), "features", key))

    loss, data = build(safe, name, network, reduction="none"), transitions((2, 4))
    for step in (data, data["next"]):
        step["is_init"] = torch.zeros(2, 4, 1, dtype=torch.bool)
        step["recurrent_state"] = torch.randn(2, 4, 1, 8)
    key = "loss" if name == "DQNLoss" else "loss_critic"
    loss.fill = "skip"
    found = loss(padded(data, torch.tensor(KEEP).view(2, 4)))[key]
    for stretch in ((0, slice(0, 1)), (0, slice(2, 4)), (1, slice(0, 1)), (1, slice(3, 4))):
        close(found[stretch], loss(data[stretch])[key], 1e-9)


def test_a_foreign_estimator_may_not_average_over_the_padding():
    loss = build(safe, "ClipPPOLoss", lambda size, key: reads(mlp(size), "observation", key))
    options = {"gamma": 0.9, "lmbda": 0.9, "value_network": loss.critic_network}
    loss.make_value_estimator(OwnGAE(**options, average_gae=True))
    with pytest.raises(ValueError, match="`average_gae`"):
        loss(padded(transitions(), KEEP).exclude("advantage"))


def test_a_foreign_estimator_stops_at_each_seam():
    def network(size, key):
        return reads(mlp(size), "observation", key)

    loss = build(safe, "DQNLoss", network, reduction="none")
    loss.make_value_estimator(OwnTD1(gamma=0.9, value_network=None))
    data = padded(transitions((2, 4)), torch.tensor(KEEP).view(2, 4))
    data["next", "done"][:] = data["next", "terminated"][:] = False
    expected, loss.fill = loss(data.copy())["loss"], "skip"
    close(loss(data.copy())["loss"], expected)
    loss.value_estimator.time_dim = 1
    with pytest.raises(ValueError, match="`time_dim=1` needs the shape"):
        loss(data)


def test_a_jagged_observation():
    ours, theirs = twins(
        lambda lib: build(
            lib, "A2CLoss", lambda n, key: reads(Pooled(FEATURES, n), "observation", key)
        )
    )
    ours.fill, data, keep = "skip", transitions().exclude("observation"), torch.tensor(KEEP)
    rows = [torch.randn(1 + index % 3, FEATURES) for index in range(8)]
    kept = [x for x, counts in zip(rows, KEEP, strict=True) if counts]
    sets = (torch.nested.nested_tensor(each, layout=torch.jagged) for each in (rows, kept))
    found = results(ours, padded(data, keep).set("observation", next(sets)))
    assert_same(found, results(theirs, data[keep].set("observation", next(sets))))


@since(13)
def test_agents_among_the_batch_dimensions_are_refused():
    critic = reads(mlp(1), "observation", "state_value")
    gae = safe.MultiAgentGAE(gamma=0.9, lmbda=0.9, value_network=critic, fill="skip", time_dim=0)
    with pytest.raises(ValueError, match="`agent_dim=-2` needs the shape"):
        gae(padded(transitions((4, 2)), torch.tensor(KEEP).view(4, 2)))


def test_nothing_valid_under_a_network_that_fails_on_zeros():
    def network(size, key):
        return TensorDictModule(OnTheSphere(FEATURES, size), ["observation"] * 2, [key])

    found = results(build(safe, "A2CLoss", network, fill="skip"), padded(transitions(), [0] * 8))
    assert not any(x.any() for key, x in found.items() if key.startswith(("loss", "grad")))


def test_a_shifted_estimator_takes_no_value_from_across_a_seam():
    ours, theirs = twins(
        lambda lib: build(lib, "GAE", lambda n, k: reads(mlp(n), "observation", k))
    )
    ours.fill, ours.shifted, data = "skip", True, transitions()
    data["next", "done"][:] = data["next", "terminated"][:] = False
    found = ours(padded(data, KEEP))["advantage"]
    close(found[:1], theirs(data[:1].clone())["advantage"], 1e-9)


def test_a_metric_as_long_as_the_flat_batch_is_not_taken_for_rows():
    ours, theirs = twins(
        lambda lib: build(lib, "ClipPPOLoss", lambda n, k: reads(mlp(n), "observation", k))
    )
    ours.fill, data = "skip", transitions((5, 3))
    data.batch_size = data["next"].batch_size = (5,)
    data = padded(data, [1, 1, 1, 0, 0])
    assert_same(results(ours, data), results(theirs, data[:3].exclude("collector")))
    assert ours.loss_critic(data)[2].shape == theirs.loss_critic(data[:3])[2].shape
