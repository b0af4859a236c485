"""cuDNN moves a recurrent layer's weights to a new buffer, which cuts off any alias of them."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import torchrl_safe as safe
from builders.networks import masked_actor, reads
from builders.recurrent import (
    CONTINUOUS,
    DISCRETE,
    ON_POLICY,
    SIZE,
    Critic,
    build,
    episodes,
    memory,
)
from conformance.rows import ROWS
from support import ACTIONS, VERSION, assert_same, stock

pytestmark = pytest.mark.filterwarnings("ignore")


def flatten_as_cudnn_does(layer):
    for weight in layer._flat_weights:
        weight.data_ptr()  # to look for overlaps, which fails under `vmap`
        weight.data = weight.detach().clone()


def after_training(loss, data):
    optimizer = torch.optim.SGD([x for x in loss.parameters() if x.requires_grad], lr=0.1)
    has_targets = any(name.startswith("target_") for name, _ in loss.named_children())
    updater = stock.SoftUpdate(loss, eps=0.5) if has_targets else None
    torch.manual_seed(2)
    for _ in range(3):
        terms = {key: x for key, x in loss(data.clone()).items() if key.startswith("loss")}
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()
        if updater:
            updater.step()
    return terms | dict(loss.named_parameters())


def assert_trains_alike(make, data, monkeypatch):
    expected = after_training(make(), data)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_as_cudnn_does)
    assert_same(after_training(make(), data), expected)


@pytest.mark.parametrize("name", DISCRETE + ON_POLICY + CONTINUOUS[: 8 if VERSION >= 14 else 7])
@pytest.mark.usefixtures("float64")
def test_a_loss_trains_as_it_does_on_the_cpu(name, monkeypatch):
    gru = memory(safe)
    assert_trains_alike(lambda: build(name, gru), episodes(gru, name), monkeypatch)


def actor_and_critic(kind, is_shared, **options):
    torch.manual_seed(1)
    first = memory(safe)
    second = first if is_shared else memory(safe)
    if "DDPG" in kind.__name__:
        actor = TensorDictSequential(first, reads(nn.Linear(SIZE, 2), "features", "action"))
        head = TensorDictModule(Critic(SIZE + 2, 1), ["features", "action"], ["state_action_value"])
        loss = kind(actor, TensorDictSequential(second, head), **options)
        loss.make_value_estimator(gamma=0.9)
        return loss
    logits = TensorDictSequential(first, reads(nn.Linear(SIZE, ACTIONS), "features", "logits"))
    critic = TensorDictSequential(second, reads(nn.Linear(SIZE, 1), "features", "state_value"))
    loss = kind(masked_actor(safe, module=logits), critic, **options)
    loss.make_value_estimator(gamma=0.9)
    return loss


@pytest.mark.parametrize("name", ["DDPG", "ClipPPO", "A2C"])
@pytest.mark.usefixtures("float64")
def test_any_masked_class_does(name, monkeypatch):
    kind = safe.masked(getattr(stock, f"{name}Loss"))
    data = episodes(memory(safe), name)
    assert_trains_alike(lambda: actor_and_critic(kind, False), data, monkeypatch)


@pytest.mark.parametrize("then", [lambda x: x, copy.deepcopy, nn.Module.double])
@pytest.mark.parametrize("separate_losses", [False, True])
@pytest.mark.parametrize("name", ["DDPG", "ClipPPO"])
@pytest.mark.usefixtures("float64")
def test_a_critic_follows_the_memory_that_it_shares(name, separate_losses, then, monkeypatch):
    def make():
        kind = getattr(safe, f"{name}Loss")
        return then(actor_and_critic(kind, True, separate_losses=separate_losses))

    assert_trains_alike(make, episodes(memory(safe), name), monkeypatch)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.since <= VERSION])
def test_no_module_keeps_detached_parameters(name):
    module = ROWS[name].build(safe)
    module(ROWS[name].data((8,)))
    assert not vars(module).get("_cache")
