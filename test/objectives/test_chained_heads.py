"""PPO and A2C on actions of several parts, against stock TorchRL and plain arithmetic."""

from collections import OrderedDict

import pytest
import torch
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_composite_lp_aggregate,
)
from torch import nn

import torchrl_safe as safe
from builders.batches import act, action_mask, estimates, q_batch, state
from builders.chains import build, chained, head, hybrid, pick, picks
from builders.networks import mlp, moved, reads, sampler
from builders.q_learning import build_sac
from support import ACTIONS, IS_OLD, NAN, assert_same, close, padded, results, since, stock

pytestmark = pytest.mark.usefixtures("device", "float64")

KEEP = torch.arange(24) % 4 > 0
every_loss = pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "A2CLoss"])


def fresh(legal=0.6, shape=(24,)):
    return state(shape, legal).update(estimates(shape))


def poisoned(data):
    data = data.clone()
    for x in data.values(True, True):
        x[~KEEP] = NAN if x.is_floating_point() else 99
    return padded(data, KEEP)


def assert_ratios_are_1(loss, data):
    loss.reduction = "none"
    close(loss(data)["loss_objective"], -data["advantage"][..., 0] * data["action_mask"].any(-1))


def nested(steps):
    return ProbabilisticTensorDictSequential(
        *(ProbabilisticTensorDictSequential(*steps[i : i + 2]) for i in (0, 2, 4)),
        return_composite=IS_OLD,  # without it, tensordict 0.11 cannot run this actor
    )


def named(steps):
    modules = OrderedDict(zip("uvwxyz", steps, strict=True))
    return ProbabilisticTensorDictSequential(modules, return_composite=True)


def with_own_log_prob_keys(steps):
    for index, name in zip((1, 3, 5), "abc", strict=True):
        steps[index] = pick(name, steps[index].in_keys[1], log_prob_key=f"lp{index}")
    return chained(*steps)


@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss"])
@pytest.mark.parametrize("layout", [lambda x: chained(*x), nested, named, with_own_log_prob_keys])
def test_with_unchanged_weights_every_ratio_is_1(name, layout):
    actor, data = layout(picks()), fresh()
    data["action_mask"][0] = False
    with torch.no_grad():
        assert_ratios_are_1(build(name, actor), actor(data))


def test_a_compiled_actor_is_still_a_chain():
    actor = chained()
    loss = build("PPOLoss", torch.compile(actor, backend="eager"))
    assert_ratios_are_1(loss, actor(fresh()).detach())


def test_heads_inside_a_probabilistic_actors_module():
    *steps, last = picks()
    keys = dict(zip(last.dist_keys, last.in_keys, strict=True))
    actor = sampler(TensorDictSequential(*steps), safe.MaskedCategorical, keys, out_keys=["c"])
    loss, data = build("KLPENPPOLoss", actor), actor(fresh(legal=1)).detach()
    assert_ratios_are_1(loss, data)
    loss.set_keys(action=list("abc"), sample_log_prob=[f"{x}_log_prob" for x in "abc"])
    assert_ratios_are_1(loss, data)
    assert all(x.any() for key, x in results(loss, data).items() if "grad actor" in str(key))


def by_hand(actor, data):
    """Each head's `[rows, actions]` log-probs, given the stored picks."""
    data, heads = data.copy(), []
    for step, name, mask in zip(actor.module[::2], "abc", ["action", "b", "c"], strict=True):
        logits = step(data)[f"{name}_logits"]
        heads.append(logits.masked_fill(~data[f"{mask}_mask"], -1e9).log_softmax(-1))
    return torch.stack(heads)


def chosen(log_probs, data):
    actions = torch.stack([data[name] for name in "abc"])
    return log_probs.gather(-1, actions[..., None]).sum((0, 2))


def test_the_kl_and_the_entropy_run_along_the_stored_action():
    loss = build("KLPENPPOLoss", actor := chained(), beta=0.5, dtarg=1.0, decrement=1.0)
    data = act(actor, fresh(legal=1))
    kept, out = data[KEEP], loss(padded(data, KEEP))
    new = by_hand(actor, kept)
    masks = torch.stack([kept[f"{name}_mask"] for name in ("action", "b", "c")])
    old = torch.stack([kept[f"{name}_logits"] for name in "abc"])
    old = old.masked_fill(~masks, -1e9).log_softmax(-1)
    kl, ratio = (old.exp() * (old - new)).sum((0, 2)), chosen(new - old, kept).exp()
    expected = (0.5 * kl - ratio * kept["advantage"][:, 0]).mean()
    close(out["loss_objective"], expected)
    close(out["entropy"], -(new.exp() * new).sum((0, 2)).mean())
    weights = list(actor.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(x, weights) for x in (out["loss_objective"], expected))
    )


