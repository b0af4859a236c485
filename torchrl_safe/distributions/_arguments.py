"""Reading the arguments of a masked distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..functional._checks import (
    assert_async,
    check_broadcast,
    check_floating,
    check_integer,
    check_tensor,
    sizes_clash,
)
from ..functional._logits import default_floor
from ..functional._mask import Mask, as_bool

# The default of `mask` and `indices`. None is what an actor passes for an entry that is missing.
OMITTED: Any = ...


def given(mask: Any, indices: Any = OMITTED) -> tuple[Tensor | None, Tensor | None]:
    """The arguments that can say what is legal, with None for one that was omitted."""
    has_none = mask is None or indices is None
    mask, indices = None if mask is OMITTED else mask, None if indices is OMITTED else indices
    if has_none and mask is None and indices is None:
        raise ValueError(
            "`mask` (or `indices`) is None, which is what an actor passes for an entry that the "
            "tensordict lacks: check the name in its `in_keys`. If every action is legal, leave "
            "the argument out."
        )
    return mask, indices


def read_mask(
    mask: Tensor | None, shape: torch.Size, name: str = "logits", nvec: Sequence[int] = ()
) -> Tensor | None:
    """Booleans that broadcast to `shape`, that of the argument called `name`.

    `nvec` has the sizes of the heads, if several lie side by side in the last dimension.
    """
    if mask is None:
        return None
    legal = as_bool(mask)
    if legal.ndim and legal.shape[-1] not in (1, shape[-1]):
        _refuse_a_table(legal.shape, math.prod(nvec or shape[-1:]))
    check_broadcast("mask", mask, shape, f"`{name}`")
    return legal


def _refuse_a_table(shape: torch.Size, combinations: int) -> None:
    """`GymWrapper` gives a `MultiDiscrete` space a mask with a dimension for each choice."""
    for dims in range(2, len(shape) + 1):
        if shape[-dims:].numel() == combinations:
            raise ValueError(
                f"`mask` has shape {tuple(shape)}, which ends in a table of {combinations} "
                "combinations of choices, but needs its actions in one last dimension. Give "
                f"MaskedCategorical {combinations} logits and mask.flatten(-{dims}), and turn its "
                f"action into the choices with torch.unravel_index(action, {tuple(shape[-dims:])})."
            )


def check_parts(value: Tensor, dist: Distribution, part: str, remedy: str = "") -> None:
    """Refuse an action that does not have one index for each of its parts."""
    check_tensor("value", value)
    batch, event = dist.batch_shape, dist.event_shape
    if value.shape[-1:] != event or sizes_clash(value.shape[:-1][::-1], batch[::-1]):
        raise ValueError(
            f"`value` must hold one index for each {part}, in a shape that broadcasts with "
            f"{(*batch, *event)}, found {tuple(value.shape)}.{remedy}"
        )


def logits_or_probs(logits: Tensor | None, probs: Tensor | None) -> tuple[str, Tensor, torch.Size]:
    """The name of the one that was given, its values and their shape."""
    name, values = ("logits", logits) if probs is None else ("probs", probs)
    if values is None or (logits is not None and probs is not None):
        found = "neither" if values is None else "both"
        raise ValueError(f"Pass either `logits` or `probs`, found {found}.")
    check_floating(name, values)
    if values.is_nested:
        raise TypeError(
            f"`{name}` must be dense, found a nested tensor. Pad it with `to_padded_tensor`, and "
            "mask the padding."
        )
    shape = values.shape
    if not shape or not shape[-1]:
        raise ValueError(
            f"`{name}` needs a last dimension of one or more actions, found shape {tuple(shape)}."
        )
    return name, values, shape


def choose_floor(
    floor: float | None, neg_inf: float, num_actions: int, dtype: torch.dtype
) -> float:
    if floor is None and neg_inf == -math.inf:
        return default_floor(num_actions)
    if floor is not None and neg_inf not in (floor, -math.inf):
        raise ValueError(f"Pass `floor` or `neg_inf`, found both: {floor} and {neg_inf}.")
    name, level = ("neg_inf", neg_inf) if floor is None else ("floor", floor)
    if not -math.inf < level < 0:
        raise ValueError(f"`{name}` must be a finite negative log-prob, found {level}.")
    return max(float(level), torch.finfo(torch.promote_types(dtype, torch.float32)).min)


def read_indices(
    indices: Tensor, padding_value: int | None, shape: torch.Size
) -> tuple[Tensor, Tensor | None]:
    """The listed actions, with 0 for padding, and which entries are not padding."""
    check_integer("indices", indices)
    if indices.ndim == 0 or indices.shape[-1] == 0:
        raise ValueError(
            f"`indices` needs a last dimension of one or more entries, found shape "
            f"{tuple(indices.shape)}. Fill a row that has no legal action with `padding_value`."
        )
    check_broadcast("indices", indices, (*shape[:-1], indices.shape[-1]), "the listed actions")
    actions = indices.to(torch.long, copy=True).expand(*shape[:-1], -1)
    listed = None if padding_value is None else actions != padding_value
    actions = Mask(listed).clear(actions)
    assert_async(
        (actions >= 0) & (actions < shape[-1]),
        "`indices` holds an entry outside the action space. If it is padding, name it with "
        "`padding_value`.",
    )
    return actions, listed
