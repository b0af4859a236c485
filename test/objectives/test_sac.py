"""Discrete SAC against stock TorchRL and against float64 sums over the legal actions."""

import math

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import batch
from builders.networks import masked_actor, mlp, reads, sampler
from builders.q_learning import build_sac as build
from support import ACTIONS, MASK, NAN, assert_same, close, padded, results, stock, twins
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3


def pair(**options):
    return twins(lambda library: build(library, **options))


def test_equals_a_sum_over_the_legal_actions():
    loss = build(safe, target_entropy="auto", target_entropy_weight=0.5, alpha_init=0.3)
    data = batch(loss.actor_network)
    critics = [loss.qvalue_network_params[i]["module"] for i in range(2)]
    hidden = [(data["observation"] @ p["0", "weight"].T + p["0", "bias"]).tanh() for p in critics]
    q = torch.minimum(
        *(h @ p["2", "weight"].T + p["2", "bias"] for h, p in zip(hidden, critics, strict=True))
    )
    logits = loss.actor_network[0].module(data["observation"])
    rows = []
    for row, legal in enumerate(data["action_mask"]):
        log_p = logits[row, legal].log_softmax(0)
        entropy = -(log_p.exp() * log_p).sum()
        actor = (log_p.exp() * (0.3 * log_p - q[row, legal])).sum()
        alpha = math.log(0.3) * (entropy - 0.5 * math.log(legal.sum()))
        rows.append(torch.stack([actor, alpha, entropy]))
    out = loss(data)
    found = torch.stack([out["loss_actor"], out["loss_alpha"], out["entropy"]])
    close(found, torch.stack(rows).mean(0), 1e-9)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(("distribution", "losses"), [(safe, stock), (stock, safe)])
def test_either_half_cures_the_nan(distribution, losses, one_hot):
    space = "one-hot" if one_hot else "categorical"
    _, expected = pair(action_space=space)
    torch.manual_seed(1)
    mixed = build(
        losses, masked_actor(distribution, one_hot, neg_inf=-math.inf), action_space=space
    )
    data = batch(mixed.actor_network)
    assert_same(results(mixed, data), results(expected, data))
    broken = build(stock, masked_actor(stock, one_hot, neg_inf=-math.inf), action_space=space)
    assert broken(data)["loss_actor"].isnan()


def test_an_unmasked_categorical():
    def actor():
        net = reads(mlp(ACTIONS), "observation", "logits")
        return sampler(net, torch.distributions.Categorical, ["logits"])

    ours, theirs = twins(lambda library: build(library, actor(), target_entropy="auto"))
    data = batch(ours.actor_network)
    assert_same(results(ours, data), results(theirs, data))
    assert not ours.actor_loss(padded(data, KEEP))[1]["log_prob"][5:].any()


@pytest.mark.parametrize("library", [safe, stock])
def test_indices_equal_the_dense_mask(library):
    def sparse():
        net = reads(mlp(ACTIONS), "observation", "logits")
        options = {"distribution_kwargs": {"padding_value": -1}}
        return sampler(net, library.MaskedCategorical, ["logits", "indices"], **options)

    torch.manual_seed(1)
    listed = build(safe, sparse(), target_entropy="auto")
    dense, _ = pair(target_entropy="auto")
    data = batch(dense.actor_network)
    data["action_mask"][0] = False
    for step in (data, data["next"]):
        step["indices"] = torch.where(step["action_mask"], torch.arange(ACTIONS), -1).flip(-1)
    assert_same(results(listed, padded(data, KEEP)), results(dense, padded(data, KEEP)))


class PoisonedCritic(torch.nn.Module):
    def __init__(self, poison):
        super().__init__()
        self.net, self.poison = mlp(ACTIONS), poison

    def forward(self, observation, mask):
        first = (torch.arange(ACTIONS) == 0) & ~mask.any(-1, keepdim=True)
        return torch.where(mask | first, self.net(observation), self.poison)


@pytest.mark.parametrize("space", ["categorical", "one-hot"])
@pytest.mark.parametrize("poison", [NAN, math.inf, -math.inf])
def test_illegal_q_values_are_never_read(space, poison):
    found = []
    for value in (0.0, poison):
        torch.manual_seed(1)
        keys = (["observation", "action_mask"], ["action_value"])
        loss = build(
            safe, critic=TensorDictModule(PoisonedCritic(value), *keys), action_space=space
        )
        data = batch(loss.actor_network)
        data["action_mask"][0] = data["next", "action_mask"][1] = False
        data["action"][0] = 3
        found.append(results(loss, data))
    assert_same(*found, tol=0)


