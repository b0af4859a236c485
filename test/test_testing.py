"""The audit finds what it should, and leaves no trace."""

import collections
import copy
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.utils.checkpoint import checkpoint

import torchrl_safe as safe
from support import MASK, NAN, batch, masked_actor, mlp, padded, reads, stock
from torchrl_safe.testing import assert_no_leak, find_leaks


@pytest.fixture
def inputs():
    return {"x": torch.rand(4, 5) + 1, "mask": torch.tensor([True, True, False, True])}


def ppo(library, name="ClipPPOLoss"):
    critic = reads(mlp(1), "observation", "state_value")
    loss = getattr(library, name)(masked_actor(library), critic, normalize_advantage=True)
    return loss, padded(batch(loss.actor_network), [1, 1, 1, 1, 1, 0, 0, 0])


def test_multiplying_by_the_mask(inputs):
    def fn(d):
        return (d["x"] * d["mask"][:, None]).sum()

    assert {str(leak.value) for leak in find_leaks(fn, inputs, "mask")} == {"nan", "inf", "-inf"}
    with pytest.raises(
        AssertionError, match="nan at the masked positions of 'x' reaches the output"
    ):
        assert_no_leak(fn, inputs, "mask")


@pytest.mark.parametrize("container", [dict, lambda d: TensorDict(d, [4])])
def test_where_applied_too_late(inputs, container):
    net = mlp(1)
    leaks = find_leaks(
        lambda d: net(d["x"])[:, 0].where(d["mask"], 0).sum(), container(inputs), "mask"
    )
    reached = {leak.reached for leak in leaks}
    assert {"the gradient of parameter 'net.0.weight'", "the gradient of input 'x'"} <= reached
    assert "the output" not in reached


def test_a_parameter_that_belongs_to_no_module(inputs):
    weight = torch.ones(5, requires_grad=True)
    leaks = find_leaks(lambda d: (d["x"].detach() @ weight).where(d["mask"], 0), inputs, "mask")
    assert "of shape (5,)" in leaks[0].reached


@pytest.mark.parametrize("wrap", [lambda x: x, float, lambda x: {"a": [x]}, lambda x: x.numpy()])
def test_an_unmasked_mean(inputs, wrap):
    leaks = find_leaks(lambda d: wrap(d["x"].detach().mean()), inputs, "mask")
    assert 1.5 in [leak.value for leak in leaks]


def test_a_gradient_that_a_plain_sum_would_cancel(inputs):
    class Tilt(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.zeros(2)

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].nan_to_num(0, 0, 0) * (grad[0] - grad[1])

    assert find_leaks(lambda d: Tilt.apply(d["x"]), inputs, "mask")


def test_an_index_that_crashes():
    table = torch.nn.Embedding(3, 2)
    inputs = {"ids": torch.tensor([0, 1]), "mask": torch.tensor([1, 0])}
    leaks = find_leaks(
        lambda d: safe.masked_sum(table(d["ids"]), d["mask"][:, None]), inputs, "mask"
    )
    assert {leak.value for leak in leaks} == {2**31 - 1, -100}
    assert "IndexError" in leaks[0].reached


def test_poison_that_is_there_already_hides_nothing(inputs):
    inputs["x"][2] = NAN
    inputs["y"] = inputs["x"].clone()
    leaks = find_leaks(
        lambda d: (d["x"] + d["y"]).detach().sum(-1) @ d["mask"].float(), inputs, "mask"
    )
    assert {leak.input for leak in leaks} == {"x", "y"}


def test_a_mask_that_broadcasts_from_the_right(inputs):
    inputs["mask"] = torch.tensor([1, 0, 1, 1, 1])
    assert not find_leaks(lambda d: safe.masked_mean(d["x"], d["mask"]), inputs, "mask")
    assert find_leaks(lambda d: d["x"].mean(), inputs, "mask")


def test_stock_ppo_leaks_and_ours_does_not():
    leaks = find_leaks(*ppo(stock), MASK)
    found = {(leak.input, leak.reached) for leak in leaks}
    assert ("advantage", "output 'loss_objective'") in found
    assert (
        "observation",
        "the gradient of parameter 'critic_network_params.module.0.weight'",
    ) in found
    assert find_leaks(*ppo(safe), MASK) == []


def test_priorities_and_buffers_are_compared(inputs):
    critic = reads(mlp(4), "observation", "action_value")
    options = {"action_space": "categorical", "num_actions": 4, "delay_qvalue": False}
    loss = stock.DiscreteSACLoss(masked_actor(stock), critic, **options)
    assert "written entry 'td_error'" in {
        leak.reached for leak in find_leaks(loss, ppo(safe)[1], MASK)
    }
    norm = torch.nn.BatchNorm1d(5)
    leaks = find_leaks(lambda d: norm(d["x"]).shape[0], inputs, "mask")
    assert {leak.reached for leak in leaks} == {
        "buffer 'norm.running_mean'",
        "buffer 'norm.running_var'",
    }


