"""V-trace, against the sum that defines it in the paper."""

import pytest
import torch
from tensordict.nn import NormalParamExtractor, ProbabilisticTensorDictSequential, TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import batch
from builders.chains import picks
from builders.networks import masked_actor, mlp, reads, sampler
from builders.on_policy import GAMMA, RHO, C
from builders.on_policy import build_vtrace as build
from support import (
    MASK,
    assert_no_nan_in_backward,
    assert_same,
    close,
    padded,
    results,
    since,
    stock,
    twins,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")
KEEP = torch.tensor([0, 1, 1, 1, 0, 1, 1, 1, 1, 0], dtype=torch.bool)


def rollout(actor, shape=(10,)):
    return batch(actor, shape).exclude("advantage", "value_target", "state_value")


@torch.no_grad()
def by_the_paper(actor, critic, row):
    """Equation 1 of Espeholt et al. 2018, and the advantage of its section 4.2."""
    value, later = (critic(x.copy())["state_value"][:, 0] for x in (row, row["next"]))
    ratio = (actor.get_dist(row.copy()).log_prob(row["action"]) - row["action_log_prob"]).exp()
    reward, done, terminated = (row["next", key][:, 0] for key in ("reward", "done", "terminated"))
    later, rho = later * ~terminated, ratio.clamp_max(RHO)
    target, advantage = value.clone(), torch.zeros_like(value)
    for s in reversed(range(len(row))):
        for t in range(s, len(row)):
            trace = GAMMA ** (t - s) * ratio[s:t].clamp_max(C).prod()
            target[s] += trace * rho[t] * (reward[t] + GAMMA * later[t] - value[t])
            if done[t]:
                break
        after = later[s] if done[s] or s + 1 == len(row) else target[s + 1]
        advantage[s] = rho[s] * (reward[s] + GAMMA * after - value[s])
    return {"advantage": advantage[:, None], "value_target": target[:, None]}


def normal_actor():
    net = nn.Sequential(mlp(4), NormalParamExtractor())
    module = TensorDictModule(net, ["observation"], ["loc", "scale"])
    return sampler(module, stock.IndependentNormal, ["loc", "scale"])


@pytest.mark.parametrize(
    "actor", [lambda: masked_actor(safe), lambda: masked_actor(stock, one_hot=True), normal_actor]
)
def test_each_stretch_between_gaps_follows_the_paper(actor, device):
    estimator = build(actor=actor())
    data = padded(rollout(estimator.actor_network, (3, 10)), KEEP.to(device).expand(3, 10))
    for row in estimator(data.copy()):
        for part in (row[1:4], row[5:9]):
            expected = by_the_paper(estimator.actor_network, estimator.value_network, part)
            for key, x in expected.items():
                close(part[key], x, 1e-9)
                assert not row[key][~KEEP].any()
    assert_no_leak(estimator, data[0].select(*estimator.in_keys, MASK), MASK)


@since(14)  # before, TorchRL's runs on past a truncation
@pytest.mark.parametrize("options", [{}, {"average_adv": True}])
def test_it_equals_stock_where_the_stored_action_is_the_one_that_stock_draws(options):
    ours, theirs = twins(lambda library: build(library, **options))
    theirs.load_state_dict(ours.state_dict())
    data = rollout(ours.actor_network)
    data["action"] = ours.actor_network.get_dist(data.copy()).mode
    with set_exploration_type(ExplorationType.MODE):
        expected = theirs(data[:7].copy())
    out = ours(padded(data, torch.arange(10) < 7))
    for key in ("advantage", "value_target"):
        close(out[key][:7], expected[key], 1e-9)


def test_time_may_come_first():
    estimator = build()
    data = rollout(estimator.actor_network, (3, 10))
    turned = estimator(data.transpose(0, 1).clone(), time_dim=0)
    close(turned["advantage"].transpose(0, 1), estimator(data)["advantage"], 1e-12)


@pytest.mark.parametrize("name", ["A2CLoss", "ClipPPOLoss"])
def test_a_loss_builds_ours_which_follows_its_training(name):
    actor, critic = masked_actor(safe), reads(mlp(1), "observation", "state_value")
    loss = getattr(safe, name)(actor, critic)
    loss.make_value_estimator(ValueEstimators.VTrace, gamma=GAMMA, rho_thresh=RHO, c_thresh=C)
    assert type(loss.value_estimator) is safe.VTrace
    data = rollout(actor)
    for parameter in loss.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    given = data[:7].update(by_the_paper(actor, critic, data[:7]))
    data = padded(data, torch.arange(10) < 7)
    assert_same(results(loss, data), results(loss, given))
    assert_no_nan_in_backward(loss, data, data[MASK])


def test_the_ratio_is_1_where_no_action_is_legal():
    estimator = build(rho_thresh=5.0)
    data = rollout(estimator.actor_network, (1,))
    data["action_mask"][0], data["action_log_prob"][0] = False, torch.nan
    expected = safe.TD0Estimator(gamma=GAMMA, value_network=estimator.value_network)(data.copy())
    close(estimator(data)["advantage"], expected["advantage"])


def test_a_chain_is_scored_along_its_stored_actions():
    actor = ProbabilisticTensorDictSequential(*picks(), return_composite=True)
    estimator, data = build(actor=actor, c_thresh=1.0), rollout(masked_actor(safe))
    estimator.set_keys(sample_log_prob=actor.log_prob_keys)
    with torch.no_grad():
        actor(data)
    gae = safe.GAE(gamma=GAMMA, lmbda=1.0, value_network=estimator.value_network)
    close(estimator(data.copy())["value_target"], gae(data)["value_target"])


def test_its_in_keys_are_enough():
    estimator = build()
    data = rollout(estimator.actor_network)
    close(estimator(data.select(*estimator.in_keys))["advantage"], estimator(data)["advantage"])
    with pytest.raises(KeyError, match="sample_log_prob"):
        estimator(data.exclude("action_log_prob"))
