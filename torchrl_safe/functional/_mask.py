"""What a mask means, and the statistics of the positions that it keeps."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._checks import assert_async, check_broadcast, check_tensor
from ._distributed import Group, max_over_ranks, sum_over_ranks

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

    def sum(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._add_up(self.weigh(x), dim, keepdim)

    def count(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The total weight of the positions of `x`."""
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        request = (x.shape, dtype, dim, keepdim)
        for known, count in self._counts:
            if known == request:
                return count
        each = self.keep_for(x) if self.weight is None else self.weight
        each = x.new_ones((), dtype=dtype) if each is None else each.to(dtype)
        count = self._add_up(each if each.shape == x.shape else each.expand_as(x), dim, keepdim)
        if self.group is None:  # a hit on one rank only would leave the others waiting
            self._counts.append((request, count))
        return count

    def mean(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        if self._keeps_all_of(x):
            return widen(x).mean(dim, keepdim)
        return divide_or_zero(self.sum(x, dim, keepdim), self.count(x, dim, keepdim))

    def means(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """The mean of each of several metrics, in one pass and without a gradient."""
        parts = torch.broadcast_tensors(*named.values())
        each = Mask(self.keep_for(parts[0]), self.weight, self.group)
        rows = each.weigh(torch.stack(parts).detach()).reshape(len(parts), -1)
        means = divide_or_zero(each._add_up(rows, 1, False), self.count(parts[0]))
        return dict(zip(named, means.unbind(), strict=True))

    def max(self, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The largest value that counts, or -inf; without a gradient."""
        return self._largest(self.clear(x.detach(), -math.inf), dim, keepdim)

    def center(self, x: Tensor, dim: Dims = None) -> Tensor:
        """Subtract the mean; 0 where masked, and exactly 0 for equal values."""
        x, keepdim = widen(x), dim is not None
        # Equal values all lie at 0 from one of them. From their rounded mean they would not.
        x = x - self._heaviest(x, dim, keepdim)
        return self.clear(x - self.mean(x, dim, keepdim))

    def var(
        self, x: Tensor, dim: Dims = None, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
        if self._keeps_all_of(x) and not correction:
            return widen(x).var(dim, correction=0, keepdim=keepdim)
        return self._spread(self.center(x, dim), dim, keepdim, correction)

    def normalize(self, x: Tensor, dim: Dims, eps: float, correction: float = 1) -> Tensor:
        centered = self.center(x, dim)
        var = self._spread(centered, dim, dim is not None, correction)
        std = torch.threshold(var, 0, math.inf).sqrt().clamp_min(eps)  # sqrt has no slope at 0
        return self.clear(centered / std)

    def _heaviest(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        """A value of the largest weight, which cannot be many deviations from the mean."""
        if self.weight is not None:
            weight = self.weight.expand_as(x)
            x = torch.where(weight == self.max(weight, dim, keepdim), x, -math.inf)
        return self.max(x, dim, keepdim)

    def _keeps_all_of(self, x: Tensor) -> bool:
        return self.keep is None and self.weight is None and self.group is None and x.numel() > 0

    def _spread(self, centered: Tensor, dim: Dims, keepdim: bool, correction: float) -> Tensor:
        squares, count = (
            self.sum(centered * centered, dim, keepdim),
            self.count(centered, dim, keepdim),
        )
        rounding = 0.0
        if self.weight is not None:  # ten weights of 0.1 sum to a little more than 1
            rounding = torch.finfo(self.weight.dtype).eps + 8 * torch.finfo(count.dtype).eps
        return divide_or_zero(squares, count - correction, rounding * correction)

    def _add_up(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        return sum_over_ranks(x.sum(dim, keepdim), self.group)

    def _largest(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        if not x.numel():
            return max_over_ranks(x.sum(dim, keepdim) - math.inf, self.group)
        return max_over_ranks(x.amax(() if dim is None else dim, keepdim), self.group)