def test_a_terminated_steps_next_state_is_not_even_looked_up():
    table = lambda target: reads(torch.nn.Embedding(3, ACTIONS), "cell", target)  # noqa: E731
    loss = build(safe, masked_actor(safe, module=table("logits")), table("action_value"))
    data = batch(masked_actor(safe)).set("cell", torch.arange(8) % 3)
    data["next", "cell"] = torch.where(data["next", "terminated"][:, 0].fill_(True), 99, 0)
    assert loss(data)["loss_qvalue"].isfinite()


def test_rows_without_a_legal_action_train_the_critics_only():
    ours, theirs = pair()
    data = batch(ours.actor_network)
    data["action"][5:] = 0
    whole, part = results(theirs, data), results(theirs, data[:5])
    data["action_mask"][5:], data["action"][5:] = False, -1
    expected = {key: (whole if "qvalue" in key else part)[key] for key in whole}
    assert_same(results(ours, data), expected)


@pytest.mark.parametrize("estimator", ["TD0", "TD1", "TDLambda", "instance"])
def test_value_estimators(estimator):
    ours, theirs = pair()
    for loss in (ours, theirs):
        instance = stock.TDLambdaEstimator(gamma=0.8, lmbda=0.5, value_network=None)
        loss.make_value_estimator(
            instance if estimator == "instance" else ValueEstimators[estimator]
        )
    data = batch(ours.actor_network).select(*ours.in_keys)
    data["next", "done"][4] = data["next", "terminated"][4] = False
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]), tol=1e-6)
    assert_no_leak(ours, padded(data, KEEP), MASK)


def test_an_upstream_encoder_gets_stocks_gradient():
    grads = []
    for loss in pair():
        data = batch(loss.actor_network, legal=1) if not grads else data  # noqa: F821
        observation = data["observation"].clone().requires_grad_()
        out = loss(data.copy().set("observation", observation))
        grads.append(torch.autograd.grad(out["loss_actor"] + out["loss_qvalue"], observation)[0])
    close(*grads, 1e-9)


def test_the_separate_losses_equal_stocks():
    ours, theirs = pair()
    data = batch(ours.actor_network)
    for method, key in (("actor_loss", "log_prob"), ("qvalue_loss", "td_error")):
        loss, extra = getattr(ours, method)(padded(data, KEEP))
        expected_loss, expected_extra = getattr(theirs, method)(data[:5])
        close(loss, expected_loss, 1e-9)
        close(extra[key], torch.cat([expected_extra[key], torch.zeros(3)]), 1e-9)


def test_each_loss_can_go_backward_by_itself():
    loss = build(safe)
    out = loss(padded(batch(loss.actor_network), KEEP))
    for name, owner in (("actor", "actor"), ("qvalue", "qvalue"), ("alpha", "log_alpha")):
        loss.zero_grad()
        out[f"loss_{name}"].backward()
        touched = [key for key, p in loss.named_parameters() if p.grad is not None]
        assert touched
        assert all(key.startswith(owner) for key in touched)


@pytest.mark.parametrize(("randomness", "passes"), [("error", 4), ("same", 5)])
def test_a_network_runs_once_for_each_input_unless_it_may_be_random(randomness, passes):
    loss, calls = build(safe, num_qvalue_nets=1), []
    loss.set_vmap_randomness(randomness)
    data = batch(loss.actor_network)
    for net in (loss.actor_network[0], loss.qvalue_network):
        net.module.register_forward_hook(lambda module, *_: calls.append(module))
    weight = loss.qvalue_network.module[0].weight
    loss(data)
    assert len(calls) == passes
    assert loss.qvalue_network.module[0].weight is weight


def test_scalars_as_non_tensor_data():
    ours, theirs = pair(reduction="none", scalar_output_mode="non_tensor")
    data = batch(ours.actor_network)
    close(ours(data).get_non_tensor("entropy"), theirs(data).get_non_tensor("entropy"))


def test_one_action_and_a_trailing_dimension():
    actor = masked_actor(safe, module=reads(mlp(1), "observation", "logits"))
    critic = reads(mlp(1), "observation", "action_value")
    loss = safe.DiscreteSACLoss(
        actor, critic, action_space="categorical", num_actions=1, delay_qvalue=False
    )
    data = batch(masked_actor(safe)).set("action", torch.zeros(8, 1, dtype=torch.long))
    data["action_mask"] = data["next", "action_mask"] = torch.ones(8, 1)
    assert loss(data)["loss_alpha"] == 0


