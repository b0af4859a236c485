"""Small networks for the examples, or the user's own."""

import pkgutil
import sys
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn
from torchrl.data import Categorical, Unbounded
from torchrl.envs import EnvBase, ExplorationType
from torchrl.modules import MLP, ProbabilisticActor


def network(
    env: EnvBase, outputs: int, hidden: tuple[int, ...], activation: type, own: str | None = None
) -> nn.Module:
    """What the function named `own` builds, or else an MLP.

    The MLP embeds a discrete state first, and without hidden layers it is a table.
    """
    if own is not None:
        return _own_network(own, env, outputs)
    spec = env.observation_spec["observation"]
    if not isinstance(spec, Categorical):
        return MLP(spec.shape[-1], outputs, num_cells=hidden, activation_class=activation)
    if not hidden:
        table = nn.Embedding(spec.n, outputs)
        nn.init.zeros_(table.weight)
        return table
    head = MLP(hidden[0], outputs, num_cells=hidden[1:], activation_class=activation)
    return nn.Sequential(nn.Embedding(spec.n, hidden[0]), activation(), head)


def _own_network(name: str, env: EnvBase, outputs: int) -> nn.Module:
    try:
        build = pkgutil.resolve_name(name)
    except (ValueError, ImportError, AttributeError) as error:
        sys.exit(f"--network takes module:function, with the module on PYTHONPATH: {error}")
    if not callable(build):
        sys.exit(f"--network takes module:function, but {name} is a {type(build).__name__}.")
    flat = env.observation_spec_unbatched["observation"].to("cpu")
    space = env.games[0].env.observation_space
    is_image = isinstance(space, Box) and len(space.shape) > 1  # which the environment flattens
    net = build(Unbounded(space.shape) if is_image else flat, outputs)
    if not isinstance(net, nn.Module):
        sys.exit(f"--network {name} must return a torch.nn.Module, found {type(net).__name__}.")
    net = _OneBatchDimension(net, space.shape if is_image else flat.shape, flat.ndim)
    with torch.no_grad():  # this also gives lazy layers their sizes
        shape = tuple(net.eval()(flat.zero((2,))).shape)
    if shape != (2, outputs):
        sys.exit(f"--network {name} must give shape (2, {outputs}) on a batch of 2, found {shape}.")
    return net.train()


class _OneBatchDimension(nn.Module):
    """A loss passes `[envs, time, ...]`, but layers such as `Conv2d` take `[batch, ...]` alone."""

    def __init__(self, net: nn.Module, shape: tuple[int, ...], flat_dims: int) -> None:
        super().__init__()
        self.net, self.shape, self.flat_dims = net, tuple(shape), flat_dims

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        batch = observation.shape[: observation.ndim - self.flat_dims]
        out = self.net(observation.reshape(-1, *self.shape))
        return out.reshape(*batch, *out.shape[1:])


def masked_actor(
    net: nn.Module, distribution: type, *group: str, **options: Any
) -> ProbabilisticActor:
    """A policy from "observation" and "action_mask" to "action", all under `group` if given."""
    if not isinstance(net, TensorDictModuleBase):
        net = TensorDictModule(net, [(*group, "observation")], [(*group, "logits")])
    return ProbabilisticActor(
        net,
        in_keys={"logits": (*group, "logits"), "mask": (*group, "action_mask")},
        out_keys=[(*group, "action")],
        distribution_class=distribution,
        distribution_kwargs=options,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
    )