def test_randomness_is_held_fixed_and_restored(inputs):
    def noisy(d):
        d["x"].mul_(torch.rand(()) + random.random() + np.random.rand())
        return safe.masked_sum(d["x"], d["mask"][:, None])

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]

    before, x = states(), inputs["x"].clone()
    assert_no_leak(noisy, inputs, "mask")
    assert states() == before
    assert torch.equal(inputs["x"], x)


def test_the_module_and_the_inputs_are_left_as_they_were():
    loss, data = ppo(safe, "KLPENPPOLoss")
    loss(data)["loss_critic"].backward()
    data = data.exclude("advantage")
    weights, original = copy.deepcopy(loss.state_dict()), data.clone()
    grads = [None if p.grad is None else p.grad.clone() for p in loss.parameters()]

    def trains(d):
        out = loss(d)
        out["loss_critic"].backward(retain_graph=True)
        return out

    assert_no_leak(trains, data, MASK)
    assert loss.state_dict().keys() == weights.keys()
    assert loss.beta == weights["beta"]
    torch.testing.assert_close([p.grad for p in loss.parameters()], grads)
    assert set(data.keys(True, True)) == set(original.keys(True, True))
    assert (data == original).all()


def test_an_audit_that_could_prove_nothing_says_so(inputs):
    counter = iter(range(99))
    for fn, message in (
        (lambda d: next(counter), "Two runs"),
        (lambda d: None, "must return"),
        (lambda d: torch.tensor(NAN), "clean run is NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            find_leaks(fn, inputs, "mask")
    with pytest.raises(ValueError, match="nothing to audit"):
        find_leaks(sum, inputs | {"mask": torch.ones(4)}, "mask")
    with pytest.raises(KeyError, match="`mask_key` must name"):
        find_leaks(sum, inputs, "valid")


@pytest.mark.parametrize("steps", [False, True])
def test_a_function_that_goes_backward_itself(inputs, steps):
    net = mlp(1)
    weights, optimizer = copy.deepcopy(net.state_dict()), torch.optim.SGD(net.parameters(), 0.1)

    def train(d):
        loss = safe.masked_mean(net(d["x"])[:, 0], d["mask"])
        loss.backward()
        if steps:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    place = "parameter 'net.0.weight'" if steps else "the .grad of parameter 'net.0.weight'"
    assert place in {leak.reached for leak in find_leaks(train, inputs, "mask")}
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)


def test_gradients_that_cannot_be_compared_are_no_pass(inputs):
    net = mlp(1)

    def spent(d):
        loss = net(d["x"]).sum()
        loss.backward()
        return loss

    for fn in (spent, lambda d: checkpoint(net, d["x"], use_reentrant=True)):
        with pytest.raises(ValueError, match="cannot differentiate"):
            find_leaks(fn, inputs, "mask")
    with torch.inference_mode(), pytest.raises(ValueError, match="inference_mode"):
        find_leaks(spent, inputs, "mask")
    lazy = torch.nn.LazyLinear(1)
    with pytest.raises(ValueError, match="still lazy"):
        find_leaks(lambda d: lazy(d["x"]), inputs, "mask")


NORM = torch.nn.BatchNorm1d(5)


class Trainer:
    def __init__(self):
        self.networks = {"norms": [NORM]}

    @torch.autocast("cpu")
    def count(self, d):
        return len(self.networks["norms"][0](d["x"]))


@pytest.mark.parametrize(
    "fn",
    [
        Trainer().count,
        functools.partial(Trainer.count, Trainer()),
        lambda d: sum(len(NORM(x)) for x in [d["x"]]),
        lambda d, norm=NORM: len(norm(d["x"])),
    ],
)
def test_a_module_at_a_distance_is_watched_and_restored(inputs, fn):
    assert any("running_mean" in leak.reached for leak in find_leaks(fn, inputs, "mask"))
    assert not NORM.running_mean.any()


@pytest.mark.parametrize("other", [torch.ones(2, 5), np.ones((2, 6))])
def test_an_input_that_cannot_be_filled_is_named(other):
    mask = torch.arange(6) < torch.tensor([[6], [4]])
    inputs = {"ids": torch.ones(2, 6).long(), "mask": mask, "other": other}
    with pytest.warns(UserWarning, match="Not audited: 'other'"):
        find_leaks(lambda d: d["other"].mean(), inputs, "mask")


@pytest.mark.parametrize(
    "box", [collections.namedtuple("Box", "x"), dataclasses.make_dataclass("Box", ["x"])]
)
def test_named_containers(inputs, box):
    inputs["box"] = box(inputs.pop("x"))
    leak = find_leaks(lambda d: (1, box(d["box"].x.mean())), inputs, "mask")[0]
    assert leak.input.startswith("box/")
    assert leak.reached.startswith("output '1/")


@pytest.mark.filterwarnings("error:Not audited")
def test_a_lazy_stack_raises_no_false_alarm():
    loss, data = ppo(safe)
    assert_no_leak(loss, lazy_stack([data, data.clone()]), MASK)
