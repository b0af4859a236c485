"""The three comparisons for composite, continuous, shared-trunk and recurrent policies."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
    set_composite_lp_aggregate,
)
from torch import nn
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import torchrl_safe as safe
from builders.batches import act, action_mask, batch, estimates, outcome, state
from builders.networks import masked_actor, mlp, reads, sampler
from builders.q_learning import build_sac
from support import (
    ACTIONS,
    FEATURES,
    MASK,
    NAN,
    VERSION,
    assert_same,
    close,
    needs_new,
    padded,
    results,
    stock,
    twins,
)
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = [True] * 5 + [False] * 3
every_loss = pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss"])


def critic(source="observation", inputs=FEATURES):
    return reads(mlp(1, inputs), source, "state_value")


def assert_three_comparisons(build, make_batch, is_deterministic=True):
    """A loss that samples can be compared with stock only on a batch of the same size."""
    ours, theirs = twins(build)
    data = make_batch(ours.actor_network).exclude("next")
    assert_same(results(ours, padded(data, [True] * 8)), results(theirs, data))
    if is_deterministic:
        found = results(ours, padded(data, KEEP))
        per_row = [k for k in found if k == "kl" or k[0] == "composite_entropy"]
        assert not any(found[key][5:].any() for key in per_row)
        assert_same(found | {key: found[key][:5] for key in per_row}, results(theirs, data[:5]))
    assert_no_leak(ours, padded(data, KEEP), MASK)


def two_headed(library):
    heads = ("move", "shoot")
    nets = [reads(mlp(ACTIONS), "observation", ("params", head, "logits")) for head in heads]
    masks = [reads(nn.Identity(), f"{head}_mask", ("params", head, "mask")) for head in heads]
    options = {
        "distribution_map": dict.fromkeys(heads, library.MaskedCategorical),
        "name_map": {head: ("action", head) for head in heads},
    }
    return sampler(
        TensorDictSequential(*nets, *masks),
        CompositeDistribution,
        ["params"],
        out_keys=[("action", head) for head in heads],
        distribution_kwargs=options,
    )


def two_headed_batch(actor):
    masks = {f"{head}_mask": action_mask(8, ACTIONS) for head in ("move", "shoot")}
    return act(actor, state((8,)).update(masks | estimates((8,))))


@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss"])
@pytest.mark.parametrize(
    "coeff", [0.1, {("action", "move_entropy"): 0.1, ("action", "shoot_entropy"): 0.7}], ids=str
)
def test_a_mask_for_each_head(name, coeff):
    def build(library):
        options = {"entropy_coeff": coeff, "normalize_advantage": True}
        return getattr(library, name)(two_headed(library), critic(), **options)

    assert_three_comparisons(build, two_headed_batch)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_coefficient_for_heads_of_different_shapes_against_stock(reduction):
    """Stock broadcasts one head's rows against the other's, which only a mean undoes."""

    def build(library):
        actor = two_headed(library)
        actor[0][1].module = nn.Sequential(mlp(2 * ACTIONS), nn.Unflatten(-1, (2, -1)))
        coeff = {("action", "move_entropy"): 0.1, ("action", "shoot_entropy"): 0.7}
        return library.ClipPPOLoss(actor, critic(), entropy_coeff=coeff, reduction=reduction)

    def make_batch(actor):
        masks = {"move_mask": action_mask(8, ACTIONS), "shoot_mask": action_mask(8, 2, ACTIONS)}
        return act(actor, state((8,)).update(masks | estimates((8,))))

    if reduction == "mean":
        assert_three_comparisons(build, make_batch)
        return
    loss = build(safe)
    data = make_batch(loss.actor_network)
    heads = loss.actor_network.get_dist(data.copy()).dists
    each = -0.1 * heads["action", "move"].entropy() - 0.7 * heads["action", "shoot"].entropy().sum(
        1
    )
    each = each * torch.tensor(KEEP)
    close(loss(padded(data, KEEP))["loss_entropy"], each if reduction == "none" else each.sum())


@pytest.mark.filterwarnings("ignore:You are using a composite")
def test_heads_with_one_joint_log_prob():
    with set_composite_lp_aggregate(True):
        loss = safe.ClipPPOLoss(two_headed(safe), critic())
        data = two_headed_batch(loss.actor_network)
        dist = loss.actor_network.get_dist(data.copy())
        out = loss(padded(data, KEEP))
        close(out["kl_approx"], (data["sample_log_prob"] - dist.log_prob(data))[:5].mean())
        close(out["entropy"], dist.entropy()[:5].mean())
        assert_no_leak(loss, padded(data, KEEP), MASK)


def test_a_composite_within_a_composite():
    flat = safe.ClipPPOLoss(two_headed(safe), critic())
    data = two_headed_batch(flat.actor_network)
    expected = flat(padded(data, KEEP))["loss_objective"]

    def inner(**params):
        return CompositeDistribution(
            TensorDict(params, [8]), dict.fromkeys(params, safe.MaskedCategorical)
        )

    def outer(params):
        return CompositeDistribution(TensorDict({"action": params}, [8]), {"action": inner})

    flat.actor_network[-1].distribution_class, flat.actor_network[-1].distribution_kwargs = (
        outer,
        {},
    )
    close(flat(padded(data, KEEP))["loss_objective"], expected)


def test_the_kl_of_several_heads_is_exact():
    loss = safe.KLPENPPOLoss(two_headed(safe), critic())
    data = two_headed_batch(loss.actor_network)
    now, expected = loss.actor_network(data.copy()), 0
    for head in ("move", "shoot"):
        p, q = (
            x["params", head, "logits"].masked_fill(~data[f"{head}_mask"], -1e9)
            for x in (data, now)
        )
        expected += (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1, True)
    close(loss(data)["kl"], expected)
    assert_no_leak(loss, padded(data, KEEP), MASK)


def test_a_row_counts_while_any_head_has_a_legal_action():
    ours, theirs = twins(lambda library: library.ClipPPOLoss(two_headed(library), critic_coeff=0.0))
    data = two_headed_batch(ours.actor_network)
    data["move_mask"][:2] = torch.arange(ACTIONS) == 0
    data["action", "move"][:2] = data["action", "move_log_prob"][:2] = 0
    expected = results(theirs, data[:5])
    data["move_mask"][:2], data["action", "move_log_prob"][:2] = False, NAN
    data["action", "move"][:2] = -1
    data["move_mask"][5:] = data["shoot_mask"][5:] = False
    per_row = [key for key in expected if key[0] == "composite_entropy"]
    assert_same(results(ours, data), expected, skip=per_row)


class Joint(torch.distributions.Independent):
    def __init__(self, logits, mask, head):
        super().__init__(head(logits, mask=mask), 1)


@every_loss
def test_independent_over_masked_heads(name):
    def build(library):
        net = reads(
            nn.Sequential(mlp(2 * ACTIONS), nn.Unflatten(-1, (2, -1))), "observation", "logits"
        )
        actor = sampler(
            net, Joint, ["logits", "mask"], distribution_kwargs={"head": library.MaskedCategorical}
        )
        return getattr(library, name)(actor, critic())

    def make_batch(actor):
        legal = 1 if name == "KLPENPPOLoss" else 0.6  # stock's KL has NaN gradients under a mask
        mask = action_mask(8, 2, ACTIONS, legal=legal)
        return act(actor, state((8,)).update(estimates((8,))).set("mask", mask))

    assert_three_comparisons(build, make_batch)


class Beta(torch.distributions.Independent):
    def __init__(self, loc, scale):
        super().__init__(torch.distributions.Beta(loc.exp() + 1, scale + 1), 1)


class Dirichlet(torch.distributions.Dirichlet):
    def __init__(self, loc, scale):
        super().__init__(loc.exp() + scale)


class Unmasked(torch.distributions.Categorical):
    def __init__(self, loc, scale):
        super().__init__(logits=loc * scale)


@every_loss
@pytest.mark.parametrize(
    "kind", [stock.IndependentNormal, stock.TanhNormal, Beta, Dirichlet, Unmasked]
)
def test_policies_without_an_action_mask(name, kind):
    def build(library):
        net = nn.Sequential(mlp(4), NormalParamExtractor())
        actor = sampler(
            TensorDictModule(net, ["observation"], ["loc", "scale"]), kind, ["loc", "scale"]
        )
        return getattr(library, name)(actor, critic(), samples_mc_entropy=2)

    assert_three_comparisons(build, batch, is_deterministic=kind is not stock.TanhNormal)


@every_loss
@pytest.mark.parametrize("part", ["get_value_operator", "get_value_head"])
@pytest.mark.parametrize("separate_losses", [False, True])
def test_a_shared_trunk(name, part, separate_losses):
    def build(library):
        trunk = reads(mlp(6), "observation", "hidden")
        head = masked_actor(library, module=reads(mlp(ACTIONS, 6), "hidden", "logits"))
        both = stock.ActorValueOperator(trunk, head, stock.ValueOperator(mlp(1, 6), ["hidden"]))
        nets = both.get_policy_operator(), getattr(both, part)()
        return getattr(library, name)(*nets, separate_losses=separate_losses)

    assert_three_comparisons(build, batch)


def recurrent(outputs, target):
    gru = stock.GRUModule(FEATURES, 6, in_key="observation", out_key=f"{target}_features")
    return TensorDictSequential(gru, reads(nn.Linear(6, outputs), f"{target}_features", target))


def episodes(lengths):
    """Episodes end to end, with the recurrent state that the collector would have stored."""
    ids = torch.repeat_interleave(torch.tensor(lengths))
    data = state(ids.shape).update(estimates(ids.shape) | {("collector", "traj_ids"): ids})
    data["next"] = state(ids.shape).update(outcome(ids.shape))
    data["is_init"] = ids.diff(prepend=ids[:1] - 1).bool().unsqueeze(-1)
    data["next", "is_init"] = torch.zeros_like(data["is_init"])
    data["next", "done"] = data["is_init"].roll(-1, 0)
    data["next", "terminated"] = data["next", "done"] & (ids == 0).unsqueeze(-1)
    data["recurrent_state"] = data["next", "recurrent_state"] = torch.zeros(len(ids), 1, 6)
    data["action"] = data["action_mask"].byte().argmax(-1)
    return data.set("action_log_prob", -torch.rand(len(ids)) - 0.5)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_recurrent_ppo_on_split_trajectories(side):
    def build(library):
        actor = masked_actor(library, module=recurrent(ACTIONS, "logits"))
        options = {"normalize_advantage": True, "log_explained_variance": False}
        return library.ClipPPOLoss(actor, recurrent(1, "state_value"), **options)

    ours, theirs = twins(build)
    flat = episodes([4, 2, 3]).exclude("next")
    data = split_trajectories(
        flat.copy(), trajectory_key=("collector", "traj_ids"), prefix="collector"
    )
    if side == "left":
        # A slice from the middle of an episode: only the mask says where it starts.
        order = data[MASK].byte().argsort(dim=1, stable=True)
        data = data.gather(1, order).set("is_init", torch.zeros_like(data["is_init"]))
    assert_same(results(ours, data), results(theirs, flat), skip=["ESS"])
    assert_no_leak(ours, data, MASK)


@needs_new
def test_a_recurrent_ppo_on_padded_slices():
    def build(library):
        actor = masked_actor(library, module=recurrent(ACTIONS, "logits"))
        return library.ClipPPOLoss(actor, recurrent(1, "state_value"), log_explained_variance=False)

    ours, theirs = twins(build)
    slices = SliceSampler(
        slice_len=4, traj_key=("collector", "traj_ids"), strict_length=False, pad_output=True
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), sampler=slices, batch_size=24)
    buffer.extend(episodes([6, 2, 3]).cpu())
    data = buffer.sample().reshape(6, 4).to(torch.get_default_device())
    assert not data[MASK].all()
    assert_same(results(ours, data), results(theirs, data[data[MASK]]), skip=["ESS"])
    assert_no_leak(ours, data, MASK)


def test_a_recurrent_sac_and_gae():
    def build(library):
        actor = masked_actor(library, module=recurrent(ACTIONS, "logits"))
        options = {"target_entropy": 0.5, "delay_qvalue": False, "deactivate_vmap": True}
        critics = recurrent(ACTIONS, "action_value")
        loss = library.DiscreteSACLoss(actor, critics, action_space="categorical", **options)
        loss.make_value_estimator()
        values = recurrent(1, "state_value")
        return loss, library.GAE(gamma=0.9, lmbda=0.8, value_network=values, deactivate_vmap=True)

    (ours, our_gae), (theirs, their_gae) = twins(build)
    flat = episodes([4, 2, 3]).exclude("state_value")
    flat["next", "is_init"] = flat["is_init"]
    data = split_trajectories(flat.copy(), prefix="collector")
    assert_same(results(ours, data), results(theirs, flat))
    assert_no_leak(ours, data, MASK)
    with stock.set_recurrent_mode(True):
        close(our_gae(data.clone())["advantage"][data[MASK]], their_gae(flat.clone())["advantage"])
        assert_no_leak(our_gae, data, MASK)


class Cell(nn.Linear):
    """One step of a recurrent network, from the state that was stored with that step."""

    def forward(self, observation, memory, is_init):
        return super().forward(observation + torch.where(is_init, 0, memory))


@pytest.mark.parametrize("name", ["ClipPPOLoss", "DiscreteSACLoss"])
def test_unrelated_steps_do_not_restart_each_other(name):
    def cell(outputs, target):
        keys = ["observation", "memory", "is_init"]
        return TensorDictModule(Cell(FEATURES, outputs), keys, [target])

    def build(library):
        actor = masked_actor(library, module=cell(ACTIONS, "logits"))
        if name == "ClipPPOLoss":
            return library.ClipPPOLoss(actor, cell(1, "state_value"))
        options = {"target_entropy": 0.5, "delay_qvalue": False, "action_space": "categorical"}
        loss = library.DiscreteSACLoss(actor, cell(ACTIONS, "action_value"), **options)
        loss.make_value_estimator()
        return loss

    ours, theirs = twins(build)
    data, keep = episodes([3, 5]), torch.arange(8) % 4 != 0
    for step in (data, data["next"]):
        step["memory"] = torch.randn(8, FEATURES)
    assert_same(results(ours, padded(data, keep)), results(theirs, data[keep]))


def test_nested_keys():
    def build(library):
        loss = library.ClipPPOLoss(
            masked_actor(library, group=("a",)), reads(mlp(1), ("a", "observation"), ("a", "v"))
        )
        loss.set_keys(
            value=("a", "v"),
            advantage=("a", "adv"),
            value_target=("a", "target"),
            reward=("a", "reward"),
        )
        return loss

    ours, theirs = twins(build)
    data = TensorDict({"a": state((8,)), "next": {"a": state((8,)), **outcome((8,))}}, [8])
    data = act(ours.actor_network, data.rename_key_(("next", "reward"), ("next", "a", "reward")))
    assert_same(results(ours, padded(data, KEEP)), results(theirs, data[:5]))
    assert_no_leak(ours, padded(data, KEEP), MASK)


def test_each_heads_entropy_is_zero_where_masked():
    actor = two_headed(safe)
    data = padded(two_headed_batch(actor), KEEP)
    actor[0][-1].module.register_forward_hook(lambda _, __, mask: torch.ones_like(mask))
    entropy = safe.ClipPPOLoss(actor, critic())(data)[
        "composite_entropy", "action", "shoot_entropy"
    ]
    assert (entropy[:, 0] != 0).tolist() == KEEP


class EntropyPerAction(safe.MaskedCategorical):
    def entropy(self):
        return super().entropy() + 1 / self.mask.sum(-1)


@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "DiscreteSACLoss"])
def test_a_subclasses_entropy_is_not_read_in_a_row_with_no_legal_action(name):
    net = reads(mlp(ACTIONS), "observation", "logits")
    actor = sampler(net, EntropyPerAction, {"logits": "logits", "mask": "action_mask"})
    if name == "DiscreteSACLoss":
        loss = build_sac(safe, actor, delay_qvalue=False)
    else:
        loss = getattr(safe, name)(actor, critic(), entropy_coeff=0.5)
    data = batch(actor)
    expected = actor.get_dist(data[:5]).entropy().mean()
    data["action_mask"][5:] = False
    out = loss(data)
    close(out["entropy"], expected)
    if name != "DiscreteSACLoss":
        close(out["loss_entropy"], -0.5 * expected)


NVEC, USES = [3, 2, 4], [[True, True, False], [True, False, True], [True, False, False]]


def several_heads(distribution=safe.MaskedMultiCategorical, **options):
    net = reads(mlp(sum(NVEC)), "observation", "logits")
    keys = {"logits": "logits", "mask": "heads_mask"}
    return sampler(net, distribution, keys, distribution_kwargs={"nvec": NVEC} | options)


class Combinations(stock.MaskedCategorical):
    """TorchRL's distribution over all 24 combinations of the heads' actions."""

    def __init__(self, logits, mask, nvec):
        def outer_sum(x):
            a, b, c = x.split(nvec, -1)
            return (a[..., None, None] + b[..., None, :, None] + c[..., None, None, :]).flatten(-3)

        super().__init__(outer_sum(logits), mask=outer_sum(mask.long()) == 3, neg_inf=-1e9)


def heads_batch(actor):
    mask = torch.cat([action_mask(8, size) for size in NVEC], -1)
    return act(actor, state((8,)).update(estimates((8,))).set("heads_mask", mask))


@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "A2CLoss"])
def test_several_heads_equal_stock_on_their_combinations(name):
    def build(library):
        actor = several_heads() if library is safe else several_heads(Combinations)
        # Before 0.14, stock's A2C cannot take the entropy of a subclass.
        return getattr(library, name)(actor, critic(), entropy_bonus="PPO" in name or VERSION >= 14)

    ours, theirs = twins(build)
    data = heads_batch(ours.actor_network)
    numbered = data.copy().set("action", (data["action"] * torch.tensor([8, 4, 1])).sum(-1))
    found = results(ours, padded(data, KEEP))
    assert_same(
        {k: x[:5] if k == "kl" else x for k, x in found.items()}, results(theirs, numbered[:5])
    )
    assert_no_leak(ours, padded(data, KEEP), MASK)


@every_loss
def test_unused_heads_and_rows_with_no_legal_action_are_masked(name):
    uses = torch.tensor(USES)
    loss = getattr(safe, name)(several_heads(uses=uses), critic_coeff=0.0)
    data = heads_batch(loss.actor_network)
    expected = results(copy.deepcopy(loss), data[:5])
    data["action"].masked_fill_(~uses[data["action"][:, 0]], 99)
    data["heads_mask"][5:], data["action_log_prob"][5:] = False, NAN
    assert_same({k: x[:5] if k == "kl" else x for k, x in results(loss, data).items()}, expected)


def test_sac_refuses_several_heads():
    loss = build_sac(safe, several_heads())
    data = heads_batch(loss.actor_network)
    with pytest.raises(TypeError, match=r"MaskedMultiCategorical.*each combination"):
        loss(data.set("next", data.copy().update(outcome((8,)))))


def test_a2c_with_a_mask_for_each_head_has_ppos_gradient_at_a_ratio_of_1():
    """Stock's A2C takes no composite policy with several actions."""
    ours, theirs = twins(
        lambda lib: (lib.A2CLoss if lib is safe else lib.PPOLoss)(two_headed(lib), critic())
    )
    with torch.no_grad():
        data = ours.actor_network(two_headed_batch(ours.actor_network))
    found, expected = results(ours, padded(data, KEEP)), results(theirs, data[:5])
    assert_same(found, {key: expected[key] for key in found}, skip=["loss_objective"])
    assert_no_leak(ours, padded(data, KEEP), MASK)
