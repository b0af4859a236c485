"""Running a network with the parameters that a TorchRL loss keeps apart from it.

`TensorDict.to_module` can always do that, but takes longer than a small network does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ._compat import swap_in

# The dict in which a module keeps a tensor, its name there, and the loss's tensor for that place.
Slot = tuple[dict[str, Any], str, Any]


def find_slots(module: nn.Module, params: TensorDictBase) -> list[Slot] | None:
    """None under compilation, or if a module has a way of its own to store its tensors."""
    if torch.compiler.is_compiling() or not isinstance(params, nn.Module):
        return None
    # `to_module` on a loss swaps this tensordict, and leaves `params._parameters` as it was.
    return _slots_under(module, params._param_td)


def _slots_under(owner: Any, params: Any) -> list[Slot] | None:
    slots = []
    for name, value in params.items():
        if (child := owner._modules.get(name)) is not None:
            if (inner := _slots_under(child, value)) is None:
                return None
            slots += inner
            continue
        home = owner._parameters if name in owner._parameters else owner._buffers
        if name not in home or type(owner).__setattr__ is not nn.Module.__setattr__:
            return None
        slots.append((home, name, value))
    return slots


def holding(module: nn.Module, params: TensorDictBase | None) -> Any:
    """A context in which `module` holds `params`. Most often it already does."""
    if params is None:
        return contextlib.nullcontext()
    slots = find_slots(module, params)
    if slots is not None and all(home[name] is value for home, name, value in slots):
        return contextlib.nullcontext()
    return swap_in(params, module)


def is_plain(network: nn.Module) -> bool:
    """Whether `for_each_member` is sure to give what `vmap` does.

    Custom code may read its parameters again in the backward pass, as checkpointing does, when the
    member has left the slots. A layer that is used twice has two names for one slot.
    """
    modules = [module for _, module in network.named_modules(remove_duplicate=False)]
    owners = [module for module in modules if module._parameters or module._buffers]
    homes = ("torch.nn.", "tensordict.", "torchrl.")  # the rest of torch has a checkpoint wrapper
    is_stock = all(type(module).__module__.startswith(homes) for module in modules)
    return is_stock and len(set(owners)) == len(owners)


def for_each_member(slots: list[Slot], run: Callable[[], Tensor]) -> Tensor:
    """Stack what `run` gives with each member of an ensemble in the slots."""
    originals = [home[name] for home, name, _ in slots]
    results = []
    try:
        for member in zip(*(value.unbind(0) for _, _, value in slots), strict=True):
            _fill(slots, member)
            results.append(run())
    finally:
        _fill(slots, originals)
    return torch.stack(results)


def _fill(slots: list[Slot], values: Any) -> None:
    for (home, name, _), value in zip(slots, values, strict=True):
        home[name] = value
