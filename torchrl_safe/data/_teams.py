"""The return that a team shares: who is there in the next state, and what stands in for the rest.

The agents lie along the first dimension after the batch's.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..functional._checks import assert_async
from ..functional._mask import Mask
from ._alignment import any_within, pad_right
from ._keys import Key, path, require
from ._recurrence import STEPS
from ._time import following

if TYPE_CHECKING:
    from ._validity import Validity

_UNEVEN_SUMS = (
    f"`cooperative` needs one {STEPS!r} for the team, but the agents' differ, as when a sum stops "
    "at a death. Give MultiStep the team's reward and `done`."
)


@dataclass(frozen=True)
class Team:
    """Where to read that an agent has left."""

    next_masks: list[Key]
    time_dim: int | None  # None if neighbouring rows may be unrelated steps

    def along(self, time_dim: int) -> Team:
        return self if self.time_dim is None else replace(self, time_dim=time_dim)


def survivors(valid: Validity, data: TensorDictBase, keys: Any) -> Validity:
    """The agents that count, and are there in the next state too."""
    assert valid.team is not None
    dims, staying = data.batch_dims, valid
    if (steps := data.get(STEPS, None)) is not None and steps.shape[dims:].numel() > 1:
        longest = valid.clear(steps).amax(dims, keepdim=True)
        assert_async(valid.clear(steps == longest, True), _UNEVEN_SUMS)
    for key in valid.team.next_masks:
        if (mask := data.get(key, None)) is not None and mask.shape[dims:].numel() > 1:
            staying = staying.within_entry(data, key)
    going_on, stays = valid.continuing(data, keys), staying.keep
    if stays is None or stays.ndim <= dims:
        return going_on
    if (later := at_following_step(valid, data, keys)) is not None:
        stays = stays & pad_right(later | ~later.any(dims, keepdim=True), stays.ndim)
    # PettingZoo removes whoever is truncated. A mask that keeps some at the end names the dead.
    names_the_dead = is_over(valid, data, keys) & any_within(stays, dims)
    is_truncated = _done(valid, data, keys) & ~names_the_dead.unsqueeze(-1)
    return going_on.within(stays | pad_right(is_truncated, stays.ndim))


def at_following_step(valid: Validity, data: TensorDictBase, keys: Any) -> Tensor | None:
    """The agents that count at the episode's following step; none where the batch lacks it."""
    assert valid.team is not None
    if valid.team.time_dim is None or valid.keep is None or not valid.is_per_agent(data):
        return None
    ends = pad_right(is_over(valid, data, keys), valid.keep.ndim)
    return at_next_state(valid.keep, valid, data) & ~ends


def at_next_state(x: Tensor, valid: Validity, data: TensorDictBase) -> Tensor:
    """`x` at the step that starts from each one's next state; 0 where the batch lacks that."""
    assert valid.team is not None and valid.team.time_dim is not None
    later = following(x, time := valid.team.time_dim)
    if valid.seams is not None:
        later = Mask(pad_right(~valid.seams, x.ndim)).clear(later)
    # Rows may span several steps each. Only those of `MultiStep`, which writes this, overlap.
    if (steps := data.get(STEPS, None)) is None or "nonterminal" not in data:
        return later
    steps = valid.clear(steps).reshape(*data.shape, -1).amax(-1).long()
    now = pad_right(torch.arange(x.shape[time], device=x.device), data.batch_dims - time)
    last = (now + steps - 1).clamp(0, x.shape[time] - 1)
    return later.gather(time, pad_right(last, x.ndim).expand_as(later))


def shared(x: Tensor, there: Validity, data: TensorDictBase) -> Tensor:
    """`x`, in which each absent member of a team has the mean of those that are there, or 0."""
    if there.team is None or not there.is_per_agent(data):
        return x
    return there.clear(x, there.on_this_rank(x).mean(x, data.batch_dims, keepdim=True))


def whole_team(valid: Validity, data: TensorDictBase) -> Validity:
    """Every agent of the steps in which one counts."""
    keep = None if valid.keep is None else any_within(valid.keep, data.batch_dims)
    return replace(valid, keep=keep)


def is_over(valid: Validity, data: TensorDictBase, keys: Any) -> Tensor:
    """The steps after which no agent goes on, padding among them."""
    going_on = valid.within(~_done(valid, data, keys)).keep
    assert going_on is not None
    return ~any_within(going_on, data.batch_dims)


def _done(valid: Validity, data: TensorDictBase, keys: Any) -> Tensor:
    """`[*batch, agents]`, or `[*batch, 1]` if the flag is the team's."""
    key, ndim = path("next", keys.done), data.batch_dims + 1
    return any_within(pad_right(valid.as_flag(require(data, key, "done"), key), ndim), ndim)
