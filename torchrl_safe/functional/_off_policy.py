"""Returns from the steps of an earlier policy."""

from __future__ import annotations

import torch
from torch import Tensor

from ._scan import discounted_sums


def n_step_sums(x: Tensor, goes_on: Tensor, gamma: float, n: int, dim: int) -> Tensor:
    """`x[t] + γ·x[t + 1] + ...`, of `n` terms or up to the first step that does not go on.

    `goes_on` broadcasts to `x`, and is False at the end of `dim`.
    """
    sums = x
    for _ in range(n - 1):
        sums = x + gamma * torch.where(goes_on, sums.roll(-1, dim), 0)
    return sums


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    gamma: Tensor,
    rho: Tensor,
    c: Tensor,
    dim: int,
) -> tuple[Tensor, Tensor]:
    """V-trace's advantage and target (Espeholt et al. 2018). `rho` and `c` are clipped ratios.

    The target is `v[t] = V[t] + rho·δ[t] + γc·(v[t + 1] − V[t + 1])`, and the advantage
    `rho·(r + γ·v[t + 1] − V[t])`. `next_value` is 0 at a terminated step. It stands in for
    `v[t + 1]` where `done`, and at the end of `dim`.
    """
    done = done.clone()
    done.movedim(dim, -1)[..., -1:].fill_(True)
    delta = reward + gamma * next_value - value
    target = value + discounted_sums(rho * delta, torch.where(done, 0, gamma * c), dim)
    later = torch.where(done, next_value, target.roll(-1, dim))
    return rho * (reward + gamma * later - value), target
