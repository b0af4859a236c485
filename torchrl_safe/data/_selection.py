"""The rows that count, as a flat batch, and the way back to their places."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from ..functional._mask import Mask
from ._alignment import any_within, pad_right
from ._entries import leaves
from ._recurrence import restart
from ._validity import Validity


@dataclass
class Selection:
    """The rows of a `batch` that a term gets: all of them in their places, or those at `index`.

    `valid` says what counts among them, and where they do not follow on each other.
    """

    valid: Validity
    batch: torch.Size
    index: tuple[Tensor, ...] | None = None
    is_empty: bool = False

    @staticmethod
    def skipping(valid: Validity, batch: torch.Size, time_dim: int) -> Selection:
        """The steps that `valid` keeps, in order of time. It waits for the device.

        If it keeps none they are all taken, and stay masked, so that a loss has rows to run on.
        """
        assert valid.keep is not None
        if not batch and valid.keep.ndim:
            raise ValueError(
                'fill="skip" needs the rows as batch dimensions, found a tensordict of batch size '
                "[]. Set its `batch_size`."
            )
        keep = pad_right(valid.keep, max(valid.keep.ndim, len(batch)))
        keep = keep.expand(*batch, *keep.shape[len(batch) :]) if batch else keep
        steps = any_within(keep, len(batch)).movedim(time_dim, -1)
        places = steps.nonzero(as_tuple=True)
        if is_empty := not places[0].numel():
            places = torch.ones_like(steps).nonzero(as_tuple=True)
        *others, time = places
        is_whole = batch in ((), (time.numel(),))
        index = None if is_whole else (*others[:time_dim], time, *others[time_dim:])
        is_needed = is_empty or keep.ndim > len(batch)
        flat = Validity(
            (keep if index is None else keep[index]) if is_needed else None,
            group=valid.group,
            fill="copy" if is_empty else "zeros",
            owners=valid.owners,
            seams=None if is_whole else _seams(time, others),
            team=valid.team and valid.team.along(0),
        )
        return Selection(flat, batch, index, is_empty)

    def add_seams(self, seams: Tensor | None) -> None:
        """Those that a flat batch had already."""
        if seams is not None:
            own = self.valid.seams
            self.valid.seams = seams if own is None else own | self.take(seams)

    def has_all(self) -> Tensor:
        """Whether nothing is masked."""
        is_whole = self.index is None or self.index[0].numel() == self.batch.numel()
        if is_whole and self.valid.keep is not None:
            return self.valid.keep.all()
        return torch.tensor(is_whole, device="cpu")

    def take(self, x: Tensor) -> Tensor:
        return x if self.index is None else x[self.index]

    def put(self, x: Tensor) -> Tensor:
        """Each row in its place, with 0 elsewhere."""
        if self.index is None:
            return x
        return x.new_zeros(self.batch + x.shape[1:]).index_put_(self.index, x)

    def clear(self, x: Tensor) -> Tensor:
        """0 in what is masked among the rows, which have the agents if their shape says so."""
        keep, dims = self.valid.keep, len(self.batch) if self.index is None else 1
        if keep is None:
            return x
        if x.shape[dims : keep.ndim] != keep.shape[dims:]:
            keep = any_within(keep, dims)
        return Mask(pad_right(keep, x.ndim)).clear(x)

    def take_steps(self, data: TensorDictBase, is_recurrent: Callable[[], bool]) -> TensorDictBase:
        """These rows, in which a recurrent module starts again after each seam."""
        if self.index is None or self.valid.seams is None:
            return data
        jagged = {leaf.key: leaf.tensor for leaf in leaves(data) if leaf.tensor.is_nested}
        flat = (data.exclude(*jagged) if jagged else data)[self.index]
        for key, x in jagged.items():
            rows = x.unbind()
            rows = tuple(rows[index] for index in self.index[0].tolist())
            flat.set(key, torch.nested.as_nested_tensor(rows, layout=x.layout))
        if flat.get("is_init", None) is not None and is_recurrent():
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
