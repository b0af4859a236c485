"""The three comparisons for cloning, discrete CQL, discrete IQL and C51, with action masks."""

import copy
import warnings

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn

import torchrl_safe as safe
from builders.networks import mlp, reads, sampler
from builders.offline import GAMMA, build, on_the_host, transitions
from support import (
    ACTIONS,
    MASK,
    NAN,
    VERSION,
    assert_no_nan_in_backward,
    assert_same,
    close,
    needs_new,
    padded,
    results,
    since,
    stock,
    twins,
)
from torchrl_safe.functional._q_values import project
from torchrl_safe.testing import assert_no_leak

pytestmark = [
    pytest.mark.usefixtures("device", "float64"),
    pytest.mark.filterwarnings("ignore:.*reduction="),
]
BC = pytest.param("bc", marks=since(13))
each_loss = pytest.mark.parametrize("name", [BC, "cql", "iql", "c51"])
# On CUDA, a failed assertion ends the context.
cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)
each_space = pytest.mark.parametrize("one_hot", [False, True])


def first_five():
    return torch.arange(8) < 5


def stock_results(theirs, name, data):
    if name == "bc" and not data["action"].is_floating_point():
        data = data.copy().set("action", nn.functional.one_hot(data["action"], ACTIONS).double())
    return results(theirs, data)


def pair(name, one_hot, **options):
    def one(library):
        return build(library, name, one_hot or (name == "bc" and library is stock), **options)

    ours, theirs = twins(one)
    return ours, on_the_host(theirs) if name == "c51" else theirs


@each_loss
@pytest.mark.parametrize(
    ("one_hot", "reduction"), [(False, "mean"), (True, "sum"), (False, "none")]
)
def test_with_nothing_masked_it_equals_stock(name, one_hot, reduction):
    (ours, theirs), data = (
        pair(name, one_hot, reduction=reduction),
        transitions(name, one_hot, legal=1),
    )
    data["priority_weight"] = torch.rand(8)
    expected = stock_results(theirs, name, data)
    assert_same(results(ours, data), expected, tol=1e-6 if name == "c51" else 1e-9)
    if name != "bc":
        written = [data.copy(), data.copy()]
        ours(written[0]), theirs(written[1])
        close(written[0]["td_error"], written[1]["td_error"])


@each_loss
@pytest.mark.parametrize(("one_hot", "fill"), [(False, "zeros"), (True, "copy"), (False, "skip")])
def test_padded_it_equals_stock_on_the_valid_rows(name, one_hot, fill, device):
    if name == "bc" and fill != "skip" and VERSION < 14:
        pytest.skip("the masked drop-ins take a static fill from TorchRL 0.14")
    theirs, data = pair(name, one_hot)[1], transitions(name, one_hot)
    ours = build(safe, name, one_hot, fill=fill)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    expected, data = stock_results(theirs, name, data[:5]), padded(data, first_five())
    assert_same(results(ours, data), expected, skip=["pred_value"], tol=1e-6)
    if fill == "zeros":
        assert_no_leak(ours, data, MASK)
    assert_no_nan_in_backward(ours, data, data[MASK])
    assert not any(x.any() for k, x in results(ours, padded(data, [0] * 8)).items() if k[0] != "b")


@each_loss
@each_space
def test_no_output_for_an_illegal_action_is_read(name, one_hot):
    data, found = transitions(name, one_hot, legal=0.4), []
    for step in (data, data["next"]):
        step["action_mask"] = step["action_mask"].to(torch.int8)
    data["next", "action_mask"][0] = 0
    for value in (0.0, NAN, torch.inf):
        torch.manual_seed(1)
        found.append(results(build(safe, name, one_hot, illegal=value), data))
        assert_same(found[-1], found[0], tol=0)


@each_loss
@each_space
def test_a_state_with_no_legal_action_trains_nothing(name, one_hot):
    loss, data = build(safe, name, one_hot), transitions(name, one_hot)
    expected = results(loss, data[:5])
    data["action_mask"][5:] = False
    data["action"][5:] = NAN if one_hot else -100
    for key in ("observation", ("next", "observation"), ("next", "reward")):
        data[key][5:] = NAN
    assert_same(results(loss, data), expected)


@cpu_only
@each_loss
def test_an_illegal_stored_action_is_refused(name):
    data = transitions(name, legal=1)
    data["action_mask"][2, data["action"][2]] = False
    with pytest.raises(RuntimeError, match="illegal under its own mask"):
        build(safe, name)(data)


@each_loss
def test_a_mask_over_time_and_indices_with_a_last_dimension(name):
    loss = build(safe, name, reduction="none", fill="zeros" if name != "bc" else "skip")
    data = padded(transitions(name, shape=(2, 4)), first_five().view(2, 4))
    expected = loss(data[data[MASK]].exclude(MASK))
    out = loss(data.set("action", data["action"].unsqueeze(-1)))
    for key in (key for key in expected.keys() if key.startswith("loss")):  # noqa: SIM118
        close(out[key].flatten(), torch.cat([expected[key], torch.zeros(3)]))


