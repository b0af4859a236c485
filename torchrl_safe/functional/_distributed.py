"""Sums and maxima over the ranks of a process group."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    Group: TypeAlias = dist.ProcessGroup | None
else:
    Group = Any  # some builds of torch have no ProcessGroup


class SharedGroup:
    """Holds a process group, which cannot be copied."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> SharedGroup:
        return self


@dataclass
class Rank:
    """This process, during a call of code that may take statistics over the ranks."""

    stands_in: bool  # whether its rows are only there for the code to run on
    has_pooled: bool = False  # whether it has taken a loss over the ranks


class _Thread(threading.local):
    def __init__(self) -> None:  # a default on the class would fail torch.compile's guards
        self.ranks: tuple[Rank, ...] = ()


_thread = _Thread()


@contextlib.contextmanager
def watching_ranks(stands_in: bool) -> Iterator[Rank]:
    """While foreign code runs. A rank that `stands_in` adds nothing to any sum."""
    outer, rank = _thread.ranks, Rank(stands_in)
    _thread.ranks = (*outer, rank)
    try:
        yield rank
    finally:
        _thread.ranks = outer


class _Total(torch.autograd.Function):
    """Gives `total`, the sum of every rank's `local`, its gradient.

    The backward pass sums too, which cancels the averaging of DistributedDataParallel.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, total: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return total.view_as(local).to(local.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sums_over_ranks([grad], ctx.group)[0], None, None


def sums_over_ranks(parts: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
    """Each part's sum, in one all-reduce. Their graphs stay apart, to be run back one by one."""
    if group is None:
        return parts
    for rank in _thread.ranks:
        rank.has_pooled |= not torch.is_grad_enabled() or any(x.requires_grad for x in parts)
    if _thread.ranks and _thread.ranks[-1].stands_in:
        parts = [part.where(torch.zeros_like(part, dtype=torch.bool), 0) for part in parts]
    flat = torch.cat([part.detach().flatten() for part in parts])
    dist.all_reduce(flat, group=group)
    totals = flat.split([part.numel() for part in parts])
    return [_Total.apply(*pair, group) for pair in zip(parts, totals, strict=True)]


def of_each_rank(parts: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
    """Parts of one shape, each with the ranks as a new first dimension; in one all-reduce."""
    own = torch.stack(list(parts))
    slots = [torch.zeros_like(own)] * dist.get_world_size(group)
    slots[dist.get_rank(group)] = own
    return sums_over_ranks([torch.stack(slots, 1)], group)[0].unbind()


def max_over_ranks(local: Tensor, group: Group) -> Tensor:
    """The largest entry on any rank, without a gradient."""
    largest = local.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    return largest


def rows_of_all_ranks(rows: Tensor, group: Group) -> Tensor:
    """Concatenate a different number of rows from each rank, without a gradient."""
    if group is None:
        return rows
    parts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, rows.detach().cpu(), group=group)
    return torch.cat(parts).to(rows.device)
