"""Recurrent modules, the losses whose networks start with one, and episodes with stored states."""

import copy

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Bounded
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import q_batch
from builders.networks import masked_actor, sampler
from support import ACTIONS, FEATURES, stock

IDS, SIZE, SLICE = ("collector", "traj_ids"), 3, 4
DISCRETE = ["DQN", "double DQN", "DistributionalDQN", "DiscreteCQL", "DiscreteIQL", "DiscreteSAC"]
ON_POLICY = ["ClipPPO", "A2C", "Reinforce"]
CONTINUOUS = ["SAC", "TD3", "TD3BC", "DDPG", "IQL", "REDQ", "CrossQ", "TQC", "CQL"]
INPUTS, HIDDEN = 3, 4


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


def outputs(loss, data):
    torch.manual_seed(2)
    return {key: x for key, x in loss(data.clone()).items() if key.startswith("loss")}


def build_module(library, kind, **options):
    """In training mode, since cuDNN has no backward pass in evaluation mode."""
    return getattr(library, kind)(INPUTS, HIDDEN, in_key="x", out_key="y", **options)
