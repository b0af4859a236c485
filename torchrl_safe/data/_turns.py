"""Each player's view of a turn-based rollout, as an ordinary padded batch."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDictBase
from tensordict.utils import NestedKey, is_non_tensor
from torch import Tensor

from ..functional._checks import assert_async
from ..functional._mask import widen
from ..masking._entries import Key, path, require_tensor
from ..masking._reading import VALID, Reading, mask_keys
from ..masking._time import at_steps, check_time, following
from ..masking._validity import Validity


def own_turns(
    data: TensorDictBase,
    turn_key: NestedKey,
    *,
    reward_key: NestedKey = "reward",
    done_key: NestedKey = "done",
    terminated_key: NestedKey = "terminated",
) -> TensorDictBase:
    """Rebuild a turn-based rollout as a player's own transitions, from turn to turn.

    A turn spans its own step and those up to the player's next turn or the end of its return. Its
    reward is the span's sum, and the rest of `"next"` comes from the span's last step. A turn is
    masked if the batch's end, padding, a truncation or a change of trajectory cuts its span while
    `("next", turn_key)` is False: it has no state to bootstrap from. Every end of a return is
    marked `done`, and the player's death `terminated` too, unless the reward is its team's.

    Args:
        data: Steps with time as the last batch dimension, `[..., time]`. It is left as it is.
        turn_key: The entry that is 1 where the player acts, and otherwise 0. If it lies in a group
            of several seats, the result is `[..., seats, time]`, and each seat has its own part of
            the group's entries.
        reward_key: The player's reward, under `"next"`. For a group, the default stands for the
            team's `"reward"` and the group's, whichever exist.
        done_key: The episode's end, under `"next"`.
        terminated_key: An end that does not bootstrap, under `"next"`. If the default is missing,
            it is `done & ~truncated`.

    Returns:
        The turns at the front of each row, in order, with `("collector", "mask")` saying which
        count. The other steps hold zeros. A masked turn keeps its place, and so does a break for
        padding, so that an estimator stops there.
    """
    check_time(data)
    turn_key, group = path(turn_key), path(turn_key)[:-1]
    reward_keys = _reward_keys(data, group, path(reward_key))
    if terminated_key != "terminated":
        require_tensor(data, path("next", terminated_key), "terminated_key")
    keys = SimpleNamespace(reward=reward_keys[0], done=done_key, terminated=terminated_key)
    reading, seats = _read(data, turn_key, keys), _seat_count(data, group)
    valid, steps, ends, done, bootstraps = (
        _along_time(flag, data, seats)
        for flag in (
            reading.valid.spread_over(data),
            reading.steps.spread_over(data),
            reading.ends,
            reading.done,
            reading.bootstraps.spread_over(data),
        )
    )
    data = data if seats == 1 else _by_seat(data, group)
    turn = _read_turn(_per_step(data, turn_key), valid)
    terminated, pauses = valid & ~bootstraps, ~following(steps)
    done = valid & (done | terminated | (ends & ~pauses))
    is_cut = done | pauses | ~valid

    # Every step is in one span. Those that start with no turn are never looked at again.
    is_last = is_cut | following(turn)
    span = is_last.cumsum(-1) - is_last.long()
    times = torch.arange(turn.shape[-1], device=turn.device).expand_as(turn)
    last = _place(times, span, is_last).gather(-1, span)
    bootstraps_at_cut = turn & (is_cut & ~terminated).gather(-1, last)
    next_turn = _per_step(data, path("next", turn_key)).gather(-1, last)
    counts = turn & (_read_turn(next_turn, bootstraps_at_cut) | ~bootstraps_at_cut)

    width = turn.long() + (counts & (pauses & ~done).gather(-1, last))
    slot = width.cumsum(-1) - width
    source, keep = _place(times, slot, counts), _place(counts, slot, counts)

    outcome = data.get("next").copy()
    for key in reward_keys:
        outcome.set(key, _span_sums(outcome.get(key), span))
    for key, flag in ((terminated_key, terminated), (done_key, done)):
        stored = outcome.get(key, outcome.get(done_key))
        outcome.set(key, flag.reshape(stored.shape).to(stored.dtype))
    out = _take(data.exclude("next", VALID), source, keep)
    out.set("next", _take(outcome, last.gather(-1, source), keep))
    if (is_init := out.get("is_init", None)) is not None:
        # An episode may open off turn, and a recurrent state must not run on into it.
        follows_end = _place(done.gather(-1, last), slot + 1, turn)
        out.set("is_init", is_init | (keep & follows_end).view_as(is_init))
    return out.set(VALID, keep)


def _reward_keys(data: TensorDictBase, group: Key, given: Key) -> list[Key]:
    """The rewards to sum. A loss on one that was left as it is would miss what came off turn."""
    found = [key for key in (("reward",), (*group, "reward")) if ("next", *key) in data]
    first = found[0] if found and given == ("reward",) else given
    require_tensor(data, ("next", *first), "reward_key")
    return list(dict.fromkeys([first, *found])) if group and first in found else [first]


def _read(data: TensorDictBase, turn_key: Key, keys: SimpleNamespace) -> Reading:
    """The batch without its turn mask. A return that a team shares goes on after a death."""
    device = require_tensor(data, path("next", keys.done), "done_key").device
    every = Validity(torch.ones(data.shape, dtype=torch.bool, device=device))

    def of(groups: list[Key]) -> Reading:
        masks = [key for key in mask_keys(data, "auto", groups) if key != turn_key]
        return Reading.of(data, masks, keys, named=masks, start=every)

    own = of([turn_key[:-1]] if turn_key[:-1] else [])
    return of([]) if own.is_team else own


def _seat_count(data: TensorDictBase, group: Key) -> int:
    players = data.get(group, None) if group else None
    return players.shape[data.batch_dims :].numel() if isinstance(players, TensorDictBase) else 1


def _along_time(flag: Tensor, data: TensorDictBase, seats: int) -> Tensor:
    """A flag of the team's or of each seat's, as `[..., time]` or `[..., seats, time]`."""
    if flag.shape[data.batch_dims :].numel() not in (1, seats):
        raise ValueError(
            f"`done_key` and `terminated_key` must have one value for each step or for each of the "
            f"{seats} seats of `turn_key`, found shape {tuple(flag.shape)}."
        )
    flag = flag.reshape(*data.shape, flag.shape[data.batch_dims :].numel())
    return flag.expand(*data.shape, seats).mT if seats > 1 else flag.squeeze(-1)


def _by_seat(data: TensorDictBase, group: Key) -> TensorDictBase:
    """From `[..., time]` to `[..., seats, time]`, each seat with its own part of the group."""
    dim = data.batch_dims
    views = [data.copy() for _ in range(data.get(group).shape[dim])]
    for key in (group, ("next", *group)):
        if (players := data.get(key, None)) is not None:
            for view, own in zip(views, players.unbind(dim), strict=True):
                view.set(key, own)
    stack = LazyStackedTensorDict.maybe_dense_stack(views, dim - 1)
    return stack.refine_names(*data.names[:-1], None, data.names[-1])


def _per_step(data: TensorDictBase, key: Key) -> Tensor:
    entry = require_tensor(data, key, "turn_key")
    if entry.shape[data.batch_dims :].numel() != 1:
        raise ValueError(
            f"`turn_key`: {key} has shape {tuple(entry.shape)}, but must have one value for each "
            f"step of the batch, {tuple(data.batch_size)}. Several players' entries must lie in a "
            "nested tensordict whose batch size includes the seats, as PettingZooBatch writes them."
        )
    return entry.reshape(data.batch_size)


def _read_turn(turn: Tensor, wanted: Tensor) -> Tensor:
    if turn.dtype != torch.bool:
        assert_async(
            (turn == 0) | (turn == 1) | ~wanted,
            "`turn_key` must hold 0 and 1 alone, but holds a negative or a larger value, or NaN. "
            "For the index of whoever is to move, write a mask such as `current_player == seat`.",
        )
    return (turn != 0) & wanted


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
