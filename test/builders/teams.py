"""Losses on the group `agents`, and steps in which some of its agents die."""

import torch
from tensordict import TensorDict
from torch import nn

import torchrl_safe as safe
from builders import continuous
from builders.batches import act, q_batch
from builders.networks import masked_actor, mlp, q_network, reads
from support import ACTIONS, stock

ALIVE, OBSERVATION = ("agents", "alive"), ("agents", "observation")


def build(library, name, net=None, **options):
    actor = masked_actor(library, group=("agents",))
    ends = {key: ("agents", key) for key in ("reward", "done", "terminated", "action")}
    if name == "DiscreteSACLoss":
        critic = reads(net or mlp(ACTIONS), ("agents", "observation"), ("agents", "action_value"))
        options |= {"action_space": "categorical", "target_entropy": 0.5, "delay_qvalue": False}
        loss = library.DiscreteSACLoss(actor, critic, **options)
        loss.set_keys(
            action_value=("agents", "action_value"), priority=("agents", "td_error"), **ends
        )
    else:
        critic = reads(net or mlp(1), ("agents", "observation"), ("agents", "state_value"))
        loss = getattr(library, name)(actor, critic, **options)
        own = {key: ("agents", key) for key in ("advantage", "value_target")}
        loss.set_keys(value=("agents", "state_value"), **own, **ends)
    loss.make_value_estimator()
    return loss


class Central(nn.Module):
    """Each agent's outputs, from everybody's observations."""

    def __init__(self, outputs):
        super().__init__()
        self.net = mlp(outputs)

    def forward(self, observation):
        return self.net(observation + observation.sum(-2, keepdim=True))


def build_cooperative(name, cooperative=True, net=Central, **options):
    own = {key: ("agents", key) for key in ("action", "reward", "done", "terminated")}
    actor, space = masked_actor(safe, group=("agents",)), {"action_space": "categorical"}
    q = reads(net(ACTIONS), OBSERVATION, ("agents", "action_value"))
    v = reads(net(1), OBSERVATION, ("agents", "state_value"))
    of_q = {"action_value": ("agents", "action_value"), "priority": ("agents", "td_error")}
    if name in continuous.NAMES:
        options |= {"policy_noise": 0} if name == "TD3Loss" else {}
        loss = continuous.build(safe, name, ("agents",), **{"fill": "zeros"} | options)
    elif name in ("ClipPPOLoss", "A2CLoss"):
        loss = getattr(safe, name)(actor, v, **options)
        loss.set_keys(value=("agents", "state_value"), **own)
    elif name == "DiscreteSACLoss":
        loss = safe.DiscreteSACLoss(actor, q, target_entropy=0.5, **space, **options)
        loss.set_keys(**own, **of_q)
    elif name == "DiscreteIQLLoss":
        q = reads(net(ACTIONS), OBSERVATION, ("agents", "state_action_value"))
        loss = safe.DiscreteIQLLoss(actor, q, v, **space, **options)
        loss.set_keys(value=v.out_keys[0], state_action_value=q.out_keys[0], **own)
    else:
        loss = getattr(safe, name)(q_network(q, group=("agents",)), **space, **options)
        loss.set_keys(value=("agents", "chosen_action_value"), **own, **of_q)
    if any(key.startswith("target_") for key, _ in loss.named_children()):
        stock.SoftUpdate(loss, eps=0.5)
    loss.loss_mask_key = ALIVE
    loss.make_value_estimator(gamma=0.9, cooperative=cooperative)
    return loss


def transitions(name, shape=(2, 4, 3)):
    """Nobody is terminated, so only the masks tell of the deaths."""
    each = continuous.transitions(shape) if name in continuous.NAMES else q_batch(shape)
    each["next", "done"][:] = each["next", "terminated"][:] = False
    each["next", "reward"][:] = each["next", "reward"][:, :, :1].clone()  # the team's
    alive = (torch.rand(shape[0], shape[1] + 1, 3) < 0.8).cumprod(1).bool()
    alive[..., 0], alive[:, 2:, 1] = True, False
    each["alive"], each["next", "alive"] = alive[:, :-1], alive[:, 1:]
    data = TensorDict({"agents": each.exclude("next"), "next": {"agents": each["next"]}}, shape[:2])
    return data if name in continuous.NAMES else act(masked_actor(safe, group=("agents",)), data)
