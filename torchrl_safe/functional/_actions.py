"""Maximum, logsumexp and softmax over the entries that a mask keeps, such as legal actions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._mask import Dims, Mask, widen


def masked_max(
    x: Tensor, mask: Tensor | None, dim: Dims = None, *, keepdim: bool = False
) -> Tensor:
    """The largest value that counts, or 0 where none does. Ties share the gradient.

    Args:
        x: Any shape. Half precision and integers give a float32 result.
        mask: Broadcasts to `x`. Non-zero counts; a float is no weight here.
        dim: The dimensions to reduce, by default all.
        keepdim: Keep them, with size 1.
    """
    scores, has_any = _scores(x, mask, dim, keepdim)
    if not x.numel():
        return scores.sum(dim, keepdim)
    return has_any.clear(scores.amax(() if dim is None else dim, keepdim))


def masked_logsumexp(
    x: Tensor, mask: Tensor | None, dim: Dims = None, *, keepdim: bool = False
) -> Tensor:
    """`log Σ m·exp(x)`, or 0 where nothing counts.

    A float mask is a weight. The other arguments are those of `masked_max`.
    """
    scores, has_any = _scores(x, mask, dim, keepdim, is_weighted=True)
    return has_any.clear(scores.logsumexp(list(range(x.ndim)) if dim is None else dim, keepdim))


def masked_softmax(x: Tensor, mask: Tensor | None, dim: int) -> Tensor:
    """`m·exp(x) / Σ m·exp(x)` along `dim`: 0 where masked, and all 0 where nothing counts.

    The arguments are those of `masked_logsumexp`.
    """
    scores, has_any = _scores(x, mask, dim, True, is_weighted=True)
    return has_any.clear(scores.softmax(dim))


def _scores(
    x: Tensor, mask: Tensor | None, dim: Dims, keepdim: bool, is_weighted: bool = False
) -> tuple[Tensor, Mask]:
    """`x`, with -inf where masked, and the slices in which something counts.

    The others hold 0, since the gradient of a reduction over -inf alone is NaN.
    """
    counted, x = Mask.parse(mask, x, "x"), widen(x)
    if is_weighted and counted.weight is not None:
        x = x + counted.clear(counted.weight.to(x.dtype), 1).log()
    keep = (
        torch.ones_like(x, dtype=torch.bool) if counted.keep is None else counted.keep.expand_as(x)
    )
    has_any = keep.any(dim, keepdim=True)
    scores = Mask(has_any).clear(counted.clear(x, -math.inf))
    return scores, Mask(has_any if keepdim else has_any.any(dim))