@pytest.mark.parametrize(
    ("options", "change", "error", "message"),
    [
        ({}, lambda x: torch.eye(ACTIONS)[x], ValueError, "'one-hot' for one-hot"),
        ({"action_space": "one-hot"}, lambda x: x.argmax(-1), ValueError, "'categorical' for ind"),
        ({}, lambda x: x + ACTIONS, RuntimeError, "outside the action space"),
    ],
)
def test_bad_actions(options, change, error, message, device):
    if device.type == "cuda" and error is RuntimeError:
        pytest.skip("a failed assertion ends the CUDA context")
    loss = build(safe, **options)
    data = batch(loss.actor_network)
    with pytest.raises(error, match=message):
        loss(data.set("action", change(data["action"])))


def test_bad_options_and_critics():
    with pytest.raises(ValueError, match="`target_entropy` must be"):
        build(safe, target_entropy="high")
    with pytest.raises(ValueError, match="`loss_function` must be"):
        build(safe, loss_function="huber")
    loss = build(safe, critic=reads(mlp(1), "observation", "action_value"))
    with pytest.raises(ValueError, match="`action_value` has shape"):
        loss(batch(loss.actor_network))


@pytest.mark.parametrize("one_hot", [False, True])
def test_validation_names_a_forbidden_action(one_hot):
    space = "one-hot" if one_hot else "categorical"
    loss = build(safe, masked_actor(safe, one_hot, validate_args=True), action_space=space)
    data = padded(batch(loss.actor_network), KEEP)
    assert loss(data)["loss_qvalue"].isfinite()
    taken = data["action"][0].argmax() if one_hot else data["action"][0]
    data["action_mask"][0] = torch.arange(ACTIONS) != taken
    with pytest.raises(ValueError, match="forbidden by their own mask"):
        loss(data)


@pytest.mark.parametrize("key", ["action_mask", ("next", "action_mask"), "action"])
def test_a_missing_entry_is_named(key):
    loss = build(safe)
    with pytest.raises(KeyError, match=r"`action( mask)?` entry"):
        loss(batch(loss.actor_network).exclude(key))


def test_masks_and_weights_with_a_spare_dimension():
    loss = build(safe)
    data = batch(loss.actor_network).set("priority_weight", torch.rand(8))
    expected = results(loss, data)
    assert_same(
        results(loss, data.set("priority_weight", data["priority_weight"][:, None])), expected
    )
    with pytest.raises(ValueError, match="`priority_weight` has shape"):
        loss(data.copy().set("priority_weight", torch.ones(8, 2)))
    with pytest.raises(ValueError, match=r"`loss_mask_key` has shape \(8, 2\)"):
        loss(padded(data, torch.ones(8, 2)))


def test_skip_done_states_drops_a_truncated_steps_bootstrap_as_stock_does():
    ours, theirs = pair(skip_done_states=True)
    data = batch(ours.actor_network)
    data["next", "done"][0], data["next", "terminated"][0] = True, False
    assert_same(results(ours, data), results(theirs, data))
    with pytest.raises(KeyError, match="`done` entry"):
        ours(data.exclude(("next", "done")))


@pytest.mark.parametrize("seed", range(8))
def test_half_precision_does_not_overflow(seed):
    torch.manual_seed(seed)
    loss = build(safe, loss_function="l2", delay_qvalue=False)
    data = batch(loss.actor_network)
    data["next", "reward"] *= 1000
    expected = loss(data.copy())["loss_qvalue"]
    data = data.apply(lambda x: x.half() if x.is_floating_point() else x)
    close(loss.half()(data)["loss_qvalue"], expected, 1e-2)


@pytest.mark.parametrize("separate_losses", [False, True])
def test_a_trunk_shared_with_the_critics(separate_losses):
    def shared(library):
        trunk = mlp(6)
        actor, critic = (torch.nn.Sequential(trunk, mlp(ACTIONS, 6)) for _ in range(2))
        actor = masked_actor(library, module=reads(actor, "observation", "logits"))
        critic = reads(critic, "observation", "action_value")
        return build(library, actor, critic, separate_losses=separate_losses)

    ours, theirs = twins(shared)
    data = batch(ours.actor_network)
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
    assert_no_leak(ours, padded(data, KEEP), MASK)
