"""A loss of each family around a test's own networks, and some networks that are hard to mask."""

import torch
from torch import nn

import torchrl_safe as safe
from builders.batches import batch
from builders.networks import masked_actor, q_network
from builders.q_learning import build_dqn, build_sac
from support import ACTIONS

NAMES = ["DiscreteSACLoss", "ClipPPOLoss", "A2CLoss", "DQNLoss", "GAE"]


def build(library, name, network, **options):
    """`network(outputs, out_key)` makes each of the module's networks."""
    if name == "GAE":
        critic = network(1, "state_value")
        return library.GAE(gamma=0.9, lmbda=0.8, value_network=critic, **options)
    if name == "DQNLoss":
        return build_dqn(library, q_network(network(ACTIONS, "action_value")), **options)
    actor = masked_actor(library, module=network(ACTIONS, "logits"))
    if name == "DiscreteSACLoss":
        return build_sac(library, actor, network(ACTIONS, "action_value"), **options)
    return getattr(library, name)(actor, network(1, "state_value"), **options)


def transitions(shape=(8,), legal=0.6):
    return batch(masked_actor(safe), shape, legal).exclude("state_value", "logits")


class Pooled(nn.Linear):
    def forward(self, sets):
        return super().forward(torch.stack([x.sum(0) for x in sets.unbind()]))


class OnTheSphere(nn.Linear):
    def forward(self, x, present):
        return super().forward(x / x.norm(dim=-1, keepdim=True))
