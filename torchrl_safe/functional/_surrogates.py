"""The surrogate objectives of the PPO family, as gains to maximise, and their diagnostics.

A log-ratio is `log π − log π_old`. It and the advantage broadcast together.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._distributed import of_each_rank
from ._mask import Mask, divide_or_zero, mean_in_the_gaps
from ._sequences import Sequences


class Clipped(NamedTuple):
    gain: Tensor
    log_ratio: Tensor  # within the trust region, without a gradient
    is_outside: Tensor


def trust_region(below: float | Tensor, above: float | Tensor) -> tuple[float | Tensor, ...]:
    """The logs of `1 − below` and `1 + above`. A `below` of 1 or more sets no lower bound."""
    if isinstance(below, Tensor) and isinstance(above, Tensor):
        return (-below).clamp_min(-1).log1p(), above.log1p()
    return math.log1p(-below) if below < 1 else -math.inf, math.log1p(above)


def ratio_surrogate(
    log_ratio: Tensor, advantage: Tensor, log_weight: Tensor | None = None
) -> Tensor:
    """`w·r·A` (Kakade and Langford 2002), with `w` a fixed importance weight."""
    return (log_ratio if log_weight is None else log_ratio + log_weight).exp() * advantage


def clipped_surrogate(
    log_ratio: Tensor,
    advantage: Tensor,
    region: tuple[float | Tensor, ...],
    log_weight: Tensor | None = None,
    dual_clip: float | None = None,
) -> Clipped:
    """`w·min(r·A, clip(r)·A)` (Schulman et al. 2017), in a `trust_region`.

    `dual_clip` caps `r` where the advantage is negative (Ye et al. 2020). Choosing before `exp`
    leaves no overflowed ratio for the backward pass to multiply by 0.
    """
    clamped, is_outside = _clamp(log_ratio, region)
    is_worse = torch.where(advantage < 0, clamped > log_ratio, clamped < log_ratio)
    chosen = torch.where(is_worse, clamped, log_ratio)
    if dual_clip is not None:
        cap = math.log(dual_clip)
        chosen = torch.where((advantage < 0) & (chosen > cap), cap, chosen)
    return Clipped(ratio_surrogate(chosen, advantage, log_weight), clamped, is_outside)


def cispo_surrogate(
    log_prob: Tensor,
    log_ratio: Tensor,
    advantage: Tensor,
    region: tuple[float | Tensor, ...],
    log_weight: Tensor | None = None,
) -> Clipped:
    """`w·stop_grad(clip(r))·A·log π` (MiniMax 2025)."""
    clamped, is_outside = _clamp(log_ratio, region)
    return Clipped(ratio_surrogate(clamped, advantage, log_weight) * log_prob, clamped, is_outside)


def sequence_log_ratio(log_ratio: Tensor, sequences: Sequences) -> Tensor:
    """GSPO-token (Zheng et al. 2025): the sequence's mean in value, each token's in gradient."""
    fixed = log_ratio.detach()
    slope = torch.where(fixed.isfinite(), log_ratio - fixed, 0)  # inf − inf would be NaN
    return sequences.mean(fixed) + slope


def effective_sample_size(log_ratio: Tensor, mask: Mask) -> Tensor:
    """`(Σ r)² / (n·Σ r²)` along the first dimension (Kish 1965), or 0 where nothing counts."""
    return ratio_spread(log_ratio, mask)[0]


def ratio_spread(log_ratio: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    """The effective sample size, and the largest log-ratio, along the first dimension."""
    here = mask.on_this_rank(log_ratio)
    top = here.max(log_ratio, 0)
    ratio = (log_ratio - top).exp()
    total, squares, count = here.sum(ratio, 0), here.sum(ratio * ratio, 0), here.count(ratio, 0)
    if mask.group is not None:
        tops, totals, squares, counts = of_each_rank([top, total, squares, count], mask.group)
        ranks = Mask((counts > 0) & ~tops.isneginf())
        top, count = ranks.max(tops, 0), counts.sum(0)
        scale = (tops - top).exp()
        total, squares = ranks.sum(totals * scale, 0), ranks.sum(squares * scale * scale, 0)
    return mean_in_the_gaps(divide_or_zero(total * total, squares * count), count), top


def adapted_kl_coefficient(
    beta: Tensor, kl: Tensor, mask: Mask, target: float, increment: float, decrement: float
) -> Tensor:
    """Raise `beta` if the mean KL is above 1.5 times its target, and lower it if as far below."""
    mean = mask.mean(kl)
    is_low = (mean < target / 1.5) & (mask.count(kl) > 0)
    lowered = torch.where(is_low, beta * decrement, beta)
    return torch.where(mean > target * 1.5, beta * increment, lowered)


def _clamp(log_ratio: Tensor, region: tuple[float | Tensor, ...]) -> tuple[Tensor, Tensor]:
    fixed = log_ratio.detach()
    clamped = fixed.clamp(*region)  # type: ignore[arg-type]
    return clamped, clamped != fixed