@since(15)
@pytest.mark.parametrize("name", ["PPOLoss", "KLPENPPOLoss"])
def test_a_delayed_actor_is_given_the_stored_action_too(name):
    loss = build(name, actor := chained(), delay_actor=True, reduction="none")
    stock.SoftUpdate(loss, eps=0.5)
    data = actor(fresh(legal=1)).detach()
    assert_ratios_are_1(loss, data)
    loss.target_actor_network_params.apply_(moved)
    with loss.target_actor_network_params.to_module(actor):
        old = by_hand(actor, data)
    if name == "KLPENPPOLoss":
        close(loss(data)["kl"][:, 0], (old.exp() * (old - by_hand(actor, data))).sum((0, 2)))
    close(loss(data)["kl_approx"], chosen(old - by_hand(actor, data), data).mean())
    loss.increment = loss.decrement = 1
    assert_same(results(loss, poisoned(data)), results(loss, padded(data, KEEP)))


def side_by_side(steps, library):
    """The same heads as one composite, which reads the stored picks as plain inputs."""
    gather = [
        reads(nn.Identity(), source, ("params", name, argument))
        for name, step in zip("abc", steps[1::2], strict=True)
        for argument, source in zip(step.dist_keys, step.in_keys, strict=True)
    ]
    options = {"distribution_map": dict.fromkeys("abc", library.MaskedCategorical)}
    module = TensorDictSequential(*steps[::2], *gather)
    return sampler(module, CompositeDistribution, ["params"], distribution_kwargs=options)


@pytest.mark.parametrize("name", ["PPOLoss", "ClipPPOLoss"])
def test_against_stock_on_the_valid_rows(name):
    steps = picks()
    ours, theirs = build(name, chained(*steps)), build(name, side_by_side(steps, stock), stock)
    data, weights = (
        act(ours.actor_network, fresh(legal=1)),
        dict(ours.actor_network.named_parameters()),
    )
    assert_same(results(ours, data, weights), results(theirs, data, weights))
    found = results(ours, padded(data, KEEP), weights)
    found |= {key: x[KEEP] for key, x in found.items() if key[0] == "composite_entropy"}
    assert_same(found, results(theirs, data[KEEP], weights))


def test_a2c_against_arithmetic():
    loss = build("A2CLoss", actor := chained())
    data = act(actor, fresh(legal=1))
    expected = -chosen(by_hand(actor, data), data) * data["advantage"][:, 0]
    close(loss(padded(data, KEEP))["loss_objective"], expected[KEEP].mean())


@pytest.mark.parametrize("name", ["ClipPPOLoss", "A2CLoss"])
def test_a_chain_for_each_agent(name, device):
    loss, flat = build(name, actor := chained()), act(actor, fresh())
    teams = flat.reshape(8, 3).set("alive", KEEP.view(8, 3).to(device))
    teams.batch_size = [8]
    expected = loss(flat[KEEP])
    loss.loss_mask_key, loss.agent_keys = "alive", ["observation", "action_mask"]
    found = loss(teams)
    for key in ("loss_objective", "loss_entropy"):
        close(found[key], expected[key])


def subset_actor(k=3):
    net = reads(mlp(ACTIONS), "observation", "logits")
    keys = {"logits": "logits", "mask": "action_mask"}
    return sampler(net, safe.MaskedSubset, keys, distribution_kwargs={"k": k})


class Pool(nn.Module):
    def forward(self, observation, subset):
        return observation + nn.functional.one_hot(subset + 1, ACTIONS + 1).sum(-2)


def subset_then_pick():
    return chained(
        reads(mlp(ACTIONS), "observation", "a_logits"),
        pick("a", "action_mask", safe.MaskedSubset, distribution_kwargs={"k": 3}),
        TensorDictModule(Pool(), ["observation", "a"], ["pooled"]),
        reads(mlp(ACTIONS), "pooled", "b_logits"),
        pick("b", "action_mask"),
    )