@pytest.mark.parametrize("name", [BC, "cql", "iql"])
def test_keys_copies_and_keyword_calls(name):
    loss, data = (
        build(safe, name, loss_mask_key="valid"),
        transitions(name).set("valid", first_five()),
    )
    expected = loss(data[:5])
    loss = copy.deepcopy(loss)
    tensors = {"_".join(k) if isinstance(k, tuple) else k: data[k] for k in loss.in_keys}
    outputs = loss(**tensors)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for key, x in zip(loss.out_keys, outputs, strict=True):
        close(x, expected[key])
    if name != "cql":  # whose network writes the key
        loss.set_keys(action="taken")
        assert_same(loss(data.rename_key_("action", "taken")).to_dict(), expected.to_dict())


@pytest.mark.parametrize("fill", ["zeros", "skip"])
@pytest.mark.parametrize(
    ("name", "methods"),
    [("cql", ["value_loss", "cql_loss"]), ("iql", ["actor_loss", "qvalue_loss", "value_loss"])],
)
def test_the_single_terms(name, methods, fill):
    (ours, theirs), data = pair(name, False), transitions(name)
    ours.fill, rows = fill, data[:5].clone()
    data["observation"][5:] = NAN
    for method in methods:
        close(
            getattr(ours, method)(padded(data, first_five()))[0], getattr(theirs, method)(rows)[0]
        )


def test_cql_by_its_formula_with_a_target_network():
    loss, data = build(safe, "cql", delay_value=True), transitions("cql")
    data["next", "action_mask"][0], data["next", "terminated"][0] = False, False
    net = loss.value_network[0]
    q = net(data.copy())["action_value"]
    with loss.target_value_network_params["module", "0"].to_module(net):
        later = net(data["next"].copy())["action_value"]
    errors, gaps = [], []
    for row, now, after in zip(data, q, later, strict=True):
        goes_on = not row["next", "terminated"] and row["next", "action_mask"].any()
        best = after[row["next", "action_mask"]].max() if goes_on else 0
        errors.append(now[row["action"]] - row["next", "reward"][0] - GAMMA * best)
        gaps.append(now[row["action_mask"]].logsumexp(0) - now[row["action"]])
    out = loss(data)
    close(out["loss_qvalue"], torch.stack(errors).square().mean() / 2)
    close(out["loss_cql"], torch.stack(gaps).mean())
    close(out["pred_value"], q[data["action_mask"]].mean())


def test_c51_bootstraps_from_the_best_legal_action():
    """The next state is worth -3, -1 or -2 for certain. Where none is legal, it is worth 0."""
    support, certain = torch.tensor([-3.0, -2, -1, 0]), torch.eye(4)[:, [0, 2, 1]]
    options = {"action_space": "categorical", "action_mask_key": "action_mask"}
    network = nn.Sequential(nn.Embedding(2, 12), nn.Unflatten(-1, (4, 3)))
    now = torch.randn(4, 3).log_softmax(0)
    network[0].weight.data = torch.stack([now, 100 * certain]).flatten(1)
    actor = safe.DistributionalQValueActor(network, support, **options)
    zeros = torch.zeros(3, dtype=torch.long)
    data = TensorDict(observation=zeros, action=zeros, action_mask=torch.ones(3, 3), batch_size=3)
    data["next"] = {
        "observation": zeros + 1,
        "action_mask": torch.tensor([[1, 1, 1], [1, 0, 1], [0, 0, 0]]),
        "reward": torch.full((3, 1), -0.25),
        "done": torch.zeros(3, 1),
    }
    loss = safe.DistributionalDQNLoss(actor, gamma=0.5, delay_value=False, reduction="none")
    # The targets are -0.75, -1.25 and -0.25.
    targets = torch.tensor([[0, 0, 0.75, 0.25], [0, 0.25, 0.75, 0], [0, 0, 0.25, 0.75]])
    close(loss(data)["loss"], -targets @ now[:, 0])


def test_the_projection_on_an_uneven_support(device):
    support, values = torch.tensor([0.0, 1, 5]), torch.tensor([[-1.0, 1, 2], [9, 5, NAN]])
    found = project(torch.tensor([0.2, 0.3, 0.5]).expand(2, 3), values, support)
    close(found[0], [0.2, 0.3 + 0.375, 0.125])
    assert found[1].isnan().any()


@cpu_only
def test_a_falling_support_is_refused():
    with pytest.raises(RuntimeError, match="`support` must rise"):
        project(torch.ones(3) / 3, torch.zeros(3), torch.tensor([5.0, 1, 0]))


