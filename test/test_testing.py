"""The audit finds what it should, and leaves no trace."""

import collections
import copy
import dataclasses
import functools
import itertools
import operator
import pickle
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass
from tensordict.nn import TensorDictModule
from torch.utils.checkpoint import checkpoint

import torchrl_safe as safe
from builders.batches import batch, q_batch
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_dqn, build_sac
from support import ACTIONS, MASK, NAN, padded, stock
from torchrl_safe.testing import Leak, assert_no_leak, find_leaks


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


def reached(fn, inputs, mask_key="mask"):
    return {(leak.input, leak.reached) for leak in find_leaks(fn, inputs, mask_key)}


def test_a_leak_pickles_under_its_public_name():
    stored = (  # by version 0.1.0
        b"ccopy_reg\n_reconstructor\n(ctorchrl_safe.testing\nLeak\nc__builtin__\nobject\nNtR"
        b"(dVinput\nVx\nsVvalue\nF1.5\nsVreached\nVthe output\nsb."
    )
    leak = Leak("x", 1.5, "the output")
    assert pickle.loads(stored) == leak
    assert b"torchrl_safe.testing\nLeak" in pickle.dumps(leak, 0)


class Tracker:
    def __init__(self, start, update):
        super().__init__()
        self.mean, self.update = copy.deepcopy(start), update

    def __call__(self, d, masked=False):
        x = d["x"].where(d["mask"][:, None], 0)
        self.update(self, (x if masked else d["x"]).mean(0))
        return x


class TrackingModule(Tracker, torch.nn.Module):
    pass


STATES = {
    "in place": (torch.zeros(5), lambda m, x: m.mean.lerp_(x.detach(), 0.1)),
    "with a graph": (torch.zeros(5), lambda m, x: m.mean.add_(x)),
    "rebound": (torch.zeros(5), lambda m, x: setattr(m, "mean", m.mean + x)),
    "first set": (None, lambda m, x: setattr(m, "mean", x)),
    "number": (0.0, lambda m, x: setattr(m, "mean", m.mean + x[0].item())),
    "array": (np.zeros(5), lambda m, x: np.add(m.mean, x.detach().numpy(), out=m.mean)),
    "list": ([], lambda m, x: m.mean.append(x)),
    "deque": (collections.deque([0.0], 1), lambda m, x: m.mean.append(x[0].item())),
    "dict": ({"x": [torch.zeros(5)]}, lambda m, x: m.mean["x"][0].add_(x.detach())),
    "object": (SimpleNamespace(x=0), lambda m, x: setattr(m.mean, "x", x)),
    "tensordict": (TensorDict(x=torch.zeros(5)), lambda m, x: m.mean.set("y", x)),
}


@pytest.mark.parametrize("owner", [TrackingModule, Tracker])
@pytest.mark.parametrize("kind", STATES)
def test_plain_attributes_are_watched_and_restored(inputs, owner, kind):
    tracker = owner(*STATES[kind])
    for fn in (tracker, lambda d: tracker(d)):
        places = [place for _, place in reached(fn, inputs)]
        assert places
        assert all(re.match(r"state '(tracker\.)?mean", place) for place in places)
        assert repr(tracker.mean) == repr(STATES[kind][0])
    assert_no_leak(functools.partial(tracker, masked=True), inputs, "mask")


LAST = 0.0


def test_the_variables_of_a_function_are_watched_and_restored(inputs):
    total, last = torch.zeros(()), 0.0

    def fn(d):
        global LAST
        nonlocal last
        last = LAST = total.add_(d["x"].detach().sum()).item()
        return 0

    assert reached(fn, inputs) == {("x", f"state '{name}'") for name in ("total", "last", "LAST")}
    assert total == last == LAST == 0


def test_an_optimiser_is_put_back(inputs):
    net = mlp(1)
    optimizer = torch.optim.Adam(net.parameters())

    def train(d):
        loss = net(d["x"][d["mask"]]).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    assert_no_leak(train, inputs, "mask")
    assert not optimizer.state


def test_state_that_never_repeats_is_named_and_passed_over(inputs):
    clock = itertools.count()
    timer = TrackingModule(0, lambda m, x: setattr(m, "mean", next(clock)))
    with pytest.warns(UserWarning, match="Not audited: state 'mean'"):
        assert_no_leak(timer, inputs, "mask")


WRITES = {
    "new": lambda d, x: operator.setitem(d, "td_error", x),
    "replaced": lambda d, x: operator.setitem(d, "priority", x),
    "in place": lambda d, x: d["priority"].copy_(x),
}


