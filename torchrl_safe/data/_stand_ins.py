"""What a network gets in place of an input that it must not see.

`keep` covers the leading dimensions of `x`, which are its rows.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..functional._mask import Mask
from ._alignment import pad_right


def filled(x: Tensor, keep: Tensor, fill: str) -> Tensor:
    """Replace the masked rows."""
    return Mask(pad_right(keep, x.ndim)).clear(x, _stand_in(x, keep, fill))


def made_finite(x: Tensor, keep: Tensor, fill: str) -> Tensor:
    """Replace NaN and ±inf in the masked rows."""
    if fill == "zeros":
        finite = x.nan_to_num(0, 0, 0)
    else:
        finite = Mask(x.isfinite()).clear(x, _stand_in(x, keep, fill))
    return Mask(pad_right(keep, x.ndim)).clear(x, finite)


def made_in_range(x: Tensor, keep: Tensor, known: Tensor | None) -> Tensor:
    """Clamp indices to the range that each feature spans in the rows that count, and in `known`.

    No more is known of the sizes of the tables that they look up.
    """
    if not x.numel():
        return x
    seen = _rows(filled(x, keep, "zeros"), keep)
    if known is not None and known.shape == x.shape:
        seen = torch.cat([seen, _rows(known, keep)])
    return x.clamp(seen.amin(0), seen.amax(0))


def _stand_in(x: Tensor, keep: Tensor, fill: str) -> float | Tensor:
    """0, or a copy of the first row that counts."""
    if fill == "zeros" or not x.numel():
        return 0
    counts = keep.expand(x.shape[: keep.ndim]).flatten()
    first = _rows(x, keep).index_select(0, counts.to(torch.uint8).argmax(0, keepdim=True))[0]
    # With no row to copy, ones are the other input that any network should take; 0 is any index.
    return Mask(counts.any()).clear(first, int(x.is_floating_point() or x.dtype == torch.bool))


def _rows(x: Tensor, keep: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[keep.ndim :])
