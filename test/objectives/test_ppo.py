"""The PPO family against stock TorchRL: nothing masked, padded, and poisoned."""

import pytest
import torch
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import batch
from builders.networks import masked_actor, mlp, reads, sampler
from builders.on_policy import build
from support import (
    ACTIONS,
    MASK,
    NAN,
    assert_no_nan_in_backward,
    assert_same,
    close,
    padded,
    results,
    results_when_swapped,
    since,
    stock,
    twins,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

FAMILY = ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss"]
KEEP = [True] * 5 + [False] * 3
every_loss = pytest.mark.parametrize("name", FAMILY)


def pair(name="ClipPPOLoss", **options):
    return twins(lambda library: build(library, name, **options))


def valid_rows(found):
    """Per-row outputs without the padding, which must hold 0."""
    for key in ("loss_objective", "loss_entropy", "loss_critic", "kl"):
        if key in found and found[key].ndim:
            assert not found[key][5:].any()
            found[key] = found[key][:5]
    return found


@every_loss
def test_one_hot_actions(name):
    ours, theirs = pair(name, one_hot=True)
    data = batch(ours.actor_network)
    assert_same(valid_rows(results(ours, padded(data, KEEP))), results(theirs, data[:5]))
    assert_no_leak(ours, padded(data.exclude("next"), KEEP), MASK)


@every_loss
@pytest.mark.parametrize("one_hot", [False, True])
def test_torchrl_distribution_under_our_loss(name, one_hot):
    def actor(library):
        return masked_actor(stock, one_hot, **({"neg_inf": -torch.inf} if library is safe else {}))

    ours, theirs = twins(lambda library: build(library, name, actor=actor(library)))
    data = batch(ours.actor_network)
    assert_same(valid_rows(results(ours, padded(data, KEEP))), results(theirs, data[:5]))


@every_loss
@pytest.mark.parametrize("rows", [8, 0])
def test_nothing_valid_gives_zeros(name, rows):
    loss = build(safe, name, normalize_advantage=True, clip_value=0.2)
    data = batch(loss.actor_network)[:rows]
    data["observation"][:] = NAN
    found = results(loss, padded(data, [False] * rows))
    assert not any(x.any() for key, x in found.items() if not key.startswith("buffer"))
    assert found.get("buffer beta", 1) == 1


@every_loss
def test_rows_without_a_legal_action_train_the_critic_only(name):
    ours, theirs = pair(name, normalize_advantage=True)
    data = batch(ours.actor_network)
    whole, part = results(theirs, data), results(pair(name, normalize_advantage=True)[1], data[:5])
    data["action_mask"][5:], data["action"][5:] = False, -1
    data["action_log_prob"][5:] = data["advantage"][5:] = data["logits"][5:] = NAN
    is_critics = lambda key: "critic" in key or key == "explained_variance"  # noqa: E731
    expected = {key: (whole if is_critics(key) else part)[key] for key in whole}
    assert_same(valid_rows(results(ours, data)), expected)


@pytest.mark.parametrize(
    ("advantage", "old"), [(1.0, -300.0), (1.0, -3000.0), (0.0, -3000.0), (-1.0, 3000.0)]
)
def test_a_clipped_row_has_no_gradient_even_after_overflow(advantage, old):
    loss = build(safe, entropy_bonus=False, critic_coeff=0.0)
    data = batch(loss.actor_network, (1,)).float()
    data["advantage"][:], data["action_log_prob"][:] = advantage, old
    found = results(loss.float(), data)
    close(found["loss_objective"], -advantage * (1.2 if advantage > 0 else 0.8))
    close(found["ESS"], 1)
    assert not any(x.any() for key, x in found.items() if key.startswith("grad"))


def test_a_single_advantage_normalises_to_zero():
    loss = build(safe, normalize_advantage=True)
    assert loss(batch(loss.actor_network, (1,)))["loss_objective"] == 0


@every_loss
@pytest.mark.parametrize("key", ["observation", "advantage", "action_log_prob"])
def test_nan_that_counts_shows(name, key):
    loss = build(safe, name, normalize_advantage=True)
    data = padded(batch(loss.actor_network), KEEP)
    data[key][0] = NAN
    assert loss(data)["loss_objective"].isnan()


@every_loss
@pytest.mark.parametrize("has_advantage", [True, False])
def test_the_callers_data_is_kept(name, has_advantage):
    loss = build(safe, name)
    data = padded(batch(loss.actor_network), KEEP)
    data = data if has_advantage else data.exclude("advantage", "value_target")
    before = data.clone()
    loss(data.lock_())
    assert set(data.keys(True, True)) == set(before.keys(True, True))
    assert (data == before).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float32])
