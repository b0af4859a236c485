"""PPO's trust region."""

from __future__ import annotations

import torch
from torch import Tensor


def clip_pessimistically(
    log_ratio: Tensor, advantage: Tensor, low: float | Tensor, high: float | Tensor
) -> Tensor:
    """The log of whichever ratio gives `min(r·A, clip(r)·A)` (Schulman et al. 2017).

    Choosing before `exp` leaves no overflowed ratio for the backward pass to multiply by 0.
    """
    fixed = log_ratio.detach()
    bounded = torch.where(advantage < 0, fixed.clamp_min(low), fixed.clamp_max(high))
    return torch.where((bounded < fixed) | (bounded > fixed), bounded, log_ratio)