@pytest.mark.parametrize("container", [dict, lambda d: TensorDict(d, [4])])
@pytest.mark.parametrize("returns", [0, None])
@pytest.mark.parametrize("kind", WRITES)
def test_what_a_function_writes_is_compared(inputs, container, returns, kind):
    def fn(d, masked=False):
        x = d["x"].detach().sum(-1)
        WRITES[kind](d, x.where(d["mask"], 0) if masked else x)
        return returns

    inputs = container(inputs | {"priority": torch.ones(4)})
    ((source, place),) = reached(fn, inputs)
    assert source == "x"
    assert place.endswith("'td_error'" if kind == "new" else "'priority'")
    assert_no_leak(functools.partial(fn, masked=True), inputs, "mask")


def test_an_input_that_is_normalised_in_place(inputs):
    def fn(d):
        d["x"].sub_(d["x"].mean())
        return 0

    assert reached(fn, inputs) == {("x", "input 'x'")}


@tensorclass
class Report:
    metric: object


WRAPPERS = {
    "number": lambda x: TensorDict().set_non_tensor("metric", x),
    "nested": lambda x: TensorDict(log=TensorDict().set_non_tensor("metric", {"a": [x]})),
    "array": lambda x: TensorDict().set_non_tensor("metric", np.array([x, None])),
    "stack": lambda x: lazy_stack([TensorDict().set_non_tensor("metric", y) for y in (0, x)]),
    "for each row": lambda x: TensorDict({"metric": NonTensorStack("a", str(x))}, [2]),
    "tensorclass": lambda x: Report(metric=str(x)),
    "text": lambda x: f"mean {x}",
    "namespace": lambda x: SimpleNamespace(metric=x),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_metric_that_is_no_tensor(inputs, kind):
    wrap = WRAPPERS[kind]
    assert find_leaks(lambda d: (0, wrap(d["x"].mean().item())), inputs, "mask")
    assert not find_leaks(lambda d: (0, wrap(d["x"][d["mask"]].mean().item())), inputs, "mask")


def test_a_metric_that_is_written_beside_other_non_tensors(inputs):
    data = TensorDict(inputs, [4]).set_non_tensor("note", [NAN, torch.ones(())])
    found = reached(lambda d: d.set_non_tensor("mean", d["x"].mean().item()), data)
    assert found == {("x", "output 'mean'"), ("x", "written entry 'mean'")}
    assert_no_leak(lambda d: d["x"][d["mask"]], data, "mask")


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ([6, 4], (12,)),
        ([6, 4], (12, 3)),
        ([4], (6,)),
        ([6, 4, 0], (3, 7)),
        ([6, 4, 0], (3, 5, 2)),
        ([6, 4, 0], (3, 12)),
        ([6, 4, 0], (6, 3)),
    ],
)
def test_an_input_of_another_shape_is_named(lengths, shape):
    mask = torch.arange(6) < torch.tensor(lengths)[:, None]
    inputs = {"ids": mask.long(), "mask": mask, "other": torch.ones(shape)}
    for data in (inputs, TensorDict(inputs, [len(mask)] if shape[0] == len(mask) else [])):
        with pytest.warns(UserWarning, match="Not audited: 'other'"):
            find_leaks(lambda d: d["other"].mean(), data, "mask")


@pytest.mark.parametrize("home", [(), ("collector",), ("masks",)])
@pytest.mark.parametrize("key", [("x",), ("log_probs", "full")])
def test_a_token_mask_beyond_the_batch_size(home, key):
    mask_key = (*home, "mask")
    data = TensorDict({key: torch.ones(2, 3), mask_key: torch.ones(2, 3).tril(1)}, [2])
    assert reached(lambda d: d[key].sum(), data, mask_key) == {("/".join(key), "the output")}


def test_what_agents_share_is_masked_only_with_all_of_them():
    alive = torch.tensor([[True, False, True], [False] * 3])
    agents = TensorDict({"alive": alive, "value": torch.ones(2, 3)}, [2, 3])
    data = TensorDict({"agents": agents, "state": torch.ones(2, 3)}, [2])
    data["views"] = torch.ones(2, 3, 4)

    def sources(row):
        keys = ["state", "views", ("agents", "value")]
        found = reached(lambda d: [d[key][row].sum() for key in keys], data, ("agents", "alive"))
        return {source for source, _ in found}

    assert sources(0) == {"agents/value"}
    assert sources(1) == {"agents/value", "views", "state"}