def composite():
    """Both new distributions side by side."""
    kinds = {"a": safe.MaskedSubset, "b": safe.MaskedDistribution}
    extra = {"a": {"k": 2}, "b": {"distribution_class": safe.MaskedOneHotCategorical}}
    module = TensorDictSequential(
        *(reads(mlp(ACTIONS), "observation", ("params", name, "logits")) for name in "ab"),
        reads(nn.Identity(), "action_mask", ("params", "a", "mask")),
        reads(lambda mask: mask[..., 0], "action_mask", ("params", "b", "mask")),
    )
    options = {"distribution_map": kinds, "extra_kwargs": extra}
    return sampler(module, CompositeDistribution, ["params"], distribution_kwargs=options)


ACTORS = [chained, hybrid, subset_actor, subset_then_pick, composite]


@every_loss
@pytest.mark.parametrize("make", ACTORS)
def test_padding_and_poison_change_nothing(name, make):
    loss = build(name, make(), **({"increment": 1, "decrement": 1} if "KL" in name else {}))
    data = act(loss.actor_network, fresh())
    found = results(loss, padded(data, KEEP))
    found |= {k: x[KEEP] for k, x in found.items() if k == "kl" or k[0] == "composite_entropy"}
    assert_same(found, results(loss, data[KEEP]))
    assert_same(results(loss, poisoned(data)), results(loss, padded(data, KEEP)))


@every_loss
def test_a_subset_equals_a_chain_of_its_picks(name):
    whole = subset_actor()
    steps = [whole[0]]
    for key, mask, left in zip("abc", ("action_mask", "m1", "m2"), ("m1", "m2", "m3"), strict=True):
        steps += [
            head(key, safe.MaskedCategorical, {"logits": "logits", "mask": mask}),
            TensorDictModule(lambda m, a: m.scatter(-1, a[:, None], False), [mask, key], [left]),
        ]
    data = act(chain := chained(*steps[:-1]), fresh())
    places = torch.arange(3) < data["action_mask"].sum(-1, True)
    assert not places.all()
    data["action"] = torch.stack([data[key] for key in "abc"], -1).where(places, 99)
    data["action_log_prob"] = sum(data[f"{key}_log_prob"] for key in "abc")
    weights = dict(whole.named_parameters())
    expected = results(build(name, chain), data, weights)
    expected = {key: x for key, x in expected.items() if key[0] != "composite_entropy"}
    assert_same(results(build(name, whole), data, weights), expected)


@pytest.mark.parametrize("kind", [torch.distributions.Normal, stock.TanhNormal])
@pytest.mark.parametrize("name", ["PPOLoss", "KLPENPPOLoss"])
def test_a_parameter_matters_only_where_its_choice_was_made(name, kind):
    loss = build(name, actor := hybrid(kind), reduction="none")
    data = actor(fresh()).detach()
    unused = data["a"] != 1
    for parameter in actor[2].parameters():
        parameter.data += 0.1
    out = results(loss, data)
    is_one = out["loss_objective"].isclose(-data["advantage"][:, 0])
    assert is_one.tolist() == unused.tolist()

    loss = build(name, actor, reduction="none")
    for key in ("amount", "amount_log_prob", "loc", "scale"):
        data[key][unused] = NAN
    assert_same(results(loss, data), out)


def test_what_a_head_stores_where_it_had_no_choice_reaches_no_later_head():
    for make, key in ((chained, "b"), (subset_then_pick, "a")):
        actor, data = make(), fresh().set("action_mask", action_mask(24, ACTIONS, legal=0))
        data = act(actor, data)
        expected = results(loss := build("ClipPPOLoss", actor), data)
        data[key][..., slice(1, None) if key == "a" else slice(None)] = 99
        assert_same(results(loss, data), expected)


def test_a_latent_draw_is_drawn_anew_as_in_stock():
    def loss(library):
        torch.manual_seed(0)
        noise = {"distribution_kwargs": {"scale": 1.0}, "return_log_prob": False}
        latent = head("z", torch.distributions.Normal, {"loc": "observation"}, **noise)
        module = TensorDictSequential(latent, reads(mlp(ACTIONS), "z", "logits"))
        actor = sampler(
            module, library.MaskedCategorical, {"logits": "logits", "mask": "action_mask"}
        )
        return build("PPOLoss", actor, library)

    data = act(loss(safe).actor_network, fresh())
    assert_same(results(loss(safe), data), results(loss(stock), data))


