"""PPO's trust region."""

from __future__ import annotations

import torch
from torch import Tensor


def clip_pessimistically(log_ratio: Tensor, clamped: Tensor, advantage: Tensor) -> Tensor:
    """The log of whichever ratio gives `min(r·A, clip(r)·A)` (Schulman et al. 2017).

    `clamped` is `log_ratio` within its bounds, without a gradient. Choosing before `exp` leaves no
    overflowed ratio for the backward pass to multiply by 0.
    """
    is_worse = torch.where(advantage < 0, clamped > log_ratio, clamped < log_ratio)
    return torch.where(is_worse, clamped, log_ratio)
