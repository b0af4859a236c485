"""What critics are trained on, and how well they do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ._checks import assert_async
from ._mask import Mask, mean_in_the_gaps

DISTANCES: dict[str, Callable[..., Tensor]] = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "smooth_l1": functional.smooth_l1_loss,
}
_NO_VALUE = (
    "`action` is outside the action space, or illegal under its own mask, at a step that counts. "
    "In Q-learning, explore with an EGreedyModule that has `action_mask_key`, and give the "
    "environment TorchRL's ActionMask transform, without which `init_random_frames` ignores it. "
    "In a log, check that the mask is that of the same step."
)


def distance(value: Tensor, target: Tensor, kind: str) -> Tensor:
    """One of `DISTANCES`, at each position."""
    if value.shape != target.shape:
        raise ValueError(
            f"The values have shape {tuple(value.shape)}, but their targets have shape "
            f"{tuple(target.shape)}. Give the reward or `value_target` the values' shape."
        )
    return DISTANCES[kind](value, target.to(value.dtype), reduction="none")


def clipped_distance(
    value: Tensor, old_value: Tensor, target: Tensor, limit: Tensor, kind: str
) -> tuple[Tensor, Tensor]:
    """The worse of the distances with and without a limit on the value's move, and where it binds.

    A `limit` of 0 means none.
    """
    limit, moved = torch.where(limit > 0, limit, math.inf), value - old_value
    cautious = distance(old_value + moved.clamp(-limit, limit), target, kind)
    return torch.maximum(distance(value, target, kind), cautious), moved.abs() > limit


def explained_variance(value: Tensor, target: Tensor, mask: Mask) -> Tensor:
    """`1 − Var(target − value) / Var(target)` along the first dimension."""
    mask = Mask(mask.keep_for(target), group=mask.group)
    both = torch.stack([target - value, target]).detach()
    if mask.keep is None and mask.group is None and len(target):
        return _share_explained(mask.var(both, 1, correction=0))
    moments = mask.moments(both, 1)
    return mean_in_the_gaps(_share_explained(moments.var(0)[:, 0]), moments.size[0, 0])


def _share_explained(variances: Tensor) -> Tensor:
    residual, total = variances
    total = total + torch.finfo(total.dtype).eps
    return (total - residual) / total


def lowest(q: Tensor) -> Tensor:
    """The minimum over the first dimension. `amin` gives a masked NaN a gradient of NaN."""
    return functools.reduce(torch.minimum, q.unbind())


def chosen_value(
    q: Tensor,
    action: Tensor,
    acting: Mask,
    action_space: str,
    *,
    legal: Tensor | None = None,
    is_ensemble: bool = False,
) -> Tensor:
    """`Q(s, a)` from `[..., actions]` values, before which an ensemble has its members.

    Where `acting` masks, `a` is action 0. Elsewhere it must be `legal`, if that is given.
    """
    *batch, size = q.shape[1:] if is_ensemble else q.shape
    is_index = action_space == "categorical"
    if is_index and action.shape == (*batch, 1):
        action = action.squeeze(-1)
    expected = (*batch,) if is_index else (*batch, size)
    if action.shape != expected:
        raise ValueError(
            f"`action` has shape {tuple(action.shape)}, but action_space={action_space!r} needs "
            f"{expected}. Use 'categorical' for indices and 'one-hot' for one-hot actions."
        )
    if not is_index:
        first = torch.arange(size, device=q.device) == 0
        one_hot = acting.clear(action.to(q.dtype), first.to(q.dtype))
        is_taken = one_hot != 0
        if legal is not None:
            assert_async(acting.clear(legal | ~is_taken, True), _NO_VALUE)
        return (Mask(is_taken).clear(q) * one_hot).sum(-1)
    action = action.unsqueeze(-1)
    index = action.long().clamp(0, size - 1)
    has_value = index == action
    if legal is not None:
        has_value = has_value & legal.expand(*batch, size).gather(-1, index)
    assert_async(acting.clear(has_value, True), _NO_VALUE)
    return q.gather(-1, acting.clear(index).expand(*q.shape[:-1], 1)).squeeze(-1)
