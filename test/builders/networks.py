"""Small actors and critics, built alike for torchrl_safe and for stock TorchRL."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules
from torchrl.envs import ExplorationType

from support import ACTIONS, FEATURES, stock


def mlp(outputs, inputs=FEATURES):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def reads(net, source, target):
    return TensorDictModule(net, [source], [target])


def sampler(module, distribution, in_keys, **options):
    return modules.ProbabilisticActor(
        module,
        in_keys=in_keys,
        distribution_class=distribution,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
        **options,
    )


def masked_actor(library, one_hot=False, group=(), module=None, **options):
    """Stock TorchRL gets a finite `neg_inf`, without which its SAC is NaN."""
    default = {"neg_inf": -1e9} if library is stock else {}
    return sampler(
        module or reads(mlp(ACTIONS), (*group, "observation"), (*group, "logits")),
        library.MaskedOneHotCategorical if one_hot else library.MaskedCategorical,
        {"logits": (*group, "logits"), "mask": (*group, "action_mask")},
        out_keys=[(*group, "action")],
        distribution_kwargs=default | options,
    )


def moved(x):
    return x + 0.1 * torch.randn_like(x) if x.is_floating_point() else x


def q_network(net=None, one_hot=False, group=()):
    """TorchRL's `QValueModule` on an MLP, with the action mask."""
    value, mask = (*group, "action_value"), (*group, "action_mask")
    value, mask = (key if group else key[0] for key in (value, mask))
    chooser = modules.QValueModule(
        "one-hot" if one_hot else "categorical",
        action_value_key=value,
        action_mask_key=mask,
        out_keys=[(*group, "action"), value, (*group, "chosen_action_value")],
    )
    return TensorDictSequential(net or reads(mlp(ACTIONS), (*group, "observation"), value), chooser)
