"""`MaskedRunningNorm`, against float64 statistics of the rows that count."""

import copy

import pytest
import torch
from torch import nn

import torchrl_safe as safe
from builders.batches import q_batch
from builders.networks import masked_actor, mlp, q_network, reads
from builders.q_learning import build_dqn
from support import ACTIONS, FEATURES, FLOATS, NAN, close
from torchrl_safe import MaskedRunningNorm
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")


def standardized(x, seen):
    seen = torch.cat(seen).double()
    return (x.double() - seen.mean(0)) / (seen.var(0, correction=0) + 1e-8).sqrt()


@pytest.mark.parametrize("dtype", FLOATS)
def test_it_follows_all_the_rows_that_have_counted(dtype):
    norm, seen = MaskedRunningNorm(3).to(dtype), []
    for step, share in enumerate([0, 0.5, 1, 0, 0.3]):
        x, mask = (torch.randn(4, 5, 3) + step).to(dtype), torch.rand(4, 5) < share
        seen.append(x[mask])
        out = norm(x.masked_fill(~mask.unsqueeze(-1), NAN), mask)
        assert out.dtype == dtype and not out[~mask].any()
        if mask.any():
            close(out[mask], standardized(x[mask], seen), 8 * torch.finfo(dtype).eps)
    assert norm.count == len(torch.cat(seen))
    close(norm.mean, torch.cat(seen).double().mean(0), 1e-6)


def test_a_small_spread_far_from_0_survives_float32():
    norm, seen = MaskedRunningNorm(1), [1000 + 0.1 * torch.randn(50, 1) for _ in range(40)]
    for x in seen:
        out = norm(x)
    close(out, standardized(x, seen), 5e-3)


def test_it_learns_in_training_mode_only_and_is_restored_by_its_state_dict():
    norm, other, seen, x = (MaskedRunningNorm(3), MaskedRunningNorm(3), *torch.randn(2, 9, 3))
    close(norm.eval()(x), x)
    norm.train()(seen)
    close(norm.eval()(x), standardized(x, [seen]))
    other.load_state_dict(norm.state_dict())
    close(other(x), standardized(x, [seen, x]))


@pytest.mark.parametrize("mask", [[1, 0], [0.5, 0.0], [[True, False]]], ids=str)
def test_a_mask_broadcasts_and_is_no_weight(mask):
    x, norm = torch.randn(4, 2, 3), MaskedRunningNorm(3)
    close(norm(x, torch.tensor(mask))[:, 0], standardized(x[:, 0], [x[:, 0]]), 1e-5)
    assert norm.count == 4


def test_a_single_row_of_integers():
    norm = MaskedRunningNorm(2)
    close(norm(torch.tensor([1, 5])), [0, 0])
    close(norm(torch.tensor([3, 1]), torch.tensor(True)), [1, -1])


def test_the_statistics_are_constants_to_the_gradient_and_nothing_leaks():
    norm, mask = MaskedRunningNorm(3), torch.arange(6) < 4
    x = torch.randn(6, 3, requires_grad=True)
    out = norm(x, mask)
    norm(torch.randn(6, 3))  # learns again before the backward pass
    close(torch.autograd.grad(out.sum(), x)[0], mask[:, None] / x[:4].std(0, correction=0), 1e-5)
    inputs = {"x": x.detach(), "mask": mask}
    assert_no_leak(lambda data: copy.deepcopy(norm)(data["x"], data["mask"]), inputs, "mask")


def test_a_nan_that_counts_shows():
    assert MaskedRunningNorm(2)(torch.tensor([[1, NAN], [2, 3]]))[:, 1].isnan().all()


def test_it_compiles_whole(pytestconfig):
    norm, x, mask = MaskedRunningNorm(3), torch.randn(6, 3), torch.arange(6) < 4
    compiled = torch.compile(norm, fullgraph=True, backend=pytestconfig.getoption("backend"))
    close(compiled(x, mask)[:4], standardized(x[:4], [x[:4]]), 1e-5)
    assert norm.count == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MaskedRunningNorm(0), "`features` must be an integer"),
        (lambda: MaskedRunningNorm(3, eps=-1), "`eps` must be"),
        (lambda: MaskedRunningNorm(3)(torch.ones(3, 2)), r"`x` must have shape \[..., 3\]"),
        (lambda: MaskedRunningNorm(3)(torch.ones(2, 3), torch.ones(2, 3)), "`mask` has shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def normalised(norm, size, key):
    return reads(mlp(size).insert(0, norm), "observation", key)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # on CUDA it would end the context
@pytest.mark.parametrize("copy_in", ["a target network", "an ensemble", "a loss that was cast"])
def test_a_losss_old_copy_of_the_statistics_is_refused(copy_in):
    norm, data = MaskedRunningNorm(FEATURES).eval(), q_batch()
    norm.update(torch.randn(4, FEATURES))
    net = normalised(norm, ACTIONS, "action_value")
    if copy_in == "an ensemble":
        loss = safe.DiscreteSACLoss(
            masked_actor(safe), net, action_space="categorical", num_actions=ACTIONS
        )
    else:
        options = {"action_space": "categorical", "delay_value": "target" in copy_in}
        loss = safe.DQNLoss(q_network(net), **options)
    if "cast" in copy_in:
        loss, data = loss.double(), data.apply(lambda x: x.double() if x.is_floating_point() else x)
    assert loss(data).isfinite().all()
    norm.update(data["observation"])
    with pytest.raises(RuntimeError, match="an old copy of its statistics"):
        loss(data)


def test_a_loss_without_copies_follows_the_statistics():
    norm, data, plain = MaskedRunningNorm(FEATURES).eval(), q_batch(), mlp(ACTIONS)
    networks = (
        reads(x, "observation", "action_value") for x in (nn.Sequential(norm, plain), plain)
    )
    inside, outside = (build_dqn(safe, q_network(x), delay_value=False) for x in networks)
    norm.train()(seen := 100 + data["observation"])
    norm.eval()
    given = data.clone()
    for step in (given, given["next"]):
        step["observation"] = standardized(step["observation"], [seen]).float()
    close(inside(data)["loss"], outside(given)["loss"], 1e-4)


def test_learning_under_vmap_is_refused_with_the_cure():
    with pytest.raises(RuntimeError, match="Call its eval"):
        torch.vmap(MaskedRunningNorm(FEATURES))(torch.randn(2, 3, FEATURES))
