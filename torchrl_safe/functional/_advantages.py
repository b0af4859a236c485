"""Advantages from the rewards of samples that share a prompt."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import check_broadcast, check_choice, check_integer
from ._groups import GroupedMask
from ._mask import Mask, Moments, divide_or_zero


def group_advantages(
    rewards: Tensor, groups: Tensor, mask: Tensor | None = None, *, method: str = "grpo"
) -> Tensor:
    """Compare each reward with the others of its group.

    A masked sample, a group of one and a group of equal rewards get 0. For `"grpo"`, rewards are
    equal if they differ by rounding alone, and the std is taken as at least 1e-8. On a GPU the
    last bits repeat only under `torch.use_deterministic_algorithms`, as with any `index_add`.

    Args:
        rewards: One for each sample, in any shape.
        groups: Each sample's group id: any integers, in any order. Broadcasts to `rewards`.
        mask: Broadcasts to `rewards`. A float weights a sample in its group's statistics.
        method: `"grpo"` is `(r − mean) / std` with the unbiased std (Shao et al. 2024),
            `"dr_grpo"` is `r − mean` (Liu et al. 2025), and `"rloo"` is `r` minus the mean of
            the others (Ahmadian et al. 2024).
    """
    check_choice("method", method, ("grpo", "dr_grpo", "rloo"))
    counted = Mask.parse(mask, rewards, "rewards")
    check_integer("groups", groups)
    check_broadcast("groups", groups, rewards.shape, "`rewards`")
    peers = GroupedMask(counted, groups.expand_as(rewards))

    moments = peers.moments(rewards)
    if method == "dr_grpo":
        return moments.centered
    if method == "grpo":
        advantages = peers.clear(moments.standardized(eps=1e-8, correction=1))
        return advantages.masked_fill(_differ_by_rounding(moments), 0)
    own = 1 if peers.weight is None else peers.weight.to(moments.size.dtype)
    return divide_or_zero(moments.centered * moments.size, moments.size - own)


def _differ_by_rounding(rewards: Moments) -> Tensor:
    """As 0.1 + 0.6 and 0.3 + 0.4 do. Dividing by the std would blow that up to the size of 1."""
    return rewards.var(0).sqrt() < torch.finfo(rewards.mean.dtype).eps * rewards.mean.abs()
