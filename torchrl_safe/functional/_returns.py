"""Returns and advantages along time.

All tensors broadcast to `reward`. `next_value` is 0 at a terminated step, and `done` says where
a sum stops: there, and at the end of `dim`, it bootstraps from `next_value`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._logits import as_number
from ._scan import discounted_sums


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    gamma: Tensor,
    lmbda: Tensor,
    dim: int,
) -> Tensor:
    """GAE (Schulman et al. 2016): `A[t] = δ[t] + γλ·A[t + 1]`."""
    delta = torch.addcmul(reward, gamma, next_value) - value
    return discounted_sums(delta, gamma * lmbda * as_number(~done), dim)


def lambda_returns(
    reward: Tensor, next_value: Tensor, done: Tensor, gamma: Tensor, lmbda: Tensor | float, dim: int
) -> Tensor:
    """TD(λ) (Sutton 1988): `G[t] = r + γ·((1 − λ)·V[t + 1] + λ·G[t + 1])`."""
    size, later_dims = done.shape[dim], done.ndim - 1 - dim % done.ndim
    is_last = (torch.arange(size, device=done.device) == size - 1).view(size, *[1] * later_dims)
    dtype = torch.promote_types(reward.dtype, next_value.dtype)
    carried = lmbda * as_number(~(done | is_last)).to(dtype)
    return discounted_sums(reward + gamma * (1 - carried) * next_value, gamma * carried, dim)
