"""Sums and maxima over the ranks of a process group."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    Group: TypeAlias = dist.ProcessGroup | None
else:
    Group = Any  # some builds of torch have no ProcessGroup


class _SumOverRanks(torch.autograd.Function):
    """The backward pass sums too, which cancels the averaging of DistributedDataParallel."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def sum_over_ranks(local: Tensor, group: Group) -> Tensor:
    return local if group is None else _SumOverRanks.apply(local, group)


def max_over_ranks(local: Tensor, group: Group) -> Tensor:
    """The largest entry on any rank, without a gradient."""
    if group is None:
        return local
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
