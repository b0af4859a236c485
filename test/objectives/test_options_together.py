"""Options that went wrong only beside another one, or on one kind of batch."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.data import MultiOneHot

import torchrl_safe as safe
from builders import offline
from builders.batches import batch, q_batch
from builders.continuous import SIZE, build, q_critic, transitions
from builders.networks import masked_actor, mlp, reads, sampler
from builders.own_estimators import OwnTD0, OwnTD1
from builders.q_learning import build_dqn, build_sac
from support import (
    ACTIONS,
    DRAWS_ANEW,
    FEATURES,
    MASK,
    NAN,
    SameNoise,
    assert_same,
    close,
    needs_new,
    padded,
    results,
    since,
    spoiled,
    stock,
    trained,
    twins,
)

pytestmark = pytest.mark.usefixtures("device", "float64")
cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)  # of a failed assertion


def critic():
    return reads(mlp(1), "observation", "state_value")


def chunks(library=safe, **options):
    torch.manual_seed(1)
    net = mlp(3 * SIZE).append(torch.nn.Unflatten(-1, (3, SIZE)))
    loss = library.BCLoss(reads(net, "observation", "action"), **options)
    loss.set_keys(pad_mask="pad")
    data = TensorDict(observation=torch.randn(4, FEATURES), batch_size=4)
    data["action"] = torch.randn(4, 3, SIZE)
    return loss, data.set("pad", torch.arange(3) >= torch.tensor([[3], [1], [2], [0]]))


@since(14)
@pytest.mark.parametrize("kind", [None, "l1", "smooth_l1"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_what_pad_mask_marks_may_hold_anything(kind, dtype):
    (ours, data), (theirs, _) = (chunks(x, loss_function=kind) for x in (safe, stock))
    expected = results(theirs, data)
    data["action"][data["pad"]] = NAN
    assert_same(results(ours, data.set("pad", data["pad"].to(dtype))), expected)


@pytest.mark.parametrize("name", ["IQLLoss", "REDQLoss"])
def test_n_step_targets(name):
    loss, data = build(safe, name), transitions((3,))
    loss.make_value_estimator(gamma=0.5)
    data["next", "reward"][:], data["next", "done"][:], data["next", "terminated"][:] = 1, 0, 0
    data = safe.MultiStep(0.5, 3)(data)
    targets, plain = [], loss.value_estimator.value_estimate

    def with_values_of_ten(data, **_):
        targets.append(plain(data, next_value=torch.full((3, 1), 10.0)))
        return targets[-1]

    loss.value_estimator.value_estimate = with_values_of_ten
    loss(data)
    close(targets[0].flatten(), [3, 4, 6])
    loss.make_value_estimator(OwnTD0(gamma=0.5, value_network=None))
    with pytest.raises(ValueError, match="hides the lengths"):
        loss(data)


@since(13)
@pytest.mark.parametrize("name", ["ReinforceLoss", "ClipPPOLoss", "A2CLoss"])
@pytest.mark.parametrize("key", ["auto", MASK])
@pytest.mark.parametrize("fill", ["skip", "zeros"])
def test_what_a_shifted_estimator_drops_leaves_the_divisor(name, key, fill):
    if name == "ReinforceLoss" and DRAWS_ANEW:
        pytest.skip("this TorchRL scores another action than the stored one")

    def make(library):
        loss = getattr(library, name)(masked_actor(library), critic(), functional=False)
        loss.make_value_estimator(gamma=0.9, shifted=True)
        return loss

    ours, theirs = twins(make)
    ours.fill, ours.loss_mask_key = fill, key
    data = batch(ours.actor_network).exclude("advantage", "value_target").refine_names("time")
    data["next", "terminated"][:] = False
    data["next", "done"] = torch.tensor([0, 1, 0, 1, 0, 1, 0, 0]).bool()[:, None]
    estimated = theirs.value_estimator(data.clone())
    assert not estimated["shifted_valid"].all()
    expected = results(theirs, estimated[estimated["shifted_valid"]].detach())
    found = results(ours, padded(data, [True] * 8))
    assert_same(*({k: x for k, x in y.items() if "loss" in k} for y in (found, expected)))


@pytest.mark.parametrize("stored", [0, ACTIONS - 1])
def test_reinforce_scores_the_stored_action_and_leaves_it_alone(stored):
    loss = safe.ReinforceLoss(masked_actor(safe), critic())
    data = batch(loss.actor_network, legal=1).set("action", torch.full((8,), stored))
    log_prob = loss.actor_network[0](data.copy())["logits"].log_softmax(-1)[:, stored]
    close(loss(data)["loss_actor"], -(log_prob * data["advantage"][:, 0]).mean(), 1e-9)
    assert (data["action"] == stored).all()


@pytest.mark.parametrize("fill", ["skip", "zeros"])
def test_skip_done_states_takes_no_gap_for_an_end(fill):
    ours, theirs = twins(lambda library: build(library, "SACLoss", skip_done_states=True))
    for loss in (ours, theirs):
        loss.make_value_estimator(stock.TD0Estimator(gamma=0.9, value_network=None))
    ours.fill, data, keep = fill, transitions(), torch.arange(8) % 3 < 2
    with SameNoise():
        sides = results(ours, spoiled(data, keep)), results(theirs, data[keep])
    assert_same(*map(trained, sides))
    assert not any(x.any() for x in trained(results(ours, spoiled(data, keep & False))).values())
    ours.make_value_estimator(OwnTD1(gamma=0.9, value_network=None))
    with pytest.raises(ValueError, match="Derive it from one of torchrl_safe"):
        ours(padded(data, keep))


@cpu_only
def test_v_trace_refuses_what_it_cannot_weigh():
    options = {"gamma": 0.9, "value_network": critic(), "actor_network": masked_actor(safe)}
    estimator, data = safe.VTrace(**options), batch(options["actor_network"])
    with pytest.raises(ValueError, match="one entry for each action taken"):
        estimator(data.copy().set("action_log_prob", data["logits"]))
    for action in (9, -1, 1.5):
        with pytest.raises(RuntimeError, match="no whole number within the action space"):
            estimator(data.copy().set("action", torch.full((8,), action)))
    for name in ("rho_thresh", "c_thresh"):
        with pytest.raises(ValueError, match=f"`{name}` must be 0 or more"):
            safe.VTrace(**options, **{name: -1})
    with pytest.raises(TypeError, match="`actor_network` must be a probabilistic actor"):
        safe.VTrace(**options | {"actor_network": None})


@cpu_only
@pytest.mark.parametrize("name", ["dqn", "sac", "ppo", "iql"])
def test_a_stored_action_that_is_a_fraction(name):
    loss = {
        "dqn": lambda: build_dqn(safe),
        "sac": lambda: build_sac(safe),
        "ppo": lambda: safe.ClipPPOLoss(masked_actor(safe), critic()),
        "iql": lambda: offline.build(safe, "iql"),
    }[name]()
    data = batch(masked_actor(safe), legal=1)
    loss(data.set("action", data["action"].double()))
    with pytest.raises(RuntimeError, match="action space"):
        loss(data.set("action", torch.full((8,), 1.5)))


@cpu_only
def test_random_frames_that_ignored_the_mask_get_their_cure():
    data = q_batch()
    data["action_mask"][0] = torch.arange(ACTIONS) != data["action"][0]
    with pytest.raises(RuntimeError, match=r"ActionMask transform.*init_random_frames"):
        build_dqn(safe)(data)


@pytest.mark.parametrize("fill", ["zeros", "skip"])
def test_time_is_found_by_its_name_in_a_lazy_stack(fill):
    gae = safe.GAE(gamma=0.9, lmbda=0.8, value_network=critic(), fill=fill)
    data = padded(transitions((5, 3)), torch.rand(5, 3) < 0.8)
    expected = gae(data.transpose(0, 1).clone())["advantage"].transpose(0, 1)
    stack = lazy_stack([step.clone() for step in data]).refine_names("time", None)
    close(gae(stack)["advantage"], expected, 1e-9)


def bounded(name, **options):
    parameters = ["loc", "scale"]
    net = TensorDictModule(
        mlp(2 * SIZE).append(NormalParamExtractor()), ["observation"], parameters
    )
    actor = sampler(net, stock.TanhNormal, [*parameters, "low", "high"])
    if name == "SACLoss":
        loss = safe.SACLoss(actor, q_critic(), target_entropy=-1.0, delay_qvalue=False, **options)
    else:
        loss = safe.ClipPPOLoss(actor, critic(), **options)
    data = transitions()
    for step in (data, data["next"]):
        step.update({"low": -1 - torch.rand(8, SIZE), "high": 1 + torch.rand(8, SIZE)})
    data["next", "terminated"][0] = data["next", "done"][0] = True
    with torch.no_grad():
        return loss, actor(data)


@pytest.mark.parametrize("name", ["SACLoss", "ClipPPOLoss"])
def test_bounds_that_are_entries_of_the_state(name):
    for fill in ("skip", "copy", "zeros"):
        loss, data = bounded(name, fill=fill)
        for key in ("low", "high", "observation"):
            data["next", key][0] = NAN
        assert all(x.isfinite().all() for x in results(loss, data).values())
        data = spoiled(data, torch.arange(8) < 6)
        assert all(x.isfinite().all() for x in results(loss, data).values())


@pytest.mark.parametrize("low_is_a_number", [True, False])
def test_a_head_that_is_off_with_one_bound_for_all_rows(low_is_a_number):
    bounds = {"low": 2.0, "high": torch.tensor([[9.0], [NAN]])}
    if not low_is_a_number:
        bounds = {"low": torch.tensor([[-9.0], [NAN]]), "high": -2.0}
    parameters = {"loc": torch.zeros(2, 1), "scale": torch.ones(2, 1), **bounds}
    dist = safe.MaskedDistribution(stock.TanhNormal, mask=torch.tensor([1, 0]), **parameters)
    first = {k: x[0] if isinstance(x, torch.Tensor) else x for k, x in parameters.items()}
    sample = dist.sample()
    close(dist.log_prob(sample), [stock.TanhNormal(**first).log_prob(sample[0]).item(), 0])


@pytest.mark.parametrize("library", [safe, stock], ids=["ours", "theirs"])
@pytest.mark.parametrize("double_dqn", [False, True])
def test_a_head_with_no_legal_action_is_worth_0(library, double_dqn):
    chooser = library.QValueModule("mult_one_hot", var_nums=[2, 2], action_mask_key="action_mask")
    net = reads(mlp(4), "observation", "action_value")
    options = {"action_space": "mult_one_hot", "delay_value": double_dqn, "double_dqn": double_dqn}
    loss = safe.DQNLoss(TensorDictSequential(net, chooser), **options)
    if double_dqn:
        stock.SoftUpdate(loss, eps=0.5)
    loss.make_value_estimator(gamma=0.9)
    data = q_batch()
    for step in (data, data["next"]):
        step["action_mask"] = torch.tensor([True, True, False, False]).expand(8, 4)
    data["action"] = torch.tensor([0, 1, 1, 0]).expand(8, 4)
    later = net.module(data["next", "observation"])[:, :2].amax(-1, keepdim=True)
    target = data["next", "reward"] + 0.9 * ~data["next", "terminated"] * later
    close(loss(data)["loss"], (net.module(data["observation"])[:, 1:2] - target).square().mean())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_exploring_several_heads(dtype):
    explore = safe.EGreedyModule(MultiOneHot([2, 3]), 1.0, 1.0, action_mask_key="mask")
    data = TensorDict(action=torch.zeros(50, 5, dtype=torch.bool), batch_size=50)
    data["mask"] = torch.tensor([0, 0, 0, 1, 1], dtype=dtype).expand(50, 5)
    assert explore(data)["action"].any(0).tolist() == [True, False, False, True, True]


@pytest.mark.parametrize("name", ["c51", "double"])
def test_the_stored_action_may_have_another_name_than_the_choice(name):
    torch.manual_seed(1)
    loss = offline.build(safe, name) if name == "c51" else build_dqn(safe, double_dqn=True)
    data = offline.transitions("c51")
    expected = results(loss, data)
    loss.set_keys(action="a")
    assert_same(results(loss, data.rename_key_("action", "a")), expected, tol=0)


@needs_new
def test_one_row_of_unreduced_redq():
    loss, data = build(safe, "REDQLoss", reduction="none"), transitions()
    found = [loss(padded(data, torch.arange(8) < count)) for count in (1, 5)]
    assert [x.shape for x in found[0].values()] == [x.shape for x in found[1].values()]


def test_errors_that_name_their_cause():
    jagged = torch.nested.nested_tensor([torch.zeros(2), torch.zeros(3)], layout=torch.jagged)
    with pytest.raises(TypeError, match="`logits` must be dense"):
        safe.MaskedCategorical(jagged)
    with pytest.raises(TypeError, match="`distribution_class` must be a class"):
        safe.MaskedDistribution(torch.distributions.Normal(0.0, 1.0), mask=torch.ones(()))
