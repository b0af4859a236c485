"""Advantages for the tokens of a language model that has a critic."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import check_tensor
from .._mask import Mask, widen
from .._returns import generalized_advantages
from .._sequences import check_segment_ids, counted_positions, successors


def token_gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    *,
    gamma: float = 1.0,
    lmbda: float = 1.0,
    segment_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """GAE (Schulman et al. 2016) over the tokens that count, as if they were adjacent.

    A masked token has no reward, no value and no discount, so credit crosses a tool's output
    whole. The value after a sequence's last token is 0.

    Args:
        rewards: `[..., T]`. A sequence's score belongs on its last token that counts.
        values: `[..., T]`, each of the state in which its token was chosen.
        mask: Broadcasts to `rewards`, so one for whole rows is `[..., 1]`. The results are 0
            where it is 0, and are not scaled by it.
        gamma: The discount, from 0 to 1.
        lmbda: From 0 (one step) to 1 (the whole return).
        segment_ids: As in `aggregate`.

    Returns:
        `(advantage, value_target)`, both `[..., T]` and without a gradient.
    """
    counted = Mask.parse(mask, rewards, "rewards")
    _check_values(values, rewards)
    for name, rate in (("gamma", gamma), ("lmbda", lmbda)):
        if not 0 <= rate <= 1:
            raise ValueError(f"`{name}` must be a number from 0 to 1, found {rate}.")
    if segment_ids is not None:
        check_segment_ids(segment_ids, rewards)

    dtype = torch.promote_types(widen(rewards).dtype, values.dtype)
    rewards, values = (counted.clear(x.detach().to(dtype)) for x in (rewards, values))
    keep = counted_positions(counted, rewards)
    following, is_last = successors(keep, segment_ids)
    next_values = Mask(keep & ~is_last).clear(values.gather(-1, following))
    gammas, lmbdas = (counted.clear(torch.full_like(values, rate), 1) for rate in (gamma, lmbda))
    advantage = generalized_advantages(rewards, values, next_values, is_last, gammas, lmbdas, -1)
    advantage = counted.clear(advantage)
    return advantage, advantage + values


def _check_values(values: Tensor, rewards: Tensor) -> None:
    check_tensor("values", values)
    if values.shape != rewards.shape or not rewards.ndim:
        raise ValueError(
            f"`rewards` and `values` must have the same shape, [..., T]; found "
            f"{tuple(rewards.shape)} and {tuple(values.shape)}. Give both an entry for each token."
        )
