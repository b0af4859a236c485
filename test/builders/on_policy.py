"""PPO, A2C and V-trace, with a critic of the state."""

import torch
from torchrl.objectives import SoftUpdate

import torchrl_safe as safe
from builders.networks import masked_actor, mlp, reads

GAMMA, RHO, C = 0.9, 1.2, 0.9


def build(library, name="ClipPPOLoss", one_hot=False, actor=None, **options):
    actor = actor or masked_actor(library, one_hot)
    loss = getattr(library, name)(actor, reads(mlp(1), "observation", "state_value"), **options)
    if options.get("delay_actor"):
        SoftUpdate(loss, eps=0.5)
        loss.target_actor_network_params.apply_(lambda x: x + 0.2 * torch.randn_like(x))
    return loss


def build_vtrace(library=safe, actor=None, **options):
    critic = reads(mlp(1), "observation", "state_value")
    options = {"gamma": GAMMA, "rho_thresh": RHO, "c_thresh": C} | options
    actor = actor or masked_actor(library)
    return library.VTrace(actor_network=actor, value_network=critic, **options)


def build_a2c(library, **options):
    return build(library, "A2CLoss", **options)
