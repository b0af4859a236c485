"""One player's view of a turn-based rollout, as an ordinary padded batch."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDictBase
from tensordict.utils import NestedKey, is_non_tensor
from torch import Tensor

from ..functional._mask import as_bool, widen
from ..masking._entries import Key, path, require_tensor
from ..masking._reading import TRAJECTORY_IDS, VALID
from ..masking._time import at_steps, check_time, following

TRAJECTORY = TRAJECTORY_IDS[0]


def own_turns(
    data: TensorDictBase,
    turn_key: NestedKey,
    *,
    reward_key: NestedKey = "reward",
    done_key: NestedKey = "done",
    terminated_key: NestedKey = "terminated",
) -> TensorDictBase:
    """Rebuild a turn-based rollout as one player's own transitions, from turn to turn.

    A turn spans its own step and those up to the player's next turn or the episode's end. Its
    reward is the span's sum, and the rest of `"next"` comes from the span's last step. A turn is
    masked if the batch's end, padding, a truncation or a change of `("collector", "traj_ids")`
    cuts its span while `("next", turn_key)` is False: it has no state to bootstrap from. A change
    of the ids is marked as `done`, like a truncation.

    Args:
        data: Steps with time as the last batch dimension. It is left as it is.
        turn_key: The entry that says at which steps the player acts.
        reward_key: The player's reward, under `"next"`.
        done_key: The episode's end, under `"next"`.
        terminated_key: An end that does not bootstrap, under `"next"`. If the default is missing,
            `done_key` stands in.

    Returns:
        A tensordict of the same batch size, with the turns at the front, in order, and
        `("collector", "mask")` saying which count. The other steps hold zeros. A masked turn keeps
        its place, and so does a break for padding, so that an estimator stops there.
    """
    check_time(data)
    if terminated_key == "terminated" and data.get(("next", "terminated"), None) is None:
        data = data.copy().set(
            ("next", "terminated"), require_tensor(data, path("next", done_key), "done_key")
        )
    turn = _per_step(data, path(turn_key), "turn_key")
    next_turn = _per_step(data, path("next", turn_key), "turn_key")
    done = _per_step(data, path("next", done_key), "done_key")
    terminated = _per_step(data, path("next", terminated_key), "terminated_key")
    reward = require_tensor(data, path("next", reward_key), "reward_key")

    valid = torch.ones_like(turn, dtype=torch.bool)
    if data.get(VALID, None) is not None:
        valid = as_bool(_per_step(data, VALID, "data"), "collector/mask")
    turn = _read(turn, valid, "turn_key")
    terminated = _read(terminated, valid, "terminated_key")
    pauses = ~following(valid)
    is_seam = _changes_trajectory(data, valid) & valid & ~pauses
    done = _read(done, valid, "done_key") | terminated | is_seam
    is_cut = done | pauses | ~valid

    # Every step is in one span. Those that start with no turn are never looked at again.
    is_last = is_cut | following(turn)
    span = is_last.cumsum(-1) - is_last.long()
    steps = torch.arange(turn.shape[-1], device=turn.device).expand_as(turn)
    last = _place(steps, span, is_last).gather(-1, span)
    bootstraps_at_cut = turn & (is_cut & ~terminated).gather(-1, last)
    is_on_turn = _read(next_turn.gather(-1, last), bootstraps_at_cut, "turn_key")
    counts = turn & (is_on_turn | ~bootstraps_at_cut)

    width = turn.long() + (counts & (pauses & ~done).gather(-1, last))
    slot = width.cumsum(-1) - width
    source, keep = _place(steps, slot, counts), _place(counts, slot, counts)

    out = _take(data.exclude("next", VALID), source, keep)
    outcome = data.get("next").copy().set(reward_key, _span_sums(reward, span))
    stored = outcome.get(done_key)
    outcome.set(done_key, stored.masked_fill(is_seam.view_as(stored), 1))
    out.set("next", _take(outcome, last.gather(-1, source), keep))
    if (is_init := out.get("is_init", None)) is not None:
        # An episode may open off turn, and a recurrent state must not run on into it.
        follows_end = _place(done.gather(-1, last), slot + 1, turn)
        out.set("is_init", is_init | (keep & follows_end).view_as(is_init))
    return out.set(VALID, keep)


def _per_step(data: TensorDictBase, key: Key, argument: str) -> Tensor:
    entry = require_tensor(data, key, argument)
    if entry.shape[data.batch_dims :].numel() != 1:
        raise ValueError(
            f"`{argument}`: {key} has shape {tuple(entry.shape)}, but must have one value for each "
            f"step of the batch, {tuple(data.batch_size)}. If a group holds several players, split "
            "it and call own_turns on each seat: data.copy().set(group, data[group][..., seat])"
            '.set(("next", group), data["next", group][..., seat]).'
        )
    return entry.reshape(data.batch_size)


def _read(flag: Tensor, wanted: Tensor, argument: str) -> Tensor:
    return as_bool(flag.masked_fill(~wanted, 0), argument)


def _changes_trajectory(data: TensorDictBase, valid: Tensor) -> Tensor:
    """Where rollouts were joined end to end, only the collector's ids show the seam."""
    if data.get(TRAJECTORY, None) is None:
        return torch.zeros_like(valid)
    ids = _per_step(data, TRAJECTORY, "data")
    return ids != following(ids)


def _place(x: Tensor, slot: Tensor, chosen: Tensor) -> Tensor:
    """Move the chosen steps to their slots, with 0 elsewhere. A spare slot takes the others."""
    length = x.shape[-1]
    slots = x.new_zeros((*x.shape[:-1], length + 1))
    return slots.scatter(-1, slot.masked_fill(~chosen, length), x)[..., :length]


def _span_sums(reward: Tensor, span: Tensor) -> Tensor:
    """Each step's span's sum. A difference of running sums would spread NaN and rounding."""
    dtype = reward.dtype if reward.is_floating_point() else torch.int64
    wide = widen(reward) if reward.is_floating_point() else reward.to(dtype)
    time = span.ndim - 1
    index = span.reshape(span.shape + (1,) * (reward.ndim - span.ndim)).expand_as(reward)
    sums = torch.zeros_like(wide).scatter_add(time, index, wide)
    return sums.gather(time, index).to(dtype)


def _take(data: TensorDictBase, steps: Tensor, keep: Tensor) -> TensorDictBase:
    taken = at_steps(data, steps).masked_fill(~keep, 0)
    return _blank_non_tensors(taken, keep).refine_names(*data.names)


def _blank_non_tensors(data: Any, keep: Tensor) -> Any:
    """Put None at the masked steps of the entries that are no tensors, such as text."""
    if isinstance(data, LazyStackedTensorDict):  # as text that varies from step to step is
        dim, members = data.stack_dim, data.tensordicts
        keeps = keep.unbind(dim) if dim < keep.ndim else [keep] * len(members)
        return type(data)(*map(_blank_non_tensors, members, keeps), stack_dim=dim)
    if is_non_tensor(data):
        return data if keep.any() else NonTensorData(None, batch_size=data.batch_size)
    for name, entry in list(data.items()):
        if not isinstance(entry, Tensor):
            data.set(name, _blank_non_tensors(entry, keep))
    return data
