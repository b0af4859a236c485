"""Running a module with other parameters than those that it holds."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from ..._compat import AUTOCAST_LOSES_GRADIENTS, swap_in


def holding(module: nn.Module, params: TensorDictBase | None) -> Any:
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


def _holds(module: Any, params: Any) -> bool:
    for name, value in params.items():
        if (child := module._modules.get(name)) is not None:
            if not _holds(child, value):
                return False
        elif value is not module._parameters.get(name) and value is not module._buffers.get(name):
            return False
    return True


def may_vary(loss: Any, network: nn.Module) -> bool:
    """Whether a second pass could differ from the first, or change the network's state."""
    return loss.vmap_randomness != "error" or len(list(network.buffers())) > 0
