"""Discrete SAC, DQN and QMIX, whose target networks differ from the trained ones."""

import torch
from tensordict.nn import TensorDictModule
from torchrl import modules, objectives

from builders.batches import q_batch, team_q_batch
from builders.networks import masked_actor, mlp, moved, q_network, reads
from support import ACTIONS, VERSION

DQN_OPTIONS = [
    {},
    {"action_space": "one-hot"},
    {"double_dqn": True, "loss_function": "smooth_l1"},
    {"double_dqn": True, "action_space": "one-hot", "reduction": "sum"},
    {"delay_value": False, "loss_function": "l1", "reduction": "none"},
    {"use_prioritized_weights": False},
]
QMIX_OPTIONS = [
    {},
    {"mixer": "vdn"},
    {"action_space": "one-hot", "loss_function": "smooth_l1"},
    {"mixer": "vdn", "delay_value": False},
]
if VERSION >= 15:
    QMIX_OPTIONS.append({"use_prioritized_weights": False})


def build_sac(library, actor=None, critic=None, **options):
    options = {"action_space": "categorical", "target_entropy": 0.5} | options
    actor = actor or masked_actor(library, one_hot=options["action_space"] == "one-hot")
    critic = critic or reads(mlp(ACTIONS), "observation", "action_value")
    loss = library.DiscreteSACLoss(actor, critic, num_actions=ACTIONS, **options)
    if loss.delay_qvalue:
        objectives.SoftUpdate(loss, eps=0.5)
        loss.target_qvalue_network_params.apply_(moved)
    loss.make_value_estimator(gamma=0.9)
    return loss


def with_moved_targets(loss):
    if loss.delay_value:
        objectives.SoftUpdate(loss, eps=0.5)
        for name, params in loss.named_children():
            if name.startswith("target_"):
                params.apply_(moved)
    loss.make_value_estimator(gamma=0.9)
    return loss


def build_dqn(library, network=None, action_space="categorical", **options):
    network = network or q_network(one_hot=action_space == "one-hot")
    return with_moved_targets(library.DQNLoss(network, action_space=action_space, **options))


def build_qmix(library, mixer="qmix", action_space="categorical", agents=3, **options):
    each = ("agents", "chosen_action_value")
    device = torch.get_default_device()
    if mixer == "vdn":
        mixer = reads(modules.VDNMixer(agents, device), each, "chosen_action_value")
    else:
        net = modules.QMixer((agents,), 4, agents, device)
        mixer = TensorDictModule(net, [each, "state"], ["chosen_action_value"])
    local = q_network(one_hot=action_space == "one-hot", group=("agents",))
    return with_moved_targets(
        library.QMixerLoss(local, mixer, action_space=action_space, **options)
    )


def transitions(options, shape=(8,), legal=0.6):
    data = q_batch(shape, legal, one_hot=options.get("action_space") == "one-hot")
    return data.set("priority_weight", torch.rand(shape))


def team_transitions(options, shape=(8,), legal=0.6):
    data = team_q_batch(shape, legal, one_hot="action_space" in options)
    return data.set("priority_weight", torch.rand(shape))
