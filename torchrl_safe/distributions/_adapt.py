"""Other libraries' categorical distributions, read as ours."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torchrl import modules

from ..functional._mask import Mask
from ._categorical import MaskedCategorical
from ._multi_categorical import MaskedMultiCategorical
from ._one_hot import MaskedOneHotCategorical
from ._subset import MaskedSubset
from ._switched import MaskedDistribution


def as_masked(dist: Any) -> MaskedCategorical:
    """Rebuild anything that has `logits` over its legal actions, leaving its NaN behind."""
    if isinstance(dist, MaskedCategorical):
        return dist
    if isinstance(dist, MaskedDistribution | MaskedMultiCategorical | MaskedSubset):
        raise TypeError(
            f"The actor gives a {type(dist).__name__}, but this loss sums over a Q-value for each "
            "action. Use a PPO loss, or make each combination an action of a MaskedCategorical."
        )
    if not isinstance(dist, modules.MaskedCategorical):
        return MaskedCategorical(dist.logits)

    is_one_hot = isinstance(dist, modules.MaskedOneHotCategorical)
    ours = MaskedOneHotCategorical if is_one_hot else MaskedCategorical
    if not dist._sparse_mask:
        return ours(dist.logits, mask=dist._mask, neg_inf=dist.neg_inf)
    # TorchRL keeps only the listed logits. Padding goes to a spare column, which is dropped.
    size, slots = dist.num_samples, dist._mask
    if dist._padding_value is not None:
        slots = torch.where(slots == dist._padding_value, size, slots)
    full = dist.logits.new_full((*slots.shape[:-1], size + 1), -math.inf)
    return ours(full.scatter(-1, slots, dist.logits)[..., :size], neg_inf=dist.neg_inf)


def check_legal(dist: MaskedCategorical, index: Tensor, acting: Mask) -> None:
    """Raise if an action that counts is illegal. This waits for the device."""
    dist.log_prob(dist._encode(acting.clear(index, dist._decode(dist.mode))))