def test_a_discrete_draw_without_a_log_prob_is_the_stored_one():
    steps = picks()
    steps[1].return_log_prob = False
    inputs = {"logits": "b_logits", "mask": "b_mask"}
    actor = sampler(TensorDictSequential(*steps[:3]), safe.MaskedCategorical, inputs)
    close(build("PPOLoss", actor)(actor(fresh()).detach())["kl_approx"], 0)


def test_a_chain_that_loses_what_a_head_saw_is_refused():
    def run(name, *steps):
        actor = chained(*steps)
        return build(name, actor)(act(actor, fresh()))

    first, net = picks()[:2], reads(mlp(ACTIONS), "observation", "b_logits")
    strike = TensorDictModule(
        lambda m, a: m.scatter(-1, a[:, None], False), ["action_mask", "a"], ["action_mask"]
    )
    with pytest.raises(ValueError, match=r"overwrites \['action_mask'\].*new key"):
        run("A2CLoss", *first, strike, net, pick("b", "action_mask"))

    again = reads(mlp(ACTIONS), "observation", "a_logits")
    second = head("b", safe.MaskedCategorical, {"logits": "a_logits"})
    run("PPOLoss", *first, again, second)
    with pytest.raises(ValueError, match=r"overwrites \['a_logits'\].*KL penalty"):
        run("KLPENPPOLoss", *first, again, second)

    with set_composite_lp_aggregate(True), pytest.raises(ValueError, match="`log_prob_key`"):
        run("PPOLoss", *picks())


def test_an_action_that_no_head_draws_is_refused():
    loss = build("PPOLoss", actor := chained())
    loss.set_keys(action=["a", "d"])
    with pytest.raises(KeyError, match=r"No head .* \('d',\)"):
        loss(act(actor, fresh()))

    loss = build("PPOLoss", actor := subset_actor())
    loss.set_keys(action=["action", "d"])
    with pytest.raises(ValueError, match="gives one distribution"):
        loss(act(actor, fresh()))


@since(15)
def test_cloning_a_later_head_gives_it_the_stored_action():
    steps = picks()
    data, loss = act(actor := chained(*steps), fresh(legal=1)), safe.BCLoss(nested(steps))
    loss.set_keys(action="c")
    close(loss(data)["loss_bc"], -by_hand(actor, data)[2].gather(-1, data["c"][:, None]).mean())
    loss = safe.BCLoss(chained())
    loss.set_keys(action="c")
    with pytest.raises(ValueError, match="clones one action"):
        loss(data)


def test_sac_refuses_a_subset():
    with pytest.raises(TypeError, match="MaskedSubset"):
        build_sac(safe, subset_actor(1))(q_batch())


@pytest.mark.parametrize("fill", ["copy", "skip"])
def test_the_other_fills(fill):
    actor = subset_then_pick()
    data, keys = act(actor, fresh()), ("loss_objective", "loss_entropy", "loss_critic")
    found = build("ClipPPOLoss", actor, fill=fill)(poisoned(data))
    assert_same(*(dict(x.select(*keys)) for x in (found, build("ClipPPOLoss", actor)(data[KEEP]))))


@since(15)
def test_one_compiled_graph():
    loss = build("ClipPPOLoss", hybrid())
    data = padded(act(loss.actor_network, fresh()), KEEP)
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    assert_same(*(dict(f(data).items(True, True)) for f in (compiled, loss)))


@pytest.mark.parametrize("make", [subset_actor, chained])
def test_skipping_refuses_to_normalise_along_a_dimension_of_the_batch(make):
    actor = make()
    data = act(actor, fresh(shape=(4, 2, 3)))
    data.batch_size = [4, 2]
    data = padded(data, KEEP[:8].view(4, 2))

    def run(dim, fill):
        options = {"normalize_advantage": True, "normalize_advantage_exclude_dims": (dim,)}
        return build("PPOLoss", actor, fill=fill, **options)(data)["loss_objective"]

    close(run(-2, "skip"), run(-2, "zeros"))
    for dim in (0, 1, 2, -3, -4):
        with pytest.raises(ValueError, match=r"`normalize_advantage_exclude_dims=.*flattens"):
            run(dim, "skip")
