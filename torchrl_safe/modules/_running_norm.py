"""Standardising observations whose padding must not reach the statistics."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._public import public
from ..functional._checks import assert_async, check_broadcast, check_non_negative, check_tensor
from ..functional._distributed import Group, SharedGroup
from ..functional._mask import Mask, as_bool, divide_or_zero, widen

_STALE = (
    "MaskedRunningNorm was given an old copy of its statistics. TorchRL never updates those of a "
    "target network or an ensemble, and `loss.to` makes a copy too. Normalise the batch before "
    "such a loss, and move the networks before you build it."
)


@public
class MaskedRunningNorm(nn.Module):
    """Standardises each feature by the mean and biased variance of all the rows that have counted.

    It learns in training mode only, from a call's rows before it standardises them. No gradient
    runs through the statistics, which are the buffers `mean`, `var` and `count`. They start at 0,
    1 and 0, and stay in float32 if the module is cast to half precision.

    Args:
        features: The size of the input's last dimension.
        eps: Added to the variance.
        group: A process group. Each rank then learns from the rows of all.
    """

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, features: int, *, eps: float = 1e-8, group: Group = None) -> None:
        super().__init__()
        if not isinstance(features, int) or features < 1:
            raise ValueError(f"`features` must be an integer, 1 or more, found {features!r}.")
        check_non_negative("eps", eps)
        self.features, self.eps = features, eps
        self._ranks = SharedGroup(group)
        self.register_buffer("mean", widen(torch.zeros(features)))
        self.register_buffer("var", widen(torch.ones(features)))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self._own = self.count, self.mean  # which stay when a loss swaps its copies in

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Standardise `[..., features]` under a `[...]` mask. A masked row gives 0."""
        check_tensor("x", x)
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"`x` must have shape [..., {self.features}], found {tuple(x.shape)}.")
        rows = Mask(group=self._ranks.group)
        if mask is not None:
            rows.keep = as_bool(mask).unsqueeze(-1)
            check_broadcast("mask", mask, x.shape[:-1], "the rows of `x`")
        if self.training:
            self._learn(x.detach().unsqueeze(0), rows)
        elif self.mean is not self._own[1]:
            count, mean = self._own
            is_same = torch.isclose(self.mean, mean.to(self.mean), equal_nan=True)
            assert_async(is_same | (self.count > count.to(self.count)), _STALE)
        scaled = rows.clear(rows.clear(widen(x) - self.mean) * (self.var + self.eps).rsqrt())
        return scaled.to(x.dtype) if x.is_floating_point() else scaled

    def _learn(self, x: Tensor, rows: Mask) -> None:
        """Pool the new rows' moments with the old, as by Chan et al. (1983)."""
        if not torch.compiler.is_compiling() and _is_mapped(x) and not _is_mapped(self.mean):
            raise RuntimeError(
                "MaskedRunningNorm cannot learn under `vmap`. Call its eval(), or pass "
                "deactivate_vmap=True to the estimator that runs it."
            )
        new = rows.moments(x, list(range(x.ndim - 1)))
        size = new.size.flatten()[0]
        self.count += size.long()
        share = divide_or_zero(size, self.count.to(size.dtype))
        shift = torch.where(size > 0, new.mean.flatten() - self.mean, 0)
        self.var.copy_((1 - share) * (self.var + share * shift**2) + share * new.var(0).flatten())
        self.mean += share * shift

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MaskedRunningNorm:
        """In bfloat16 a mean would stop moving after a few hundred batches."""

        def unless_half(x: Tensor) -> Tensor:
            moved = fn(x)
            return x.to(moved.device) if moved.itemsize < 4 else moved

        super()._apply(unless_half, recurse)
        self._own = self.count, self.mean
        return self


def _is_mapped(x: Tensor) -> bool:
    return torch.func.debug_unwrap(x) is not x
