"""The reverse scan behind every return."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._logits import zero_at_or_below
from ._operators import opaque


def discounted_sums(x: Tensor, discount: Tensor, dim: int) -> Tensor:
    """`y[t] = x[t] + discount[t]·y[t + 1]` along `dim`, with nothing after the last entry.

    `discount` broadcasts to `x`, and is 0 or more. Nothing crosses a discount of 0, not even a
    NaN. Time and memory are linear, in a logarithmic number of operations (Blelloch 1990).
    """
    return _discounted_sums(x, discount.to(x.dtype).expand_as(x), dim)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    _, discount, ctx.dim = inputs
    ctx.save_for_backward(discount, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    """The same sums, run from the first entry to the last."""
    (discount, sums), dim = ctx.saved_tensors, ctx.dim
    reverse = grad.flip(dim), discount.roll(1, dim).flip(dim)
    d_x = torch.ops.torchrl_safe.discounted_sums(*reverse, dim).flip(dim)
    if not ctx.needs_input_grad[1]:
        return d_x, None, None
    d_discount = d_x * zero_at_or_below(sums.roll(-1, dim), discount, 0)
    d_discount.movedim(dim, 0)[-1:] = 0
    return d_x, d_discount, None


@opaque(lambda x, *_: x.new_empty(x.shape), _backward, _save)
def _discounted_sums(x: Tensor, discount: Tensor, dim: int) -> Tensor:
    if x.shape[dim] < 2:
        return x.contiguous().clone()  # an operator may not return its input
    discount = discount.movedim(dim, 0)
    discount = torch.cat([discount[:-1], torch.zeros_like(discount[:1])])
    return _scan(x.movedim(dim, 0).contiguous(), discount).movedim(0, dim).contiguous()


def _scan(x: Tensor, discount: Tensor) -> Tensor:
    """Merge neighbours, solve that half-sized problem, then fill in the odd entries."""
    size = x.shape[0]
    if size < 2:
        return x
    if size % 2:
        blank = torch.zeros_like(x[:1])
        return _scan(torch.cat([x, blank]), torch.cat([discount, blank]))[:size]
    x_odd, even_discount, odd_discount = x[1::2], discount[::2], discount[1::2]
    even = _scan(_step(x[::2], even_discount, x_odd), even_discount * odd_discount)
    odd = _step(x_odd, odd_discount, even.roll(-1, 0))
    return torch.stack([even, odd], 1).flatten(0, 1)


def _step(x: Tensor, discount: Tensor, later: Tensor) -> Tensor:
    return torch.addcmul(x, discount, zero_at_or_below(later, discount, 0))
