"""What a mask means, and the statistics of the positions that it keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._checks import assert_async, check_broadcast, check_tensor
from ._distributed import Group, max_over_ranks, of_each_rank, sums_over_ranks

Dims: TypeAlias = int | list[int] | tuple[int, ...] | None


def widen(x: Tensor) -> Tensor:
    """Cast half precision and integers to float32, in which they are accumulated and returned."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def as_bool(mask: Tensor, name: str = "mask") -> Tensor:
    """Read non-zero as "counts", and refuse additive masks, in which it means the opposite.

    The result is a new tensor, so the caller may overwrite its own before the backward pass.
    """
    check_tensor(name, mask)
    if mask.dtype == torch.bool:
        return mask.clone()
    assert_async(
        mask >= 0,
        f"`{name}` holds a negative value or NaN, but must be 0 (masked) or positive (counts). "
        "For an additive mask of 0 and -inf, pass `mask == 0`.",
    )
    return mask != 0


def divide_or_zero(total: Tensor, count: Tensor, least: float = 0) -> Tensor:
    """Divide, with 0 where `count` is not above `least`. A NaN in `total` still shows."""
    return total / torch.threshold(count, least, math.inf)


class Moments(NamedTuple):
    """The spread of some values, in shapes that broadcast to them."""

    centered: Tensor  # 0 where masked, and exactly 0 for equal values
    mean: Tensor
    squares: Tensor  # Σ m·centered²
    size: Tensor  # Σ m
    rounding: float  # the relative error that it may have

    def var(self, correction: float) -> Tensor:
        return divide_or_zero(self.squares, self.size - correction, self.rounding * correction)

    def standardized(self, eps: float, correction: float) -> Tensor:
        var = torch.threshold(self.var(correction), 0, math.inf)  # sqrt has no slope at 0
        return self.centered / var.sqrt().clamp_min(eps)


