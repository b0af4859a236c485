"""The rows that a term gets, and the way back to their places for what it makes of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..functional._mask import Mask
from ._entries import leaves
from ._reading import NOTE
from ._rules import Rules
from ._validity import any_within, pad_right

Result = TypeVar("Result", Tensor, TensorDictBase)
_STAND_INS = 2  # the fewest rows that BatchNorm can learn from, and that nothing squeezes away


@dataclass
class Rows:
    """The rows of a batch that a term gets: all of them in their places, or those at `index`.

    Attributes:
        batch: The batch's size.
        keep: What counts among these rows; None if all of it does.
        index: Their places along each batch dimension.
        seams: Those of them whose successor is not their next step.
        is_skipped: Whether the steps that do not count are left out, even if there are none.
        is_empty: Whether it is known that none counts, so that they only stand in.
    """

    batch: torch.Size
    keep: Tensor | None
    index: tuple[Tensor, ...] | None = None
    seams: Tensor | None = None
    is_skipped: bool = False
    is_empty: bool = False

    @staticmethod
    def that_count(keep: Tensor, batch: torch.Size, time_dim: int) -> Rows:
        """The steps in which `keep` has anyone, in order of time. It waits for the device.

        If there are none they are all taken, and stay masked, so that a loss has rows to run on.
        """
        if not batch:
            if keep.ndim:
                raise ValueError(
                    'fill="skip" needs the rows as batch dimensions, found a tensordict of batch '
                    "size []. Set its `batch_size`."
                )
            return Rows(batch, None) if keep else Rows(batch, keep, is_empty=True)
        steps = any_within(keep, len(batch)).movedim(time_dim, -1)
        *others, time = steps.nonzero(as_tuple=True)
        if is_empty := not time.numel():
            *others, time = torch.ones_like(steps).nonzero(as_tuple=True)
        index = seams = None
        if batch != time.shape:
            index, seams = (*others[:time_dim], time, *others[time_dim:]), _seams(time, others)
        if not is_empty and keep.ndim == len(batch):
            return Rows(batch, None, index, seams, True)
        return Rows(batch, keep if index is None else keep[index], index, seams, True, is_empty)

    @staticmethod
    def standing_in(batch: torch.Size, keep: Tensor) -> Rows:
        """Masked rows of zeros for a batch of size 0, on which foreign code would fail."""
        keep = keep.new_zeros(_STAND_INS, *keep.shape[len(batch) :])
        return Rows(batch, keep, (), keep.new_zeros(_STAND_INS), True, True)

    @property
    def shape(self) -> torch.Size:
        """The batch size that the term sees."""
        return self.batch if self.seams is None else self.seams.shape

    def take(self, data: TensorDictBase) -> TensorDictBase:
        """These rows of `data`, in a tensordict of their own."""
        if self.index is None:
            return data
        if not self.index:
            return data.new_zeros(self.shape)
        jagged = {leaf.key: leaf.tensor for leaf in leaves(data) if leaf.tensor.is_nested}
        flat = (data.exclude(*jagged) if jagged else data)[self.index]
        for key, x in jagged.items():
            rows = x.unbind()
            rows = tuple(rows[index] for index in self.index[0].tolist())
            flat.set(key, torch.nested.as_nested_tensor(rows, layout=x.layout))
        return flat.refine_names("time") if "time" in data.names else flat

    def put(self, x: Tensor, clears: bool) -> Tensor:
        """Each row of `x` in its place, with 0 elsewhere; if it `clears`, for masked agents too."""
        if clears and (keep := self.keep) is not None:
            dims = len(self.shape)
            has_agents = x.shape[dims : keep.ndim] == keep.shape[dims:]
            x = Mask(pad_right(keep if has_agents else any_within(keep, dims), x.ndim)).clear(x)
        if self.index is None:
            return x
        if not self.index:
            return x[:0].reshape(self.batch + x.shape[1:])
        return x.new_zeros(self.batch + x.shape[1:]).index_put_(self.index, x)

    def put_result(self, x: Result, name: object, rules: Rules) -> Result:
        """`put` for the output called `name`, if it has rows. An ensemble's members come first."""
        shape = self.shape
        if not isinstance(x, Tensor):
            size = self.batch + x.shape[len(shape) :] if x.shape[: len(shape)] == shape else x.shape
            notes = [key for key in x.keys() if key.startswith(NOTE)]  # noqa: SIM118
            return (x.exclude(*notes) if notes else x).named_apply(
                lambda key, entry: self.put_result(entry, key, rules), batch_size=size
            )
        if name in rules.rowless_outputs:
            return x
        if x.shape[: len(shape)] == shape and name not in rules.ensemble_outputs:
            return self.put(x, rules.is_foreign)
        if x.shape[1 : 1 + len(shape)] == shape:
            return self.put(x.movedim(0, -1), rules.is_foreign).movedim(-1, 0)
        return x


def _seams(time: Tensor, others: list[Tensor]) -> Tensor:
    """The rows whose successor is not their next step, from their places along each dimension."""
    is_seam = time.diff(append=time[-1:] + 1) != 1
    for index in others:
        is_seam |= index.diff(append=index[-1:]) != 0
    return is_seam
