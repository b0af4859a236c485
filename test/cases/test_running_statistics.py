"""`MaskedRunningNorm` learns from each row once, however many rows there have been."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchrl_safe as safe
from cases.builders import actor, linear, transitions
from pipelines.games import ACTIONS, FEATURES
from support import close


def test_the_epochs_of_ppo_teach_it_nothing():
    norm = safe.MaskedRunningNorm(FEATURES)
    net = nn.Sequential(norm, nn.Linear(FEATURES, ACTIONS))
    module = TensorDictModule(net, ["observation"], ["logits"])
    policy = actor(module, safe.MaskedCategorical, ["logits"])
    loss = safe.ClipPPOLoss(policy, linear(1, "state_value"))
    loss.make_value_estimator(gamma=0.9, lmbda=0.8)
    with torch.no_grad():
        data = policy(transitions(101))
    for _ in range(4):
        loss(data.copy())["loss_objective"].backward()
    assert norm.count == 101
    close(norm.mean, data["observation"].mean(0))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputation_teaches_it_nothing(use_reentrant):
    norm = safe.MaskedRunningNorm(FEATURES)
    norm(torch.randn(20, FEATURES))
    plain = nn.Sequential(norm, nn.Linear(FEATURES, 1))
    checkpointed, x = copy.deepcopy(plain), (3 + torch.randn(20, FEATURES)).requires_grad_()
    plain(x).square().mean().backward()
    checkpoint(checkpointed, x, use_reentrant=use_reentrant).square().mean().backward()
    assert checkpointed[0].count == 40
    close(checkpointed[1].weight.grad, plain[1].weight.grad)


def stored(count):
    return {"mean": torch.tensor([100.0]), "var": torch.ones(1), "count": torch.tensor(count)}


def test_the_mean_still_moves_after_ten_million_rows():
    norm = safe.MaskedRunningNorm(1)
    norm.load_state_dict(stored(10**7))
    for _ in range(1000):
        norm(torch.full((10, 1), 101.0))
    assert norm.eval()(torch.tensor([[100.0]])).item() == pytest.approx(-1e-3, rel=0.02)


def test_it_works_after_its_statistics_were_assigned():
    norm = safe.MaskedRunningNorm(1)
    norm(torch.randn(20, 1))
    norm.load_state_dict(stored(10), assign=True)
    close(norm.eval()(torch.tensor([[102.0]])), [[2]])


def test_an_ensemble_that_learns_under_vmap_can_still_be_copied():
    norm, x = safe.MaskedRunningNorm(2), torch.randn(3, 4, 2)
    members = TensorDict.from_module(norm).expand(3).clone()

    def run(statistics, rows):
        with statistics.to_module(norm):
            return norm(rows)

    torch.vmap(run)(members, x)
    close(members["mean"], x.mean(1))
    close(copy.deepcopy(norm).mean, [0, 0])