@dataclass(eq=False)
class Mask:
    """The positions that count (all of them if `keep` is None), their weights, and their ranks.

    Every method clears its argument first, so none reads a masked position.
    """

    keep: Tensor | None = None
    weight: Tensor | None = None
    group: Group = None
    # A loss takes many means under one mask. A list, since a traced size cannot be hashed.
    _counts: list[tuple[Any, Tensor]] = field(default_factory=list, init=False, repr=False)

    @staticmethod
    def parse(mask: Tensor | None, data: Tensor, name: str, group: Group = None) -> Mask:
        """Check a user's mask against `data`, the argument called `name`."""
        check_tensor(name, data)
        if mask is None:
            return Mask(group=group)
        keep = as_bool(mask)
        check_broadcast("mask", mask, data.shape, f"`{name}`")
        return Mask(keep, mask.clone() if mask.is_floating_point() else None, group)

    def keep_for(self, x: Tensor) -> Tensor | None:
        """The booleans, in a shape that broadcasts to `x`."""
        return self.keep

    def clear(self, x: Tensor, fill: float | Tensor = 0) -> Tensor:
        """Replace what is masked. Only sums and differences may come before this."""
        if self.keep is None:
            return x
        if x.dtype == torch.bool and not isinstance(fill, Tensor):
            fill = bool(fill)  # a number would promote the result
        return torch.where(self.keep_for(x), x, fill)  # type: ignore[arg-type]

    def weigh(self, x: Tensor) -> Tensor:
        """`m·x`."""
        x = self.clear(widen(x))
        return x if self.weight is None else x * self.weight.to(x.dtype)

    def on_this_rank(self, x: Tensor) -> Mask:
        """For statistics of `x` that leave the other ranks out."""
        return self if self.group is None else Mask(self.keep_for(x), self.weight)

    def sum(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._over_ranks(self._add_up(self.weigh(x), dim, keepdim))[0]

    def count(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The total weight of the positions of `x`."""
        return self._over_ranks(self._own_count(x, dim, keepdim))[0]

    def mean(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        if self._keeps_all_of(x):
            return widen(x).mean(dim, keepdim)
        own = self._add_up(self.weigh(x), dim, keepdim), self._own_count(x, dim, keepdim)
        total, count = self._over_ranks(*own)
        return divide_or_zero(total, count)

    def means(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """The mean of each of several metrics, in one pass and without a gradient."""
        parts = torch.broadcast_tensors(*named.values())
        each = Mask(self.keep_for(parts[0]), self.weight)
        rows = each.weigh(torch.stack(parts).detach()).reshape(len(parts), -1)
        own = rows.sum(1), self._own_count(parts[0], None, False)
        totals, count = self._over_ranks(*own)
        return dict(zip(named, divide_or_zero(totals, count).unbind(), strict=True))

    def max(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The largest value that counts, or -inf; without a gradient."""
        own = self._largest(self.clear(x.detach(), -math.inf), dim, keepdim)
        return own if self.group is None else max_over_ranks(own, self.group)

    def moments(self, x: Tensor, dim: Dims = None) -> Moments:
        """Under a process group, each rank's are pooled as by Chan et al. (1983)."""
        x, here = widen(x), self.on_this_rank(x)
        # Equal values all lie at 0 from one of them. From their rounded mean they would not.
        pivot = here._heaviest(x, dim)
        shifted = x - pivot
        offset = here.mean(shifted, dim, True)
        centered = self.clear(shifted - offset)
        squares, count = here.sum(centered * centered, dim, True), here.count(x, dim, True)
        if self.group is not None:
            each = of_each_rank([pivot, offset, squares, count], self.group)
            pivot, offset, squares, count = _pooled(*each)
            centered = self.clear(x - pivot - offset)
        rounding = 0.0
        if self.weight is not None:  # ten weights of 0.1 sum to a little more than 1
            rounding = torch.finfo(self.weight.dtype).eps + 8 * torch.finfo(count.dtype).eps
        return Moments(centered, pivot + offset, squares, count, rounding)

    def var(
        self, x: Tensor, dim: Dims = None, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
        if self._keeps_all_of(x) and not correction:
            return widen(x).var(dim, correction=0, keepdim=keepdim)
        var = self.moments(x, dim).var(correction)
        return var if keepdim else var.sum(dim)  # unlike `squeeze`, it takes any `dim`

    def normalize(self, x: Tensor, dim: Dims, eps: float, correction: float = 1) -> Tensor:
        return self.clear(self.moments(x, dim).standardized(eps, correction))

    def _over_ranks(self, *own: Tensor) -> Sequence[Tensor]:
        return own if self.group is None else sums_over_ranks(own, self.group)

    def _own_count(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        request = (x.shape, dtype, dim, keepdim)
        for known, count in self._counts:
            if known == request:
                return count
        each = self.keep_for(x) if self.weight is None else self.weight
        each = x.new_ones((), dtype=dtype) if each is None else each.to(dtype)
        count = self._add_up(each if each.shape == x.shape else each.expand_as(x), dim, keepdim)
        self._counts.append((request, count))
        return count

    def _heaviest(self, x: Tensor, dim: Dims) -> Tensor:
        """A value of the largest weight, which cannot be many deviations from the mean."""
        if self.weight is not None:
            weight = self.weight.expand_as(x)
            x = torch.where(weight == self.max(weight, dim, True), x, -math.inf)
        return self.max(x, dim, True)

    def _keeps_all_of(self, x: Tensor) -> bool:
        return self.keep is None and self.weight is None and self.group is None and x.numel() > 0

    def _add_up(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        return x.sum(dim, keepdim)

    def _largest(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        if not x.numel():
            return x.sum(dim, keepdim) - math.inf
        return x.amax(() if dim is None else dim, keepdim)


def mean_in_the_gaps(metric: Tensor, count: Tensor) -> Tensor:
    """Where a metric is of no position at all, the mean of the others, which keeps its mean."""
    if not metric.ndim:
        return metric
    has_any = Mask(count > 0)
    return has_any.clear(metric, has_any.mean(metric))


def sums_and_counts(
    terms: Mapping[str, tuple[Tensor, Mask]], group: Group
) -> dict[str, tuple[Tensor, Tensor]]:
    """Those of several tensors, each under a mask of its own, in one all-reduce."""
    own = []
    for x, mask in terms.values():
        here = mask.on_this_rank(x)
        own += [here.sum(x), here.count(x)]
    pooled = iter(sums_over_ranks(own, group))
    return {name: (next(pooled), next(pooled)) for name in terms}


def _pooled(pivots: Tensor, offsets: Tensor, squares: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    """The same four for all the data, from those of each rank along the first dimension."""
    ranks = Mask(counts > 0, counts)
    pivot = ranks._heaviest(pivots, 0)[0]
    means = pivots - pivot + offsets
    offset = ranks.mean(means, 0)
    between = ranks.sum(ranks.clear(means - offset).square(), 0)
    return pivot, offset, squares.sum(0) + between, counts.sum(0)