@pytest.mark.filterwarnings("error:Not audited")
@pytest.mark.parametrize("mask_key", ["mask", ("agents", "alive")])
def test_a_ragged_lazy_stack(mask_key):
    keep = torch.tensor([True, False])
    members = [TensorDict({"x": torch.ones(2, n), "alive": keep}, [2]) for n in (3, 5)]
    members[0]["alive"] = torch.tensor([True, True])
    data = TensorDict({"agents": lazy_stack(members, 1), "mask": keep}, [2])
    data["steps"] = lazy_stack([TensorDict({"x": torch.ones(2)}, [2])] * 2, 1)

    def total(rows):
        return lambda d: d.set("y", d["agents"][:, 1]["x"][rows].sum().expand(2))

    assert {source for source, _ in reached(total([0, 1]), data, mask_key)} == {"agents/x[1]"}
    assert_no_leak(total([0]), data, mask_key)
    assert (members[1]["x"] == 1).all()


@pytest.mark.filterwarnings("error:Not audited")
@pytest.mark.parametrize("container", [dict, lambda d: TensorDict(d, [2])])
def test_a_jagged_input(container):
    x = torch.nested.nested_tensor([torch.ones(2, 5), torch.ones(3, 5)], layout=torch.jagged)
    data, net = container({"x": x, "mask": torch.tensor([True, False])}), mlp(1)
    assert ("x", "the output") in reached(lambda d: net(d["x"]), data)
    too_late = reached(lambda d: net(d["x"].values())[:2], data)
    assert ("x", "the gradient of parameter 'net.0.weight'") in too_late
    assert_no_leak(lambda d: net(d["x"].values()[:2]), data, "mask")


@pytest.mark.parametrize("container", [dict, lambda d: TensorDict(d, [4])])
def test_several_masks_must_all_hold(inputs, container):
    data = container(inputs | {"fresh": torch.tensor([[0.0], [1], [1], [1]])})
    keys = ["mask", "fresh"]
    assert find_leaks(lambda d: d["x"][[0, 1, 3]], data, keys)
    assert find_leaks(lambda d: d["x"][[1, 2, 3]], data, keys)
    assert_no_leak(lambda d: d["x"][d["mask"] & d["fresh"][:, 0].bool()], data, keys)
    for wrong in ([], ["mask", "stale"]):
        with pytest.raises(KeyError, match="`mask_key` must name"):
            find_leaks(sum, data, wrong)


class Normalized(torch.nn.Linear):
    def forward(self, x, present):
        return super().forward(x / x.norm(dim=-1, keepdim=True))


