"""Standardising observations whose padding must not reach the statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from .._public import public
from ..functional._checks import assert_async, check_broadcast, check_non_negative, check_tensor
from ..functional._distributed import Group, SharedGroup
from ..functional._mask import Mask, as_bool, divide_or_zero, widen
from ..masking._calls import is_in_a_call

_NO_DATA = (
    "MaskedRunningNorm has seen no row, and a loss or an estimator teaches it nothing. Collect "
    "with it in training mode, or call its update(x, mask) first."
)
_STALE = (
    "MaskedRunningNorm was given an old copy of its statistics. TorchRL never updates those of a "
    "target network or an ensemble, and `loss.to` makes a copy too. Normalise the batch before "
    "such a loss, and move the networks before you build it."
)


@public
class MaskedRunningNorm(nn.Module):
    """Standardises each feature by the mean and biased variance of all the rows that have counted.

    It learns from a row once: in training mode, as in collection, or by `update`. One of our losses
    or estimators teaches it nothing, nor does a recomputation for the backward pass. No gradient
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
    _lost = torch.zeros(())  # what rounding has kept out of the mean and the variance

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
        rows = self._rows(x, mask)
        if is_in_a_call():
            assert_async(self.count > 0, _NO_DATA)
        elif self.training and not _is_recomputing():
            self._learn(x, rows)
        if self.mean is not self._own[1]:
            count, mean = self._own
            is_same = torch.isclose(self.mean, mean.to(self.mean), equal_nan=True)
            assert_async(is_same | (self.count > count.to(self.count)), _STALE)
        scaled = rows.clear(rows.clear(widen(x) - self.mean) * (self.var + self.eps).rsqrt())
        return scaled.to(x.dtype) if x.is_floating_point() else scaled

    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Learn from the rows of `[..., features]` that a `[...]` mask keeps, in either mode."""
        self._learn(x, self._rows(x, mask))

    def _rows(self, x: Tensor, mask: Tensor | None) -> Mask:
        check_tensor("x", x)
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"`x` must have shape [..., {self.features}], found {tuple(x.shape)}.")
        rows = Mask(group=self._ranks.group)
        if mask is not None:
            rows.keep = as_bool(mask).unsqueeze(-1)
            check_broadcast("mask", mask, x.shape[:-1], "the rows of `x`")
        return rows

    def _learn(self, x: Tensor, rows: Mask) -> None:
        """Pool the new rows' moments with the old, as by Chan et al. (1983)."""
        if _is_mapped(x) and not _is_mapped(self.mean):
            raise RuntimeError(
                "MaskedRunningNorm cannot learn under `vmap`. Call its eval(), or use one of "
                "torchrl_safe's losses and estimators, in which it does not learn."
            )
        new = rows.moments(x.detach().unsqueeze(0), list(range(x.ndim)))
        size = new.size.flatten()[0]
        self.count += size.long()
        share = divide_or_zero(size, self.count.to(size.dtype))
        shift = torch.where(size > 0, new.mean.flatten() - self.mean, 0)
        spread = new.var(0).flatten() + (1 - share) * shift**2 - self.var
        # Late in a run, a step is below the rounding error. Kahan's sum keeps what that loses.
        old = torch.stack([self.mean, self.var])
        steps = share * torch.stack([shift, spread]) + self._lost.to(old)
        moved = old + steps
        if not _is_mapped(self.mean):  # a tensor of `vmap` is useless once that has returned
            self._lost = torch.where(share < 0.5, steps - (moved - old), 0)
        self.mean.copy_(moved[0])
        self.var.copy_(torch.where(share == 1, new.var(0).flatten(), moved[1].clamp_min(0)))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Under `assign=True` the buffers are replaced, and are still its own."""
        super()._load_from_state_dict(*args, **kwargs)
        self._own, self._lost = (self.count, self.mean), torch.zeros(())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MaskedRunningNorm:
        """In bfloat16 a mean would stop moving after a few hundred batches."""

        def unless_half(x: Tensor) -> Tensor:
            moved = fn(x)
            return x.to(moved.device) if moved.itemsize < 4 else moved

        super()._apply(unless_half, recurse)
        self._own = self.count, self.mean
        return self


def _is_recomputing() -> bool:
    """Activation checkpointing runs the forward pass again, during the backward pass."""
    return not torch.compiler.is_compiling() and ModuleTracker().is_bw


def _is_mapped(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(x) is not x
