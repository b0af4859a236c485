"""From a value for each token to one for each sequence, or to one number."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import assert_async, check_choice, check_non_negative
from ._distributed import Group
from ._mask import Mask, divide_or_zero
from ._sequences import Sequences, counted_positions

MODES = ("token_mean", "sequence_mean", "sequence_sum")


def aggregate(
    loss: Tensor,
    mask: Tensor | None,
    mode: str = "token_mean",
    *,
    normalizer: float | Tensor | None = None,
    segment_ids: Tensor | None = None,
    group: Group = None,
) -> Tensor:
    """Reduce a `[..., tokens]` loss to a scalar, which is 0 if no token counts.

    Args:
        loss: The last dimension runs along a sequence.
        mask: Broadcasts to `loss`, so one for whole rows is `[..., 1]`. Non-zero counts, and a
            float is also a weight. Under `"sequence_mean"`, a weight for a whole row cancels:
            multiply `loss` by it, or give `TokenPPOLoss` an `objective_weight`.
        mode: `"token_mean"` averages over all tokens (DAPO, Yu et al. 2025). `"sequence_mean"`
            averages within each sequence (GRPO, Shao et al. 2024) and `"sequence_sum"` sums
            within each; both then average over the sequences that have a token.
        normalizer: Replaces the final divisor: the whole batch's count of tokens or sequences
            under gradient accumulation, or the constant of Dr. GRPO (Liu et al. 2025).
        segment_ids: Integers in the shape of `loss`, for rows that hold several sequences.
            Neighbours among the tokens that count belong together while their ids are equal.
        group: A process group, as in `masked_sum`. A `normalizer` then stands for all ranks.
    """
    check_choice("mode", mode, MODES)
    tokens = Mask.parse(mask, loss, "loss", group)
    return aggregate_under(Sequences.parse(tokens, segment_ids, loss), loss, mode, normalizer)


def sequence_mean(x: Tensor, mask: Tensor | None, *, segment_ids: Tensor | None = None) -> Tensor:
    """Give each token the mean of `[..., tokens]` values over its sequence, and 0 where masked.

    `mask` and `segment_ids` are as in `aggregate`.
    """
    tokens = Mask.parse(mask, x, "x")
    means = Sequences.parse(tokens, segment_ids, x).mean(x)
    return torch.where(counted_positions(tokens, x), means, 0)


def aggregate_under(
    sequences: Sequences, loss: Tensor, mode: str, normalizer: float | Tensor | None
) -> Tensor:
    counted = sequences.tokens
    if mode != "token_mean":
        counted = sequences.once_each()
        loss = sequences.mean(loss) if mode == "sequence_mean" else sequences.sum(loss)
    if normalizer is None:
        return counted.mean(loss)
    total = counted.sum(loss)
    return divide_or_zero(total, _as_divisor(normalizer, total))


def _as_divisor(normalizer: float | Tensor, total: Tensor) -> Tensor:
    if not isinstance(normalizer, Tensor):
        check_non_negative("normalizer", normalizer)
        return torch.full_like(total, normalizer)
    if normalizer.numel() != 1:
        raise ValueError(f"`normalizer` must be one number, found shape {tuple(normalizer.shape)}.")
    assert_async(normalizer >= 0, "`normalizer` must be 0 or more, found a negative value or NaN.")
    return normalizer.reshape(()).to(total.dtype)