class Attending(torch.nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.attention = torch.nn.MultiheadAttention(1, 1, batch_first=True)

    def forward(self, x, present):
        x = x[..., None]
        return super().forward(self.attention(x, x, x, key_padding_mask=~present)[0][..., 0])


@pytest.mark.parametrize("network", [Normalized, Attending])
def test_a_network_that_fails_on_zeros_is_named_with_its_remedy(network):
    critic = TensorDictModule(network(5, 1), ["observation", "present"], ["state_value"])
    loss = safe.ClipPPOLoss(masked_actor(safe), critic, fill="zeros")
    data = padded(batch(loss.actor_network).exclude("next"), [1, 1, 1, 1, 1, 0, 0, 0])
    data["present"] = torch.ones(8, 5, dtype=torch.bool)
    with pytest.raises(ValueError, match=r'gradient of .* fails on the zeros .* fill="copy"'):
        assert_no_leak(loss, data, MASK)
    loss.fill = "copy"
    assert_no_leak(loss, data, MASK)


def test_a_nan_that_counts_is_not_blamed_on_the_zeros(inputs):
    inputs["x"][3] = 0
    with pytest.raises(ValueError, match="clean run is NaN in") as raised:
        find_leaks(lambda d: d["x"][d["mask"]].square().sqrt(), inputs, "mask")
    assert "fill" not in str(raised.value)


@pytest.mark.parametrize(
    "hide",
    [lambda x: torch.distributions.Normal(x, 1, False), lambda x: {x}, lambda x: (y for y in [x])],
    ids=["Normal", "set", "generator"],
)
def test_an_output_that_cannot_be_read_is_named(inputs, hide, request):
    with pytest.warns(UserWarning, match=f"Not audited: output '1', a {request.node.callspec.id}"):
        find_leaks(lambda d: (d["x"][d["mask"]].sum(), hide(d["x"].sum())), inputs, "mask")


OUTPUTS = {"logits": "action_mask", "action_value": "action_mask"}


def test_what_networks_give_illegal_actions_reaches_stock_sac_and_not_ours():
    data = batch(masked_actor(safe))
    assert_no_leak(build_sac(safe), data, outputs=OUTPUTS)
    assert_no_leak(build_sac(safe, fill="skip"), padded(data, [1, 0] * 4), MASK, outputs=OUTPUTS)
    leaks = find_leaks(build_sac(stock), data, outputs=OUTPUTS)
    assert {leak.input for leak in leaks} == {"action_value"}


def test_a_next_states_outputs_are_filled_by_its_own_mask():
    critic = reads(mlp(ACTIONS), "observation", "action_value")

    def best(data, mask):
        return safe.masked_max(critic(data["next"].select("observation"))["action_value"], mask, -1)

    data, outputs = batch(masked_actor(safe)), {"action_value": "action_mask"}
    assert_no_leak(lambda d: best(d, d["next", "action_mask"]), data, outputs=outputs)
    assert find_leaks(lambda d: best(d, d["action_mask"]), data, outputs=outputs)


def test_our_other_losses_ignore_illegal_actions():
    assert_no_leak(build_dqn(safe), q_batch(), outputs={"action_value": "action_mask"})
    assert_no_leak(*ppo(safe), outputs={"logits": "action_mask"})


@pytest.mark.parametrize(
    ("legal", "outputs", "message"),
    [
        (1, {"logits": "action_mask"}, "No illegal action was found in 'logits'"),
        (0.5, {"scores": "action_mask"}, "`outputs` names 'scores'"),
        (0.5, {"logits": "legal"}, "`action mask` entry 'legal'"),
    ],
)
def test_outputs_that_could_prove_nothing(legal, outputs, message):
    with pytest.raises((ValueError, KeyError), match=message):
        find_leaks(build_sac(safe), batch(masked_actor(safe), legal=legal), outputs=outputs)


def test_outputs_are_left_alone_where_no_action_is_legal():
    data = batch(masked_actor(safe))
    data["action_mask"][0] = False  # SAC's critics then learn from action 0
    assert_no_leak(build_sac(safe), data, outputs={"action_value": "action_mask"})


def units():
    """Five rows of 0 to 4 units, beside an input whose four features are no units."""
    mask = torch.arange(4) < torch.arange(5)[:, None]
    return {"units": torch.randn(5, 4, 3), "mask": mask, "weather": torch.randn(5, 4)}


def pooled(d):
    return safe.masked_sum(d["units"], d["mask"][..., None], (1, 2)) + d["weather"].sum(-1)


@pytest.mark.filterwarnings("error:Not audited")
@pytest.mark.parametrize("container", [dict, lambda d: TensorDict(d, [5])])
def test_a_row_without_units_does_not_mask_the_other_inputs(container):
    with pytest.warns(UserWarning, match="Not audited: 'weather'.* a mask for the rows"):
        assert find_leaks(pooled, container(units()), "mask", agent_keys=["units"]) == []
    for rows, leaking in (([1, 1, 1, 1, 1], set()), ([0, 1, 1, 1, 1], {"weather"})):
        data = container(units() | {"rows": torch.tensor(rows)})
        leaks = find_leaks(pooled, data, ["rows", "mask"], agent_keys=["units"])
        assert {leak.input for leak in leaks} == leaking


def test_a_shared_input_that_has_no_rows():
    inputs = units() | {"mask": torch.ones(5, 4).tril(), "weather": torch.randn(4)}
    assert_no_leak(pooled, inputs, "mask", agent_keys=["units"])


def test_a_masked_function_tells_its_agent_keys():
    def mean(d):
        return safe.masked_mean(d["units"].sum(-1) + d["weather"].sum(-1, True), d[MASK])

    loss = safe.masked(mean, loss_mask_key="mask", agent_keys=["units"], reads_mask=True)
    for fn in (loss, lambda d: loss(d)):
        assert_no_leak(fn, TensorDict(units(), [5]), "mask")


def test_findings_are_grouped_by_input():
    leaks = find_leaks(*ppo(stock), MASK)
    with pytest.raises(AssertionError) as raised:
        assert_no_leak(*ppo(stock), MASK)
    sources = list(dict.fromkeys(leak.input for leak in leaks))
    assert len(leaks) > 50
    for text in (str(raised.value).removeprefix("Masked data leaks:\n"), str(leaks)):
        assert re.findall(r"positions of '(\w+)'", text) == sources
        assert len(text.splitlines()) == len(sources)
