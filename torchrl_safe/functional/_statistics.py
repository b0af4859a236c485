"""Sum, mean, variance and normalisation over the positions that a mask keeps."""

from __future__ import annotations

from torch import Tensor

from ._checks import check_non_negative
from ._distributed import Group
from ._mask import Dims, Mask


def masked_sum(
    x: Tensor, mask: Tensor | None, dim: Dims = None, *, keepdim: bool = False, group: Group = None
) -> Tensor:
    """`Σ m·x`, in which masked positions are never read.

    Args:
        x: Any shape. Half precision and integers give a float32 result.
        mask: Broadcasts to `x`. Non-zero counts, and a float is also a weight.
        dim: The dimensions to reduce, by default all.
        keepdim: Keep them, with size 1.
        group: A process group. Every rank must call, and gets the result for all ranks' data.
            The dimensions that are not reduced must have the same size on every rank.
    """
    return Mask.parse(mask, x, "x", group).sum(x, dim, keepdim)


def masked_mean(
    x: Tensor, mask: Tensor | None, dim: Dims = None, *, keepdim: bool = False, group: Group = None
) -> Tensor:
    """`Σ m·x / Σ m`, or 0 where nothing counts. The arguments are those of `masked_sum`."""
    return Mask.parse(mask, x, "x", group).mean(x, dim, keepdim)


def masked_var(
    x: Tensor,
    mask: Tensor | None,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    correction: float = 1,
    group: Group = None,
) -> Tensor:
    """`Σ m·(x − mean)² / (Σ m − correction)`, or 0 unless that divisor is above its rounding error.

    Weights count as frequencies: pass `correction=0` if they do not. The other arguments are
    those of `masked_sum`.
    """
    check_non_negative("correction", correction)
    return Mask.parse(mask, x, "x", group).var(x, dim, keepdim, correction)


def masked_normalize(
    x: Tensor,
    mask: Tensor | None,
    dim: Dims = None,
    *,
    correction: float = 1,
    eps: float = 1e-8,
    group: Group = None,
) -> Tensor:
    """`(x − mean) / max(std, eps)`, in the shape of `x`.

    The result is 0 where masked, and where the values are equal or too few to have a variance.
    The other arguments are those of `masked_var`.
    """
    check_non_negative("correction", correction)
    check_non_negative("eps", eps)
    return Mask.parse(mask, x, "x", group).normalize(x, dim, eps, correction)
