"""Policies and losses for a team in which each agent has a memory."""

import copy

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import torchrl_safe as safe
from builders.networks import masked_actor, q_network, reads
from builders.q_learning import with_moved_targets
from support import ACTIONS, stock

AGENTS, SIZE = 3, 2
ALIVE, SEEN, STATE, CODE, OPENS = (
    ("agents", name) for name in ("alive", "observation", "memory", "code", "opens")
)


def on(trunk, size, key):
    return TensorDictSequential(copy.deepcopy(trunk), reads(nn.Linear(SIZE, size), CODE, key))


def build(name, trunk, **options):
    """The policy, and its loss."""
    torch.manual_seed(1)
    action, value = ("agents", "action"), ("agents", "action_value")
    options |= {"loss_mask_key": ALIVE}
    if name == "QMixer":
        policy = q_network(on(trunk, ACTIONS, value), group=("agents",))
        inputs, mix = (
            [("agents", "chosen_action_value"), "state"],
            stock.QMixer((AGENTS,), 4, AGENTS, "cpu"),
        )
        mixer = TensorDictModule(mix, inputs, ["chosen_action_value"])
        loss = safe.QMixerLoss(policy, mixer, action_space="categorical", **options)
        return policy, with_moved_targets(loss)
    policy = masked_actor(safe, group=("agents",), module=on(trunk, ACTIONS, ("agents", "logits")))
    if name == "DiscreteSAC":
        options |= {"action_space": "categorical", "num_actions": ACTIONS}
        loss = safe.DiscreteSACLoss(policy, on(trunk, ACTIONS, value), **options)
        ends = {key: ("agents", key) for key in ("reward", "done", "terminated")}
        loss.set_keys(action=action, action_value=value, **ends)
        loss.make_value_estimator(gamma=0.9)
        return policy, loss
    loss = getattr(safe, f"{name}Loss")(policy, on(trunk, 1, "state_value"), **options)
    loss.set_keys(action=action, sample_log_prob=("agents", "action_log_prob"))
    loss.make_value_estimator(gamma=0.9, lmbda=0.8)
    return policy, loss