@since(13)
@pytest.mark.parametrize("kind", ["normal", "l1", "logits"])
def test_cloning_without_an_action_mask_is_torchrls(kind):
    def one(library):
        if kind == "normal":
            net = nn.Sequential(mlp(2 * ACTIONS), NormalParamExtractor())
            module = TensorDictModule(net, ["observation"], ["loc", "scale"])
            return library.BCLoss(sampler(module, stock.IndependentNormal, ["loc", "scale"]))
        actor = TensorDictSequential(reads(mlp(ACTIONS), "observation", "action"))
        return library.BCLoss(actor, loss_function="l1" if kind == "l1" else None)

    (ours, theirs), data = twins(one), transitions("bc", one_hot=kind != "logits")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(results(ours, padded(data, first_five())), results(theirs, data[:5]))
    assert_no_leak(ours, padded(data, first_five()), MASK)


@since(14)
def test_cloning_reads_the_pad_mask():
    loss, data = build(safe, "bc"), transitions("bc")
    expected = results(loss, data[:5])
    loss.set_keys(pad_mask="is_pad")
    assert_same(results(loss, data.copy().set("is_pad", ~first_five())), expected)


@pytest.mark.parametrize("name", ["cql", "iql", "c51", pytest.param("bc", marks=since(14))])
def test_a_mask_for_each_agent(name):
    each, alive = transitions(name, shape=(4, 2)), first_five().view(4, 2)
    loss = build(safe, name, fill="zeros", loss_mask_key="alive", agent_keys=list(each.keys()))
    each["alive"] = alive
    expected = results(loss, each[alive])
    each["observation"][~alive] = NAN
    each.batch_size = each["next"].batch_size = each.batch_size[:1]
    found = results(loss, each)
    assert_same(found, expected, skip=["td_error"])


@each_loss
def test_half_precision_is_accumulated_in_float32(name, device):
    torch.set_default_dtype(torch.float32)
    loss, data = build(safe, name), padded(transitions(name, legal=0.7), first_five())
    expected = loss(data.copy())
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(loss(data).to_dict(), expected.to_dict(), atol=0.03, rtol=0.03)


@needs_new
@pytest.mark.parametrize("name", ["bc", "cql"])  # the other two take several seconds each
def test_it_compiles_whole(name):
    loss, data = build(safe, name, fill="zeros"), padded(transitions(name, legal=0.7), first_five())
    expected = loss(data.copy()).to_dict()
    compiled = torch.compile(lambda data: loss(data).to_dict(), fullgraph=True, backend="eager")
    assert_same(compiled(data), expected)


@since(14)
def test_a_chunk_that_is_all_padding_may_have_any_observation():
    loss = safe.BCLoss(stock.Actor(mlp(3)), loss_function="l1")
    loss.set_keys(pad_mask="is_pad")
    data = transitions("bc").update({"action": torch.randn(8, 3), "is_pad": ~first_five()})
    expected = results(loss, data)
    data["observation"][5:] = NAN
    assert_same(results(loss, data), expected, tol=0)


@since(13)
def test_a_distance_does_not_read_a_joint_that_is_off():
    options = {"distribution_class": torch.distributions.Normal, "scale": 1.0}
    net, names = reads(mlp(3), "observation", "loc"), {"loc": "loc", "mask": "is_on"}
    actor = sampler(net, safe.MaskedDistribution, names, distribution_kwargs=options)
    loss, is_on = safe.BCLoss(actor, loss_function="l1"), torch.rand(8, 3) < 0.5
    data = transitions("bc").update({"action": torch.randn(8, 3) * is_on, "is_on": is_on})
    expected = results(loss, data)
    data["action"][~is_on] = NAN
    assert_same(results(loss, data), expected, tol=0)


@since(14)
@pytest.mark.filterwarnings("error:.*a guess")
def test_a_history_as_long_as_the_chunk_is_left_alone_under_agent_keys():
    options = {"distribution_class": torch.distributions.Normal, "scale": 1.0}
    net, names = reads(mlp(3), "observation", "loc"), {"loc": "loc", "mask": "has_joint"}
    net.module.insert(0, nn.Softmax(-2))  # which mixes the frames
    actor = sampler(net, safe.MaskedDistribution, names, distribution_kwargs=options)
    loss = safe.BCLoss(actor, agent_keys=["has_joint"])
    loss.set_keys(pad_mask="is_pad")
    log = TensorDict(observation=torch.randn(8, 4, 5), action=torch.randn(8, 4, 3), batch_size=8)
    log.update({"is_pad": torch.rand(8, 4) < 0.3, "has_joint": torch.rand(8, 4, 3) < 0.7})
    each = -torch.distributions.Normal(net(log.copy())["loc"], 1.0).log_prob(log["action"])
    close(loss(log)["loss_bc"], each[log["has_joint"] & ~log["is_pad"][..., None]].mean())
