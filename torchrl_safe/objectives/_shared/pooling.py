"""`group` for foreign code: each rank's means, weighed by its rows, make those of one process."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import BatchRenorm1d

from ...data._alignment import pad_right
from ...data._containers import Place, each_tensor
from ...data._validity import Validity
from ...functional._mask import Mask
from .rules import title
from .targets import priority_weight

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchRenorm1d)


def pooled(loss: Any, out: Any, data: TensorDictBase, valid: Validity) -> Any:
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


def check_poolable(
    loss: nn.Module, networks: list[Any], out: Any, rows: int, is_inner: bool
) -> None:
    """Refuse what can be seen to be no mean over the rows."""

    def check(x: Tensor, place: Place) -> Tensor:
        if x.grad_fn is None:
            return x
        if x.ndim and x.numel() == 1 and rows > 1:
            raise refuse_group(loss, f"its output {list(place)}, which needs the shape []")
        if not (x.ndim or _sums(loss)) and _is_sum(x.grad_fn):
            raise refuse_group(loss, f"its output {list(place)}, which is a sum and not a mean")
        return x

    parts = (part for holder in (loss, *networks) for part in holder.modules())
    if any(isinstance(part, _BATCH_NORMS) and part.training for part in parts):
        raise refuse_group(loss, "its batch normalisation, which sees one rank")
    if _sums(loss) and is_inner:
        raise refuse_group(loss, "a term's sum over another batch, which would be pooled twice")
    if not torch.compiler.is_compiling():
        each_tensor(check, out)


def refuse_group(loss: Any, cause: str) -> ValueError:
    return ValueError(
        f"{title(loss)} cannot be exact under `group`, because of {cause}. Leave `group` out; in a "
        "loss of your own, give it to masked_mean and masked_sum instead."
    )


def _sums(loss: Any) -> bool:
    return getattr(loss, "reduction", None) == "sum"


def _is_sum(node: Any) -> bool:
    """PyTorch's loss functions keep their `reduction`, in which 2 stands for "sum"."""
    return node.name().startswith("SumBackward") or getattr(node, "_saved_reduction", None) == 2
