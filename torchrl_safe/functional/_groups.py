"""Masked statistics within groups."""

from __future__ import annotations

import torch
from torch import Tensor

from ._mask import Dims, Mask
from ._scan import discounted_sums


class GroupedMask(Mask):
    """A mask whose statistics are taken within each id, and given back at every position."""

    def __init__(self, mask: Mask, ids: Tensor) -> None:
        keep = mask.keep_for(ids)
        super().__init__(
            torch.ones_like(ids, dtype=torch.bool) if keep is None else keep, mask.weight
        )
        flat = ids.flatten().contiguous()
        ranked, self._order = flat.sort(stable=True)
        self._continues = ranked == ranked.roll(-1)
        # An id's first place in sorted order numbers the groups without torch.unique's sync.
        self._first = torch.searchsorted(ranked, flat)

    def _add_up(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        # The scan adds in pairs. `index_add` adds one by one, and in float32 loses a large group.
        totals = discounted_sums(x.flatten()[self._order], self._continues, 0)
        return totals[self._first].view(x.shape)

    def _largest(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        flat = x.flatten()
        return flat.scatter_reduce(0, self._first, flat, "amax", include_self=False)[
            self._first
        ].view(x.shape)
