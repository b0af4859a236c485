"""The losses for stored discrete data, whose networks may give anything for an illegal action."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn

import torchrl_safe as safe
from builders.batches import q_batch
from builders.networks import masked_actor, mlp, moved, q_network, reads
from support import ACTIONS, stock

GAMMA = 0.9


class Spoiled(nn.Module):
    """Gives `value` for each illegal action."""

    def __init__(self, net, value):
        super().__init__()
        self.net, self.value = net, value

    def forward(self, observation, mask):
        out, mask = self.net(observation), mask != 0
        mask = mask.unsqueeze(-2) if out.ndim > mask.ndim else mask
        # A sum, so that a NaN in this output's gradient would reach the weights.
        return out + torch.where(mask, 0, self.value)


def build(library, name, one_hot=False, illegal=None, **options):
    def net(key, body=None):
        body = body or mlp(ACTIONS)
        if illegal is None:
            return reads(body, "observation", key)
        return TensorDictModule(Spoiled(body, illegal), ["observation", "action_mask"], [key])

    space = {"action_space": "one-hot" if one_hot else "categorical"}
    if name == "bc":
        return library.BCLoss(masked_actor(library, one_hot, module=net("logits")), **options)
    if name == "cql":
        network = q_network(net("action_value"), one_hot)
        loss = library.DiscreteCQLLoss(network, **space, **{"delay_value": False} | options)
    elif name == "iql":
        actor = masked_actor(library, one_hot, module=net("logits"))
        networks = actor, net("state_action_value"), reads(mlp(1), "observation", "state_value")
        loss = library.DiscreteIQLLoss(
            *networks, expectile=0.7, temperature=3.0, **space, **options
        )
    else:
        body = nn.Sequential(mlp(5 * ACTIONS), nn.Unflatten(-1, (5, ACTIONS)))
        # TorchRL's actor raises on a mask.
        masked = {"action_mask_key": "action_mask"} if library is safe else {}
        support = torch.linspace(-2, 2, 5)
        actor = library.DistributionalQValueActor(
            net("action_value", body), support, **space, **masked
        )
        loss = library.DistributionalDQNLoss(actor, gamma=GAMMA, **options)
    targets = [x for key, x in loss.named_children() if key.startswith("target_")]
    if targets:
        stock.SoftUpdate(loss, eps=0.5)
    for params in targets:
        params.exclude("support", ("module", "2")).apply_(moved)
    loss.make_value_estimator(gamma=GAMMA)
    return loss


def transitions(name, one_hot=False, shape=(8,), legal=0.6):
    """Stock's C51 has no mask, and stock's cloning needs floats."""
    data = q_batch(shape, 1 if name == "c51" and legal == 0.6 else legal, one_hot)
    return data.set("action", data["action"].double()) if one_hot else data


def on_the_host(theirs):
    """Stock's C51 projects on the CPU, and finds its way back by the tensordict's device."""

    def forward(data, inner=theirs.forward):
        with torch.device("cpu"):
            return inner(data.auto_device_())

    theirs.forward = forward
    return theirs
