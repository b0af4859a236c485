"""`group` for foreign code: each rank's means, weighed by its rows, make those of one process."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..functional._mask import Mask
from ._containers import Place, each_tensor
from ._reading import priority_weight
from ._rules import Owner, title
from ._validity import Validity, pad_right


def pooled(loss: Owner, out: Any, data: TensorDictBase, valid: Validity) -> Any:
    """`out`, with each scalar taken over all the ranks. What has rows stays on its own."""
    keep, weight = valid.spread_over(data), priority_weight(loss, data)
    count = mass = keep.sum()
    if weight is not None:
        ndim = max(keep.ndim, weight.ndim)
        mass = torch.where(pad_right(keep, ndim), pad_right(weight, ndim), 0).sum()
    ranks = Mask(count > 0, group=valid.group)

    def pool(x: Tensor, place: Place) -> Tensor:
        name = place[-1] if place else 0
        is_loss = isinstance(name, int) or "loss" in str(name)
        if x.ndim or not x.is_floating_point():
            return x
        if str(name).endswith("_max"):
            return Mask(ranks.count(x) > 0).clear(ranks.max(x))
        if is_loss and _sums(loss):
            return ranks.sum(x)
        return Mask(ranks.keep, mass if is_loss else count, valid.group).mean(x)

    return each_tensor(pool, out)


def check_poolable(loss: Owner, out: Any, rows: int, is_inner: bool, has_batch_norm: bool) -> None:
    """Refuse a result that pooling would miss, and statistics that see one rank alone."""

    def check(x: Tensor, place: Place) -> Tensor:
        if x.requires_grad and x.ndim and x.numel() == 1 and rows > 1:
            raise refuse_group(loss, f"its output {list(place)}, which needs the shape []")
        return x

    if has_batch_norm:
        raise refuse_group(loss, "its batch normalisation, which sees one rank")
    if _sums(loss) and is_inner:
        raise refuse_group(loss, "a term's sum over another batch, which would be pooled twice")
    each_tensor(check, out)


def refuse_group(loss: Owner, cause: str) -> ValueError:
    """The error for a loss whose results are no plain means over the rows."""
    return ValueError(
        f"{title(loss)} cannot be exact under `group`, because of {cause}. Leave `group` out; in a "
        "loss of your own, give it to masked_mean and masked_sum instead."
    )


def _sums(loss: Owner) -> bool:
    return getattr(loss, "reduction", None) == "sum"
