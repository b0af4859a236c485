"""Slices of a replay buffer, against a network that takes each step from its stored state."""

import copy

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Bounded, LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from support import (
    ACTIONS,
    FEATURES,
    MASK,
    NAN,
    VERSION,
    assert_same,
    close,
    masked_actor,
    q_batch,
    reads,
    sampler,
    since,
    stock,
)

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore")]
IDS, SIZE, SLICE = ("collector", "traj_ids"), 3, 4
DISCRETE = ["DQN", "double DQN", "DistributionalDQN", "DiscreteCQL", "DiscreteIQL", "DiscreteSAC"]
ON_POLICY = ["ClipPPO", "A2C", "Reinforce"]
CONTINUOUS = ["SAC", "TD3", "TD3BC", "DDPG", "IQL", "REDQ", "CrossQ", "TQC", "CQL"]


class OneStep(nn.Module):
    def __init__(self, gru):
        super().__init__()
        self.gru = gru

    def forward(self, observation, state):
        x, h = observation.reshape(1, -1, FEATURES), state.reshape(1, -1, SIZE)
        return self.gru(x.transpose(0, 1), h)[0].reshape(*observation.shape[:-1], SIZE)


class Critic(nn.Linear):
    def forward(self, features, action):
        return super().forward(torch.cat([features, action], -1))


def memory(library=stock):
    return library.GRUModule(FEATURES, SIZE, in_key="observation", out_key="features")


def build(name, gru, is_stepwise=False, deactivate_vmap=True, **options):
    """Every network, target or not, starts with `gru`, so the stored states are right for all."""

    def net(last, inputs=("features",), *outputs):
        trunk = copy.deepcopy(gru)
        if is_stepwise:
            keys = ["observation", "recurrent_state"]
            trunk = TensorDictModule(OneStep(trunk.gru), keys, ["features"])
        return TensorDictSequential(trunk, TensorDictModule(last, list(inputs), list(outputs)))

    def linear(size, key):
        return net(nn.Linear(SIZE, size), ["features"], key)

    torch.manual_seed(1)
    space, masked = {"action_space": "categorical"}, {"action_mask_key": "action_mask"}
    loop, estimator = {"deactivate_vmap": deactivate_vmap}, {}
    spec, value = Bounded(-1, 1, (2,)), linear(1, "state_value")
    q = net(Critic(SIZE + 2, 1), ["features", "action"], "state_action_value")
    actor = masked_actor(safe, module=linear(ACTIONS, "logits"))
    if name in CONTINUOUS:
        last = nn.Sequential(nn.Linear(SIZE, 4), NormalParamExtractor())
        module = net(last, ["features"], "loc", "scale")
        actor = sampler(module, stock.TanhNormal, ["loc", "scale"], spec=spec)
    if name in ("DQN", "double DQN", "DiscreteCQL"):
        parts = [safe.QValueActor(linear(ACTIONS, "action_value"), **space, **masked)]
        options |= space | ({"double_dqn": True} if name == "double DQN" else {})
    elif name == "DistributionalDQN":
        last = nn.Sequential(nn.Linear(SIZE, 3 * ACTIONS), nn.Unflatten(-1, (3, ACTIONS)))
        module, support = net(last, ["features"], "action_value"), torch.arange(3.0)
        parts = [safe.DistributionalQValueActor(module, support, **space, **masked)]
        options |= {"gamma": 0.9}
    elif name == "DiscreteSAC":
        parts = [actor, linear(ACTIONS, "action_value")]
        options |= space | loop | {"num_actions": ACTIONS}
    elif name == "DiscreteIQL":
        parts = [actor, linear(ACTIONS, "state_action_value"), value]
        options |= space | loop
    elif name in ON_POLICY:
        parts = [actor, value]
        estimator = {"value_type": ValueEstimators.VTrace} if name == "A2C" else loop
    elif name in ("TD3", "TD3BC", "DDPG"):
        parts = [linear(2, "action"), q]
        options |= {} if name == "DDPG" else loop | {"action_spec": spec}
    else:
        parts = [actor, q, value][: 3 if name == "IQL" else 2]
        options |= loop | ({"top_quantiles_to_drop_per_net": 0} if name == "TQC" else {})
    loss = getattr(safe, f"{name.removeprefix('double ')}Loss")(*parts, **options)
    loss.make_value_estimator(**estimator)
    heads = torch.Generator().manual_seed(3)
    for _, params in sorted(loss.named_children()):
        for key, x in sorted(params.flatten_keys().items()) if hasattr(params, "keys") else ():
            if "gru" in key:
                x.data.copy_(getattr(gru.gru, key.split(".")[-1]))
            elif key.endswith(("weight", "bias")):
                x.data.normal_(0, 0.5, generator=heads)
    return loss


@torch.no_grad()
def episodes(gru, name):
    """With the states that a collector stores. The first two end in a truncation."""
    rows = []
    for index, length in enumerate([7, 2, 6, 3]):
        row, seen = q_batch((length,)), torch.randn(length + 1, FEATURES)
        states = torch.cat([torch.zeros(1, SIZE), gru.gru(seen)[0][:-1]]).unsqueeze(1)
        first, last = (torch.arange(length).unsqueeze(-1) == at for at in (0, length - 1))
        row.update({"observation": seen[:-1], "recurrent_state": states[:-1], "is_init": first})
        later = {"observation": seen[1:], "recurrent_state": states[1:], "is_init": first & False}
        ends = {"done": last, "terminated": last & (index > 1), "truncated": last & (index < 2)}
        row["next"].update(later | ends)
        row[IDS], row["action_log_prob"] = torch.full((length,), index), -torch.rand(length)
        rows.append(row.set("action", torch.rand(length, 2)) if name in CONTINUOUS else row)
    return torch.cat(rows)


