"""Actors whose later heads depend on what the earlier ones drew."""

import torch
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn

import torchrl_safe as safe
from builders import on_policy
from builders.networks import mlp, reads
from support import ACTIONS, FEATURES


def head(name, distribution, in_keys, **options):
    return ProbabilisticTensorDictModule(
        in_keys,
        [name],
        distribution_class=distribution,
        default_interaction_type=InteractionType.RANDOM,
        **{"return_log_prob": True} | options,
    )


def pick(name, mask, distribution=safe.MaskedCategorical, **options):
    return head(name, distribution, {"logits": f"{name}_logits", "mask": mask}, **options)


class After(nn.Module):
    """The logits and the mask that follow a pick. An index out of range raises."""

    def __init__(self):
        super().__init__()
        self.embedding, self.net = nn.Embedding(ACTIONS, FEATURES), mlp(ACTIONS)

    def forward(self, observation, mask, taken):
        left = mask & (torch.arange(ACTIONS, device=mask.device) != taken.unsqueeze(-1))
        return self.net(observation + self.embedding(taken)), left


def picks(**options):
    """The modules that pick three different actions: "a", "b" and "c"."""
    return [
        reads(mlp(ACTIONS), "observation", "a_logits"),
        pick("a", "action_mask", **options),
        TensorDictModule(After(), ["observation", "action_mask", "a"], ["b_logits", "b_mask"]),
        pick("b", "b_mask", **options),
        TensorDictModule(After(), ["observation", "b_mask", "b"], ["c_logits", "c_mask"]),
        pick("c", "c_mask", **options),
    ]


def chained(*steps):
    return ProbabilisticTensorDictSequential(*steps or picks(), return_composite=True)


class Amount(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(4)

    def forward(self, observation, choice):
        loc, log_scale = self.net(observation).chunk(2, -1)
        return loc, log_scale.exp(), choice == 1


def hybrid(kind=torch.distributions.Normal):
    """A choice, two numbers that only choice 1 uses, and a last choice that reads them."""
    options = {"distribution_kwargs": {"distribution_class": kind}}
    return chained(
        *picks()[:2],
        TensorDictModule(Amount(), ["observation", "a"], ["loc", "scale", "mask"]),
        head("amount", safe.MaskedDistribution, ["loc", "scale", "mask"], **options),
        reads(mlp(ACTIONS, 2), "amount", "b_logits"),
        pick("b", "action_mask"),
    )


def build(name, actor, library=safe, **options):
    """A loss for `actor`, always with the same critic."""
    torch.manual_seed(3)
    return on_policy.build(library, name, actor=actor, **options)
