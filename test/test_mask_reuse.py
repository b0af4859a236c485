"""Once a call has returned, the caller may overwrite its masks."""

import pytest
import torch

import torchrl_safe as safe
from builders.batches import action_mask, batch
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_dqn, build_sac
from support import ACTIONS, close, padded, stock

pytestmark = pytest.mark.usefixtures("device")


def test_choosing_without_replacement():
    logits, mask, total = torch.zeros(4, requires_grad=True), torch.ones(4, dtype=torch.bool), 0
    for action in torch.arange(3):
        total = total + safe.MaskedCategorical(logits, mask=mask).log_prob(action)
        mask[action] = False
    total.backward()
    close(logits.grad, [3 / 4, 1 - 1 / 4 - 1 / 3, 1 - 1 / 4 - 1 / 3 - 1 / 2, -13 / 12])


def first(mask):
    return mask.bool().byte().argmax(-1)


FUNCTIONS = {
    "masked_sum": safe.masked_sum,
    "masked_mean": safe.masked_mean,
    "masked_var": safe.masked_var,
    "masked_normalize": safe.masked_normalize,
    "aggregate": lambda x, m: safe.aggregate(x, m, "sequence_mean"),
    "approx_kl": lambda x, m: safe.approx_kl(x, x.flip(0), m),
    "group_advantages": lambda x, m: safe.group_advantages(x, torch.arange(ACTIONS) // 2, m),
    "token_log_probs": lambda x, m: safe.token_log_probs(x, first(m), m[:, 0]),
    "from_hidden": lambda x, m: safe.token_log_probs_from_hidden(x, x, first(m), m[:, 0]),
    "logits": lambda x, m: safe.MaskedCategorical(x, mask=m).entropy(),
    "probs": lambda x, m: safe.MaskedOneHotCategorical(probs=x.exp(), mask=m).logits,
    "heads": lambda x, m: safe.MaskedMultiCategorical(x, nvec=[2, 2], mask=m).entropy(),
}


def gradients(call, masks, leaves, overwrite):
    total = sum(x.square().sum() for x in call() if x.requires_grad)
    for mask in masks if overwrite else ():
        mask.zero_()
    return torch.autograd.grad(total, leaves, materialize_grads=True)


def assert_reusable(call, masks, leaves):
    kept, overwritten = (gradients(call, masks, leaves, overwrite) for overwrite in (False, True))
    assert any(x.any() for x in kept)
    torch.testing.assert_close(overwritten, kept, rtol=0, atol=0)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_functions_and_distributions(name, dtype):
    x, mask = torch.randn(16, ACTIONS, requires_grad=True), action_mask(16, ACTIONS).to(dtype)
    assert_reusable(lambda: [FUNCTIONS[name](x, mask)], [mask], [x])


def test_indices_and_a_distribution_that_is_used_later():
    x, indices = torch.randn(ACTIONS, requires_grad=True), torch.tensor([3, 1])
    assert_reusable(lambda: [safe.MaskedCategorical(x, indices=indices).entropy()], [indices], [x])
    mask = torch.tensor([True, False, True, True])
    dist = safe.MaskedCategorical(x, mask=mask)
    mask.zero_()
    assert dist.mask.tolist() == [True, False, True, True]


def critic():
    return reads(mlp(1), "observation", "state_value")


# The conformance table has each loss with its usual options.
LOSSES = {
    "SAC, with TorchRL's distribution": lambda: build_sac(safe, masked_actor(stock)),
    "PPO": lambda: safe.ClipPPOLoss(masked_actor(safe), critic(), normalize_advantage=True),
    "PPO, with TorchRL's distribution": lambda: safe.KLPENPPOLoss(
        masked_actor(stock), critic(), increment=1, decrement=1
    ),
    "DQN": lambda: build_dqn(safe, double_dqn=True),
    "GAE": lambda: safe.GAE(
        gamma=0.9, lmbda=0.8, value_network=critic(), differentiable=True, auto_reset_env=True
    ),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("is_padded", [False, True])
def test_losses(name, is_padded):
    loss = LOSSES[name]()
    data = batch(masked_actor(safe))
    data["next", "truncated"] = data["next", "done"] & ~data["next", "terminated"]
    if is_padded:
        data = padded(data, [True] * 5 + [False] * 3)
    masks = [x for x in data.values(True, True) if x.dtype == torch.bool]
    leaves = [p for p in loss.parameters() if p.requires_grad]
    if name == "GAE":
        leaves = [data["observation"].requires_grad_()]
    assert_reusable(lambda: list(loss(data.copy()).values(True, True)), masks, leaves)