def slices(steps, **options):
    options = {"slice_len": SLICE, "traj_key": IDS, "strict_length": False} | options
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), sampler=SliceSampler(**options))
    buffer.extend(steps)
    return buffer.sample(6 * SLICE).exclude("index")


def outputs(loss, data):
    torch.manual_seed(2)
    return {key: x for key, x in loss(data.clone()).items() if key.startswith("loss")}


def assert_stepwise(name, gru, data, rows, **options):
    expected = outputs(build(name, gru, is_stepwise=True), rows)
    assert_same(outputs(build(name, gru, **options), data), expected)


@pytest.mark.parametrize("name", DISCRETE + ON_POLICY + CONTINUOUS[: 8 if VERSION >= 14 else 7])
def test_flat_slices(name):
    gru = memory()
    data = slices(episodes(gru, name))
    assert_stepwise(name, gru, data, data)


@pytest.mark.parametrize("library", [stock, safe], ids=["stock", "safe"])
@pytest.mark.parametrize("name", ["DQN", "DiscreteSAC", "SAC"])
def test_n_step_slices(name, library):
    gru = memory(library)
    data = slices(safe.MultiStep(0.99, 3)(episodes(gru, name)))
    assert_stepwise(name, gru, data, data)


@since(13)
@pytest.mark.parametrize("shape", [(-1,), (6, SLICE)])
@pytest.mark.parametrize(
    ("name", "fill"), [("DQN", "zeros"), ("DQN", "skip"), ("DiscreteSAC", "copy"), ("SAC", "skip")]
)
@pytest.mark.parametrize("library", [stock, safe], ids=["stock", "safe"])
def test_padded_slices(name, fill, shape, library):
    gru = memory(library)
    data = slices(episodes(gru, name), pad_output=True).reshape(shape)
    assert not data[MASK].all()
    for step in (data, data["next"]):
        step["observation"][~data[MASK]] = step["recurrent_state"][~data[MASK]] = NAN
    assert_stepwise(name, gru, data, data[data[MASK]].exclude(MASK), fill=fill)


@since(15)
@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "IQL", "REDQ", "TQC", "Reinforce"])
def test_a_drop_in_keeps_the_rows_of_torchrls_module(name):
    """Flattened, or with an episode at each padded step, its backward pass would be quadratic."""
    gru, calls = memory(), []
    data = slices(episodes(gru, name), pad_output=True).reshape(6, SLICE)
    data["is_init"][~data[MASK]] = True
    loss = build(name, gru)
    assert (loss.fill, build(name, memory(safe)).fill) == ("copy", "skip")
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: calls.append(args[0]) if isinstance(module, nn.GRU) else None
    ):
        found = outputs(loss, data)
    assert calls and all(isinstance(x, torch.Tensor) and x.shape[1] == SLICE for x in calls)
    if name in ("DDPG", "IQL", "Reinforce"):  # the others draw noise for each row
        assert_same(found, outputs(build(name, gru, fill="skip"), data))


@since(13)
def test_a_loss_or_a_network_that_mixes_rows_still_skips():
    data = slices(episodes(gru := memory(), "CrossQ"), pad_output=True)
    with pytest.warns(UserWarning, match="CrossQLoss must skip.*Import GRUModule"):
        build("CrossQ", gru)(data)
    head = TensorDictModule(nn.BatchNorm1d(SIZE), ["features"], ["action"])
    assert safe.BCLoss(TensorDictSequential(memory(), head)).fill == "skip"


@pytest.mark.parametrize("name", ["DQN", "DDPG"])
def test_rows_in_which_an_episode_ends(name):
    gru = memory()
    data = episodes(gru, name).reshape(3, 6)
    assert_stepwise(name, gru, data, data)


def test_continuous_cql_refuses():
    with pytest.raises(ValueError, match="repeats each step"):
        build("CQL", gru := memory())(slices(episodes(gru, "CQL")))


def test_a_masked_function_in_recurrent_mode():
    gru = memory()
    data = slices(episodes(gru, "DQN"))

    @safe.masked
    def next_features(data):
        return gru(data["next"].copy())["features"]

    expected = OneStep(gru.gru)(data["next", "observation"], data["next", "recurrent_state"])
    with stock.set_recurrent_mode(True):
        close(next_features(data), expected)


@pytest.mark.parametrize("library", [stock, safe], ids=["stock", "safe"])
@pytest.mark.parametrize("name", ["DiscreteSAC", "DiscreteIQL", "ClipPPO", "SAC", "TD3"])
def test_the_error_under_vmap_names_the_remedy(name, library):
    gru = memory(library)
    with pytest.raises(RuntimeError, match="Pass deactivate_vmap=True"):
        build(name, gru, deactivate_vmap=False)(slices(episodes(gru, name)))


def test_another_error_under_vmap_is_left_as_it_is():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    gae = safe.GAE(
        gamma=0.9,
        lmbda=0.9,
        value_network=reads(Branching(FEATURES, 1), "observation", "state_value"),
    )
    with pytest.raises(RuntimeError, match=r"^vmap"):
        gae(q_batch())