@pytest.mark.parametrize("key", [MASK, "shifted_valid", ("my", "mask")])
def test_mask_keys_and_dtypes(key, dtype):
    ours, theirs = pair()
    if key == ("my", "mask"):
        ours.loss_mask_key = key
    data = batch(ours.actor_network)
    mask = (torch.tensor(KEEP) * torch.arange(1, 9)).to(dtype).unsqueeze(-1)
    assert_same(results(ours, data.copy().set(key, mask)), results(theirs, data[:5]))


def test_both_usual_masks_apply_and_none_turns_them_off():
    ours, theirs = pair()
    data = batch(ours.actor_network)
    masked = padded(data, KEEP).set("shifted_valid", torch.arange(8) > 0)
    assert_same(results(ours, masked), results(theirs, data[1:5]))
    ours.loss_mask_key = None
    assert_same(results(ours, masked), results(theirs, data))


@every_loss
@pytest.mark.parametrize("estimator", ["TD0", "TD1", "TDLambda", "GAE"])
def test_built_in_estimators(name, estimator):
    ours, theirs = pair(name)
    for loss in (ours, theirs):
        loss.make_value_estimator(ValueEstimators[estimator], gamma=0.9)
    ours.loss_mask_key = "valid"
    data = batch(ours.actor_network).exclude("advantage", "value_target", "state_value")
    masked = data.copy().set("valid", torch.tensor(KEEP))
    assert_same(valid_rows(results(ours, masked)), results(theirs, data[:5]), tol=1e-6)
    if name == "ClipPPOLoss":
        assert_no_leak(ours, masked, "valid")


def test_an_estimator_that_is_not_ours_gets_cleared_data():
    ours, theirs = pair()
    for loss in (ours, theirs):
        loss.make_value_estimator(
            stock.GAE(gamma=0.9, lmbda=0.8, value_network=loss.critic_network)
        )
    data = batch(ours.actor_network).exclude("advantage", "value_target", "state_value")
    data["next", "done"][4] = data["next", "terminated"][4] = False
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
    assert_no_leak(ours, padded(data, KEEP), MASK)


@since(14)
def test_advantage_norm_learns_from_valid_rows_only():
    ours, theirs = twins(lambda lib: build(lib, advantage_norm=stock.RunningValueNorm()))
    data = batch(ours.actor_network).exclude("advantage", "value_target", "state_value")
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
    ours(padded(data, [False] * 8))
    assert ours.advantage_norm.count == 5
    data = padded(batch(ours.actor_network), KEEP)
    assert_no_nan_in_backward(ours, data, data[MASK])


@every_loss
def test_keyword_tensors(name):
    ours, theirs = pair(name)
    data = batch(ours.actor_network).exclude("state_value")
    flat = data.select(*theirs.in_keys).flatten_keys("_")
    assert set(ours.in_keys) == set(theirs.in_keys)
    assert ours.out_keys == theirs.out_keys
    torch.testing.assert_close(ours(**flat), theirs(**flat))


def test_replaced_parameters_are_the_ones_used():
    ours, theirs = pair()
    for loss in (ours, theirs):
        loss.actor_network[0].module[0].weight = torch.nn.Parameter(torch.zeros(8, 5))
    data = batch(ours.actor_network)
    assert_same(results(ours, data), results(theirs, data))


