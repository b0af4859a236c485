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
    NaN. It takes three passes over `x` for each doubling of the length (Hillis and Steele 1986).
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
    """Each round adds the sums that start `reach` steps later, which doubles their reach.

    In flat memory that is one shift for all the rows, so nothing is transposed.
    """
    sums = x.clone(memory_format=torch.contiguous_format)
    discount = discount.clone(memory_format=torch.contiguous_format)
    discount.movedim(dim, 0)[-1:].zero_()  # which keeps each row from the next
    flat, discount, reach = sums.view(-1), discount.view(-1), 1
    stride = x.shape[dim % x.ndim + 1 :].numel()
    while reach < x.shape[dim] and flat.numel():
        shift = reach * stride
        weight = discount[: len(flat) - shift]
        flat[:-shift].addcmul_(weight, zero_at_or_below(flat[shift:], weight, 0))
        reach *= 2
        if reach < x.shape[dim]:
            discount = discount[:-shift] * discount[shift:]
    return sums
