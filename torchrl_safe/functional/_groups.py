"""Masked statistics within groups."""

from __future__ import annotations

import torch
from torch import Tensor

from ._mask import Dims, Mask


class GroupedMask(Mask):
    """A mask whose statistics are taken within each id, and given back at every position."""

    def __init__(self, mask: Mask, ids: Tensor) -> None:
        keep = mask.keep_for(ids)
        super().__init__(
            torch.ones_like(ids, dtype=torch.bool) if keep is None else keep, mask.weight
        )
        flat = ids.flatten().contiguous()
        ranked, self._order = flat.sort(stable=True)
        # An id's first place in sorted order numbers the groups without torch.unique's sync.
        self._first = torch.searchsorted(ranked, flat)
        starts, places = self._first[self._order], torch.arange(flat.numel(), device=flat.device)
        # `index_add` adds one by one, which in float32 would lose a large group. So it sums runs of
        # 2^8 sorted entries, then of 2^16, then all, each into its first place within the group.
        self._stages = [*(torch.maximum(starts, places & -run) for run in (2**8, 2**16)), starts]

    def _add_up(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        totals = x.flatten()[self._order]
        zeros = torch.zeros_like(totals)
        for places in self._stages:
            totals = zeros.index_add(0, places, totals)
        return totals[self._first].view(x.shape)

    def _largest(self, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
        flat = x.flatten()
        largest = flat.scatter_reduce(0, self._first, flat, "amax", include_self=False)
        return largest[self._first].view(x.shape)