def test_no_critic_and_the_keyword_names():
    ours, theirs = twins(
        lambda lib: lib.ClipPPOLoss(
            actor=masked_actor(lib), critic=None, device=torch.get_default_device()
        )
    )
    data = batch(ours.actor_network)
    assert_same(results(ours, data), results(theirs, data))
    with pytest.raises(KeyError, match="pass a critic"):
        ours(data.exclude("advantage"))


def test_asymmetric_clip_by_formula():
    loss = build(safe, clip_epsilon=(0.1, 0.3), reduction="none")
    data = batch(loss.actor_network, (64,))
    log_prob = loss.actor_network.get_dist(data.copy()).log_prob(data["action"])
    ratio, advantage = (log_prob - data["action_log_prob"]).exp(), data["advantage"][:, 0]
    expected = -torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.3) * advantage)
    close(loss(data)["loss_objective"], expected)


def test_a_value_clip_of_zero_is_off():
    ours, theirs = pair(clip_value=0.0)
    data = batch(ours.actor_network)
    close(ours(data)["loss_critic"], theirs(data)["loss_critic"])


def test_each_network_runs_once():
    loss, calls = build(safe, "KLPENPPOLoss"), []
    data = batch(loss.actor_network)
    for net in (loss.actor_network[0], loss.critic_network):
        net.module.register_forward_hook(lambda module, *_: calls.append(module))
    loss(data)
    assert len(calls) == len(set(calls)) == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"entropy_coef": 0.1}, TypeError, "no argument.*entropy_coef.*accepts"),
        ({"reduction": "avg"}, ValueError, "`reduction` must be one of"),
        ({"loss_critic_type": "huber"}, ValueError, "`loss_critic_type` must be one of"),
        ({"loss_mask_key": 3}, ValueError, "`loss_mask_key` must be"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        build(safe, **options)


@pytest.mark.parametrize(
    ("key", "change", "error", "message"),
    [
        ("advantage", lambda x: x[:, 0], ValueError, "`advantage` has shape"),
        ("action_log_prob", lambda x: x[:, None], ValueError, "stored log-probs"),
        ("action_log_prob", lambda x: x.requires_grad_(), RuntimeError, "requires grad"),
        ("action_log_prob", None, KeyError, "sample_log_prob.*set_keys"),
        ("action", lambda x: torch.eye(ACTIONS)[x], ValueError, "one-hot"),
        ("action", lambda x: x[:, None], ValueError, "as the actor wrote"),
        ("action", lambda x: x.double().requires_grad_(), RuntimeError, "requires grad"),
        ("action_mask", None, KeyError, "`action mask` entry"),
        ("value_target", None, KeyError, "value_target"),
        ("logits", None, KeyError, "at collection"),
        (MASK, lambda x: x.log(), RuntimeError, "additive mask"),
        (MASK, lambda x: x[:, None].expand(8, 3), ValueError, "loss_mask_key"),
    ],
)
def test_bad_data(key, change, error, message, device):
    if device.type == "cuda" and message == "additive mask":
        pytest.skip("a failed assertion ends the CUDA context")
    loss = build(safe, "KLPENPPOLoss" if key == "logits" else "ClipPPOLoss")
    data = padded(batch(loss.actor_network), KEEP)
    data = data.exclude(key) if change is None else data.set(key, change(data[key]))
    with pytest.raises(error, match=message):
        loss(data)


def test_a_missing_named_mask_is_an_error():
    loss = build(safe, loss_mask_key="alive")
    with pytest.raises(KeyError, match=r"loss_mask_key.*alive"):
        loss(batch(loss.actor_network))


def test_exclude_dims_out_of_range_or_complete():
    loss = build(safe, normalize_advantage=True, normalize_advantage_exclude_dims=(2,))
    data = batch(loss.actor_network)
    with pytest.raises(ValueError, match="must name dimensions"):
        loss(data)
    loss.normalize_advantage_exclude_dims = (0, 1)
    with pytest.warns(UserWarning, match="nothing to normalise"):
        unchanged = loss(data)["loss_objective"]
        assert_no_nan_in_backward(loss, padded(data, KEEP), torch.tensor(KEEP))
    loss.normalize_advantage = False
    close(unchanged, loss(data)["loss_objective"])


def test_validation_names_a_forbidden_action_but_not_the_padding():
    loss = build(safe, actor=masked_actor(safe, validate_args=True))
    data = padded(batch(loss.actor_network), KEEP)
    data["action"][5:] = 3
    assert loss(data)["loss_objective"].isfinite()
    data["action_mask"][0] = torch.arange(ACTIONS) != data["action"][0]
    with pytest.raises(ValueError, match="forbidden by their own mask"):
        loss(data)


def unmasked_actor():
    return sampler(reads(mlp(ACTIONS), "observation", "logits"), safe.MaskedCategorical, ["logits"])


def test_loss_critic_is_zero_where_masked():
    ours, theirs = pair()
    data = batch(ours.actor_network)
    expected = torch.cat([theirs.loss_critic(data[:5])[0], torch.zeros(3, 1)])
    close(ours.loss_critic(padded(data, KEEP))[0], expected)


@since(14)
def test_the_kl_from_a_delayed_actor_is_zero_where_masked():
    loss = build(safe, "KLPENPPOLoss", actor=unmasked_actor(), delay_actor=True)
    kl = loss(padded(batch(loss.actor_network), KEEP))["kl"]
    assert (kl[:, 0] != 0).tolist() == KEEP


@pytest.mark.parametrize("seed", range(12, 20))
def test_half_precision_does_not_overflow(seed):
    torch.manual_seed(seed)
    actor = sampler(
        reads(mlp(ACTIONS), "observation", "logits"), torch.distributions.Categorical, ["logits"]
    )
    loss = build(safe, "PPOLoss", actor=actor, loss_critic_type="l2")
    data = batch(actor).apply(lambda x: x.half() if x.is_floating_point() else x)
    data["value_target"] *= 1000
    data["action_log_prob"] -= 15
    data["advantage"].abs_()  # a sum that cancels has no relative precision
    expected = loss(data.apply(lambda x: x.double() if x.is_floating_point() else x))
    found = results(loss.half(), data)
    for key in ("loss_objective", "loss_critic", "explained_variance"):
        close(found[key], expected[key], 2e-2)


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_nan_action_shows_only_where_it_counts(one_hot):
    loss = safe.ClipPPOLoss(
        masked_actor(safe, one_hot), reads(mlp(1), "observation", "state_value")
    )
    data = batch(loss.actor_network)
    data["action"] = data["action"].double()
    data["action"][-1] = NAN
    assert loss(data)["loss_objective"].isnan()
    assert_same(results(loss, padded(data, KEEP)), results(loss, data[:5]))


@every_loss
def test_parameters_swapped_into_the_loss_are_used(name):
    ours, theirs = pair(name)
    data = batch(ours.actor_network, legal=1)
    assert_same(results_when_swapped(ours, data), results_when_swapped(theirs, data))


def test_a_clip_range_above_1_has_an_upper_bound_alone():
    loss = build(safe, clip_epsilon=1.5)
    data = batch(loss.actor_network, (4,))
    ratio = torch.tensor([0.01, 0.01, 10, 10])
    log_prob = loss.actor_network.get_dist(data.copy()).log_prob(data["action"]).detach()
    data["action_log_prob"] = log_prob - ratio.log()
    data["advantage"] = torch.tensor([[1.0], [-2], [1], [-2]])
    out = loss(data)
    close(out["loss_objective"], -(0.01 - 0.02 + 2.5 - 20) / 4)
    close(out["clip_fraction"], 0.5)


@pytest.mark.parametrize(("share", "factor"), [(0.6, 0.5), (0.7, 1), (1.4, 1), (1.6, 2)])
def test_beta_stays_within_a_factor_of_1_5_of_the_target(share, factor):
    loss = safe.KLPENPPOLoss(masked_actor(safe), reads(mlp(1), "observation", "state_value"))
    data = batch(loss.actor_network)
    loss.dtarg = loss(data)["kl"].mean().item() / share
    before = loss.beta.item()
    loss(data)
    assert loss.beta == factor * before
