"""Lining a mask up with data from the left, as batch dimensions do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..functional._checks import sizes_clash


def pad_right(x: Tensor, ndim: int) -> Tensor:
    for _ in range(ndim - x.ndim):  # for the usual one or none, quicker than `reshape`
        x = x.unsqueeze(-1)
    return x


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """Add or drop trailing dimensions of size 1."""
    return pad_right(x.reshape(x.shape[:ndim]), ndim)


def previous(x: Tensor, dim: int) -> Tensor:
    """Each step's predecessor along `dim`; the first step is its own."""
    return torch.cat([x.narrow(dim, 0, 1), x.narrow(dim, 0, x.shape[dim] - 1)], dim)


def any_within(keep: Tensor, ndim: int) -> Tensor:
    """Merge the dimensions after the first `ndim`: a step counts as long as one agent does."""
    return keep.flatten(ndim).any(-1) if keep.ndim > ndim else keep


def fit(keep: Tensor, shape: Sequence[int]) -> Tensor:
    """`keep` for data of `shape`, without trailing dimensions. Size 1 merges agents."""
    keep = any_within(keep, len(shape))
    if keep.shape != shape[: keep.ndim]:
        check_lined_up(keep, shape)
        for dim in range(keep.ndim):
            if shape[dim] == 1:
                keep = keep.any(dim, keepdim=True)
    return keep


def by_row(change: Callable[[Tensor, Tensor], Tensor], x: Tensor, keep: Tensor) -> Tensor:
    """`change(x, keep)` on a dense `x` and its fitted mask, or on the entries of a nested one."""
    if not x.is_nested:
        return change(x, fit(keep, x.shape))
    keep = any_within(keep, 1)
    if x.layout != torch.jagged:
        rows = [change(row, kept) for row, kept in zip(x.unbind(), keep, strict=True)]
        return torch.nested.as_nested_tensor(rows)
    values, offsets = x.values(), x.offsets()  # type: ignore[attr-defined]
    places = torch.arange(len(values), device=x.device)
    owners = torch.searchsorted(offsets[1:-1], places, right=True)
    values = change(values, keep[owners])
    return torch.nested.nested_tensor_from_jagged(values, offsets, x.lengths())  # type: ignore[attr-defined]


def check_lined_up(keep: Tensor, shape: Sequence[int]) -> None:
    if sizes_clash(keep.shape, shape):
        raise misfit(keep, shape)


def misfit(keep: Tensor, shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"The mask of `loss_mask_key` has shape {tuple(keep.shape)}, which does not line up from "
        f"the left with data of shape {tuple(shape)}. It needs one entry for each step, or for "
        "each step and agent."
    )
