"""Correcting for an inference engine whose probabilities are not quite the trainer's."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from ._mask import Mask

CORRECTIONS = ("truncate", "mask")
LEVELS = ("token", "sequence")


class Correction(NamedTuple):
    log_weight: Tensor
    is_cut: Tensor


def log_bounds(bounds: tuple[float, float]) -> tuple[float, ...]:
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not (is_pair and 0 <= bounds[0] <= bounds[1] and bounds[0] < math.inf and bounds[1] > 0):
        raise ValueError(
            f"`sampler_bounds` must be a pair (low, high) with 0 <= low <= high and 0 < high, "
            f"such as (0, 2) or (0.5, math.inf); found {bounds!r}."
        )
    return tuple(math.log(bound) if bound else -math.inf for bound in bounds)


def sampler_weight(
    log_ratio: Tensor, scored: Mask, correction: str, bounds: tuple[float, float]
) -> Correction:
    """The importance weight for `log π_old − log π_sampler`; 1 for a token that is not `scored`.

    Outside `bounds`, `"truncate"` takes the nearer bound (Ionides 2008), and `"mask"` takes 0.
    """
    low, high = log_bounds(bounds)
    is_cut = (log_ratio < low) | (log_ratio > high)  # never a NaN, which must show
    if correction == "truncate":
        return Correction(scored.clear(log_ratio.clamp(low, high)), is_cut)
    return Correction(scored.clear(log_ratio.masked_fill(is_cut, -math.inf)), is_cut)
