"""The rows that count, as a flat batch, and the way back to their places."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from ._alignment import any_within, pad_right
from ._entries import leaves
from ._recurrence import restart
from ._validity import Validity


class Selection:
    """The steps of a batch that `valid` keeps, in order of time. Making one waits for the device.

    If it keeps none they are all taken, and stay masked, so that a loss still has rows to run on.

    Attributes:
        valid: What counts in the flat batch, and where its rows do not follow on each other.
    """

    def __init__(self, valid: Validity, batch: torch.Size, time_dim: int) -> None:
        assert valid.keep is not None
        keep = pad_right(valid.keep, max(valid.keep.ndim, len(batch)))
        keep = keep.expand(*batch, *keep.shape[len(batch) :])
        steps = any_within(keep, len(batch)).movedim(time_dim, -1)
        places = steps.nonzero(as_tuple=True)
        self.is_empty = not places[0].numel()
        if self.is_empty:
            flat = torch.arange(steps.numel(), device=steps.device)
            places = torch.unravel_index(flat, steps.shape)
        *index, time = places
        self.batch, self.size = batch, time.numel()
        self.is_whole = batch == (self.size,)
        self._index = (*index[:time_dim], time, *index[time_dim:])
        self.valid = Validity(
            keep[self._index] if self.is_empty or keep.ndim > len(batch) else None,
            group=valid.group,
            fill="copy" if self.is_empty else "zeros",
            owners=valid.owners,
            seams=None if self.is_whole else _seams(time, index),
        )

    def take(self, x: Tensor) -> Tensor:
        return x[self._index]

    def put(self, x: Tensor) -> Tensor:
        """Each row in its place, with 0 elsewhere."""
        return x.new_zeros(self.batch + x.shape[1:]).index_put_(self._index, x)

    def take_steps(self, data: TensorDictBase, is_recurrent: bool) -> TensorDictBase:
        assert self.valid.seams is not None
        jagged = {leaf.key: leaf.tensor for leaf in leaves(data) if leaf.tensor.is_nested}
        flat = (data.exclude(*jagged) if jagged else data)[self._index]
        for key, x in jagged.items():
            rows = x.unbind()
            rows = tuple(rows[index] for index in self._index[0].tolist())
            flat.set(key, torch.nested.as_nested_tensor(rows, layout=x.layout))
        if is_recurrent:
            for step in (flat, flat.get("next", flat)):
                restart(step, self.valid.seams.roll(1))
        return flat.refine_names("time") if "time" in data.names else flat


def stacked(data: TensorDictBase) -> TensorDictBase:
    """`data`, with each lazy stack as tensors, unless some have unlike members."""
    is_uniform_stack = _has_lazy_stack(data) and not any(leaf.members for leaf in leaves(data))
    return data.contiguous() if is_uniform_stack else data


def _has_lazy_stack(node: Any) -> bool:
    if isinstance(node, Tensor) or is_non_tensor(node):
        return False
    return isinstance(node, LazyStackedTensorDict) or any(_has_lazy_stack(x) for x in node.values())


def _seams(time: Tensor, others: list[Tensor]) -> Tensor:
    """The rows whose successor is not their next step, from their places along each dimension."""
    is_seam = time.diff(append=time[-1:] + 1) != 1
    for index in others:
        is_seam |= index.diff(append=index[-1:]) != 0
    return is_seam
