"""N-step transitions that stop at an episode's end and at padding."""

from __future__ import annotations

import functools
import operator
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from tensordict import TensorDict, TensorDictBase, pad
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import data as stock
from torchrl import envs

from .._public import public
from ..functional._mask import Mask, widen
from ..functional._off_policy import n_step_sums
from ..masking._entries import Key, leaves, path, require_tensor
from ..masking._reading import DISCOUNT, OVERLAPS, STEPS, VALID, Reading, agents_groups, mask_keys
from ..masking._time import at_steps, check_time, following
from ..masking._validity import Validity, any_within, either, pad_right

_USUAL_MASKS = (VALID, ("mask",))  # the defaults of TorchRL's two classes


class _Options(Protocol):
    """The settings that both classes have."""

    gamma: float
    n_steps: int
    reward_keys: list[NestedKey]
    done_key: NestedKey
    done_keys: list[NestedKey]
    mask_key: NestedKey


@public
class MultiStep(stock.MultiStep):
    """TorchRL's `MultiStep`, a collector's `postproc`, which sums rewards over up to `n_steps`.

    A sum stops wherever a return ends, as before padding or between a collector's trajectories,
    and at the batch's end. All of `"next"` is that of the last step summed. Unlike in TorchRL that
    includes `done` and `terminated`, so nothing bootstraps past a termination.

    A flag or a mask with an entry for each agent stops each agent's sum on its own, for all of
    the nested tensordict that holds it. What lies outside goes on as long as one agent does.

    Args:
        gamma: The discount. It is written as `"gamma"`, which the losses then use.
        n_steps: The most rewards in one sum.
        reward_keys: The rewards, under `"next"`. `"steps_to_next_obs"` counts those of the first.
        done_key: The episode's end, under `"next"`.
        done_keys: More flags under `"next"` that stop a sum, if they are there.
        mask_key: A validity mask, as `loss_mask_key` names one. By default it is `"auto"`.
    """

    def __init__(
        self,
        gamma: float,
        n_steps: int,
        *,
        reward_keys: list[NestedKey] | None = None,
        done_key: NestedKey | None = None,
        done_keys: list[NestedKey] | None = None,
        mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__(gamma, n_steps)
        self.reward_keys: Any = reward_keys or self.reward_keys
        self.done_key: Any = done_key or self.done_key
        self.done_keys: Any = self.done_keys if done_keys is None else done_keys
        self.mask_key: Any = mask_key or self.mask_key
        _check_options(self)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A copy with n-step transitions, and TorchRL's added entries. Masked rewards are 0."""
        return _look_ahead(tensordict, self)


@public
class MultiStepTransform(envs.MultiStepTransform):
    """TorchRL's `MultiStepTransform`, for a replay buffer, with the sums of our `MultiStep`.

    It holds the last `n_steps` of an unfinished episode back until the next batch, so no sum stops
    at a batch's end, and its `state_dict` has them. Several rows wait for the one that holds most.
    Padded episodes pass whole: those are masked rows of which one ends in padding, or whose number
    is not that of the last batch.

    It takes TorchRL's arguments.
    """

    _buffer: TensorDictBase | None

    @functools.wraps(envs.MultiStepTransform.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_options(self)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase | None:
        if self.parent is not None:
            raise ValueError(self.ENV_ERR)
        held = self._buffer
        if held is not None and held.shape[:-1] == tensordict.shape[:-1]:
            tensordict = torch.cat([held, tensordict], -1)
        elif self._are_episodes(tensordict):
            self._buffer = None
            return _in_rows([_look_ahead(x, self) for x in (held, tensordict) if x is not None])
        elif held is not None:
            raise ValueError(
                f"Each row of a batch must continue one of the last, but the size went from "
                f"{list(held.shape[:-1])} to {list(tensordict.shape[:-1])}. Give padded episodes "
                f"the mask {VALID}, or use MultiStep on each batch."
            )
        size = tensordict.shape[-1]
        ready = size - min(self.n_steps, _unfinished(tensordict, self))
        # A collector may write its next batch into the same tensors.
        self._buffer = tensordict[..., ready:].clone() if ready < size else None
        return _look_ahead(tensordict, self)[..., :ready] if ready else None

    def _are_episodes(self, data: TensorDictBase) -> bool:
        """Whether rows that have a mask end in padding, or continue no earlier ones."""
        if data.batch_dims < 2 or not _masks(data, self):
            return False
        counts = any_within(_links(data, self)[()].counts, data.batch_dims)[..., -1]
        return self._buffer is not None or not counts.all()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._buffer is not None:  # as plain containers, which `torch.load` takes by default
            destination[prefix + "held_back"] = list(self._buffer.shape), self._buffer.to_dict()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        held = state.pop(prefix + "held_back", None)
        self._buffer = None if held is None else TensorDict(held[1], held[0])
        super()._load_from_state_dict(state, prefix, *args)


def _in_rows(batches: list[TensorDictBase]) -> TensorDictBase:
    if len(batches) == 1:
        return batches[0]
    length = max(x.shape[-1] for x in batches)
    rows = [x.reshape(-1, x.shape[-1]) for x in batches]
    return torch.cat([pad(x, [0, 0, 0, length - x.shape[-1]]) for x in rows])


def _check_options(options: _Options) -> None:
    if not 0 <= options.gamma <= 1:
        raise ValueError(f"`gamma` must be between 0 and 1, found {options.gamma}.")
    if isinstance(options.reward_keys, str):
        key = options.reward_keys
        raise TypeError(f"`reward_keys` must be a list of keys, found {key!r}. Pass [{key!r}].")


class _Links(NamedTuple):
    """For each step, or each step and agent: whether it counts, and a sum goes on after it."""

    counts: Tensor
    goes_on: Tensor


def _look_ahead(data: TensorDictBase, options: _Options) -> TensorDictBase:
    check_time(data)
    done = require_tensor(data, key := path("next", options.done_key), "done_key")
    if len(key) == 2 and done.shape[data.batch_dims :].numel() > 1:
        return _with_agents_as_rows(data, done.squeeze(-1).shape, options)
    time, links = data.batch_dims - 1, _links(data, options)
    for link in links.values():
        link.goes_on.movedim(time, 0)[-1:].fill_(False)

    def sums(x: Tensor, link: _Links, gamma: float) -> Tensor:
        x = Mask(pad_right(link.counts, x.ndim)).clear(x)
        return n_step_sums(x, pad_right(link.goes_on, x.ndim), gamma, options.n_steps, time)

    out, lengths = data.copy(), {}
    now = torch.arange(data.shape[-1], device=links[()].counts.device)
    for group, link in links.items():  # the whole team comes first
        lengths[group] = sums(link.counts.long(), link, 1).clamp_min(1)
        last = pad_right(now, link.counts.ndim - time) + lengths[group] - 1
        out.set(key := path("next", group), _at_last_steps(data, key, last))
        for other in () if group else set(agents_groups(data)) - links.keys():
            _end_those_who_left(out, data, other, last)

    for key in map(path, options.reward_keys):
        reward = require_tensor(data, path("next", key), "reward_keys")
        total = sums(widen(reward), links.get(key[:1], links[()]), options.gamma)
        out.set(path("next", key), total.to(reward.dtype) if reward.is_floating_point() else total)
        out.set(("next", "original_reward"), reward)
    steps = lengths.get(path(options.reward_keys[0])[:1], lengths[()])
    discount = options.gamma ** steps.to(widen(reward).dtype)
    return out.update({STEPS: steps, DISCOUNT: discount, OVERLAPS: steps > 1})


def _unfinished(data: TensorDictBase, options: _Options) -> int:
    """The most steps that any row has after its last end of an episode."""
    check_time(data)
    goes_on = any_within(_links(data, options)[()].goes_on, data.batch_dims)
    return int(goes_on.flip(-1).cumprod(-1).sum(-1).max()) if goes_on.numel() else 0


def _with_agents_as_rows(
    data: TensorDictBase, shape: torch.Size, options: _Options
) -> TensorDictBase:
    """For a `done` at the root that has the agents, which all other entries must then have too."""
    if shared := [leaf.key for leaf in leaves(data) if leaf.tensor.shape[: len(shape)] != shape]:
        raise ValueError(
            f"`done_key` has an entry for each agent, {tuple(shape)}, but {shared} have not. Put "
            "the agents' entries into a nested tensordict, such as 'agents'."
        )
    rows, time = data.copy(), data.batch_dims - 1
    rows.names, rows.batch_size = None, shape
    out = _look_ahead(rows.transpose(time, -1), options).transpose(time, -1).copy()
    out.batch_size = out.get("next").batch_size = data.shape
    return out.refine_names(*data.names)


def _links(data: TensorDictBase, options: _Options) -> dict[Key, _Links]:
    """The team's under `()`, and then those of each group that has flags or a mask of its own."""
    require_tensor(data, path("next", options.done_key), "done_key")
    masks = _groups(data, _masks(data, options))
    others = [options.done_keys] if isinstance(options.done_keys, str) else options.done_keys
    flags = _groups(data, [path("next", key) for key in (options.done_key, *others)])
    named = [path(options.mask_key)]

    def of(group: Key) -> _Links:
        own_masks = [key for key, owner in masks.items() if owner in ((), group)]
        own_flags = [key for key, owner in flags.items() if owner in ((), group)]
        keys = SimpleNamespace(done=own_flags[0][1:] if own_flags else "done")
        batch = Reading.of(data, own_masks, keys, named=named)
        batch.cooperative = False
        ends = either(batch.ends if group else batch.team_ends, *map(batch.flag, own_flags[1:]))
        goes_on = batch.valid.within(~ends).spread_over(data)
        counts = pad_right(batch.valid.spread_over(data), goes_on.ndim)
        return _Links(counts.expand_as(goes_on), goes_on.clone())

    groups = {
        group: of(group) for group in dict.fromkeys([*masks.values(), *flags.values()]) if group
    }
    members = list(groups.values()) or [of(())]
    team = [
        functools.reduce(operator.or_, [any_within(x, data.ndim) for x in each])
        for each in zip(*members, strict=True)
    ]
    return {(): _Links(*team), **groups}


def _masks(data: TensorDictBase, options: _Options) -> list[Key]:
    """The one that is named, or the usual ones and that of each reward's group."""
    if (key := path(options.mask_key or VALID)) not in _USUAL_MASKS:
        require_tensor(data, key, "mask_key")
        return mask_keys(data, key, None)
    groups = [path(each)[:1] for each in options.reward_keys if len(path(each)) > 1]
    found = mask_keys(data, "auto", groups)
    return list(dict.fromkeys(found + [key] * (data.get(key, None) is not None)))


def _groups(data: TensorDictBase, keys: list[Key]) -> dict[Key, Key]:
    """For each of `keys` that is there, its agents' tensordict, or `()` if the team shares it."""
    groups: dict[Key, Key] = {}
    for key in keys:
        if (entry := data.get(key, None)) is None:
            continue
        is_shared = entry.shape[data.batch_dims :].numel() == 1
        groups[key] = () if is_shared else key[key[0] == "next" : -1][:1]
        if not is_shared and not groups[key]:
            raise ValueError(
                f"{key} has shape {tuple(entry.shape)}, but needs one entry for each step of the "
                f"batch, {tuple(data.shape)}. Put one that is for each agent into a nested "
                "tensordict with the agents' other entries, such as 'agents'."
            )
    return groups


def _end_those_who_left(
    out: TensorDictBase, data: TensorDictBase, group: Key, last: Tensor
) -> None:
    """An agent that is masked at the last step of the team's sum has no "next" there.

    Unless it is back at the following step, which starts from that state.
    """
    if (outcome := out.get(("next", *group), None)) is None:
        return
    alive, time = out.get((*group, "mask")), out.batch_dims - 1
    is_back = following(alive, time)
    if (mask := data.get(("next", *group, "mask"), None)) is not None:  # which tells at the end
        is_back = following(alive, time, True) & mask
    is_there = alive | is_back
    has_left = alive & ~is_there.gather(time, pad_right(last, alive.ndim).expand_as(alive))
    stays = ~has_left.reshape(has_left.shape[: out.batch_dims + 1])
    for leaf in leaves(outcome):
        if leaf.lines_up_with(stays):
            is_end = leaf.key[-1] in ("done", "terminated")
            leaf.replace(Validity(leaf.part_of(stays)).clear(leaf.tensor, int(is_end)))


def _at_last_steps(data: TensorDictBase, key: Key, last: Tensor) -> TensorDictBase:
    outcome = data.get(key)
    shape = outcome.batch_size
    if len(shape) < last.ndim:  # the batch size omits the agents
        outcome = outcome.copy()
        outcome.batch_size = last.shape
    outcome = at_steps(outcome, last, data.batch_dims - 1)
    if outcome.batch_size != shape:
        outcome.batch_size = shape
    return outcome
