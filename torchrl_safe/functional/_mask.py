"""What a mask means, and the statistics of the positions that it keeps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._checks import assert_async, check_broadcast, check_tensor
from ._distributed import Group, max_over_ranks, sum_over_ranks

Dims: TypeAlias = int | list[int] | tuple[int, ...] | None

_WIDE = (torch.float32, torch.float64)
# `where` builds a tensor from a number at every call, which takes as long as its own work.
_FILLS = {
    (value, dtype): torch.tensor(value, dtype=dtype, device="cpu")
    for value in (0, -math.inf)
    for dtype in _WIDE
}


def widen(x: Tensor) -> Tensor:
    """Cast half precision and integers to float32, in which they are accumulated and returned."""
    return x if x.dtype in _WIDE else x.float()


def as_bool(mask: Tensor, name: str = "mask") -> Tensor:
    """Read non-zero as "counts", and refuse additive masks, in which it means the opposite."""
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return mask
    check_tensor(name, mask)
    assert_async(
        mask >= 0,
        f"`{name}` holds a negative value or NaN, but must be 0 (masked) or positive (counts). "
        "For an additive mask of 0 and -inf, pass `mask == 0`.",
    )
    return mask != 0


def select(keep: Tensor, x: Tensor, fill: float) -> Tensor:
    """`where(keep, x, fill)`."""
    dtype = x.dtype
    if dtype == torch.bool:
        fill = bool(fill)  # a number would promote the result
    is_ordinary = type(x) is Tensor and x.is_cpu  # not a tracer's stand-in
    return torch.where(keep, x, _FILLS.get((fill, dtype), fill) if is_ordinary else fill)


def divide_or_zero(total: Tensor, count: Tensor) -> Tensor:
    """Divide, with 0 in place of the 0 / 0 of an empty set."""
    return total / _or_infinite(count)


def _or_infinite(divisor: Tensor) -> Tensor:
    """Infinity in place of a divisor that is not positive: it gives 0, and passes on a NaN."""
    return torch.threshold(divisor, 0, math.inf)


class _Tally(NamedTuple):
    weight: Tensor
    divisor: Tensor  # infinite where the weight is 0


class Mask:
    """The positions that count (all of them if `keep` is None), their weights, and their ranks."""

    def __init__(
        self, keep: Tensor | None = None, weight: Tensor | None = None, group: Group = None
    ) -> None:
        self.keep = keep
        self.weight = weight
        self.group = group
        self._tallies: list[tuple[tuple[Any, ...], _Tally]] = []

    @staticmethod
    def parse(mask: Tensor | None, data: Tensor, name: str, group: Group = None) -> Mask:
        """Check a user's mask against `data`, the argument called `name`."""
        check_tensor(name, data)
        if mask is None:
            return Mask(group=group)
        keep = as_bool(mask)
        check_broadcast("mask", mask, data.shape, f"`{name}`")
        return Mask(keep, mask if mask.is_floating_point() else None, group)

    @property
    def _is_plain(self) -> bool:
        return self.keep is None and self.weight is None and self.group is None

    def local(self) -> Mask:
        return Mask(self.keep, self.weight)

    def clear(self, x: Tensor, fill: float | Tensor = 0) -> Tensor:
        """Replace what is masked. Only sums and differences may come before this."""
        if self.keep is None:
            return x
        if isinstance(fill, (int, float)):
            return select(self.keep, x, fill)
        return torch.where(self.keep, x, fill)

    def weigh(self, x: Tensor) -> Tensor:
        return self.weighted(self.clear(widen(x)))

    def sum(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self.total(self.clear(widen(x)), dim, keepdim)

    def mean(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self.average(self.clear(widen(x)), dim, keepdim)

    def total(self, cleared: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """`sum`, for wide values that are already 0 where masked."""
        return self._add_up(self.weighted(cleared), dim, keepdim)

    def average(self, cleared: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """`mean`, for wide values that are already 0 where masked."""
        if self._is_plain and cleared.numel():
            return cleared.mean(dim, keepdim)
        return self.total(cleared, dim, keepdim) / self._tally(cleared, dim, keepdim).divisor

    def count(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The total weight of the positions of `x`."""
        return self._tally(x, dim, keepdim).weight

    def means(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """The mean of each of several metrics, in one pass and without a gradient."""
        parts = torch.broadcast_tensors(*named.values())
        rows = self.weigh(torch.stack(parts).detach())
        if rows.ndim != 2:
            rows = rows.reshape(len(parts), -1)
        means = self._add_up(rows, 1, False) / self._tally(parts[0], None, False).divisor
        return dict(zip(named, means.unbind(), strict=True))

    def max(self, x: Tensor, dim: Dims = None) -> Tensor:
        """The largest value that counts, or -inf."""
        if not x.numel():
            return max_over_ranks(x.sum(dim) - math.inf, self.group)
        largest = self.clear(x, -math.inf).amax(() if dim is None else dim)
        return max_over_ranks(largest, self.group)

    def center(self, x: Tensor, dim: Dims = None) -> Tensor:
        """Subtract the mean; 0 where masked."""
        x = self.clear(widen(x))
        # The second pass removes the rounding of the first, so equal values give exactly 0.
        for _ in range(2):
            x = self.clear(x - self.average(x, dim, dim is not None))
        return x

    def var(
        self, x: Tensor, dim: Dims = None, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
        if self._is_plain and x.numel() and not correction:
            return widen(x).var(dim, correction=0, keepdim=keepdim)
        return self._spread(self.center(x, dim), dim, keepdim, correction)

    def normalize(self, x: Tensor, dim: Dims, eps: float, correction: float = 1) -> Tensor:
        centered = self.center(x, dim)
        var = self._spread(centered, dim, dim is not None, correction)
        std = _or_infinite(var).sqrt().clamp_min(eps)
        return self.clear(centered / std)

    def _spread(self, centered: Tensor, dim: Dims, keepdim: bool, correction: float) -> Tensor:
        squares = centered * centered
        if self.weight is not None:
            squares = self.clear(squares)
        total = self.total(squares, dim, keepdim)
        count, divisor = self._tally(centered, dim, keepdim)
        return divide_or_zero(total, count - correction) if correction else total / divisor

    def weighted(self, x: Tensor) -> Tensor:
        return x if self.weight is None else x * self.weight.to(x.dtype)

    def _tally(self, x: Tensor, dim: Dims, keepdim: bool) -> _Tally:
        """Kept, because a loss takes many means under one mask."""
        shape, dtype = x.shape, torch.float64 if x.dtype == torch.float64 else torch.float32
        request = (shape, dtype, None if len(shape) == 1 and dim == 0 else dim, keepdim)
        for known, tally in self._tallies:
            if known == request:
                return tally
        each = self.keep if self.weight is None else self.weight
        each = x.new_ones((), dtype=dtype) if each is None else each.to(dtype)
        count = self._add_up(each if each.shape == shape else each.expand(shape), dim, keepdim)
        tally = _Tally(count, _or_infinite(count))
        if self.group is None:  # a hit on one rank only would leave the others waiting
            self._tallies.append((request, tally))
        return tally

    def _add_up(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        return sum_over_ranks(x.sum(dim, keepdim), self.group)


class GroupedMask(Mask):
    """A mask whose statistics are taken within each id, and given back at every position."""

    def __init__(self, mask: Mask, ids: Tensor) -> None:
        keep = torch.ones_like(ids, dtype=torch.bool) if mask.keep is None else mask.keep
        super().__init__(keep, mask.weight)
        flat = ids.flatten().contiguous()
        # An id's first place in sorted order numbers the groups without torch.unique's sync.
        self.slot = torch.searchsorted(flat.sort().values, flat)

    def _add_up(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        totals = x.new_zeros(x.numel()).index_add(0, self.slot, x.flatten())
        return totals[self.slot].view(x.shape)
