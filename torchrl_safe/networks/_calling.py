"""Running a network with a loss's parameters, and an actor for its distribution."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from tensordict.utils import NestedKey
from torch import nn
from torch.distributions import Distribution
from torchrl.objectives import LossModule

from .._compat import AUTOCAST_LOSES_GRADIENTS, swap_in
from ..masking._entries import path, require
from ..masking._inputs import Network, layers, samplers
from ..masking._validity import Validity
from ._chain import Chain
from ._policy import ActionKey

Params: TypeAlias = TensorDictBase | None  # None for those that the network holds


def holding(module: nn.Module, params: Params) -> AbstractContextManager[object]:
    """A context in which `module` holds `params`.

    Most often it already does, and a swap takes longer than a small network.
    """
    if params is None:
        return contextlib.nullcontext()
    if AUTOCAST_LOSES_GRADIENTS and not torch.is_grad_enabled():
        return swap_in(params.detach(), module)
    # `to_module` on a loss swaps the inner tensordict, and leaves `params._parameters` as it was.
    can_look = isinstance(params, nn.Module) and not torch.compiler.is_compiling()
    if can_look and _holds(module, params._param_td):
        return contextlib.nullcontext()
    return swap_in(params, module)


def _holds(module: nn.Module, params: TensorDictBase) -> bool:
    for name, value in params.items():
        if (child := module._modules.get(name)) is not None:
            if not _holds(child, value):
                return False
        elif value is not module._parameters.get(name) and value is not module._buffers.get(name):
            return False
    return True


def may_vary(loss: LossModule, network: nn.Module) -> bool:
    """Whether a second pass could differ from the first, or change the network's state."""
    return loss.vmap_randomness != "error" or len(list(network.buffers())) > 0


def action_mask_keys(actor: Network) -> list[NestedKey]:
    """The masks that `actor` reads from its input and gives to its distribution."""
    inputs = [path(key) for key in actor.in_keys]
    return [
        key
        for module in samplers(actor)
        for argument, key in zip(module.dist_keys, module.in_keys, strict=True)
        if path(argument)[-1] in ("mask", "indices") and path(key) in inputs
    ]


def distribution(
    actor: Network,
    params: Params,
    inputs: TensorDictBase,
    masks: list[NestedKey],
    scored: tuple[ActionKey, Validity] | None = None,
) -> Distribution:
    """Run `actor` on `inputs`, into which it writes.

    `scored` gives the keys of the stored actions that will be scored, and where they count.
    """
    for key in masks:
        remedy = "The actor reads it; for SAC, in 'next' as well."
        # TorchRL's distribution keeps its mask for the backward pass, and the caller may reuse it.
        inputs.set(key, require(inputs, key, "action mask", remedy).clone())
    with holding(actor, params):
        heads = sum(isinstance(part, ProbabilisticTensorDictModule) for part in layers([actor]))
        if scored is not None and heads > 1 and (chain := Chain.of(actor, scored[0])) is not None:
            return chain.get_dist(inputs, scored[1])
        return actor.get_dist(inputs)
